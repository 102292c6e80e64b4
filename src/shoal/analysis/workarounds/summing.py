"""Sums and products that ONNX Runtime would round too much.

It adds float32 terms one by one, so a long sum drifts: such a node gets doubles. It takes int64
through doubles, which hold only 53 bits: such a node gets integer arithmetic.
"""

import math
from collections.abc import Collection, Sequence
from functools import cached_property, partial

import onnx
from onnx import TensorProto

from shoal import operators
from shoal.model.graph.writer import Expr, NodeWriter
from shoal.model.reading.limits import DRIFTING_SUM
from shoal.model.spelling import Occurrence, Summed, spell_out
from shoal.operators.registry import Trait

_FEW_TESTS = 8
# A product with constant weights is added in blocks of at least this many terms.
_BLOCK = 128
_HALF = 2**32
_EXACT_DOUBLES = 2.0**53


def inexact_sums(model: onnx.ModelProto) -> set[str]:
    """The results that ONNX Runtime may get wrong, as far as sizes are known."""
    return {use.node.outputs[0] for use in _sums(model)}


def with_exact_sums(
    model: onnx.ModelProto, among: Collection[str] | None = None
) -> onnx.ModelProto:
    """Changes the model, which has no functions, and returns it.

    For a part of a model, `among` are the `inexact_sums` of the whole, where more sizes are known.
    """
    return spell_out(model, _sums(model, among), _exact)


class _Sum(Occurrence):
    @cached_property
    def summed(self) -> Summed:
        rule = operators.of(self.node).summed
        assert rule, "an operator with a long sum must say what it sums"
        return rule(self)

    @cached_property
    def terms(self) -> int | None:
        """How many each sum has, if that is fixed."""
        (x, axes), op = self.summed, self.node.op_type
        choices = [(self.shape(x), axes)]
        if op in ("MatMul", "Gemm") and (other := self.shape(self.node.inputs[1])):
            choices.append((other, [-1 if self.get("transB", 0) or len(other) == 1 else -2]))
        if op == "LayerNormalization" and (gain := self.shape(self.node.inputs[1])) != [1]:
            choices.append((gain, None))
        for shape, along in choices:
            if shape is not None and all(-len(shape) <= i < len(shape) for i in along or ()):
                sizes = shape if along is None else [shape[i] for i in along]
                if len(fixed := [n for n in sizes if isinstance(n, int) and n >= 0]) == len(sizes):
                    return math.prod(fixed)
        return None

    @property
    def may_be_of_a_layer(self) -> bool:
        is_float = self.element == TensorProto.FLOAT
        return is_float and operators.has(self.node, Trait.IN_EVERY_LAYER) and self.terms is None

    @property
    def may_be_inexact(self) -> bool:
        op, traits = self.node.op_type, operators.of(self.node).traits
        if (
            self.element == TensorProto.INT64
            and Trait.INTEGERS_AS_DOUBLES in traits
            and self.node.opset >= 11
        ):
            # Sizes are small, and the axes of a product have to be known.
            has_axes = not self.node.has(1) or self.node.input(1).constant() is not None
            is_of_sizes = op != "Pow" and not self.node.input(0).varies
            return not is_of_sizes and (op != "ReduceProd" or has_axes)
        if (
            self.element != TensorProto.FLOAT
            or Trait.LONG_SUM not in traits
            or any(self.node.outputs[1:])
        ):
            return False
        if self.terms is None:
            return self.node.opset >= 9  # Before that, integers cannot be compared.
        right = self.node.input(1)
        is_blocked = (
            op in ("MatMul", "Gemm")
            and not right.varies
            and (right.node is not None or right.weight is not None)  # Or a feed may replace it.
            and len(self.shape(self.node.inputs[1]) or ()) == 2
        )
        return self.terms > DRIFTING_SUM * (_BLOCK if is_blocked else 1)


def _sums(model: onnx.ModelProto, among: Collection[str] | None = None) -> list[_Sum]:
    def is_wanted(node: onnx.NodeProto) -> bool:
        is_known = operators.has(node, Trait.LONG_SUM | Trait.INTEGERS_AS_DOUBLES)
        return is_known and (among is None or node.output[0] in among)

    found = [use for use in _Sum.all_in(model, is_wanted) if use.may_be_inexact]
    tested = [use.node.op_type for use in found if use.may_be_of_a_layer]
    is_deep = among is None and (len(tested) > _FEW_TESTS or tested.count("Softmax") > 1)
    return [use for use in found if not (is_deep and use.may_be_of_a_layer)]


