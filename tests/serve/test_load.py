"""Many clients at once. A gate holds a model up, so that no test depends on time."""

import threading
from contextlib import closing

import numpy as np
import pytest
from serve.clients import answer_on, until
from serve.conftest import Gate, hosted
from serve.models import vector

LOOKUP = "/models/lookup/predict"


def behind(server, gate, model, path, first, bodies):
    """The answers to requests that all come while the `first` runs, and the rows of each feed."""
    assert server.ask(path, first).status == 200
    held = gate(model)
    connections = [server.send(path, first)]
    held.reached.wait()
    connections += [server.send(path, body) for body in bodies]
    server.wait_for_queue(model, len(connections))
    held.opened.set()
    return list(map(answer_on, connections))[1:], held.rows[1:]


def tensor(rows):
    return {"inputs": [{"name": "x", "shape": np.shape(rows), "datatype": "FP32", "data": rows}]}


def test_texts_of_several_lengths_share_a_feed(server, gate):
    texts = ["a b c", "b c", "a b c d e", "d e f", "a"]
    before = server.metric("shoal_batch_size_sum", model="embedder")
    bodies = [{"input": text} for text in texts]
    answers, rows = behind(server, gate, "embedder", "/v1/embeddings", {"input": "h"}, bodies)
    assert rows == [4, 1]  # The text that is cut goes another way.
    assert server.metric("shoal_batch_size_sum", model="embedder") == before + 7
    for text, answer in zip(texts, answers, strict=True):
        np.testing.assert_allclose(answer.json["data"][0]["embedding"], vector(text), atol=1e-5)
    assert [answer.json.get("truncated") for answer in answers] == [None, None, [0], None, None]
    assert [answer.json["usage"]["total_tokens"] for answer in answers] == [5, 4, 6, 5, 3]


def test_texts_of_like_lengths_run_side_by_side(paths, monkeypatch):
    texts, shapes, both = ["a", "a b c", "b", "d e f", "c", "b c d"], [], threading.Barrier(2)
    monkeypatch.setattr("shoal.serve.models.lanes._QUICK_SECONDS", 0)
    with hosted(paths["embedder"], threads=2) as server:
        engine = server.models["embedder"].engine
        run_beside, held = engine.run_beside, Gate(engine.run_batches)

        def meet(feed, outputs):
            shapes.append(feed["input_ids"].shape)
            both.wait(120)
            return run_beside(feed, outputs)

        monkeypatch.setattr(engine, "run_batches", held)
        monkeypatch.setattr(engine, "run_beside", meet)
        first = server.send("/v1/embeddings", {"input": "h"})
        held.reached.wait()
        connections = []
        for text in texts:
            connections.append(server.send("/v1/embeddings", {"input": text}))
            server.wait_for_queue("embedder", 1 + len(connections))
        held.opened.set()
        _, *found = (answer_on(x).json["data"][0]["embedding"] for x in [first, *connections])
    np.testing.assert_allclose(found, list(map(vector, texts)), atol=1e-5)
    assert sorted(shapes) == [(3, 3), (3, 5)]


def test_a_padded_feed_that_is_divided_is_pooled_without_its_padding(server, monkeypatch):
    """As after a slow feed. The second half is narrower than the whole was, and still padded."""
    texts = ["a b c d", "b c d e", "c d e", "d e"]
    monkeypatch.setattr(server.models["embedder"].usual.express._batcher._timer, "most_work", 12)
    found = server.ask("/v1/embeddings", {"input": texts}).json["data"]
    np.testing.assert_allclose([x["embedding"] for x in found], [*map(vector, texts)], atol=1e-5)


def test_a_bad_row_fails_only_its_own_request(server, gate):
    answers, rows = behind(server, gate, "lookup", LOOKUP, [0], [[1], [2, 9], [0, 2], [0.5]])
    assert [answer.status for answer in answers] == [200, 400, 200, 400]
    assert answers[1].json["error"].startswith("row 2 of the request")
    assert answers[2].json["rows"] == [{"value": 0.5}, {"value": 2.5}]
    assert rows[0] == 5


def test_tensors_share_a_feed_only_where_rows_are_independent(server, gate):
    bodies = [tensor([[1, 0, 0]]), tensor([[0, 1, 0], [0, 0, 1]])]
    answers, rows = behind(server, gate, "churn", "/v2/models/churn/infer", bodies[0], bodies)
    assert ([x.json["outputs"][0]["data"] for x in answers], rows) == ([[1], [10, 100]], [3])
    bodies = [tensor([[1, 2], [3, 2]]), tensor([[9, 9]])]
    answers, rows = behind(server, gate, "centred", "/v2/models/centred/infer", bodies[0], bodies)
    assert [x.json["outputs"][0]["data"] for x in answers] == [[-1, 0, 1, 0], [0, 0]]
    answers, rows = behind(
        server, gate, "centred", "/models/centred/predict", [[1, 1]], [[[5, 6]]] * 2
    )
    assert ([x.json["rows"] for x in answers], rows) == ([[{"y": [0, 0]}]] * 2, [1])


