"""Threads, forks and memory. What needs a process of its own gets one."""

import itertools
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from encoders import assert_close, encoder, on_ort, tokens

from shoal.backends.cpu.execution.chunks import CHUNKS, cuts
from shoal.base.threads import cpu_quotas
from shoal.runtime.engine import Engine

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def python(path, program):
    """Run with `session` loaded, and return what is printed."""
    start = f"""
        import os, sys, time, numpy as np, shoal
        session = shoal.InferenceSession({str(path)!r}, threads=2)
        def run(batch, length):
            ids = np.ones((batch, length), np.int64)
            return session.run(None, dict(ids=ids, mask=ids))[0]
    """
    source = textwrap.dedent(start) + textwrap.dedent(program)
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-c", source]
    return subprocess.check_output(command, text=True, timeout=120, env=environment).split()


def test_many_threads_may_run_at_once(model, session, without_ort):
    feeds = [tokens(1 + i % 9, 1 + i * 7 % 90, seed=i) for i in range(24)]
    expected = [on_ort(model, feed)[0] for feed in feeds]
    with ThreadPoolExecutor(6) as threads:
        results = list(threads.map(lambda feed: session.run(None, feed)[0], feeds * 20))
    for actual, wanted in zip(results, expected * 20, strict=True):
        assert_close(actual, wanted)


def test_results_do_not_depend_on_the_threads(model):
    feed = tokens(12, 70)
    one, *others = (Engine(model, threads=n).run(feed)[0] for n in (1, 2, 5))
    assert all(np.array_equal(one, other) for other in others)


def test_batches_come_back_in_order(model):
    engine, feeds = Engine(model, threads=2), [tokens(1, 100 - i) for i in range(30)]
    for feed, (states,) in zip(feeds, engine.run_batches(feeds), strict=True):
        np.testing.assert_array_equal(states, engine.run(feed)[0])


def test_a_forked_child_runs_while_its_parent_is_busy(path):
    program = """
        import threading
        expected, _ = run(4, 90), run(0, 3)  # The empty batch starts ONNX Runtime's threads.
        threading.Thread(target=lambda: [run(4, 90) for _ in range(3000)]).start()
        for _ in range(5):
            if (child := os.fork()) == 0:
                right = np.array_equal(run(4, 90), expected) and run(0, 3).size == 0
                del session
                os._exit(0 if right else 1)
            print(os.waitpid(child, 0)[1])
    """
    assert python(path, program) == ["0"] * 5


@linux_only
def test_idle_threads_sleep(path):
    program = """
        run(4, 90)
        others = set(os.listdir("/proc/self/task")) - {str(os.getpid())}
        def states():
            return {open(f"/proc/self/task/{n}/stat").read().split()[2] for n in others}
        while states() != {"S"}:
            time.sleep(0.01)
        print(len(others))
    """
    assert int(python(path, program)[0]) >= 1


@linux_only
@pytest.mark.long
def test_ten_thousand_shapes_compile_nothing_and_grow_no_memory(path):
    onnx.save(encoder(width=4, heads=1, layers=1), path)
    program = """
        import shoal.backends.cpu.loading.objects as objects
        objects.link = None
        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        shapes = [(batch, length) for batch in range(100, 0, -1) for length in range(100, 0, -1)]
        for shape in shapes[:300]:
            run(*shape)
        before = resident()
        for shape in shapes:
            run(*shape)
        print(resident() - before)
    """
    assert int(python(path, program)[0]) < 3_000_000


def test_a_warm_start_imports_neither_onnx_nor_ort(path):
    program = "run(1, 4); print(*{'onnx', 'onnxruntime', 'pyarrow'} & set(sys.modules), 'end')"
    python(path, program)
    assert python(path, program) == ["end"]


@linux_only
def test_threads_follow_the_cpu_set(path):
    program = """
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(shoal.base.threads.available_threads())
    """
    assert python(path, program) == ["1"]


@pytest.mark.parametrize(
    ("membership", "files", "quotas"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "150000 100000"}, [1.5]),
        ("0::/", {"cpu.max": "50000 100000"}, [0.5]),
        (
            "3:cpu,cpuacct:/hidden",
            {"cpu,cpuacct/cpu.cfs_quota_us": "3", "cpu,cpuacct/cpu.cfs_period_us": "1"},
            [3],
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "1"}, []),
    ],
)
def test_quotas_are_read_from_both_kinds_of_control_group(tmp_path, membership, files, quotas):
    for name, content in (files | {"cgroup": membership}).items():
        Path(tmp_path, name).parent.mkdir(parents=True, exist_ok=True)
        Path(tmp_path, name).write_text(content + "\n")
    assert list(cpu_quotas(tmp_path / "cgroup", tmp_path)) == quotas


def test_interrupts_leave_the_pool_usable(path):
    program = """
        import signal
        expected, interrupts = run(8, 100), 0
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        while interrupts < 300:
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-5 * (1 + interrupts % 50))
                while True:
                    run(2, 30)
            except KeyboardInterrupt:
                interrupts += 1
        session.tune([dict(ids=np.ones((1, 9), int), mask=np.ones((1, 9), int))], budget=0.5)
        print(np.allclose(run(8, 100), expected, atol=1e-5))
    """
    assert python(path, program) == ["True"]


def test_chunks_cover_the_batch_and_the_first_is_the_longest(model):
    (region,) = Engine(model).plan.regions
    sizes = itertools.product(CHUNKS, range(1, 130, 3), (1, 30, 128), (1, 2, 3, 8))
    found = [
        (batch, cuts(region, chunk, {"batch": batch, "length": n}, threads))
        for chunk, batch, n, threads in sizes
    ]
    assert sum(bool(edges) for _, edges in found) > 100
    for batch, edges in (each for each in found if each[1]):
        lengths = np.diff(edges)
        assert (edges[0], edges[-1], lengths[0]) == (0, batch, lengths.max())
        assert lengths.min() > 0
