"""Every way through a forest, at every vector width, against the specification row by row."""

import numpy as np
import pytest
from backends.cpu.programs import load, run
from model.trees import forests
from onnx import TensorProto

from shoal.backends.cpu import kernels
from shoal.backends.cpu.execution.program import Choices
from shoal.backends.cpu.language import Cpu, compile_module, host
from shoal.backends.cpu.tuning.workload import RegionWorkload


def regressor(random, trees, splits, targets):
    grown = [
        forests.grow(random, random.integers(*splits), range(6), targets, (0, 3))
        for _ in range(trees)
    ]
    return grown, forests.older_model(grown, "TreeEnsembleRegressor", n_targets=targets)


@pytest.mark.parametrize(
    ("trees", "splits", "targets", "sweeps"),
    [(171, (0, 60), 1, True), (3, (80, 120), 7, True), (2, (700, 800), 2, False)],
    ids=["many thresholds", "many targets", "too large to sweep"],
)
def test_every_traversal(cpu, trees, splits, targets, sweeps):
    random = np.random.default_rng(trees)
    grown, model = regressor(random, trees, splits, targets)
    default, x = load(model, cpu), forests.rows(random, 531)
    (operation,) = default.region.operations
    assert bool(operation.layout.scales) == sweeps
    first = run(default, {"x": x})
    np.testing.assert_allclose(first, forests.scores(grown, x, targets), rtol=1e-5)
    for config in kernels.candidates(operation, cpu):
        program = default.under(Choices((config,)))
        for rows in (1, 7, 17, 256, 531):
            np.testing.assert_array_equal(run(program, {"x": x[:rows]}), first[:rows])
            assert (
                RegionWorkload(program, {"x": x[:rows]}, {"rows": rows}).verify(program, 0).failure
                is None
            )


def test_every_traversal_of_doubles(cpu):
    """Half of the rows are one step from a threshold, which float32 would not tell apart."""
    random = np.random.default_rng(0)
    grown = [forests.grow(random, 40, range(6), 3, (0, 3), np.float64) for _ in range(9)]
    model = forests.older_model(grown, "TreeEnsembleRegressor", TensorProto.DOUBLE, n_targets=3)
    default, x = load(model, cpu), forests.rows(random, 230, np.float64)
    x[::2] = np.nextafter(x[::2], random.choice([-np.inf, np.inf], x[::2].shape))
    operation, _ = default.region.operations
    assert operation.layout.scales
    for config in kernels.candidates(operation, cpu)[:3]:
        found = run(default.under(Choices((config, None))), {"x": x})
        np.testing.assert_allclose(found, forests.scores(grown, x, 3), rtol=1e-6)


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        (Cpu("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon", 4, 32), "tbl"),
        (Cpu("x86_64-unknown-linux-gnu", "icelake-server", "+avx512bw", 16, 32), "vpshufb\t%zmm"),
    ],
)
@pytest.mark.long
def test_the_code_does_not_grow_with_the_forest(target, instruction):
    listings = []
    for trees in (40, 400):
        _, model = regressor(np.random.default_rng(0), trees, (10, 20), 1)
        (operation,) = load(model, host()).region.operations
        kernel = kernels.build(operation, kernels.candidates(operation, target)[0], target)
        listings.append(compile_module([kernel], target, assembly=True).decode())
    assert instruction in listings[0]
    assert len(listings[1]) < 1.2 * len(listings[0])
