import base64
import gzip
import io
import json

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from serve.conftest import hosted
from serve.models import vector
from tasks.images.pictures import save
from tasks.transcribe.sounds import chirp, encoded

import shoal
from shoal.serve.protocols.predict import ARROW, _warnings_header

CHURN = "/models/churn/predict"
ROWS = [{"a": 1, "b": 2.5, "c": 3}, {"a": 0, "b": 0, "c": "1"}]
TABLE = pa.table({"a": [1, 0], "b": [2.5, 0], "c": [3, 1]})


def as_arrow(table, opener=pa.ipc.new_stream, compression=None):
    options = pa.ipc.IpcWriteOptions(compression=compression)
    with opener(file := io.BytesIO(), table.schema, options=options) as writer:
        writer.write(table)
    return file.getvalue()


@pytest.mark.parametrize(
    "body",
    [
        ROWS,
        {"rows": ROWS},
        "\n".join(map(json.dumps, ROWS)),
        [[1, 2.5, 3], [0, 0, 1]],
        [{"x": [1, 2.5, 3]}, {"x": [0, 0, 1]}],
        "a,b,c\n1,2.5,3\n0,0,1\n",
        "a;b;c\n1;2,5;3\n0;0;1\n",
        as_arrow(TABLE),
        as_arrow(TABLE, pa.ipc.new_file, "lz4"),
    ],
    ids=["objects", "wrapped", "lines", "arrays", "named", "csv", "european", "stream", "feather"],
)
def test_rows_come_in_any_form(server, body):
    for _ in range(2):  # The second finds its binding.
        assert server.ask(CHURN, body).json["rows"] == [{"risk": 326}, {"risk": 100}]


def test_numbers_get_a_jobs_digits_and_gaps_its_verdict(server, paths):
    rows = np.random.default_rng(0).normal(size=(5, 2))
    expected = shoal.run(paths["zipped"], rows).column("chances.3").cast("string").to_pylist()
    for _ in range(2):
        found = server.ask("/models/zipped/predict", rows.tolist()).json["rows"]
        assert [str(row["chances.3"]) for row in found] == expected
        for cell in (1, None, 1e39):
            assert server.ask(CHURN, ROWS[0] | {"a": cell}).status == (200 if cell == 1 else 400)


@pytest.mark.parametrize("compression", ["uncompressed", "zstd"])
def test_polars_files_are_read(server, compression):
    frame = pl.from_arrow(TABLE).with_columns(pl.col("c").cast(str).cast(pl.Categorical))
    frame.write_ipc(file := io.BytesIO(), compression=compression)
    assert server.ask(CHURN, file.getvalue()).json["rows"] == [{"risk": 326}, {"risk": 100}]


def test_no_rows_get_no_rows(server):
    assert server.ask(CHURN, []).json == {"rows": []}


def test_one_line_is_not_taken_for_an_empty_table(server):
    for body in ("a text", '"a text"', "a,b,c1,2,3"):
        assert "--data-binary" in server.ask("/models/embedder/predict", body).json["error"]
    assert server.ask(CHURN, "a,b,c\n").json == {"rows": []}


def test_an_object_of_columns_is_told_what_to_be(server):
    error = server.ask("/models/embedder/predict", {"text": ["a", "b"]}).json["error"]
    assert error.endswith("send several as an array of objects")


def test_a_file_may_come_in_a_form(server):
    def part(disposition, content):
        return f"--b\r\nContent-Disposition: form-data; {disposition}\r\n\r\n{content}\r\n"

    def ask(*parts):
        form = "multipart/form-data; boundary=b"
        return server.ask(CHURN, "".join([*parts, "--b--\r\n"]), content_type=form).json

    file = part('name="file"; filename="a.csv"', "a,b,c\n1,2.5,3\n")
    assert ask(file) == {"rows": [{"risk": 326}]}
    assert "'top' is not implemented" in ask(file, part('name="top"', 3))["error"]


def test_a_rerankers_query_is_known_by_its_name(server, paths):
    [score] = shoal.load(paths["reranker"])([("a", "b c")])["score"]
    for row in ({"passage": "b c", "query": "a"}, {"text": "a", "text_pair": "b c"}) * 2:
        assert server.ask("/models/reranker/predict", row).json["rows"] == [
            {"score": pytest.approx(score)}
        ]


def test_one_object_is_one_row(server):
    for body in (ROWS[0], json.dumps(ROWS[0], indent=2), json.dumps(ROWS[0]) + " " * 9000):
        assert server.ask(CHURN, body).json["rows"] == [{"risk": 326}]


def test_a_parameter_beside_the_rows_is_not_taken_for_a_cell(server):
    for body in ({"model": "embedder", "rows": ["a"]}, {"rows": ["a"] * 5000, "prefix": "b"}):
        reply = server.ask("/models/embedder/predict", body)
        assert (reply.status, "is not implemented" in reply.json["error"]) == (400, True)


def test_a_line_that_was_skipped_is_told_of(server):
    body = "Réport\x7f for May\na,b,c\n1,2.5,3\n0,0,1\n".encode()
    warnings = server.ask(CHURN, body).json["warnings"]
    assert "skipped the line" in warnings[0]
    for form in ("text/csv", ARROW):
        headers = server.ask(CHURN, body, accept=form).headers
        assert json.loads(headers["shoal-warnings"]) == warnings


