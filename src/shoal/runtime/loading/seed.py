"""ONNX Runtime's seed, which each of its sessions reads as it is made. Kernels take none."""

from shoal.ir import steps
from shoal.ir.regions import CompiledRegion, Plan

# ONNX Runtime has no way to ask.
_is_set = False


def set_seed(seed: int) -> None:
    """Sessions made from now on draw the random numbers that ONNX Runtime does for this seed."""
    global _is_set
    from onnxruntime.capi import _pybind_state

    _pybind_state.set_seed(seed)
    _is_set = True


def would_ignore_seed(plan: Plan) -> bool:
    regions = (region for region in plan.regions if isinstance(region, CompiledRegion))
    operations = (each for region in regions for each in region.operations)
    return _is_set and any(isinstance(each, steps.Random) for each in operations)
