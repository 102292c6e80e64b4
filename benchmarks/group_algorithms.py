"""Times each way of doing an all-reduce, to set the thresholds in `shoal.group.algorithms`.

`python -m benchmarks.group_algorithms 3 8` does it for groups of three and of eight.
"""

import sys

import numpy as np

from benchmarks import group as harness
from benchmarks.common import heading
from shoal.group import algorithms
from shoal.group.transport.frames import Kind

SIZES = (8, 16 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20)
# Whether everyone meets everyone, and whether the data travels in the meeting.
WAYS = {
    "direct": (True, True),
    "tree": (False, True),
    "ring": (True, False),
    "tree+ring": (False, False),
}


def way(g, x, direct, rides):
    out = np.empty_like(x)

    def call():
        algorithms.DIRECT_MEMBERS = g.size if direct else 1
        algorithms.rides_along = lambda *_: rides
        g._member.run((Kind.AllReduce, "sum"), algorithms.all_reduce, x, np.add, out)

    return call


def table(g):
    xs = (np.ones(size // 4, np.float32) for size in SIZES)
    return [harness.race(g, *(way(g, x, *how) for how in WAYS.values())) for x in xs]


if __name__ == "__main__":
    algorithms.TREE_BYTES = 0
    harness.ROUNDS, harness.ROUND_SECONDS = 5, 0.01
    heading("Microseconds for an all-reduce")
    for members in map(int, sys.argv[1:] or (2, 3, 4, 6, 8)):
        for transport in ("auto", "tcp"):
            print(f"{members} members, {transport:5}" + "".join(f"{name:>10}" for name in WAYS))
            rows = harness.together(members, table, transport=transport)[0]
            for size, row in zip(SIZES, rows, strict=True):
                print(f"{size:14,} B" + "".join(f"{time:10.0f}" for time in row), flush=True)
