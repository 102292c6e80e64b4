"""Callers that share a task, which here decodes: it counts each row down, a step at a time."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from cli.tiny import token_vectors, write_identity
from job.workers.models import eventually
from onnx import TensorProto

import shoal
from shoal.batching import windows
from shoal.job import Job
from shoal.job.setup import open_data, set_up
from shoal.pipeline.live_queue import LiveQueue
from shoal.pipeline.turns import Turns
from shoal.runtime.engine import Engine
from shoal.tasks.limits import FeedLimits
from shoal.tasks.tables.task import TableTask
from shoal.tasks.task import Answer, Draft


@pytest.fixture
def seen(folder, monkeypatch):
    """The rows in each step. There is room for two."""
    seen = []

    def run(task, take, outputs):
        left = {}
        while True:
            while len(left) < 2 and (batch := take()):
                left[batch] = int(batch.feed["x"][0])
            if not (left := {batch: n for batch, n in left.items() if not batch.is_withdrawn}):
                return
            seen.append([int(batch.feed["x"][0]) for batch in left])
            for batch in list(left):
                left[batch] -= 1
                yield [Draft(batch, left[batch])]
                if not left[batch]:
                    del left[batch]
                    yield Answer(batch, [-batch.feed["x"]])

    write_identity(folder / "count.onnx", TensorProto.INT64, ["n"])
    monkeypatch.setattr(TableTask, "run", run)
    monkeypatch.setattr(TableTask, "_feed_limits", lambda task, results: FeedLimits(1))
    return seen


@pytest.fixture
def follow(seen):
    job = Job("count.onnx", {"x": [1]}, None)
    setup = set_up(job, open_data(job, print), print)
    queue = LiveQueue(setup, Turns(is_needed=False))

    def follow(*counts):
        source = open_data(replace(job, data={"x": counts}), print)
        return queue.follow(replace(setup, source=source).windows)

    return follow


def told(items):
    return [x.value if isinstance(x, Draft) else x.finished().columns[0].tolist() for x in items]


def test_a_job_refills_a_finished_rows_place_at_once(seen):
    assert shoal.run("count.onnx", {"x": [4, 1, 2]})["y"].to_pylist() == [-4, -1, -2]
    assert seen == [[4, 1], [4, 2], [4, 2], [4]]


def test_a_call_joins_one_that_is_under_way_and_each_gets_its_own_drafts(follow, seen):
    long = follow(4)
    assert next(long).value == 3
    assert told(follow(2)) == [1, 0, [-2]]
    assert told(long) == [2, 1, 0, [-4]]
    assert seen == [[4], [4, 2], [4, 2], [4]]


def test_a_caller_who_leaves_costs_no_more_work(follow, seen):
    gone, staying = follow(1000, 999, 998), follow(2)
    next(gone)
    next(staying)
    gone.close()
    steps = len(seen)
    assert told(staying) == [0, [-2]]
    assert seen[steps:] == [[2]]


def test_a_call_goes_on_if_another_was_interrupted_while_reading_its_rows(follow, monkeypatch):
    with_parts, interruptions = windows.with_parts, [KeyboardInterrupt()]

    def interrupted(window, limits):
        if window.first == 5 and interruptions:
            raise interruptions.pop()
        return with_parts(window, limits)

    def row_by_row(prepared, *_):
        return [(row, row + 1) for row in range(prepared.rows)]

    monkeypatch.setattr(windows, "with_parts", interrupted)
    monkeypatch.setattr(windows, "_extents", row_by_row)
    bystander = follow(1, 2, 3, 4, 5, 6)
    next(bystander)
    with pytest.raises(KeyboardInterrupt):
        told(follow(50))
    answers = [each for each in told(bystander) if isinstance(each, list)]
    assert answers == [[-1], [-2], [-3], [-4], [-5], [-6]]


@pytest.mark.parametrize("interrupts", [False, True])
def test_calls_that_wait_share_a_feed_whatever_befalls_the_leader(folder, monkeypatch, interrupts):
    embed, texts = shoal.load("model.onnx", pool="mean"), ["a", "b c", "d", "e f g"]
    [binding], shapes, original = embed._bindings.values(), [], Engine.run_batches
    has_started = threading.Event()

    def run_batches(engine, feeds, outputs):
        for feed in feeds:
            shapes.append(feed["input_ids"].shape)
            if not has_started.is_set():
                has_started.set()
                eventually(lambda: len(binding.queue._calls) == len(texts[1:]))
                if interrupts:
                    raise KeyboardInterrupt
            yield from original(engine, [feed], outputs)

    monkeypatch.setattr(Engine, "run_batches", run_batches)
    with ThreadPoolExecutor(len(texts)) as pool:
        first = pool.submit(embed, texts[0])
        has_started.wait()
        for text, found in zip(texts[1:], pool.map(embed, texts[1:]), strict=True):
            np.testing.assert_allclose(found["embedding"], [token_vectors(text).mean(0)], 1e-4)
    assert isinstance(first.exception(), KeyboardInterrupt) == interrupts
    assert shapes == [(1, 3), (3, 5)]
