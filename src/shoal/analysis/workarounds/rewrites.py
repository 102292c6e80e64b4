"""Which rewrites of ONNX Runtime's optimiser to turn off for a model, since they may change it.

Each is known to alter some model's answer, in a version of ONNX Runtime that shoal accepts. One
that gains little is always off. The others are off where a node is not plainly the ordinary case,
so a doubt costs only speed.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import onnx

from shoal import operators
from shoal.analysis.sensitivity import magnifies_rounding
from shoal.analysis.workarounds import rewrites_quantised as quantised
from shoal.errors import ModelError
from shoal.model.graph.view import OnnxGraph, OnnxNode, OnnxValue
from shoal.model.reading import proto
from shoal.model.reading.source import ModelSource
from shoal.model.types import declared_shape
from shoal.operators.registry import Trait

ALWAYS_OFF = frozenset(
    {
        *("NoopElimination", "AttentionFusion", "GatherToSliceFusion", "LabelEncoderFusion"),
        *("GemmTransposeFusion", "MatmulTransposeFusion", "MatMul_BatchNormalization_Fusion"),
        "DoubleQDQPairsRemover",
    }
)
# One that runs at two levels has a name for each.
_NORMS = ("LayerNormFusionL1", "LayerNormFusionL2", "SimplifiedLayerNormFusion")
_SKIP_NORMS = ("SkipLayerNormFusion", "EmbedLayerNormFusion")
_TRANSPOSES = ("TransposeOptimizer", "TransposeOptimizer_CPUExecutionProvider")
_MERGING, _QDQ = ("CommonSubexpressionElimination",), ("QDQSelectorActionTransformer",)
_BY_FIXED_SIZES = (
    "MatMulAddFusion",
    "ReshapeFusion",
    "ExpandElimination",
    "GatherSliceToSplitFusion",
)
# By the product, and the node after it that they move into its weights or its sum.
_FOLDINGS = {
    ("MatMul", "Mul"): "MatMulScaleFusion",
    ("MatMul", "Div"): "MatMulScaleFusion",
    ("Conv", "Mul"): "ConvMulFusion",
    ("Conv", "Add"): "ConvAddFusion",
    ("Conv", "BatchNormalization"): "ConvBNFusion",
}
# The rules read no tensor that is larger than a scale for each channel.
_SCALES_BYTES = 1 << 18


@dataclass(frozen=True)
class Hazard:
    """A node that `rewrites` may get wrong. `cause` is empty where that is only not ruled out."""

    node: onnx.NodeProto
    rewrites: tuple[str, ...]
    cause: str


def _odd_norm(division: OnnxNode) -> bool:
    """The fusions go by the operators, and take for granted how they are set and joined."""
    for position in (0, 1):
        root = division.input(position).maker("Sqrt")
        total = root and root.input(0).maker("Add")
        for mean in (x.maker("ReduceMean") for x in total.operands) if total else ():
            if total and mean and (power := mean.input(0).maker("Pow")):
                epsilon, exponent = total.input(1).constant(), power.input(1).constant()
                return not (
                    position == 1
                    and mean.get("keepdims") != 0
                    and epsilon is not None
                    and epsilon.shape in ((), (1,))
                    and epsilon.dtype == np.float32
                    and exponent is not None
                    and exponent.tolist() in (2, [2])
                    and _is_plainly_centred(power.input(0))
                    and _is_plainly_centred(division.input(0))
                )
    return False


def _is_plainly_centred(x: OnnxValue) -> bool:
    """If a mean is taken off at all. A single column would be broadcast by the gain."""
    if difference := x.maker("Sub"):
        x, mean = difference.input(0), difference.input(1).maker("ReduceMean")
        if x.maker("ReduceMean") or (mean and mean.get("keepdims") == 0):
            return False
    return not (x.dims and x.dims[-1] == 1)


def _odd_norm_of_sum(norm: OnnxNode) -> bool:
    total = norm.input(0).maker("Add")
    ranks = {len(x.dims) for x in (norm.input(0), *(total.operands if total else ())) if x.dims}
    is_last = norm.get("axis") in (None, -1, max(ranks, default=0) - 1)
    are_vectors = all(
        x.dims is None or (len(x.dims) == 1 and x.dims != [1]) for x in norm.operands[1:]
    )
    return bool(total) and not (is_last and are_vectors and not any(norm.outputs[1:]))


def _reciprocals(product: OnnxNode) -> Iterator[OnnxNode]:
    """The factors that are 1 / x, or may turn out to be once constants are folded."""
    for division in filter(None, (x.maker("Div") for x in product.operands)):
        one = division.input(0).constant()
        if not division.input(0).varies and (one is None or (one.size == 1 and one.item() == 1)):
            yield division


def _integer_reciprocal(product: OnnxNode) -> bool:
    ones = (division.input(0).constant() for division in _reciprocals(product))
    return any(one is not None and one.dtype.kind in "iu" for one in ones)


def _odd_reciprocal(product: OnnxNode) -> bool:
    """That of a square root is a float and cannot overflow, and norms are fused by way of it."""
    return not all(
        division.input(1).maker("Sqrt") and not getattr(division.input(0).constant(), "ndim", 0)
        for division in _reciprocals(product)
    )


def _has_extreme_scale(node: OnnxNode | None) -> bool:
    """Such a factor keeps a product from overflowing, and has to stay on its side of it."""
    scales = (x.constant() for x in node.operands if not x.varies) if node else ()
    sizes = (np.abs(x.astype(float)).max(initial=0) for x in scales if x is not None)
    return any(size and not 1e-9 < size < 1e9 for size in sizes)


def _scales_product(node: OnnxNode) -> bool:
    return any(x.maker("MatMul", "Conv") for x in node.operands) and _has_extreme_scale(node)


def _odd_clip(clip: OnnxNode) -> bool:
    least = clip.input(1).constant()
    is_plain = least is not None and least.dtype == np.float32 and not np.isnan(least).any()
    return bool(clip.input(0).maker("Relu")) and not is_plain


def _has_negative_zero(node: OnnxNode) -> bool:
    return any(x.f == 0 and np.signbit(x.f) for x in node.proto.attribute)


def _odd_range(gather: OnnxNode) -> bool:
    steps = gather.input(1).maker("Range")
    numbers = (x.constant() for x in steps.operands) if steps else ()
    return any(x is not None and (x < 0).any() for x in numbers)


def _transposed_by_vector(product: OnnxNode) -> bool:
    return bool(product.input(0).maker("Transpose")) and len(product.input(1).dims or ()) == 1


def _has_tiny_double(node: OnnxNode) -> bool:
    numbers = (x.constant() for x in node.operands if not x.varies)
    return any(x is not None and x.size == 1 and 0 < abs(x.item()) < 1e-45 for x in numbers)


def _odd_reshape(reshape: OnnxNode) -> bool:
    """It takes two sizes of one name for equal, though a feed may make them differ."""
    target = reshape.input(1).maker("Concat")
    shapes = (
        (x.maker("Shape", past=("Unsqueeze", "Gather")) for x in target.operands) if target else ()
    )
    is_foreign = any(x and x.input(0) is not reshape.input(0) for x in shapes)
    return is_foreign or bool(reshape.get("allowzero") or reshape.input(1).maker("Reshape"))


def _carries_changing_size(loop: OnnxNode) -> bool:
    """Its body declares the size that a value starts with, and gives back another."""
    body = loop.get("body")
    for start, end in zip(body.input[2:], body.output[1:], strict=False):
        first, last = declared_shape(start.type), declared_shape(end.type)
        if first and last and first != last and all(dim.dim_value for dim in first.dim):
            return True
    return False


def _is_padded(pool: OnnxNode) -> bool:
    return bool(pool.input(0).maker("Pad", past=("Transpose",)))


def _follows_reshaped_product(norm: OnnxNode) -> bool:
    moved = norm.input(0).maker("Reshape", "Transpose")
    return bool(moved and moved.input(0).maker("MatMul", past=("Reshape", "Transpose")))


def _resizes_by_axes(resize: OnnxNode) -> bool:
    return bool(resize.get("axes")) or resize.get("keep_aspect_ratio_policy") not in (
        None,
        b"stretch",
    )


# The operators (none stands for all), the test, the rewrites, and what they would do.
_Rule = tuple[str, Callable[[OnnxNode], object], tuple[str, ...], str]
_RULES: list[_Rule] = [
    ("Div", _odd_norm, _NORMS, "take these nodes for an ordinary norm"),
    ("LayerNormalization", _odd_norm_of_sum, _SKIP_NORMS, "normalise the last axis alone"),
    ("Mul", _integer_reciprocal, ("DivMulFusion",), "turn (1 / x) * z into z / x for integers"),
    ("Mul", _odd_reciprocal, ("DivMulFusion",), ""),
    ("Mul Div", _scales_product, ("MatMulScaleFusion", "ConvMulFusion"), ""),
    (
        "MatMul",
        lambda node: any(_has_extreme_scale(x.maker("Mul", "Div")) for x in node.operands),
        ("MatMulScaleFusion",),
        "apply a scale only after the product has overflowed",
    ),
    ("Clip", _odd_clip, ("FuseReluClip",), ""),
    ("MaxPool AveragePool", _is_padded, ("Pad_Fusion",), "merge a Pad into the pool's own padding"),
    ("Dropout", lambda node: node.has(2), ("EliminateDropout",), ""),
    ("Reshape", _odd_reshape, ("ReshapeFusion",), ""),
    ("Loop", _carries_changing_size, (*_BY_FIXED_SIZES, "ConstantFolding"), ""),
    ("Bernoulli", lambda node: True, _MERGING, ""),
    ("", _has_negative_zero, _MERGING, ""),
    ("Resize", _resizes_by_axes, ("NchwcTransformer",), ""),
    ("Resize", lambda node: node.get("axes"), _TRANSPOSES, ""),
    ("Pad", lambda node: node.has(3), _TRANSPOSES, ""),
    ("Hardmax", lambda node: True, _TRANSPOSES, ""),
    ("QuantizeLinear DequantizeLinear", lambda node: node.get("block_size"), _TRANSPOSES, ""),
    (
        "QuantizeLinear",
        quantised.odd_clamp,
        ("ReluQuantRewrite", "ClipQuantRewrite"),
        "drop a clamp",
    ),
    ("Conv ConvTranspose Gemm", quantised.has_floats, ("WeightBiasQuantization",), "round weights"),
    ("Conv Gemm MatMul", quantised.odd_product, _QDQ, "misread a scale or a zero point"),
    ("AveragePool Resize", quantised.odd_window, _QDQ, "compute it otherwise on integers"),
    ("QuantizeLinear", quantised.odd_softmax, _QDQ, ""),
    ("Conv Gemm MatMul", quantised.has_integer_weights, ("IntegerShortcuts",), ""),
    # These are off anyway, and only `shoal check` needs to know.
    ("Gather", _odd_range, (), "take negative indices for the ends of a slice"),
    ("MatMul", _transposed_by_vector, (), "lose the Transpose before a product with a vector"),
    (
        "Transpose",
        lambda node: node.get("perm") == [0, 1],
        (),
        "swap the axes that this leaves alone",
    ),
    ("Add Sub", _has_tiny_double, (), "take a tiny number for 0"),
    ("BatchNormalization", _follows_reshaped_product, (), "normalise another axis"),
    ("LabelEncoder", lambda node: node.input(0).maker("LabelEncoder"), (), "mix up two encoders"),
    ("QuantizeLinear", quantised.rounds_again, (), "skip one of two roundings"),
]


@lru_cache
def _rules_for(operator: str) -> list[_Rule]:
    return [rule for rule in _RULES if not rule[0] or operator in rule[0].split()]


def hazards(model: onnx.ModelProto) -> Iterator[Hazard]:
    """The model's functions are inlined. What is still in external data counts as unknown."""
    everywhere = list(OnnxGraph(model).all_nodes())
    for node in everywhere:
        for _, applies, rewrites, cause in _rules_for(node.op_type):
            with suppress(TypeError, ValueError, IndexError, AttributeError):  # A faulty node.
                if applies(node):
                    yield Hazard(node.proto, rewrites, cause)
    yield from _by_visible_rounding(everywhere)
    yield from _by_unequal_splits(everywhere)
    yield from _by_stale_sizes(model, everywhere)


