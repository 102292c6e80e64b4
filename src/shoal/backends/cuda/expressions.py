"""Formulas as CUDA C. It includes no header, so compiling needs NVRTC alone."""

import math
from collections.abc import Sequence

import numpy as np

from shoal.base.sizes import Dim, Polynomial
from shoal.ir.parts import parts_of
from shoal.ir.steps import Access, Formula, Operation, Term

C_TYPES = {"float32": "float", "int64": "i64", "int32": "int", "bool": "bool", "float16": "Half"}
_VALUE_TYPES = C_TYPES | {"float16": "float"}

# The one part that is not plain C++.
HALVES = r"""
struct Half { unsigned short bits; };
__device__ inline float widen(Half x) {
    float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits)); return y;
}
__device__ inline Half narrow(float x) {
    Half y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x)); return y;
}
"""

HELPERS = r"""
typedef long long i64;
#define INF __int_as_float(0x7f800000)
#define LOWEST -3.4028234663852886e38f
#define ALL_LANES 0xffffffffu
template <class T> __device__ inline T sum_of(T a, T b) { return a + b; }
template <class T> __device__ inline T max_of(T a, T b) { return a != a || a > b ? a : b; }
template <class T> __device__ inline T min_of(T a, T b) { return a != a || a < b ? a : b; }
__device__ inline float add_product(float a, float b, float sum) { return fmaf(a, b, sum); }
__device__ inline double add_product(float a, float b, double sum) { return (double)a * b + sum; }
#define ACROSS(combine, x) for (int far = 16; far; far /= 2) \
    x = combine(x, __shfl_xor_sync(ALL_LANES, x, far))
__device__ inline i64 saturated(float x, i64 most) {
    return x != x ? 0 : x >= (float)most ? most : x <= -(float)most ? -most - 1 : (i64)x;
}
__device__ inline i64 checked(i64 index, i64 size, int *fault) {
    if (index >= -size && index < size) return index < 0 ? index + size : index;
    *fault = 1;
    return 0;
}
__device__ inline float sigmoid(float x) {
    float small = expf(-fabsf(x));
    return (x < 0 ? small : 1.0f) / (small + 1.0f);
}
"""

_OF_FLOATS = {
    **{name: f"{name}f({{0}})" for name in ("floor", "ceil", "sqrt", "exp", "log", "sin", "cos")},
    "round": "rintf({0})",
    "fmod": "fmodf({0}, {1})",
    "expm1": "expm1f({0})",
    "softplus": "max_of({0}, 0.0f) + log1pf(expf(-fabsf({0})))",
    "atan": "atanf({0})",
    "tanh": "tanhf({0})",
    "erf": "erff({0})",
    "pow": "powf({0}, {1})",
    "abs": "fabsf({0})",
    "sigmoid": "sigmoid({0})",
    "gelu": "0.5f * {0} * erfcf({0} * -0.70710678f)",
    "gelu_tanh": "{0} * sigmoid({0} * (1.59576912f + 0.0713548163f * {0} * {0}))",
}
_OF_ANY = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "abs": "{0} < 0 ? -{0} : {0}",
    "min": "min_of({0}, {1})",
    "max": "max_of({0}, {1})",
    "eq": "{0} == {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "isnan": "{0} != {0}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "{0} ^ 1",
    "where": "{0} ? {1} : {2}",
    "cast": "{0}",
}


def can_spell(term: Term) -> bool:
    if term.dtype == "float16":  # A plan computes in float32, and only moves or makes these.
        return term.op in ("literal", "load", "where", "cast", "halve")
    return term.dtype in C_TYPES and (
        term.op in (*_OF_ANY, "literal", "index", "load", "result")
        or (term.op in _OF_FLOATS and term.dtype == "float32")
    )


def run_time_sizes(op: Operation) -> list[Polynomial]:
    """What a kernel is told at each launch. The host works them out, so one kernel serves all."""
    return list(dict.fromkeys(parts_of(op, Polynomial)))


def float_literal(value: float) -> str:
    if math.isfinite(value):
        return f"{float(np.float32(value))!r}f"
    return "(INF - INF)" if math.isnan(value) else "INF" if value > 0 else "-INF"


