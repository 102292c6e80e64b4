"""The multiply-adds of each operator that has many, as products of its sizes."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import onnx

from shoal.base.sizes import Dim
from shoal.model.inference.values import Value

Shape = tuple[Dim | None, ...]
Products = Iterator[Shape]

PRODUCTS, CONVOLUTIONS, ATTENTION = "matrix products", "convolutions", "attention"
RECURRENT, TREES = "recurrent layers", "trees"


class NoRule(Exception):
    """shoal has no count for this form of the operator."""


@dataclass(frozen=True)
class Operands:
    """A node's shapes and attributes. Asking for one that is not known raises LookupError."""

    node: onnx.NodeProto
    values: Mapping[str, Value]

    def has(self, position: int) -> bool:
        return position < len(self.node.input) and bool(self.node.input[position])

    def __getitem__(self, position: int) -> Shape:
        return self._shape(self.node.input[position])

    @property
    def result(self) -> Shape:
        return self._shape(self.node.output[0])

    def attribute(self, name: str) -> onnx.AttributeProto:
        """An absent attribute reads as zero or empty."""
        return next((a for a in self.node.attribute if a.name == name), onnx.AttributeProto())

    def _shape(self, name: str) -> Shape:
        shape = self.values[name].shape
        if shape is None:
            raise LookupError(name)
        return shape


def _matmul(x: Operands) -> Products:
    yield *x.result, x[0][-1]


def _gemm(x: Operands) -> Products:
    yield *x[0], x.result[-1]


def _fused_matmul(x: Operands) -> Products:
    rows = 0 if x.attribute("transBatchA").i else -2
    yield *x.result, x[0][rows if x.attribute("transA").i else -1]


def _einsum(x: Operands) -> Products:
    equation = x.attribute("equation").s.decode(errors="replace").replace(" ", "")
    left, arrow, kept = equation.partition("->")
    if left.count(",") > 1:  # The count depends on the order of the products.
        raise NoRule
    sizes: dict[str, Dim | None] = {}
    for position, letters in enumerate(left.split(",")):
        before, _, after = letters.partition("...")
        sizes.update(zip(before, x[position], strict=False))
        sizes.update(zip(reversed(after), reversed(x[position]), strict=False))
    summed = [n for c, n in sizes.items() if (c not in kept if arrow else left.count(c) > 1)]
    if "," in left and summed:
        yield *x.result, *summed


def _linear_model(x: Operands) -> Products:
    yield *x[0][:-1], len(x.attribute("coefficients").floats)
    yield *x[0][:-1], len(x.attribute("support_vectors").floats)


def _convolution(x: Operands, weights: int = 1) -> Products:
    yield *x.result, *x[weights][1:]


def _transposed_convolution(x: Operands) -> Products:
    yield *x[0], *x[1][1:]


def _attention(x: Operands, past: int = 4) -> Products:
    """Every query meets every key twice: for its score, and for its share of the result."""
    if len(x[0]) == 5 or (x.has(1) and len(x[1]) == 5):  # Queries, keys and values in one tensor.
        raise NoRule
    queries = x[0] if x.has(1) else x.result
    for keys in (x[1 if x.has(1) else 0][-2], x[past][-2] if x.has(past) else 0):
        yield *queries, keys
        yield *x.result, keys


def _projecting_attention(x: Operands, past: int = 4) -> Products:
    *rows, _ = x[0]
    yield *rows, *x[1]
    widths = x.attribute("qkv_hidden_sizes").ints
    for keys in (rows[-1], x[past][-2] if x.has(past) else 0):
        yield *rows, widths[0] if widths else x.result[-1], keys
        yield *x.result, keys


def _recurrent(x: Operands) -> Products:
    for weights in (x[1], x[2]):
        yield *x[0][:2], *weights


