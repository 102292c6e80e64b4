"""A problem at given sizes as cuDNN graphs, in plain data. `libcudnn` builds them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from shoal.backends.cuda.lowering import Problem
from shoal.base.sizes import Dim, evaluate
from shoal.ir import steps
from shoal.ir.attributes import Span
from shoal.ir.steps import Access, Formula

Numbers = tuple[int, ...]

_POINTWISE = {
    **{name: name for name in ("add", "sub", "mul", "min", "max", "neg", "abs")},
    **{name: name for name in ("gelu", "sigmoid", "tanh", "erf")},
    "gelu_tanh": "gelu_approx_tanh",
}
# cuDNN's axes are N, C, H, W, wherever they lie in memory.
_CHANNELS_FIRST = (0, 3, 1, 2)
# Its engines count elements in 32 bits, and its tensors must start on 16 bytes.
_MOST_ELEMENTS = 2**31 - 1
_START = 8


@dataclass(frozen=True)
class CudnnOperand:
    """Elements from `offset` in one of the problem's buffers, or else the number `value`."""

    buffer: int | None
    offset: int
    dims: Numbers
    strides: Numbers
    dtype: str
    value: float = 0.0


@dataclass(frozen=True)
class CudnnNode:
    """A method of the frontend's graph. `inputs` count the operands first, and then the nodes."""

    method: str
    inputs: Numbers
    options: tuple[tuple[str, Numbers | float], ...] = ()


@dataclass(frozen=True)
class CudnnGraph:
    """`out` is the last node's value. If `is_exact`, no engine may round its operands."""

    kind: str
    operands: tuple[CudnnOperand, ...]
    nodes: tuple[CudnnNode, ...]
    out: CudnnOperand
    is_exact: bool

    @property
    def mask(self) -> CudnnOperand | None:
        """What attention adds to its scores."""
        return self.operands[3] if self.kind == "attention" and len(self.operands) > 3 else None


class _Inexpressible(Exception):
    pass


def graphs_for(problem: Problem, sizes: Mapping[str, int]) -> list[CudnnGraph]:
    """Each way to put the problem to cuDNN, if there is any."""
    found = []
    for kind in _KINDS.get(type(problem.op), ()):
        try:
            found.append(_Describer(problem, sizes, kind).graph())
        except _Inexpressible:
            continue
    return found


# A product over weights is a convolution of 1 × 1 too, for which cuDNN has ready-made kernels.
_KINDS: dict[type[steps.Operation], tuple[str, ...]] = {
    steps.Conv: ("conv",),
    steps.Linear: ("conv", "matmul"),
    steps.MatMul: ("matmul",),
    steps.Attention: ("attention",),
}


