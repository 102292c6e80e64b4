"""Random numbers. The kernel has no state, so replays, threads and forks cannot repeat any."""

from shoal.backends.cpu.kernels.kernel import Kernel
from shoal.backends.cpu.language import Lanes, Value
from shoal.base.sizes import floor_divide
from shoal.ir import steps

_PIECE = 1 << 13
_BITS = 23
# The step, shifts and factors of the generator SplitMix64.
_STEP = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


def uniform(k: Kernel, op: steps.Random, _: None) -> None:
    """Each piece takes a seed from the system, and hashes a counter that starts there."""
    count, seed = op.shape[-1], k.scratch(2).view("int64")
    with k.parallel((floor_divide(count + _PIECE - 1, _PIECE),), _PIECE) as (piece,):
        k.give_up_unless(k.call("getentropy", [seed, k.value(8)], "int32").equals(0))
        start = seed[0]
        for j in k.vectors(k.min(-piece * _PIECE + k.size(count), _PIECE)):
            x = (k.lane_numbers() + j.start) * (_STEP - 2**64) + start
            for shift, factor in _ROUNDS:
                x = (x ^ _highest(x, 64 - shift)) * (factor - 2**64)
            y = (_highest(x, _BITS).cast("int32").cast("float32") + 0.5) * 2.0**-_BITS
            k.write(op.out, [0], Lanes(piece * _PIECE + j.start, j.mask), y)


def _highest(x: Value, bits: int) -> Value:
    return (x >> 64 - bits) & ((1 << bits) - 1)
