"""Convolution as a product of polynomials, which are evaluated at a few points and interpolated.

With n points, n pixels and a filter of r taps give n − r + 1 outputs in n multiplications. The
points are 0, pairs ±p, whose even and odd parts are shared, and infinity.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from shoal.backends.cpu.language import Value

# By the number of points. Of all sixteenths, these make rounding errors grow least: about 2, 4 and
# 10 times along one axis for 6, 8 and 10 points.
_PAIRS = {4: (1.0,), 6: (0.625, 1.5), 8: (0.5, 1.0, 2.0), 10: (0.4375, 0.8125, 1.25, 2.5)}


def _finite(count: int) -> list[float]:
    return [0.0, *(x for p in _PAIRS[count] for x in (p, -p))]


def _with_roots(roots: Sequence[float]) -> NDArray[np.float64]:
    """The polynomial's factors, from the constant up."""
    return np.atleast_1d(np.poly(roots))[::-1]


def filter_transform(count: int, taps: int) -> NDArray[np.float32]:
    """Points × taps."""
    points = _finite(count)
    rows = [np.power(p, range(taps)) / math.prod(p - q for q in points if q != p) for p in points]
    return np.array([*rows, np.eye(taps)[-1]], np.float32)


def evaluate(d: Sequence[Value]) -> list[Value]:
    """The transform of as many pixels as there are points."""
    k, squares = d[0].k, [p * p for p in _PAIRS[len(d)]]
    results = [weighted(_with_roots(squares), d[::2])]
    for p in _PAIRS[len(d)]:
        others = _with_roots([square for square in squares if square != p * p])
        even, odd = weighted(others, d[2::2]), weighted(others, d[1::2])
        results += [k.fma(odd, p, even), k.fma(odd, -p, even)]
    return [*results, weighted(_with_roots(squares), d[1::2])]


def interpolate(products: Sequence[Value], m: int) -> list[Value]:
    """The m outputs, from the products at the points."""
    zero, *signed, infinity = products
    pairs = list(zip(signed[::2], signed[1::2], strict=True))
    parts = [plus + minus for plus, minus in pairs], [plus - minus for plus, minus in pairs]
    outputs = [weighted([p**i for p in _PAIRS[len(products)]], parts[i % 2]) for i in range(m)]
    return [outputs[0] + zero, *outputs[1:-1], outputs[-1] + infinity]


def gains(count: int, m: int) -> list[float]:
    """For each point, the most that any of the m outputs multiplies its product by."""
    return [*(max(1.0, abs(p)) ** (m - 1) for p in _finite(count)), 1.0]


def weighted(factors: Sequence[float] | NDArray[np.floating], values: Sequence[Value]) -> Value:
    *rest, (factor, total) = zip(map(float, factors), values, strict=False)
    total *= factor
    for factor, value in rest:
        total = total.k.fma(value, factor, total)
    return total
