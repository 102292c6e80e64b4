"""Where ONNX's reference evaluator is itself wrong: what is repaired, and what is not trusted."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from onnx.reference.ops import op_max_pool

from shoal.model import trees
from shoal.model.trees.reading import read
from shoal.operators.classical.encoders import value_for_nan
from shoal.operators.spatial.fourier import ROUNDING, TRACE

_SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")
_RECURRENT = ("RNN", "GRU", "LSTM")
# A sum in sixteen bits stops growing after a few hundred terms.
_SUMMING = (
    *("ReduceSum", "ReduceMean", "ReduceProd", "ReduceL1", "ReduceL2", "ReduceSumSquare"),
    *("ReduceLogSum", "ReduceLogSumExp", "CumSum", "Softmax", "LogSoftmax", "MatMul", "Gemm"),
    *("Einsum", "Conv", "ConvTranspose", "AveragePool", "GlobalAveragePool", "LpPool"),
    *("LpNormalization", "InstanceNormalization", "MeanVarianceNormalization"),
)

_Run = Callable[..., tuple[Any, ...]]


def flaw_of(node: onnx.NodeProto) -> str | None:
    """What of this node the evaluator would silently get wrong."""
    given = {attribute.name: attribute for attribute in node.attribute}
    if node.op_type in _RECURRENT:
        ignored = given.keys() & {"clip", "input_forget", "activation_alpha", "activation_beta"}
        ignored |= {"sequence_lens"} if any(node.input[4:5]) else set()
        usual = {
            "RNN": [b"Tanh"],
            "GRU": [b"Sigmoid", b"Tanh"],
            "LSTM": [b"Sigmoid", b"Tanh", b"Tanh"],
        }
        if "activations" in given and list(given["activations"].strings) not in (
            usual[node.op_type],
            usual[node.op_type] * 2,
        ):
            ignored.add("activations")
        return min(
            (name for name in ignored if name != "input_forget" or given[name].i), default=None
        )
    if node.op_type == "ConvTranspose" and "group" in given and given["group"].i > 1:
        return "groups"
    return "broadcasting along an axis" if {"broadcast", "axis"} <= given.keys() else None


class Evaluator(ReferenceEvaluator):
    """Subgraphs and functions get evaluators of this class too."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        keywords["new_ops"] = _OVERRIDES
        super().__init__(*arguments, **keywords)
        for each in self.rt_nodes_:
            node = each.onnx_node
            if (value := value_for_nan(node)) is not None:
                each.run = functools.partial(_with_nan_key, each.run, value)
            if node.domain:
                continue
            if node.op_type in _SOFTMAXES and self.opsets.get("", 13) < 13:
                each.run = functools.partial(_flattened, node)
            if node.op_type == "STFT":
                each.run = functools.partial(_as_in_pytorch, each.run)
            if node.op_type == "Resize" and len(node.input) > 2:
                each.run = functools.partial(_with_exact_box, each.run)
            if node.op_type == "Resize" and _only_moves(each):
                each.run = functools.partial(_by_position, each.run)
            if node.op_type in _SUMMING:
                each.run = functools.partial(_widened, each.run)


def _flattened(node: onnx.NodeProto, x: Any, **_: Any) -> tuple[Any, ...]:
    """Before opset 13, these work on everything from `axis` on."""
    axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 1)
    rows = x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))
    modern = onnx.helper.make_node(node.op_type, ["x"], ["y"])
    (y,) = ReferenceEvaluator(modern).run(None, {"x": rows})
    return (np.reshape(y, x.shape),)


def _with_nan_key(run: _Run, value: Any, x: Any, **keywords: Any) -> tuple[Any, ...]:
    """A LabelEncoder's key may be NaN, which the evaluator's dictionary never finds."""
    (y,) = run(x, **keywords)
    return (np.where(np.isnan(x), value, y),)


def _as_in_pytorch(run: _Run, signal: Any, *others: Any, **keywords: Any) -> tuple[Any, ...]:
    """PyTorch exports a real signal without its last axis, and gives real bins the angle +π."""
    (y,) = run(signal[..., None] if signal.ndim == 2 else signal, *others, **keywords)
    size, imaginary = abs(y[..., 0]), y[..., 1]
    is_lost = abs(imaginary) < size * (ROUNDING if y.dtype == np.float32 else 0)
    return (np.stack([y[..., 0], np.where(is_lost, size * TRACE, imaginary)], -1),)


def _with_exact_box(run: _Run, x: Any, box: Any, *others: Any, **keywords: Any) -> tuple[Any, ...]:
    """In float32, a crop that ends at the image's edge can round past it, and be extrapolated."""
    return run(x, box if box is None else box.astype(np.float64), *others, **keywords)


def _only_moves(resize: Any) -> bool:
    transform = getattr(resize, "coordinate_transformation_mode", None)
    return bool(resize.mode == "nearest" and transform != "tf_crop_and_resize")


def _by_position(run: _Run, x: Any, *others: Any, **keywords: Any) -> tuple[Any, ...]:
    """Even the nearest pixel is weighed in doubles, which spoils large integers and infinities."""
    (positions,) = run(np.arange(x.size).reshape(x.shape), *others, **keywords)
    return (x.ravel()[positions],)


def _widened(run: _Run, *inputs: Any, **keywords: Any) -> tuple[Any, ...]:
    dtype = inputs[0].dtype
    if dtype.name not in ("float16", "bfloat16"):
        return run(*inputs, **keywords)
    wide = (x.astype(np.float32) if x is not None and x.dtype == dtype else x for x in inputs)
    return tuple(np.asarray(y).astype(dtype) for y in run(*wide, **keywords))


class _Forest(OpRun):
    """The evaluator's own forests are slow, and disagree with the training libraries."""

    op_domain = "ai.onnx.ml"

    def _load_attributes(self) -> None:
        self.attributes_names_, self.has_linked_attribute = set(), False
        self._read = functools.cache(functools.partial(read, self.onnx_node))

    def _run(self, *inputs: Any, **attributes: Any) -> tuple[Any, ...]:
        (x,) = inputs
        rows = np.atleast_2d(x).astype(np.float64 if x.dtype == np.float64 else np.float32)
        forest, scoring = self._read(rows.dtype)
        *labels, scores = scoring.apply(forest, forest.votes(rows))
        return *labels, scores.astype(x.dtype if self.op_type == "TreeEnsemble" else np.float32)


class MaxPool(op_max_pool.MaxPool):
    """With dilations, the evaluator's own pads SAME_LOWER as it does SAME_UPPER."""

    def _run(self, x: Any, **given: Any) -> Any:  # type: ignore[override]
        if given["auto_pad"] in ("SAME_UPPER", "SAME_LOWER") and given["dilations"]:
            size, stride = np.array(x.shape[2:]), np.array(given["strides"] or 1)
            reach = (np.array(given["kernel_shape"]) - 1) * given["dilations"] + 1
            total = np.maximum((size - 1) // stride * stride + reach - size, 0)
            before = (total + (given["auto_pad"] == "SAME_LOWER")) // 2
            pads = [*before.tolist(), *(total - before).tolist()]
            given |= {"auto_pad": "NOTSET", "pads": pads, "ceil_mode": 0}
        return super()._run(x, **given)  # type: ignore[no-untyped-call]


_OVERRIDES: list[type[OpRun]] = [MaxPool, *(type(name, (_Forest,), {}) for name in trees.OPERATORS)]
