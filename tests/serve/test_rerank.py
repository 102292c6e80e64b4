"""With requests in the shapes that Cohere and Jina publish."""

import shutil

import pytest
from serve.conftest import hosted
from tasks.text.models import write_config
from tasks.text.test_classify import HEAD

import shoal

DOCUMENTS = ["a b", "c", "d e f", "g " * 80]


@pytest.fixture(scope="module")
def ranked(paths):
    scores = shoal.load(paths["reranker"])([("a", text) for text in DOCUMENTS])["score"].tolist()
    return sorted(enumerate(scores), key=lambda pair: -pair[1])


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank"])
def test_the_best_documents_come_first(server, ranked, path):
    asked = {"model": "reranker", "query": "a", "documents": DOCUMENTS, "top_n": 3}
    reply = server.ask(path, asked | {"return_documents": False, "max_tokens_per_doc": 4096}).json
    found = [(each["index"], each["relevance_score"]) for each in reply["results"]]
    assert found == [(index, pytest.approx(score, abs=1e-5)) for index, score in ranked[:3]]
    assert not any("document" in each for each in reply["results"])
    assert reply["truncated"] == [3]


def test_documents_may_be_objects_and_come_back(server, ranked):
    documents = [{"text": text, "title": "t"} for text in DOCUMENTS]
    reply = server.ask("/v1/rerank", {"query": "a", "documents": documents}).json
    assert [x["document"] for x in reply["results"]] == [documents[index] for index, _ in ranked]
    assert reply["usage"]["total_tokens"] > 20
    assert server.ask("/v1/rerank", {"query": "a", "documents": []}).json["results"] == []


def test_a_cross_encoder_need_not_be_marked_as_one(paths, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(paths["reranker"], tmp_path / "plain"))
    write_config(HEAD, ["x"])
    [score] = shoal.load(".")([("a", "b")])["score"]
    with hosted(".") as server:
        reply = server.ask("/v1/rerank", {"model": "plain", "query": "a", "documents": ["b"]})
    assert reply.json["results"][0]["relevance_score"] == pytest.approx(score)


@pytest.mark.parametrize(
    "more",
    [{"top_n": 0}, {"rank_fields": ["title"]}, {"max_tokens_per_doc": 2}, {"documents": [{}]}],
    ids=min,
)
def test_errors_have_both_vendors_keys(server, more):
    reply = server.ask("/v1/rerank", {"query": "a", "documents": ["b"]} | more)
    assert (reply.status, set(reply.json)) == (400, {"message", "detail"})
    assert min(more) in reply.json["message"]