def _exact(w: NodeWriter, use: _Sum) -> Expr:
    node = use.node
    if use.element == TensorProto.INT64:
        return {"Pow": _power, "ReduceProd": _product}.get(node.op_type, _integer_sum)(w, use)
    if use.terms is not None:
        return _in_doubles(w, use)
    is_long = w("Less", DRIFTING_SUM, _count(w, *use.summed))
    return w.either(is_long, partial(_in_doubles, w, use), partial(w.like, node, *node.inputs))


def _count(w: NodeWriter, x: str, axes: Sequence[int] | None) -> Expr:
    if axes is None:
        return w("Size", x)
    return w("ReduceProd", w("Gather", w("Shape", x), list(axes)), keepdims=0)


def _in_doubles(w: NodeWriter, use: _Sum) -> Expr:
    node = use.node
    if node.op_type != "GlobalAveragePool":
        floats = 1 if node.op_type.startswith(("Reduce", "CumSum")) else len(node.inputs)
        wide = [name and Expr(w, name).cast(TensorProto.DOUBLE) for name in node.inputs[:floats]]
        return w.like(node, *wide, *node.inputs[floats:]).cast(TensorProto.FLOAT)
    # It has no kernel for doubles.
    planes = w("Flatten", node.inputs[0], axis=2).cast(TensorProto.DOUBLE)
    count = w("Gather", w("Shape", planes), 1).cast(TensorProto.DOUBLE)
    means = (w.summed(planes, 1, keep=False) / count).cast(TensorProto.FLOAT)
    return w("Reshape", means, w("Shape", w.like(node, *node.inputs)))


def _integer_sum(w: NodeWriter, use: _Sum) -> Expr:
    """The sums of the upper and the lower halves of two million terms still fit in a double."""
    node, x = use.node, Expr(w, use.node.inputs[0])
    if node.op_type in ("ReduceL1", "ReduceSumSquare"):
        x = w("Abs", x) if node.op_type == "ReduceL1" else x * x

    def total_of(terms: Expr) -> Expr:
        # Of the four, ReduceSum was the first to take its axes as an input.
        if w.opset >= 13 and use.get("axes", None):
            return w("ReduceSum", terms, use.get("axes", None), keepdims=use.get("keepdims", 1))
        return w.like(node, terms, *node.inputs[1:], op_type="ReduceSum")

    upper = x / _HALF
    high, low = total_of(upper), total_of(x - upper * _HALF)
    if node.op_type != "ReduceMean":
        return high * _HALF + low
    # Long division, as the total may overflow where the mean does not.
    count = (w("Size", x) / w("Size", high).at_least(1)).at_least(1)
    whole = high / count
    rest = (high - whole * count) * _HALF + low
    mean, left = whole * _HALF + rest / count, rest - rest / count * count
    is_too_far = w("Less", w("Sign", mean) * w("Sign", left), 0)
    return w("Where", is_too_far, mean + w("Sign", left), mean)


def _product(w: NodeWriter, use: _Sum) -> Expr:
    node, (name, axes) = use.node, use.summed
    rounded = w.like(node, *node.inputs)

    def term_by_term() -> Expr:
        x = Expr(w, name) if axes else w("Reshape", name, [-1])
        for axis in axes or [0]:

            def step(i: Expr, product: Expr, x: Expr = x, axis: int = axis) -> Expr:
                return product * w("Gather", x, w("Reshape", i, [1]), axis=axis)

            ones = w("Expand", 1, w("Shape", w.summed(x, axis, keep=True)))
            x = w.repeat(w("Gather", w("Shape", x), axis), ones, step)
        return w("Reshape", x, w("Shape", rounded))

    if not axes and use.get("noop_with_empty_axes", 0):
        return w("Identity", name)
    is_small = w("Less", w("ReduceL1", rounded.cast(TensorProto.FLOAT), keepdims=0), _EXACT_DOUBLES)
    return w.either(is_small, partial(w, "Identity", rounded), term_by_term)


def _power(w: NodeWriter, use: _Sum) -> Expr:
    """By squaring. A whole power that is too large for a double has an exponent below 64."""
    base, given = (Expr(w, name) for name in use.node.inputs)
    rounded, exponent = w.like(use.node, base, given), given.cast(TensorProto.INT64)
    fraction = w("Abs", given.cast(TensorProto.FLOAT) - exponent.cast(TensorProto.FLOAT))
    is_small = w("Less", w("Abs", rounded.cast(TensorProto.FLOAT)), _EXACT_DOUBLES)
    power = w("Identity", 1)
    for _ in range(6):
        half = exponent / 2
        power *= w("Where", w("Equal", half * 2, exponent), 1, base)
        base, exponent = base * base, half
    return w("Where", w("Or", is_small, w("Less", 0.0, fraction)), rounded, power)
