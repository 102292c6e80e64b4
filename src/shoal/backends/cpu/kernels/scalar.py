"""Elementwise functions, by minimax fits or Taylor's series. Tests hold each to its bound."""

import math
import operator
from collections.abc import Callable, Sequence

from shoal.backends.cpu.language import Operand, Value

# 2^f − 1 on [−½, ½] and e^r − 1 on [−ln 2 / 2, ln 2 / 2], by rising powers from the first.
_EXP2 = (0.693146978, 0.24022242, 0.0555073376, 0.00967151798, 0.00132647423)
_EXP = (0.999999707, 0.499991494, 0.166676362, 0.0418979524, 0.00829032413)
# log2 Φ(−x) for x ≥ 0. Past the fitted range it keeps falling, so it needs no clamp.
_LOG2_TAIL = (
    *(-1.0, -1.15110605, -0.459198236, -0.0525337862, 0.00712715969),
    *(-0.000191960845, -0.00016117471, 3.37101485e-05, -2.33242253e-06),
)
# erf(x) / x in powers of x², for |x| < ½.
_ERF = (1.12837902, -0.376107336, 0.112456245, -0.0243891698)
# The numerator and denominator of tanh(x) / x in powers of x², for |x| < 9.
_TANH = (
    (1.0, 0.133839781, 0.00349899347, 2.06612192e-05, 1.34197606e-08),
    (1.0, 0.467172996, 0.0258901965, 0.000329103409, 7.80470454e-07),
)
# Numerators and denominators of Wichura's algorithm AS 241, for the centre and two tails.
_PROBIT = (
    (
        (3.3871327179, 50.434271938, 159.29113202, 59.10937472),
        (1, 17.895169469, 78.757757664, 67.1875636),
    ),
    ((1.4234372777, 2.75681539, 1.3067284816, 0.17023821103), (1, 0.7370016425, 0.12021132975)),
    ((6.657905115, 3.081226386, 0.42868294337, 0.017337203997), (1, 0.24197894225, 0.012258202635)),
)
# sin(x) / x, cos(x), atanh(x) / x and atan(x) / x in powers of x², and (e^x − 1) / x in those of x.
_SIN = tuple((-1) ** i / math.factorial(2 * i + 1) for i in range(5))
_COS = tuple((-1) ** i / math.factorial(2 * i) for i in range(6))
_ATANH = tuple(1 / (2 * i + 1) for i in range(7))
_ATAN = tuple((-1) ** i / (2 * i + 1) for i in range(9))
_EXPM1 = tuple(1 / math.factorial(i + 1) for i in range(8))
# π / 2 as a sum of three floats, and the angle up to which those are digits enough.
_HALF_PI = (1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15)
_LARGEST_ANGLE = 2.0**17
# Adding this rounds to an integer, and leaves it, plus the exponent's bias, in the low bits.
_ROUNDER = 1.5 * 2**23 + 127
_BITS_OF_ROOT_HALF = 0x3F3504F3
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444005469058277e-4


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.k.constant(coefficients[-1], x.dtype)
    for coefficient in coefficients[-2::-1]:
        total = x.k.fma(total, x, coefficient)
    return total


def _power_of_two(rounded: Value) -> Value:
    return (rounded.reinterpret("int32") << 23).reinterpret("float32")


def _reduced_exp(x: Value) -> tuple[Value, Value]:
    """e^x as a factor near 1, and a power of two in `_ROUNDER`'s form."""
    k = x.k
    rounded = k.fma(x, 1 / math.log(2), _ROUNDER)
    n = rounded - _ROUNDER
    rest = k.fma(n, _LN2_HIGH - math.log(2), k.fma(n, -_LN2_HIGH, x))
    return _polynomial(rest, (1.0, *_EXP)), rounded


def exp_nonpositive(x: Value) -> Value:
    """e^x for x ≤ 0, within 3e-7 relative. What would be subnormal may come out as 0."""
    factor, rounded = _reduced_exp(x.k.max(-88.0, x))
    return factor * _power_of_two(rounded)


def exp(x: Value) -> Value:
    """Within 3e-7 relative."""
    if x.dtype == "float64":
        return _exp_of_doubles(x)
    k = x.k
    factor, rounded = _reduced_exp(k.min(89.0, k.max(-104.0, x)))
    # Two powers of half the size each reach both the subnormals and infinity.
    n = rounded - _ROUNDER
    half = k.fma(n, 0.5, _ROUNDER)
    return factor * _power_of_two(half) * _power_of_two(n - (half - _ROUNDER) + _ROUNDER)