class Speller:
    """Spells the parts of an operation whose buffers `b0`, `b1`, ... are stored as `dtypes`."""

    def __init__(self, op: Operation, dtypes: Sequence[str]) -> None:
        self._op, self._dtypes = op, dtypes
        self._sizes = {dim: f"n{i}" for i, dim in enumerate(run_time_sizes(op))}

    def parameters(self) -> str:
        buffers = (
            f"{'' if i == self._op.out.buffer else 'const '}{C_TYPES[dtype]} *__restrict__ b{i}"
            for i, dtype in enumerate(self._dtypes)
        )
        return ", ".join([*buffers, "int *fault", *(f"i64 {n}" for n in self._sizes.values())])

    def size(self, dim: Dim) -> str:
        return self._sizes[dim] if isinstance(dim, Polynomial) else f"{dim}LL"

    def product(self, dims: Sequence[Dim]) -> str:
        return f"({' * '.join(map(self.size, dims)) or '1LL'})"

    def unravel(self, number: str, dims: Sequence[Dim], name: str = "i") -> tuple[str, list[str]]:
        """A statement that declares the index of element `number`, and that index."""
        index = [f"{name}{axis}" for axis in range(len(dims))]
        parts = (
            f"{i} = {number} / {self.product(dims[axis + 1 :])}"
            + (f" % {self.size(dims[axis])}" if axis else "")
            for axis, i in enumerate(index)
        )
        return f"const i64 {', '.join(parts)};" if index else "", index

    def position(self, access: Access, index: Sequence[str]) -> str:
        """Axes left out are at 0."""
        pairs = zip(index, access.strides, strict=False)
        moves = (f"({i}) * {self.size(stride)}" for i, stride in pairs if stride != 0)
        return " + ".join([self.size(access.offset), *moves])

    def load(self, access: Access, index: Sequence[str], moved: str = "") -> str:
        element = f"b{access.buffer}[{self.position(access, index)}{moved}]"
        return f"widen({element})" if self._is_half(access) else element

    def store(self, index: Sequence[str], value: str, moved: str = "") -> str:
        out = self._op.out
        value = f"narrow({value})" if self._is_half(out) else value
        return f"b{out.buffer}[{self.position(out, index)}{moved}] = {value};"

    def value(self, formula: Formula, index: Sequence[str], result: str = "") -> str:
        """An expression. It is a lambda called at once, so that its terms have their own scope."""
        lines = " ".join(
            f"const {_VALUE_TYPES[term.dtype]} t{i} = {self._term(term, formula, index, result)};"
            for i, term in enumerate(formula)
        )
        return f"[&] {{ {lines} return t{len(formula) - 1}; }}()"

    def _term(self, term: Term, formula: Formula, index: Sequence[str], result: str) -> str:
        args = [f"t{arg}" for arg in term.args]
        if term.op == "result":
            return result
        if term.op == "literal":
            return _literal(term)
        if term.access:
            moves = (
                f" + checked({arg}, {self.size(count)}, fault) * {self.size(stride)}"
                for arg, (stride, count) in zip(args, term.gathers, strict=True)
            )
            if term.op == "index":
                return self.position(term.access, index) + "".join(moves)
            return self.load(term.access, index, "".join(moves))
        if term.op in ("cast", "halve") and term.dtype == "float16":
            return f"widen(narrow({args[0]}))"
        if term.op == "cast" and "int" in term.dtype and "float" in formula[term.args[0]].dtype:
            return f"saturated({args[0]}, {np.iinfo(term.dtype).max}LL)"
        return self.function(term.op, term.dtype, args)

    @staticmethod
    def function(op: str, dtype: str, args: Sequence[str]) -> str:
        of_floats = dtype == "float32" and op in _OF_FLOATS
        return (_OF_FLOATS if of_floats else _OF_ANY)[op].format(*args)

    def _is_half(self, access: Access) -> bool:
        return access.buffer is not None and self._dtypes[access.buffer] == "float16"


def _literal(term: Term) -> str:
    if "float" in term.dtype:
        return float_literal(float(term.value))
    if term.dtype == "bool":
        return term.value.lower()
    return f"(i64){int(term.value) % 2**64}ULL"  # C has no literal for the least integer.
