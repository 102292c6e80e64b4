"""Float32 all-reduce between two processes beside MPICH and Gloo, then pauses and memory.

Run it with a Python that has shoal's dependencies, mpich, mpi4py and torch. Both sides of a
comparison run in the same two processes, in alternating rounds, on the same arrays.
"""

import multiprocessing
import os
import resource
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.common import Gain, heading
from shoal import group

SECRET = os.environ.setdefault("SHOAL_BENCHMARK_SECRET", os.urandom(16).hex())
LOCAL = {"UCX_NET_DEVICES": "lo", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
SIZES = {"8 B": 8, "1 KiB": 1 << 10, "64 KiB": 64 << 10, "512 KiB": 512 << 10}
SIZES |= {"4 MiB": 4 << 20, "64 MiB": 64 << 20}
ROUNDS, ROUND_SECONDS = 9, 0.05
TIMEOUT = 2.0


def seconds_per_call(g, call, calls):
    """The slowest member's mean."""
    call()
    g.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return float(g.all_reduce((time.perf_counter() - start) / calls, "max"))


def race(g, *contenders):
    """Each contender's microseconds in each round."""
    calls = [max(3, int(ROUND_SECONDS / seconds_per_call(g, call, 5))) for call in contenders]
    rounds = [
        [seconds_per_call(g, *pair) for pair in zip(contenders, calls, strict=True)]
        for _ in range(ROUNDS)
    ]
    return np.transpose(rounds) * 1e6


def pair(folder):
    """One of the two processes that `mpiexec` starts."""
    import torch
    import torch.distributed as gloo
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    torch.set_num_threads(1)
    gloo.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=world.rank)

    def mpich(x, out):
        return lambda: world.Allreduce(x, out)

    def gloo_in_place(x, out):
        # Gloo is spared the copy that would keep its input. Zeros stay zeros however often summed.
        tensor = torch.zeros(x.size)
        return lambda: gloo.all_reduce(tensor)

    for transport, title, peer in (("auto", "MPICH", mpich), ("tcp", "Gloo", gloo_in_place)):
        if world.rank == 0:
            g = group.create(secret=SECRET, transport=transport)
            world.bcast(g.address)
            g.update(min_size=2)
            print(f"{'Shared memory' if transport == 'auto' else 'TCP':14}{'shoal':>10}{title:>10}")
        else:
            g = group.join(world.bcast(None), secret=SECRET, transport=transport)
        for name, size in SIZES.items():
            parts = np.random.default_rng(0).random((2, size // 4), np.float32)
            x, out = parts[g.rank].copy(), np.empty(size // 4, np.float32)
            ours, theirs = race(
                g, lambda g=g, x=x, out=out: g.all_reduce(x, out=out), peer(x, np.empty_like(x))
            )
            if not np.array_equal(out, parts[0] + parts[1]):
                sys.exit("the sum is wrong")
            if g.rank == 0:
                medians = f"{np.median(ours):10.1f}{np.median(theirs):10.1f} µs"
                print(f"{name:14}{medians}   {Gain.over(ours, theirs)}", flush=True)
        g.close()
    gloo.destroy_process_group()


def together(size, work, *arguments, **options):
    """Run `work(g, ...)` in `size` processes, and return the results of those that have one."""
    context = multiprocessing.get_context("fork")
    addresses, results = context.SimpleQueue(), context.SimpleQueue()

    def member(founder):
        if founder:
            g = group.create(secret=SECRET, **options)
            for _ in range(size - 1):
                addresses.put(g.address)
            g.update(min_size=size)
        else:
            g = group.join(addresses.get(), secret=SECRET, **options)
        with g:
            results.put((work(g, *arguments), g.size))

    members = [context.Process(target=member, args=(not rank,)) for rank in range(size)]
    try:
        for process in members:
            process.start()
        first, survivors = results.get()
        return [first, *(results.get()[0] for _ in range(survivors - 1))]
    finally:
        for process in members:
            process.kill()
            process.join()


def pause(g, victims, how):
    """The longest time between two sums that succeed. The founder is always among the victims."""
    x, rank = np.ones(1024, np.float32), g.rank
    for _ in range(50):
        g.all_reduce(x)
    if rank < victims:
        os.kill(os.getpid(), how)
    start = time.perf_counter()
    while True:
        try:
            g.all_reduce(x)
            return time.perf_counter() - start
        except group.MembershipChanged:
            pass


def extra_memory(g):
    x, out = np.ones(1 << 28, np.float32), np.ones(1 << 28, np.float32)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    g.all_reduce(x, out=out)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def speeds():
    heading("All-reduce")
    launcher = (Path(sys.executable).parent / "mpiexec", "-launcher", "fork", "-iface", "lo")
    with tempfile.TemporaryDirectory() as folder:
        command = ("-hosts", "127.0.0.1", "-n", "2", sys.executable, "-m", "benchmarks.group")
        environment = os.environ | LOCAL | {"GLOO_SOCKET_IFNAME": "lo"}
        subprocess.run([*launcher, *command, "pair", folder], env=environment, check=True)


def faults():
    heading(f"Five members, timeout {TIMEOUT} s")
    for transport in ("auto", "tcp"):
        for how, runs in ((signal.SIGKILL, 9), (signal.SIGSTOP, 1)):
            for victims in (1, 2):
                options = {"timeout": TIMEOUT, "transport": transport}
                pauses = [
                    1e3 * max(together(5, pause, victims, how, **options)) for _ in range(runs)
                ]
                middle, worst = statistics.median(pauses), max(pauses)
                print(f"{transport:5}{how.name} × {victims}: {middle:.0f} ms, at worst {worst:.0f}")
        extra = max(together(5, extra_memory, transport=transport))
        print(f"{transport:5}1 GiB all-reduce: {extra:.1f} MiB beyond input and output")


if __name__ == "__main__":
    if sys.argv[1:2] == ["pair"]:
        pair(sys.argv[2])
    else:
        for part in sys.argv[1:] or ("speeds", "faults"):
            {"speeds": speeds, "faults": faults}[part]()