def _exp_of_doubles(x: Value) -> Value:
    """Within 5e-16 relative, by Taylor's series and in the same steps."""
    k, rounder = x.k, 1.5 * 2**52 + 1023
    x = k.min(710.0, k.max(-746.0, x))
    n = k.fma(x, 1 / math.log(2), rounder) - rounder
    rest = k.fma(n, -_LN2_LOW, k.fma(n, -_LN2_HIGH, x))
    y, half = _polynomial(rest, [1 / math.factorial(i) for i in range(14)]), k.fma(n, 0.5, rounder)
    for rounded in (half, n - (half - rounder) + rounder):
        y *= (rounded.reinterpret("int64") << 52).reinterpret("float64")
    return y


def _normal_tail(x: Value) -> Value:
    """Φ(−x) for x ≥ 0, within 1e-7 absolute, and exactly 0 far out."""
    exponent = x.k.max(-127.0, _polynomial(x, _LOG2_TAIL))
    rounded = exponent + _ROUNDER
    return _polynomial(exponent - (rounded - _ROUNDER), (1.0, *_EXP2)) * _power_of_two(rounded)


def gelu(x: Value) -> Value:
    """Within 2e-7·max(1, |x|)."""
    tail = _normal_tail(abs(x))
    return x * x.k.where(x > 0, 1 - tail, tail)


def gelu_tanh(x: Value) -> Value:
    """Within 3e-7·max(1, |x|)."""
    scale = 2 * math.sqrt(2 / math.pi)
    return x * sigmoid(x * x.k.fma(x * x, scale * 0.044715, scale))


def sigmoid(x: Value) -> Value:
    """Within 5e-7 relative. What would be subnormal may come out as 0."""
    k = x.k
    if x.dtype == "float64":
        small = exp(-abs(x))
        return k.where(x < 0, small, 1.0) / (small + 1)
    # At the two ends, the power of two is 0 and infinity.
    factor, rounded = _reduced_exp(-k.min(88.0, k.max(-89.0, x)))
    return 1 / k.fma(factor, _power_of_two(rounded), 1.0)


def erf(x: Value) -> Value:
    """Within 5e-7 relative."""
    k, series = x.k, x * _polynomial(x * x, _ERF)
    size = k.fma(_normal_tail(abs(x) * math.sqrt(2)), -2.0, 1.0)
    return k.where(abs(x) < 0.5, series, k.math("copysign", size, x))


def tanh(x: Value) -> Value:
    """Within 5e-7 relative. By 11 the fit has risen well past 1, so the limit is exact."""
    k = x.k
    size = k.min(11.0, abs(x))
    above, below = (_polynomial(size * size, each) for each in _TANH)
    return k.math("copysign", k.min(1.0, size * above / below), x)


def expm1(x: Value) -> Value:
    """e^x − 1, within 1e-6 relative."""
    return x.k.where(abs(x) < 0.5, x * _polynomial(x, _EXPM1), exp(x) - 1)


def softplus(x: Value) -> Value:
    """log(1 + e^x), within 6e-7 relative. The logarithm of 1 + t is 2 atanh(t / (2 + t))."""
    small = exp_nonpositive(-abs(x))
    ratio = small / x.k.fma(small, 0.5, 1.0)
    return x.k.fma(ratio, _polynomial(ratio * ratio * 0.25, _ATANH), x.k.max(0.0, x))


def atan(x: Value) -> Value:
    """Within 3e-7 relative. The series starts from the nearest of the angles 0, π/4 and π/2."""
    k, size = x.k, abs(x)
    is_low, is_high = size < math.tan(math.pi / 8), size > math.tan(3 * math.pi / 8)

    def by_range(low: Operand, middle: Operand, high: Operand) -> Value:
        return k.where(is_low, low, k.where(is_high, high, middle))

    rest = by_range(size, size - 1, -1.0) / by_range(1.0, size + 1, size)
    angle = k.fma(rest, _polynomial(rest * rest, _ATAN), by_range(0.0, math.pi / 4, math.pi / 2))
    return k.math("copysign", angle, x)


def sin(x: Value) -> Value:
    """Within 2e-7 relative."""
    return _wave("sin", x)


def cos(x: Value) -> Value:
    """Within 2e-7 relative."""
    return _wave("cos", x)


def _wave(name: str, x: Value) -> Value:
    """Takes off whole quarter turns, unless the angle is huge."""
    k, rounder, rest = x.k, _ROUNDER - 127, abs(x)
    is_huge, rounded = rest > _LARGEST_ANGLE, k.fma(rest, 2 / math.pi, rounder)
    for part in _HALF_PI:
        rest = k.math("fma", rounded - rounder, -part, rest)
    square, quarters = rest * rest, rounded.reinterpret("int32") + (name == "cos")
    sine = k.fma(rest * square, _polynomial(square, _SIN[1:]), rest)
    size = k.where((quarters & 1).equals(0), sine, _polynomial(square, _COS))
    sign = (quarters << 30) ^ (x.reinterpret("int32") if name == "sin" else 0)
    y = (size.reinterpret("int32") ^ (sign & -(2**31))).reinterpret("float32")
    return _by_library_where(is_huge, y, name, x)