def _keyed_trees(x: Operands) -> Products:
    names = ("treeids", "nodeids", "truenodeids", "falsenodeids")
    columns = (x.attribute(f"nodes_{name}").ints for name in names)
    branches, trees = {}, defaultdict(list)
    modes = x.attribute("nodes_modes").strings
    for mode, tree, node, yes, no in zip(modes, *columns, strict=False):
        if mode != b"LEAF":
            branches[tree, node] = [(tree, yes), (tree, no)]
            trees[tree].append((tree, node))
    below = {child for children in branches.values() for child in children}
    roots = [next((n for n in nodes if n not in below), nodes[0]) for nodes in trees.values()]
    yield *x[0][:-1], _depths(roots, branches)


def _indexed_trees(x: Operands) -> Products:
    branches: dict[int, list[int]] = defaultdict(list)
    for side in ("true", "false"):
        children = x.attribute(f"nodes_{side}nodeids").ints
        leaves = x.attribute(f"nodes_{side}leafs").ints
        for node, (child, is_leaf) in enumerate(zip(children, leaves, strict=False)):
            branches[node] += [] if is_leaf else [child]
    yield *x[0][:-1], _depths(x.attribute("tree_roots").ints, branches)


def _depths(roots: Iterable[Hashable], branches: Mapping[Any, Sequence[Hashable]]) -> int:
    """The sum of the trees' longest paths. No branch is visited twice, even in a damaged tree."""
    total, unseen = 0, dict(branches)
    for root in roots:
        level = [root]
        while level := [node for node in level if node in unseen]:
            total += 1
            level = [child for node in level for child in unseen.pop(node, ())]
    return total


_Rule = Callable[[Operands], Products]
_ONNX, _ML, _ORT = "", "ai.onnx.ml", "com.microsoft"
_TABLE: list[tuple[str, str, str, _Rule]] = [
    (PRODUCTS, _ONNX, "MatMul MatMulInteger QLinearMatMul GroupedMatMul", _matmul),
    (PRODUCTS, _ORT, "DynamicQuantizeMatMul MatMulIntegerToFloat MatMulNBits MatMulBnb4", _matmul),
    (PRODUCTS, _ONNX, "Gemm", _gemm),
    (PRODUCTS, _ORT, "FusedGemm QGemm", _gemm),
    (PRODUCTS, _ORT, "FusedMatMul", _fused_matmul),
    (PRODUCTS, _ONNX, "Einsum", _einsum),
    (PRODUCTS, _ML, "LinearClassifier LinearRegressor SVMClassifier SVMRegressor", _linear_model),
    (CONVOLUTIONS, _ONNX, "Conv ConvInteger DeformConv CausalConvWithState", _convolution),
    (CONVOLUTIONS, _ORT, "FusedConv", _convolution),
    (CONVOLUTIONS, _ONNX, "QLinearConv", partial(_convolution, weights=3)),
    (CONVOLUTIONS, _ORT, "QLinearConv", partial(_convolution, weights=3)),
    (CONVOLUTIONS, _ONNX, "ConvTranspose", _transposed_convolution),
    (ATTENTION, _ONNX, "Attention", _attention),
    (ATTENTION, "ai.onnx.preview", "FlexAttention", _attention),
    (ATTENTION, _ORT, "MultiHeadAttention", partial(_attention, past=6)),
    (ATTENTION, _ORT, "GroupQueryAttention", partial(_attention, past=3)),
    (ATTENTION, _ORT, "Attention", _projecting_attention),
    (ATTENTION, _ORT, "QAttention", partial(_projecting_attention, past=8)),
    (RECURRENT, _ONNX, "RNN GRU LSTM", _recurrent),
    (RECURRENT, _ORT, "DynamicQuantizeLSTM", _recurrent),
    (TREES, _ML, "TreeEnsembleClassifier TreeEnsembleRegressor", _keyed_trees),
    (TREES, _ML, "TreeEnsemble", _indexed_trees),
]

# By domain and operator: the kind of work, and its count.
RULES = {
    (domain, operator): (kind, rule)
    for kind, domain, operators, rule in _TABLE
    for operator in operators.split()
}


def may_be_heavy(domain: str, operator: str) -> bool:
    """Whether leaving an operator out of the count could hide much work."""
    heavy = operator in ("DFT", "STFT", "Det", "LinearAttention")
    return heavy or domain not in (_ONNX, _ML) or (domain, operator) in RULES