class _Describer:
    def __init__(self, problem: Problem, sizes: Mapping[str, int], kind: str) -> None:
        self._problem, self._sizes, self._kind = problem, sizes, kind
        self._shape = self._numbers(problem.op.shape)
        self._operands: list[CudnnOperand] = []

    def graph(self) -> CudnnGraph:
        op, shape = self._problem.op, self._shape
        if isinstance(op, steps.Attention):
            nodes, shape = [self._attention(op)], (*shape[:-1], *self._numbers([op.width]))
        else:
            assert isinstance(op, steps.Product | steps.MatMul)
            first = self._product(op) if isinstance(op, steps.Product) else self._matmul(op)
            nodes = self._with_epilogue(first, op.epilogue)
        a, b, *_ = self._operands
        written = math.prod(self._numbers(self._problem.shapes[op.out.buffer or 0]))
        _require(a.dtype == b.dtype and math.prod(shape) == written)
        is_tf32 = isinstance(op, steps.Product) and op.arithmetic == "tf32"
        out = self._operand(op.out, shape)
        is_exact = a.dtype == "float32" and not is_tf32
        _require(not is_exact or steps.longest_sum(op, self._sizes) <= steps.DRIFTING_SUM)
        return CudnnGraph(self._kind, tuple(self._operands), tuple(nodes), out, is_exact)

    def _product(self, op: steps.Product) -> CudnnNode:
        *rows, features = self._shape
        if isinstance(op, steps.Conv):
            return self._convolution(op, features)
        self._add(self._operand(op.a, (*rows, op.depth)))
        if self._kind == "matmul":
            self._add(self._placed(op.weights, (1, op.depth, features), (0, 1, op.depth)))
            return CudnnNode("matmul", (0, 1))
        self._add(self._placed(op.weights, (features, op.depth, 1, 1), (op.depth, 1, 0, 0)))
        ones = ("stride", (1, 1)), ("dilation", (1, 1))
        return CudnnNode("conv_fprop", (0, 1), (("padding", (0, 0)), *ones))

    def _convolution(self, op: steps.Conv, features: int) -> CudnnNode:
        (down, across), channels = op.spans, op.channels
        image, before = (
            self._numbers([down.size, across.size]),
            self._numbers([down.pad, across.pad]),
        )
        after = tuple(map(_padding_after, op.spans, image, before, self._shape[1:3]))
        self._add(self._operand(op.a, (self._shape[0], *image, channels * op.groups)))
        dims = (features, channels, down.taps, across.taps)
        self._add(self._placed(op.weights, dims, (op.depth, 1, across.taps * channels, channels)))
        uneven = ("pre_padding", before), ("post_padding", after)
        options = (
            *([("padding", before)] if before == after else uneven),
            ("stride", (down.stride, across.stride)),
            ("dilation", (down.dilation, across.dilation)),
        )
        return CudnnNode("conv_fprop", (0, 1), options)

    def _matmul(self, op: steps.MatMul) -> CudnnNode:
        (*batch, rows, columns), (depth,) = self._shape, self._numbers([op.depth])
        self._add(self._operand(op.a, (*batch, rows, depth)))
        self._add(self._operand(op.b, (*batch, depth, columns)))
        return CudnnNode("matmul", (0, 1))

    def _attention(self, op: steps.Attention) -> CudnnNode:
        (*heads, queries, keys), (depth, width) = self._shape, self._numbers([op.depth, op.width])
        turned = replace(op.k, strides=(*op.k.strides[:-2], op.k.strides[-1], op.k.strides[-2]))
        self._add(self._operand(op.q, (*heads, queries, depth)))
        self._add(self._operand(turned, (*heads, keys, depth)))
        self._add(self._operand(op.v, (*heads, keys, width)))
        _require(all(x.dtype == "float16" for x in self._operands))
        scale, bias = _scale_and_bias(op.scores)
        if bias:
            self._add(self._operand(bias, self._shape, broadcast=True))
        return CudnnNode("sdpa", tuple(range(len(self._operands))), (("attn_scale", scale),))

    def _with_epilogue(self, first: CudnnNode, epilogue: Formula) -> list[CudnnNode]:
        _require(all(term.dtype == "float32" for term in epilogue))
        calls = {i: _call(term, epilogue) for i, term in enumerate(epilogue) if term.args}
        values: dict[int, int] = {}
        for i in sorted({arg for _, args in calls.values() for arg in args} - calls.keys()):
            term = epilogue[i]
            if term.access:
                values[i] = self._add(self._operand(term.access, self._shape, broadcast=True))
            elif term.op == "literal":
                ones = (1,) * len(self._operands[0].dims)
                values[i] = self._add(
                    CudnnOperand(None, 0, ones, ones, "float32", float(term.value))
                )
        result = len(self._operands)
        values |= {i: result for i, term in enumerate(epilogue) if term.op == "result"}
        nodes = [first]
        for i, (method, args) in calls.items():
            # cuDNN fuses along the path from the product, which has to be the first input.
            inputs = [values[arg] for arg in args]
            inputs.sort(key=lambda x: method != "sub" and x < result)
            _require(max(inputs) >= result)
            values[i] = result + len(nodes)
            nodes.append(CudnnNode(method, tuple(inputs)))
        _require(values.get(len(epilogue) - 1) == result + len(nodes) - 1)
        return self._bias_last(nodes) if self._kind == "conv" else nodes

    def _bias_last(self, nodes: list[CudnnNode]) -> list[CudnnNode]:
        """cuDNN's ready-made kernels add the residual first. Any other order has to be compiled."""
        result = len(self._operands)
        if [node.method for node in nodes[1:3]] != ["add", "add"]:
            return nodes
        (first, bias), (second, residual) = nodes[1].inputs, nodes[2].inputs
        is_chain = (first, second) == (result, result + 1) and max(bias, residual) < result
        if not is_chain or any(second in node.inputs for node in nodes[3:]):
            return nodes
        addends = sorted((bias, residual), key=lambda i: -math.prod(self._operands[i].dims))
        adds = (CudnnNode("add", pair) for pair in zip((first, second), addends, strict=True))
        return [nodes[0], *adds, *nodes[3:]]

    def _add(self, operand: CudnnOperand) -> int:
        self._operands.append(operand)
        return len(self._operands) - 1

    def _numbers(self, dims: Sequence[Dim]) -> Numbers:
        return tuple(evaluate(dim, self._sizes) for dim in dims)

    def _operand(self, access: Access, shape: Numbers, *, broadcast: bool = False) -> CudnnOperand:
        """With axes of size 1 in front, up to the rank that this kind of graph has."""
        missing = (3 if self._kind == "matmul" else 4) - len(shape)
        _require(missing >= 0)
        dims, strides = (1,) * missing + shape, (0,) * missing + self._numbers(access.strides)
        if broadcast:
            dims = tuple(dim if stride else 1 for dim, stride in zip(dims, strides, strict=True))
        if self._kind == "conv":
            dims, strides = (tuple(x[axis] for axis in _CHANNELS_FIRST) for x in (dims, strides))
        return self._placed(access, dims, strides)

    def _placed(self, access: Access, dims: Numbers, strides: Numbers) -> CudnnOperand:
        assert access.buffer is not None
        (offset,) = self._numbers([access.offset])
        _require(all(stride > 0 or dim == 1 for dim, stride in zip(dims, strides, strict=True)))
        strides = _spelled_out(dims, strides, self._kind)
        extent = max(dim * stride for dim, stride in zip(dims, strides, strict=True))
        _require(offset % _START == 0 and extent <= _MOST_ELEMENTS)
        return CudnnOperand(
            access.buffer, offset, dims, strides, self._problem.dtypes[access.buffer]
        )