def _by_library_where(is_hard: Value, easy: Value, name: str, *operands: Value) -> Value:
    """The C library takes one number at a time, so it gets only vectors with a hard case."""
    k, y = easy.k, easy.k.variable(easy)
    with k.when(is_hard.count() > 0 if is_hard.lanes > 1 else is_hard):
        y.value = k.where(is_hard, k.math(name, *operands), easy)
    return y.value


def log(x: Value) -> Value:
    """Within 6e-8 relative. Models round logarithms into buckets, so the last digit counts."""
    if x.dtype == "float64":
        return x.k.math("log", x)
    return _by_library_where(~((x > 0) & (x < math.inf)), _wide_log(x).cast("float32"), "log", x)


def power(x: Value, exponent: Value) -> Value:
    """Within 6e-8 relative, and so exact where a float holds the power."""
    if x.dtype == "float64":
        return x.k.math("pow", x, exponent)
    y = _exp_of_doubles(_wide_log(x) * exponent.cast("float64")).cast("float32")
    is_easy = (x > 0) & (x < math.inf) & (abs(exponent) < math.inf)
    return _by_library_where(~is_easy, y, "pow", x, exponent)


def _wide_log(x: Value) -> Value:
    """Of a positive float32, as a double within 2e-12 relative.

    For x = m·2ⁿ with m between √½ and √2, it is n·ln 2 + 2 atanh((m − 1) / (m + 1)).
    """
    k, is_tiny = x.k, x < 2.0**-100
    bits = k.where(is_tiny, x * 2.0**64, x).reinterpret("int32")
    n = (bits - _BITS_OF_ROOT_HALF) >> 23
    m = (bits - (n << 23)).reinterpret("float32").cast("float64")
    ratio, n = (m - 1) / (m + 1), k.where(is_tiny, n - 64, n).cast("float64")
    return k.fma(ratio + ratio, _polynomial(ratio * ratio, _ATANH), n * math.log(2))


def probit(p: Value) -> Value:
    """The inverse of the normal distribution function, within 1e-6·max(1, |y|)."""
    k, centred = p.k, p - 0.5
    root = k.math("sqrt", -k.math("log", k.min(1 - p, p)))
    central, middle, far = (
        _polynomial(x, above) / _polynomial(x, below)
        for x, (above, below) in zip(
            (0.180625 - centred * centred, root - 1.6, root - 5), _PROBIT, strict=True
        )
    )
    tail = k.where(root <= 5, middle, k.where(root.equals(math.inf), root, far))
    return k.where(abs(centred) <= 0.425, centred * central, k.math("copysign", tail, centred))


def quantise(x: Value, scale: Value, zero: Value) -> Value:
    """Exact. The zero point is added after rounding, or an odd one would change how ties fall."""
    k, rounder = x.k, _ROUNDER - 127
    rounded = k.min(k.max(x / scale, -zero), 255 - zero) + rounder
    return rounded.reinterpret("int32") - (rounder - zero).reinterpret("int32")


def maximum(a: Value, b: Value) -> Value:
    """NaN if either is."""
    return a.k.where(a.is_nan(), a, a.k.max(a, b))


def minimum(a: Value, b: Value) -> Value:
    """NaN if either is."""
    return a.k.where(a.is_nan(), a, a.k.min(a, b))


def _intrinsic(name: str) -> Callable[..., Value]:
    return lambda x, *others: x.k.math(name, x, *others)


ELEMENTWISE: dict[str, Callable[..., Value]] = {
    **{
        name: getattr(operator, name)
        for name in ("add", "sub", "mul", "neg", "abs", "lt", "le", "xor")
    },
    **{name: _intrinsic(name) for name in ("floor", "ceil", "sqrt")},
    **{f.__name__: f for f in (exp, tanh, erf, sigmoid, gelu, gelu_tanh, probit, quantise)},
    **{f.__name__: f for f in (expm1, softplus, atan, sin, cos, log)},
    "pow": power,
    "round": _intrinsic("rint"),
    "fmod": operator.mod,
    "div": operator.truediv,
    "min": minimum,
    "max": maximum,
    "eq": Value.equals,
    "isnan": Value.is_nan,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "where": lambda condition, a, b: condition.k.where(condition, a, b),
    "cast": lambda x: x,
    "halve": lambda x: x,
    "dequantise": lambda levels, scale, zero: (levels - zero) * scale,
    "rescale": operator.mul,
    "flip": lambda x: x ^ -128,
}
