"""Real children on this machine."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from shoal.cluster.messages import Message, error_in
from shoal.cluster.pool import ChildPool
from shoal.cluster.process import Process
from shoal.errors import PromptTooLongError, ShoalError

LARGE = {"numpy", "pyarrow", "onnx", "onnxruntime", "ray"}


@pytest.fixture
def pool():
    with closing(ChildPool()) as pool:
        yield pool


@pytest.fixture(autouse=True)
def services_on_the_path(monkeypatch):
    """Only on the parent's, as a notebook's or a zipped program's libraries are."""
    monkeypatch.syspath_prepend(Path(__file__).parent)


def start(entry_point="services:Echo"):
    return Process(entry_point)


def answer(pool, child, message):
    pool.send(child, [message])
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        for _, each in pool.events(1):
            if each.kind != "alive":
                return each
    raise TimeoutError


def test_a_service_runs_in_the_main_thread_of_a_lean_process(pool):
    bodies = [b"", os.urandom(1 << 20)]
    echo = answer(pool, pool.add(start()), Message("say", bodies))
    assert echo.bodies == bodies
    assert echo["is_main"] and LARGE.isdisjoint(echo["modules"])


def test_a_workers_settings_come_before_any_large_library_on_ray_too():
    program = "import sys, shoal.cluster.actor; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert LARGE.isdisjoint(modules)


def test_a_child_outlives_the_thread_that_started_it(pool):
    with ThreadPoolExecutor(1) as thread:
        child = pool.add(thread.submit(start).result())
        answer(pool, child, Message("say"))
    assert answer(pool, child, Message("say")).kind == "echo"


def test_a_service_that_fails_says_why(pool):
    crash = answer(pool, pool.add(start()), Message("fail"))
    assert (crash.kind, crash["cause"]) == ("crashed", "failed with ValueError: as asked")


def test_a_child_that_cannot_start_leaves_its_last_words(pool):
    crash = answer(pool, pool.add(start("absent:service")), Message("say"))
    assert "No module named 'absent'" in crash["cause"]


@pytest.mark.parametrize(
    ("name", "kind"), [("PromptTooLongError", PromptTooLongError), ("lacks_memory", ShoalError)]
)
def test_a_childs_error_keeps_its_kind_if_that_is_one_of_ours(name, kind):
    error = error_in(Message("failed", error=[name, "cause", "remedy"]))
    assert (type(error), error.message, error.hint) == (kind, "cause", "remedy")
