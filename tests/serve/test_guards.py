"""Who may ask, and for how much."""

import gzip
import json
from contextlib import closing

import pyarrow as pa
import pytest
from serve.conftest import hosted
from serve.test_predict import CHURN, ROWS, as_arrow

from shoal.cli import invoke
from shoal.serve.exchange import Refused
from shoal.serve.http.access import AccessControl
from shoal.serve.protocols.parsing import check_json
from shoal.serve.settings import named_models


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "localhost:1"}, 200),
        ({"host": "[::1]:1", "origin": "http://[::1]:1"}, 200),
        ({"host": "pages.example"}, 403),
        ({"host": "127.0.0.1.example", "origin": "http://127.0.0.1.example"}, 403),
        ({"origin": "https://pages.example"}, 403),
        ({"origin": "http://127.0.0.1:1"}, 403),
        ({"origin": "null"}, 403),
    ],
    ids=str,
)
def test_another_page_cannot_use_a_server_on_loopback(server, headers, status):
    assert server.ask(CHURN, ROWS, **headers).status == status
    assert server.ask("/models", **headers).status == status


def test_without_a_key_a_host_of_the_application_cannot_open_it_to_others():
    with pytest.raises(Refused, match="only this machine"):
        AccessControl(None, (), is_local=True).check_sender({"host": "localhost"}, "192.0.2.1")
    AccessControl(None, ["ml.example"], is_local=True).check_sender(
        {"host": "ml.example:80"}, "::1"
    )


def test_a_key_guards_all_but_health_and_the_page(paths, monkeypatch):
    monkeypatch.setenv("SHOAL_API_KEY", "sesame")
    with hosted(paths["churn"]) as server:
        for path in ("/models", "/v1/models", "/v2/models/churn", "/metrics"):
            assert server.ask(path).status == 401
        assert [server.ask(path).status for path in ("/", "/health", "/v2/health/live")] == [
            200
        ] * 3
        for wrong in ("", "Bearer sesam", "Bearer sésame", "Basic sesame"):
            assert server.ask(CHURN, ROWS, authorization=wrong).status == 401
        assert server.ask("/v1/embeddings", {}).json["error"]["code"] == "invalid_api_key"
        assert server.ask(CHURN, ROWS, authorization="Bearer sesame").status == 200
        assert server.ask(CHURN, ROWS, x_api_key="sesame").status == 200


@pytest.mark.parametrize("host", ["0.0.0.0", "::", ""])
@pytest.mark.parametrize("key", [[], ["--api-key", ""]])
def test_another_address_needs_a_key(host, key, monkeypatch, capsys):
    monkeypatch.delenv("SHOAL_API_KEY", raising=False)
    monkeypatch.setattr("shoal.serve.http.listening.listen", lambda *_: pytest.fail("it listened"))
    assert invoke(["serve", "model.onnx", "--host", host, *key]) == 2
    assert "--no-auth" in capsys.readouterr().err


def test_models_are_named_after_their_repository_folder_or_stem(tmp_path):
    entries = ["hf://a/b@v1/onnx/model.onnx", f"{tmp_path}/", "x/churn.v2.onnx", "c=hf://a/b"]
    assert [name for name, _ in named_models(entries)] == ["b", tmp_path.name, "churn.v2", "c"]
    with pytest.raises(ValueError, match="two models"):
        named_models(["a/model.onnx", "b/model.onnx"])


def test_a_large_body_is_refused_before_it_comes(server):
    head = f"POST {CHURN} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 3000000\r\n\r\n"
    with closing(server.raw(head.encode())) as link:
        assert link.recv(12) == b"HTTP/1.1 413"
    assert server.ask(CHURN, iter([b" " * (1 << 20)] * 3)).status == 413


def test_a_body_cannot_expand_past_the_limit(server):
    assert server.ask(CHURN, gzip.compress(b" " * (9 << 20)), content_encoding="gzip").status == 413
    assert server.ask(CHURN, gzip.compress(b"a,b,c\n1,2,3\n")).status == 415
    repeated = pa.DictionaryArray.from_arrays([0] * 400, ["a" * 100_000])
    for body in (
        as_arrow(pa.table({"text": ["a" * (9 << 20)]}), compression="zstd"),
        as_arrow(pa.table({"text": repeated})),
        as_arrow(pa.table({"text": pa.Array.from_buffers(pa.null(), 1 << 30, [None])})),
    ):
        assert len(body) < 200_000
        assert server.ask("/models/embedder/predict", body).status == 413


def test_rows_and_texts_are_limited(server):
    tensor = {"name": "id", "shape": [501], "datatype": "INT64", "data": [0] * 501}
    for path, body in (
        (CHURN, [[1, 2, 3]] * 501),
        (CHURN, "a,b,c\n" + "1,2,3\n" * 501),
        ("/v2/models/lookup/infer", {"inputs": [tensor]}),
        ("/v1/embeddings", {"input": ["a"] * 501}),
        ("/v1/embeddings", {"input": "a " * 600_000}),
        ("/v1/rerank", {"query": "a " * 100_000, "documents": ["a"] * 400}),
        ("/v1/completions", {"model": "writer", "prompt": "a " * 600_000}),
    ):
        assert server.ask(path, body).status == 413


@pytest.mark.parametrize("path", [CHURN, "/v1/embeddings", "/v2/models/churn/infer"])
def test_nesting_is_limited(server, path):
    reply = server.ask(path, '{"input": ' + "[" * 100_000 + "]" * 100_000 + "}")
    assert (reply.status, b"nesting" in reply.body) == (400, True)


def test_a_parameter_in_the_address_is_not_ignored(server):
    reply = server.ask("/v1/embeddings?dimensions=2", {"input": "a"})
    assert (reply.status, reply.json["error"]["param"]) == (400, "dimensions")
    assert server.ask("/v1/embeddings?api-version=1", {"input": "a"}).status == 200
    assert server.ask("/health?probe=1").status == 200


def test_only_marks_outside_strings_count():
    check_json(json.dumps(['\\"[' * 100, "\\", "{," * (1 << 22)]).encode())
    with pytest.raises(Refused, match="values"):
        check_json(b"[" + b"1," * (1 << 22) + b"1]")


def test_a_fault_of_the_servers_is_logged_without_the_request(server, monkeypatch, caplog):
    def fail(feeds, outputs):
        raise KeyError(str(next(iter(feeds))))

    monkeypatch.setattr(server.models["lookup"].engine, "run_batches", fail)
    assert server.ask("/models/lookup/predict", [8675309]).status == 500
    assert "KeyError" in caplog.text
    assert "8675309" not in caplog.text


def test_a_malformed_form_is_not_logged(server, caplog):
    form = "multipart/form-data; boundary=b"
    reply = server.ask("/v1/audio/transcriptions", b"--b\r\nA\0: x\r\n\r\n", content_type=form)
    assert (reply.status, caplog.text) == (400, "")


def test_json_with_a_nan_is_held_to_the_same_rules(server):
    tensor = {"name": "x", "shape": [1, 3], "datatype": "FP32", "data": [1, 2, float("nan")]}
    # These characters have a quote and NaN among their bytes.
    nested = ('["\u2200\u614eN",' + "[" * 3000).encode("utf-16-le")
    for body in ({"inputs": [tensor], "id": "\ud800"}, nested):
        assert server.ask("/v2/models/churn/infer", body).status == 400
