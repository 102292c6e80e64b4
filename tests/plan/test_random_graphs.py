"""Random models give ONNX Runtime's answers, whole and, where that is claimed, row by row."""

from collections import Counter
from contextlib import suppress

import numpy as np
import pytest
from plan.random_graphs import SIZES, RandomGraph
from plan.support import assert_same, on_plan, unoptimised

from shoal.ir.steps import OutsidePlan
from shoal.runtime.engine import Engine

EMPTY = ({"n": 0, "m": 5}, {"n": 3, "m": 0})


@pytest.mark.parametrize(
    "kind", [{}, {"mixed": True}, {"rowwise": True}, {"control": True}], ids=str
)
def test_random_graphs(kind):
    compared = Counter()
    for seed in range(20):
        graph = RandomGraph(seed, **kind)
        engine, reference = Engine(graph.result, threads=1), unoptimised(graph.result)
        for sizes in (*SIZES, *EMPTY) if engine.plan.regions else ():
            feed = graph.feed(**sizes)
            try:
                expected = reference.run(None, feed)
            except Exception:  # ONNX Runtime's exceptions share no narrower base.
                assert sizes in EMPTY
                continue
            with suppress(OutsidePlan):
                assert_same(on_plan(engine, feed), expected, f"seed {seed}")
                compared[sizes in EMPTY] += 1
                if engine.batching.rows_independent and len(feed["x0"]):
                    assert_same(row_by_row(engine, feed), expected, f"seed {seed}")
    assert min(compared[False], compared[True]) >= 20


def row_by_row(engine, feed):
    rows = range(len(feed["x0"]))
    results = [on_plan(engine, {name: x[i : i + 1] for name, x in feed.items()}) for i in rows]
    return [np.concatenate(parts) for parts in zip(*results, strict=True)]
