"""Whatever is claimed of a random graph must be seen on ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from analysis.rows.random_graphs import FIXED, RandomGraph

from shoal.analysis.rows import prove

SEEDS = range(30)


def runner(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [output.name for output in session.get_outputs()]
    return lambda x, mask: dict(zip(names, session.run(None, {"x": x, "mask": mask}), strict=True))


def made_up(random, lengths, width):
    x = random.uniform(-1, 1, (len(lengths), width, 2)).astype(np.float32)
    return x, (np.arange(width) < np.array(lengths)[:, None]).astype(np.int64)


def assert_same(found, expected, name):
    np.testing.assert_allclose(found, expected, rtol=2e-3, atol=1e-4, err_msg=name, strict=True)


def check_rows(graph, run, names, random):
    x, mask = made_up(random, [3, 5] if "B" in graph.fixed else [3, 5, 1], FIXED["L"])
    together = run(x, mask)
    for row in range(len(x)):
        # Alone if the model allows it, and otherwise in the other place, beside a stranger.
        other_x, other_mask = made_up(random, [2, 4] if "B" in graph.fixed else [1], FIXED["L"])
        place = len(other_x) - 1 - row % len(other_x)
        other_x[place], other_mask[place] = x[row], mask[row]
        apart = run(other_x, other_mask)
        for name in names:
            assert len(apart[name]) == len(other_x)
            assert_same(apart[name][place], together[name][row], name)


def check_padding(graph, run, names, random):
    for tokens in (1, 3):
        x, mask = made_up(random, [4, tokens], FIXED["L"])
        width = FIXED["L"] if "L" in graph.fixed else 4
        other_x, other_mask = made_up(random, [4, tokens], width)
        other_x[other_mask == 1] = x[mask == 1]
        padded, other = run(x, mask), run(other_x, other_mask)
        for name in names:
            # Only axes of positions have this size.
            real = tuple(slice(tokens if n == FIXED["L"] else None) for n in padded[name].shape)
            assert_same(padded[name][real], other[name][real], name)


def check(seed, fixed):
    """How many outputs were proven, for rows and for padding."""
    graph, random = RandomGraph(seed, fixed), np.random.default_rng(seed)
    proofs, run = prove(graph.model), runner(graph.model)
    rows = [name for name, proof in proofs.items() if proof.mixes_rows is None]
    padding = [name for name, proof in proofs.items() if proof.reads_padding is None]
    check_rows(graph, run, rows, random)
    check_padding(graph, run, padding, random)
    return len(rows), len(padding)


@pytest.mark.parametrize("fixed", ["", "B", "L", "BL"])
@pytest.mark.long
def test_every_claim_holds(fixed):
    rows, padding = np.mean([check(seed, fixed) for seed in SEEDS], axis=0)
    # Of 30 outputs. Claiming nothing would be sound too.
    assert 6 < rows < 24
    assert 4 < padding < 24
