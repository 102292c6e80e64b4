"""Float16, which is held in 16-bit integers, to and from float32."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shoal.backends.cpu.language.values import Value

_INFINITY = 0x7F800000


def widen(bits: Value) -> Value:
    k = bits.k
    if _is_native(bits):
        half = k.pure(f"bitcast {bits} to {_like(bits, 'half')}", "float16").name
        text = f"fpext {_like(bits, 'half')} {half} to {_like(bits, 'float')}"
        return k.pure(text, "float32", bits.lanes)
    word = bits.reinterpret("int16").cast("int32")
    size = (word & 0x7FFF) << 13
    finite = (size.reinterpret("float32") * 2.0**112).reinterpret("int32")
    wide = k.where(size >= 0x7C00 << 13, size | _INFINITY, finite)
    return (wide | word & -(2**31)).reinterpret("float32")


def narrow(x: Value) -> Value:
    """Rounds to even, and overflows to infinity."""
    k = x.k
    if _is_native(x):
        half = k.pure(f"fptrunc {x} to {_like(x, 'half')}", "float16").name
        return k.pure(f"bitcast {_like(x, 'half')} {half} to {_like(x, 'i16')}", "float16", x.lanes)
    size = abs(x).reinterpret("int32")
    # Adding ½ leaves a subnormal's bits, rounded, at the end of the sum.
    tiny = (abs(x) + 0.5).reinterpret("int32") - 0x3F000000
    normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13
    bits = k.where(abs(x) < 2.0**-14, tiny, k.min(normal, 0x7C00))
    bits = k.where(x.is_nan(), 0x7E00, bits) | x.reinterpret("int32") >> 16 & 0x8000
    return bits.cast("int16").reinterpret("float16")


def _is_native(x: Value) -> bool:
    """Elsewhere LLVM would call a library that the process may lack."""
    return x.k.cpu.has("f16c") or x.k.cpu.triple.startswith(("aarch64", "arm64"))


def _like(x: Value, element: str) -> str:
    return element if x.lanes == 1 else f"<{x.lanes} x {element}>"