def test_a_full_queue_refuses_at_once_and_other_models_go_on(server, gate):
    held = gate("lookup")
    connections = [server.send(LOOKUP, [1]) for _ in range(12)]
    server.wait_for_queue("lookup", 12)
    refused = server.ask(LOOKUP, [1])
    assert (refused.status, refused.headers["retry-after"]) == (429, "1")
    assert server.metric("shoal_errors_total", model="lookup", status="429") == 1
    assert server.ask("/v1/embeddings", {"input": "a"}).status == 200
    held.opened.set()
    assert {answer_on(each).status for each in connections} == {200}


def many_rows(server):
    """Each is a feed of its own, since the model mixes rows."""
    return server.send("/models/centred/predict", [[row, 0] for row in range(500)])


def test_a_large_request_does_not_starve_a_small_one(server, gate):
    assert server.ask("/models/centred/predict", [[0, 1]]).status == 200
    held = gate("centred")
    steps = threading.Semaphore(0)
    held.opened.wait = lambda _: steps.acquire()
    large = many_rows(server)
    held.reached.wait()
    small = server.send("/models/centred/predict", [[0, 1]], accept="text/csv")
    bound = server.models["centred"]._by_form.values()
    until(lambda: sum(len(x.queue._calls) for x in {each.binding for each in bound}) == 2)
    steps.release(10)
    assert answer_on(small).status == 200
    steps.release(1000)
    assert len(answer_on(large).json["rows"]) == 500


def test_a_few_texts_do_not_wait_for_the_feeds_of_many(server, gate, monkeypatch):
    engine = server.models["embedder"].engine
    run_batches, held = engine.run_batches, gate("embedder")
    large = server.send("/v1/embeddings", {"input": ["a", "b c"] * 100})
    held.reached.wait()
    monkeypatch.setattr(engine, "run_batches", run_batches)
    for texts in (["a"], ["a", "b c"]):
        assert server.ask("/v1/embeddings", {"input": texts}).status == 200
    held.opened.set()
    assert answer_on(large).status == 200


def test_under_a_tolerance_a_large_request_gives_up_its_turn(paths, monkeypatch):
    with hosted(paths["centred"], tolerance=0.01) as server:
        model, steps = server.models["centred"], threading.Semaphore(0)
        held = Gate(model.engine.run_batches)
        held.opened.wait = lambda _: steps.acquire(timeout=120)
        monkeypatch.setattr(model.engine, "run_batches", held)
        large = many_rows(server)
        held.reached.wait()
        small = server.send("/v2/models/centred/infer", tensor([[0, 1]]))
        until(lambda: model._turn.is_awaited)
        steps.release(2)
        assert answer_on(small).status == 200
        steps.release(1000)
        assert len(answer_on(large).json["rows"]) == 500


def test_the_rows_of_a_client_that_left_are_not_run(server, gate):
    held = gate("centred")
    with closing(many_rows(server)):
        held.reached.wait()
    server.wait_for_queue("centred", 0)
    held.opened.set()
    until(lambda: not server.models["centred"].lanes._on_threads)
    assert len(held.rows) < 5


@pytest.mark.parametrize("stream", [True, False])
def test_generation_stops_when_its_client_leaves(server, monkeypatch, stream):
    steps, reached, opened = [], threading.Event(), threading.Event()

    def watch(rows):
        steps.append(rows)
        reached.set()
        opened.wait(120)

    model = server.models["writer"]
    monkeypatch.setattr(model.usual.queue, "watch", watch)
    asked = {"model": "writer", "prompt": "a", "min_tokens": 4000, "max_tokens": 4000}
    with closing(server.send("/v1/completions", asked | {"stream": stream})):
        reached.wait()
    server.wait_for_queue("writer", 0)
    opened.set()
    until(lambda: not model.lanes._on_threads)
    assert len(steps) < 5


def test_slow_clients_take_no_place_and_are_given_up(server, monkeypatch):
    head = f"POST {LOOKUP} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n[".encode()
    links = [server.raw(head) for _ in range(20)]
    assert server.ask(LOOKUP, [1]).status == 200
    for link in links:
        link.close()
    monkeypatch.setattr("shoal.serve.http.conversation.PATIENCE_SECONDS", 0.01)
    with closing(server.raw(head)) as link:
        assert link.recv(12) == b"HTTP/1.1 408"


def test_metrics_count_requests_time_and_tokens(server):
    names = ("requests_total", "request_duration_seconds_count", "tokens_total")
    before = [server.metric(f"shoal_{name}", model="reciter") for name in names]
    server.ask("/v1/completions", {"model": "reciter", "prompt": ">", "max_tokens": 3})
    after = [server.metric(f"shoal_{name}", model="reciter") for name in names]
    assert np.subtract(after, before).tolist() == [1, 1, 4]
