"""BERT split over two one-thread shards, against the whole of it in one one-thread process.

The three processes stay loaded and are timed in turns. Memory is that of a process's life: each
loads once with an empty cache, and then again from the cache that it has filled.
"""

import argparse
import multiprocessing
import re
import secrets
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.common import BUILD, Gain, heading, milliseconds, on_ort, require_close

MODEL = BUILD / "models" / "bert.onnx"
TOKENS, ROUNDS, CALLS = 128, 9, 3


def feed() -> dict:
    import numpy as np

    ids = np.random.default_rng(0).integers(1000, 30000, (1, TOKENS))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 976.5625


def serve(pipe, cache: str, secret: str, role: str) -> None:
    """The role is "whole", "founder" or the founder's address."""
    import shoal
    import shoal.session.inference
    import shoal.sharding.engine

    members = None
    if role == "founder":
        members = shoal.group.create(secret=secret)
        pipe.send(members.address)
        members.update(min_size=2)
    elif role != "whole":
        members = shoal.group.join(role, secret=secret)
    before, start = megabytes("VmRSS"), time.perf_counter()
    session = shoal.InferenceSession(MODEL, threads=1, cache_dir=cache, group=members)
    seconds, sample = time.perf_counter() - start, feed()
    outputs = session.run(None, sample)
    pipe.send(
        (seconds, megabytes("VmRSS") - before, megabytes("VmHWM"), session.explain(), outputs)
    )
    while order := pipe.recv():
        if order == "time":
            session.run(None, sample)  # The shards are then in step.
            start = time.perf_counter()
            for _ in range(CALLS):
                session.run(None, sample)
            pipe.send((time.perf_counter() - start) / CALLS)
        else:
            session.tune([sample], budget=order)
            pipe.send(session.run(None, sample))


@contextmanager
def started(cache: str, *, split: bool):
    context, secret = multiprocessing.get_context("spawn"), secrets.token_hex()
    pipes, processes = [], []

    def start(role: str) -> None:
        ours, theirs = context.Pipe()
        processes.append(context.Process(target=serve, args=(theirs, cache, secret, role)))
        processes[-1].start()
        theirs.close()
        pipes.append(ours)

    try:
        start("founder" if split else "whole")
        if split:
            start(pipes[0].recv())
        yield pipes
    finally:
        for process in processes:
            process.kill()
            process.join()


def ask(pipes: list, order: object) -> list:
    for pipe in pipes:
        pipe.send(order)
    return [pipe.recv() for pipe in pipes]


def report_loading(name: str, pipes: list) -> list:
    reports = [pipe.recv() for pipe in pipes]
    seconds, held, peak = (max(report[i] for report in reports) for i in range(3))
    print(f"{name:34}{seconds:8.1f} s{held:8.0f} MB more{peak:8.0f} MB at peak")
    return reports


def compare(name: str, whole: list, shards: list) -> None:
    rounds = [[max(ask(pipes, "time")) for pipes in (whole, shards)] for _ in range(ROUNDS)]
    one, two = zip(*rounds, strict=True)
    print(f"{name:10}one process, two shards: {milliseconds(one, two)} ms, {Gain.over(two, one)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=float, default=20, help="seconds of tuning for each side")
    budget = parser.parse_args().budget
    heading(f"bert-base-uncased, 1 × {TOKENS}, on one thread or two shards of one")
    sides = {"one process": False, "each shard": True}
    with tempfile.TemporaryDirectory() as cache, ExitStack() as stack:
        for name, split in sides.items():
            with started(cache, split=split) as pipes:
                report_loading(f"{name}, empty cache", pipes)
        loaded, reports = [], []
        for name, split in sides.items():
            loaded.append(stack.enter_context(started(cache, split=split)))
            reports.append(report_loading(f"{name}, from the cache", loaded[-1]))
        counts = (re.search(r"holds (\S+) of the (\S+) ", x[3]).groups() for x in reports[1])
        weights = max(
            int(own.replace(",", "")) / int(all_.replace(",", "")) for own, all_ in counts
        )
        memory = max(report[1] for report in reports[1]) / reports[0][0][1]
        print(f"a shard holds {weights:.1%} of the weights, in {memory:.1%} of the added memory")
        compare("untuned", *loaded)
        results = [report[4] for report in reports[1]]
        if budget:
            results += [ask(pipes, budget) for pipes in loaded][1]
            compare("tuned", *loaded)
    expected = on_ort(MODEL, feed())()
    pairs = (pair for outputs in results for pair in zip(outputs, expected, strict=True))
    print(f"largest error against ONNX Runtime: {max(require_close(*x) for x in pairs):.1e}")


if __name__ == "__main__":
    main()
