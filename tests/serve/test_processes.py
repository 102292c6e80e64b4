"""The command itself: signals, its log, and workers that die."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from serve.clients import answer_on, command, until

LONG = {"prompt": "a", "min_tokens": 1500, "max_tokens": 1500, "temperature": 1, "seed": 1}
# Has a worker die of a request, as it might of a fault in a native library.
CRASHING = """
import os
from shoal.cluster.messages import Message

def from_frames(frames, read=Message.from_frames):
    message = read(frames)
    if message.kind == "call" and b"poison" in message.bodies[0]:
        os._exit(9)
    return message

Message.from_frames = from_frames
"""


def text_of(stream):
    *events, done = [each.removeprefix(b"data: ") for each in stream.split(b"\n\n") if each]
    assert done == b"[DONE]"
    return "".join(json.loads(each)["choices"][0]["text"] for each in events)


def test_sigterm_finishes_what_was_accepted_and_the_log_has_none_of_it(paths):
    with command(paths["writer"], paths["churn"], "--threads", 1) as server:
        assert server.ask("/health").status == 200
        assert server.ask("/models/churn/predict?secret", {"secret": "secret"}).status == 400
        assert server.ask("/models/churn/predict", {"secret": 1, "b": 2, "c": 3}).status == 200
        with closing(server.raw(b"GET / HTTP/1.1\r\nX: " + b"secret" * 20_000)) as link:
            assert link.recv(12) == b"HTTP/1.1 400"
        with closing(server.send("/v1/completions", LONG | {"stream": True})) as connection:
            reply = connection.getresponse()
            server.process.send_signal(signal.SIGTERM)
            assert len(text_of(reply.read())) > 1400
        assert server.process.wait() == 0
        assert server.process.stderr.read() == ""


@pytest.mark.parametrize("more", [[], ["--workers", "1"]])
def test_a_model_that_cannot_load_ends_it(more):
    line = [sys.executable, "-m", "shoal", "serve", "absent.onnx", "--port", "0", *more]
    done = subprocess.run(line, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1
    assert "error: model 'absent.onnx' does not exist\n\nhint: " in done.stderr


@pytest.fixture(scope="module")
def pooled(paths, tmp_path_factory):
    folder = tmp_path_factory.mktemp("crashing")
    (folder / "sitecustomize.py").write_text(CRASHING)
    path = os.pathsep.join([str(folder), *filter(None, [os.environ.get("PYTHONPATH")])])
    models = paths["writer"], paths["lookup"]
    with command(*models, "--workers", 2, env=os.environ | {"PYTHONPATH": path}) as server:
        yield server


@pytest.mark.skipif(sys.platform != "linux", reason="finds the workers in /proc")
@pytest.mark.long
def test_a_stream_goes_on_when_every_worker_is_killed(pooled):
    whole = pooled.ask("/v1/completions", LONG).json["choices"][0]["text"]
    lists = Path(f"/proc/{pooled.process.pid}/task").glob("*/children")
    workers = [int(pid) for each in lists for pid in each.read_text().split()]
    assert len(workers) == 2
    with closing(pooled.send("/v1/completions", LONG | {"stream": True})) as connection:
        reply = connection.getresponse()
        start = reply.read(2000)
        for pid in workers:
            os.kill(pid, signal.SIGKILL)
        other = pooled.send("/models/lookup/predict", [2])
        assert text_of(start + reply.read()) == whole
    assert answer_on(other).json["rows"] == [{"value": 2.5}]
    until(lambda: pooled.metric("shoal_lost_workers_total") >= 2)


def test_a_request_that_crashes_workers_is_refused_alone(pooled):
    bodies = [[1]] * 4 + [["poison"]] + [[1], [9]] * 2
    with ThreadPoolExecutor(len(bodies)) as threads:
        answers = list(threads.map(lambda x: pooled.ask("/models/lookup/predict", x), bodies))
    assert [answer.status for answer in answers] == [200] * 4 + [422] + [200, 400] * 2
    assert pooled.metric("shoal_batch_size_count", model="lookup")
