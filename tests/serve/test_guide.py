import json
import re

from docs.pages import GUIDES, in_shell
from serve.conftest import hosted
from wire.programs import program


def test_the_guides_requests_are_answered(paths, tmp_path, monkeypatch):
    program("curl", "curl")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "customers.csv").write_text("age,visits,spend\n1,2,3\n")
    with hosted(
        f"all-MiniLM-L6-v2={paths['embedder']}", paths["reranker"], paths["churn"]
    ) as server:
        page = (GUIDES / "serve.md").read_text().replace(":8000", f":{server.port}")
        exec(re.search(r"```py\n(.*?)```", page, re.DOTALL)[1], names := {})
        commands = re.findall(r"^curl (.*(?:\n .*)*)", page, re.MULTILINE)
        ranked, scored, table = (in_shell(f"curl -s {each}").stdout for each in commands)
    assert (len(names["vector"]), len(json.loads(ranked)["results"])) == (4, 1)
    assert (json.loads(scored), table.split()) == ({"rows": [{"risk": 1321}]}, ["risk", "321"])