def test_long_warnings_fit_in_a_header():
    [text] = _warnings_header(["é" * 5000, "short"]).values()
    assert len(text) <= 3000
    assert [each[-5:] for each in json.loads(text)] == ["éé...", "short"]


def test_one_clients_order_of_columns_is_not_anothers(server):
    for row, risk in [({"p": 1, "q": 0, "r": 0}, 1), ({"r": 0, "q": 0, "p": 1}, 100)] * 2:
        assert server.ask(CHURN, row).json["rows"] == [{"risk": risk}]


def test_the_answer_is_in_the_form_that_is_accepted(server):
    assert server.ask(CHURN, ROWS, accept="text/csv").body.split() == [b"risk", b"326", b"100"]
    assert server.ask(CHURN, ROWS, accept="application/json, text/csv").json["rows"]
    reply = server.ask(CHURN, gzip.compress(as_arrow(TABLE)), accept=ARROW, content_encoding="gzip")
    assert pa.ipc.open_stream(reply.body).read_all().to_pydict() == {"risk": [326, 100]}


def test_texts_prompts_and_maps_get_a_jobs_columns(server, paths):
    for body in (["a", "a b c d e"], "text\na\na b c d e\n") * 2:
        reply = server.ask("/models/embedder/predict", body)
        assert (reply.json["truncated"], reply.headers["shoal-truncated"]) == ([1], "1")
        np.testing.assert_allclose(reply.json["rows"][0]["embedding"], vector("a"), atol=1e-5)
    [row] = server.ask("/models/writer/predict", {"text": "a"}).json["rows"]
    assert [row["generated_text"]] == shoal.load(paths["writer"])("a")["generated_text"]
    [row] = server.ask("/models/zipped/predict", [[0, 0]]).json["rows"]
    assert row == {"chances.3": 0.5, "chances.7": 0.5}


def test_a_bad_row_is_named(server):
    for body in ([ROWS[0], {"a": 1, "b": "x", "c": 1}], "a,b,c\n1,2,3\n1,x,1\n") * 2:
        reply = server.ask(CHURN, body)
        assert reply.status == 400
        assert "of the request, column 'b', value 'x'" in reply.json["error"]


@pytest.mark.parametrize(
    "body",
    [
        *("", "7", "{", "[1", "null", '[{"a": 1}, 2]', '{"a": "\\ud800"}', b"\xff\0\1"),
        *([[1, 1]], [[1, [2], 3]], {"x": {"y": 1}}, as_arrow(TABLE)[:-40], b"ARROW1"),
    ],
    ids=range(13),
)
@pytest.mark.parametrize("model", ["churn", "embedder", "seer"])
def test_nonsense_is_the_clients_fault(server, model, body):
    reply = server.ask(f"/models/{model}/predict", body)
    assert reply.status == 400 or (model == "embedder" and reply.status == 200)


@pytest.fixture
def picture(tmp_path):
    save(tmp_path / "a.png", 1)
    return tmp_path / "a.png"


def test_an_image_comes_as_itself_in_base64_or_in_arrow(server, paths, picture):
    content = picture.read_bytes()
    [(column, [expected])] = shoal.load(paths["seer"])([content]).items()
    text = base64.b64encode(content).decode()
    table = as_arrow(pa.table({"photo": [content]}))
    for body in (content, [text], {"image": f"data:image/png;base64,{text}"}, table):
        [row] = server.ask("/models/seer/predict", body).json["rows"]
        np.testing.assert_allclose(row[column], expected, rtol=1e-5)


@pytest.mark.parametrize("model", ["seer", "whisper"])
def test_a_cell_never_names_a_file(server, picture, model):
    def ask(cell):
        bodies = [
            [cell],
            {"image": cell},
            {"audio": {"bytes": None, "path": cell}},
            f"file\n{cell}\n",
        ]
        bodies.append(as_arrow(pa.table({"image": [cell.encode()]})))
        replies = [server.ask(f"/models/{model}/predict", body) for body in bodies]
        assert {reply.status for reply in replies} == {400}
        return [reply.json["error"].count("base64") for reply in replies]

    sound = picture.with_suffix(".wav")
    sound.write_bytes(encoded(chirp(0.5)))
    assert server.ask("/models/whisper/predict", sound.read_bytes()).json["rows"][0]["language"]
    path = picture if model == "seer" else sound
    assert ask(str(path)) == ask(str(path.with_stem("absent")))
    ask(f"{server.url}/{path.name}")


def test_options_go_to_the_models_that_they_suit(paths):
    models = [paths["embedder"], f"other={paths['writer']}", paths["lookup"]]
    with hosted(*models, prefix="h ", max_new_tokens=2, min_new_tokens=2) as server:
        [found] = server.ask("/v1/embeddings", {"input": "a"}).json["data"]
        np.testing.assert_allclose(found["embedding"], vector("h a"), atol=1e-5)
        assert (
            server.ask("/v1/completions", {"prompt": "a"}).json["usage"]["completion_tokens"] == 2
        )
        assert server.ask("/models/lookup/predict", [1]).json["rows"] == [{"value": 1.5}]


def test_kept_columns_come_back(paths):
    with hosted(paths["churn"], keep="id") as server:
        for key in (7, "x", "x"):
            assert server.ask(CHURN, {"id": key, **ROWS[0]}).json["rows"] == [
                {"id": key, "risk": 326}
            ]
