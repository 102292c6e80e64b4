"""Uses the page in headless Chromium, as a person would, and reads the OpenAPI document."""

import json
import os
import re
import subprocess
from contextlib import contextmanager, suppress

import pytest
from serve.clients import until
from serve.conftest import hosted
from websockets.sync.client import connect
from wire.programs import program

HOSTILE = "<img src=x onerror=window.hacked=1>'$(x)"
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    " --disable-component-update --disable-sync --no-proxy-server --remote-debugging-port=0"
)
# Its own services have no name to look up.
OFFLINE = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
VISIT = """(async () => {
  const until = async found => { while (!found()) await new Promise(go => setTimeout(go, 10)); };
  const locked = () => document.querySelector("#locked:not([hidden]) input");
  await until(locked);
  locked().value = "sesame";
  locked().dispatchEvent(new Event("change"));
  await until(() => document.querySelector("section"));
  const cards = [];
  for (const section of document.querySelectorAll("section")) {
    const part = selector => section.querySelector(selector);
    if (!cards.length) {
      part("textarea").value = TYPED;
      part("textarea").dispatchEvent(new Event("input"));
    }
    part("button").click();
    await until(() => part(".status").textContent);
    cards.push(["h2", ".status", ".answer", ".curl"].map(each => part(each).textContent));
  }
  const fetched = performance.getEntriesByType("resource").map(each => each.name);
  return {cards, fetched, isText: !document.querySelector("img") && !window.hacked};
})()"""


@contextmanager
def browser(folder):
    """Gives a function that sends one command of the DevTools protocol to a new tab."""
    line = [program("chromium", "chromium"), *FLAGS.split(), OFFLINE, f"--user-data-dir={folder}"]
    line += ["--no-sandbox"] * (os.geteuid() == 0)
    with subprocess.Popen(line, stderr=subprocess.DEVNULL, start_new_session=True) as chromium:
        try:
            file = folder / "DevToolsActivePort"
            until(lambda: file.exists() and len(file.read_text().split()) == 2)
            with connect(
                "ws://127.0.0.1:{}{}".format(*file.read_text().split()), proxy=None
            ) as link:
                tab = {}

                def send(method, **params):
                    link.send(json.dumps({"id": 1, "method": method, "params": params, **tab}))
                    while "id" not in (reply := json.loads(link.recv(120))):
                        pass
                    return reply["result"]

                target = send("Target.createTarget", url="about:blank")
                tab |= send("Target.attachToTarget", **target, flatten=True)
                yield send
        finally:
            with suppress(ProcessLookupError):
                os.killpg(chromium.pid, 9)


def test_a_person_can_try_each_model_and_copy_its_command(paths, tmp_path):
    (named := tmp_path / f"{HOSTILE}.onnx").symlink_to(paths["churn"])
    models = hosted(named, keep="id", api_key="sesame")
    others = hosted(
        *(paths[x] for x in ("churn", "embedder", "reranker", "writer", "seer")), api_key="sesame"
    )
    rows = [{"id": key, "x": [1, 2, 3]} for key in (HOSTILE, 2**53 + 1)]
    visit = VISIT.replace("TYPED", json.dumps("\n".join(map(json.dumps, rows))))
    with models as first, others as second, browser(tmp_path / "profile") as send:
        seen = []
        for server in (first, second):
            send("Page.navigate", url=server.url)
            done = send("Runtime.evaluate", expression=visit, awaitPromise=True, returnByValue=True)
            seen.append(page := done["result"]["value"])
            assert page["isText"]
            assert all(url.startswith(server.url) for url in page["fetched"])
        [(name, _, answer, curl)] = seen[0]["cards"]
        assert (name, json.loads(answer)["rows"][0]) == (HOSTILE, {"id": HOSTILE, "risk": 321})
        assert str(2**53 + 1) in answer
        assert [status[:3] for _, status, *_ in seen[1]["cards"][1:]] == ["200"] * 4
        program("curl", "curl")
        environment = os.environ | {"SHOAL_API_KEY": "sesame", "no_proxy": "127.0.0.1"}
        printed = subprocess.run(["sh", "-c", curl], capture_output=True, env=environment).stdout
        assert json.loads(printed) == json.loads(answer)


def test_openapi_describes_every_endpoint(server):
    document = server.ask("/openapi.json")
    assert {"/v1/rerank", "/health", "/v2/models/{model}/infer"} <= document.json["paths"].keys()
    schemas = document.json["components"]["schemas"]
    assert set(re.findall(r"#/components/schemas/(\w+)", document.body.decode())) <= schemas.keys()
    assert schemas["EmbeddingRequest"]["required"] == ["input"]


@pytest.mark.parametrize(("path", "status"), [("/v1/embeddings", 405), ("/v1/files", 404)])
def test_a_wrong_route_has_its_protocols_error(server, path, status):
    reply = server.ask(path)
    assert (reply.status, reply.json["error"]["type"]) == (status, "invalid_request_error")