def _require(condition: bool) -> None:
    if not condition:
        raise _Inexpressible


def _spelled_out(dims: Numbers, strides: Numbers, kind: str) -> Numbers:
    """cuDNN tells a layout by its strides, so an axis of size 1 needs the one it would have."""
    spelled, extent = list(strides), 1
    for axis in (1, 3, 2, 0) if kind == "conv" else reversed(range(len(dims))):
        if dims[axis] == 1:
            spelled[axis] = extent
        extent = max(extent, dims[axis] * spelled[axis])
    return tuple(spelled)


def _padding_after(span: Span, size: int, before: int, windows: int) -> int:
    """What gives that many windows: as much as `before` if that does, since more engines can."""
    least = (windows - 1) * span.stride + span.reach - size - before
    after = before if least <= before < least + span.stride else max(0, least)
    _require(before >= 0 and after < least + span.stride)
    return after


def _call(term: steps.Term, formula: Formula) -> tuple[str, Numbers]:
    _require(term.op in _POINTWISE)
    others = [arg for arg in term.args if _literal(formula[arg]) != 0]
    if term.op == "max" and len(others) == 1:
        return "relu", tuple(others)
    return _POINTWISE[term.op], term.args


def _literal(term: steps.Term) -> float | None:
    return float(term.value) if term.op == "literal" else None


def _scale_and_bias(scores: Formula) -> tuple[float, Access | None]:
    """cuDNN's attention takes scores of the form result · scale + bias."""
    term, scale, bias = scores[-1], 1.0, None
    if term.op == "add":
        for own, other in _both_ways(term, scores):
            if other.op == "load" and not other.gathers:
                term, bias = own, other.access
                break
    while term.op != "result":
        _require(term.op in ("mul", "div"))
        ways = list(_both_ways(term, scores))[: 2 if term.op == "mul" else 1]
        scaled = [(own, factor) for own, other in ways if (factor := _literal(other))]
        _require(bool(scaled))
        scale *= scaled[0][1] if term.op == "mul" else 1 / scaled[0][1]
        term = scaled[0][0]
    return scale, bias


def _both_ways(term: steps.Term, formula: Formula) -> Iterator[tuple[steps.Term, steps.Term]]:
    a, b = (formula[arg] for arg in term.args)
    yield from ((a, b), (b, a))