def _by_visible_rounding(everywhere: Sequence[OnnxNode]) -> Iterator[Hazard]:
    """A whole sum stays whole when it is divided, but need not if each of its terms is."""
    waiting, seen = (
        [x for node in everywhere if magnifies_rounding(node.proto) for x in node.operands],
        set(),
    )
    while waiting:
        value = waiting.pop()
        node = value.node
        if node and value not in seen and not operators.has(node, Trait.HIDES_ROUNDING):
            seen.add(value)
            waiting += (*node.operands, *value.branches())
            varying = [x for x in node.operands if x.varies]
            product = varying[0].maker("MatMul", "Conv") if len(varying) == 1 else None
            if product and (folding := _FOLDINGS.get((product.op_type, node.op_type))):
                yield Hazard(node.proto, (folding,), "")


def _by_unequal_splits(everywhere: Sequence[OnnxNode]) -> Iterator[Hazard]:
    """Nodes are merged whatever their number of outputs."""
    evenly = [x for x in everywhere if x.op_type == "Split" and not (x.has(1) or x.get("split"))]
    if len({len(x.outputs) for x in evenly if not x.get("num_outputs")}) > 1:
        yield Hazard(evenly[0].proto, _MERGING, "")


def _by_stale_sizes(model: onnx.ModelProto, everywhere: Sequence[OnnxNode]) -> Iterator[Hazard]:
    """A value whose size follows the feed is declared at one size, as after an input is edited."""
    values = {n: x for node in everywhere for n, x in zip(node.inputs, node.operands, strict=True)}
    fixed = {n: x for n, x in values.items() if x.varies and x.dims and None not in x.dims}
    is_dynamic = any(
        x.varies and not x.node and None in (x.dims or [None]) for x in values.values()
    )
    measures = any(x.op_type in ("Shape", "Size") for x in everywhere)
    folding = ("ConstantFolding",) if measures else ()
    if not ((is_dynamic or folding) and any(x.node for x in fixed.values())):
        return
    from shoal.analysis.inference import analyse

    inferred = analyse(model).values
    for name, value in fixed.items():
        shape = inferred[name].shape if name in inferred else None
        if value.node and shape is not None and list(shape) != value.dims:
            yield Hazard(value.node.proto, (*_BY_FIXED_SIZES, *folding), "")
            return


def to_turn_off(model: onnx.ModelProto) -> list[str]:
    return sorted(ALWAYS_OFF.union(*(hazard.rewrites for hazard in hazards(model))))


def to_turn_off_in(source: ModelSource) -> list[str]:
    """For a model that is not parsed yet. It may lack what only its session's options supply."""
    with suppress(ModelError):
        parsed = proto.parse(source)
        if not parsed.defects:
            proto.embed(parsed.external, source, _SCALES_BYTES)
        return to_turn_off(proto.inlined(parsed.model, source.name))
    return sorted(ALWAYS_OFF)  # It is in ONNX Runtime's own format, and was optimised already.
