"""Runs a model's compiled region directly, for any CPU and any choices."""

import numpy as np

from shoal.backends.cpu.execution.program import Choices, Machine, Program
from shoal.backends.cpu.loading.weights import Weights
from shoal.backends.cpu.threads.pool import shared_pool
from shoal.base.cache import Cache, digest
from shoal.plan.planner import make_plan
from shoal.runtime.boundary.feeds import bind


def load(model, cpu):
    constants = {}

    def store(content):
        constants[digest(content)] = np.frombuffer(bytes(content), np.uint8)
        return digest(content)

    (region,) = make_plan(model, store).regions
    machine = Machine(cpu, Cache(), shared_pool(3, Cache()))
    return Program(region, Choices.default(region, cpu), machine, Weights(constants.__getitem__))


def run(program, feed, alone=False):
    sizes = {}
    bind(program.region.inputs, feed, sizes)
    return [*program.run(feed, sizes, alone=alone).values()][-1]
