"""ONNX's reference evaluator: slow, but it runs what ONNX Runtime refuses or gets wrong."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from onnx.reference.ops import op_max_pool

from shoal.errors import InputError, ModelError
from shoal.model import trees
from shoal.model.trees.reading import read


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


class ReferenceSession:
    def __init__(self, model: onnx.ModelProto, name: str) -> None:
        try:
            self._evaluator = ReferenceEvaluator(model, new_ops=_OVERRIDES)
        except MemoryError:
            raise
        except Exception as error:  # It raises whatever its operators do.
            cause = str(error).strip().partition("\n")[0][:300]
            operators = ", ".join(dict.fromkeys(node.op_type for node in model.graph.node))
            raise ModelError(
                f"{name} cannot be run: ONNX Runtime refuses {operators} as it is used here, "
                f"and so does ONNX's reference evaluator: {cause}",
                hint="export the model with another operator set or element type",
            ) from error

    def run(
        self, outputs: Sequence[str], feed: Mapping[str, Any], options: Any = None
    ) -> list[Any]:
        try:
            with np.errstate(all="ignore"):
                return [_own(value) for value in self._evaluator.run(list(outputs), dict(feed))]
        except MemoryError:
            raise
        except Exception as error:
            raise InputError(
                f"the model failed on this feed: {str(error.__cause__ or error).strip()[:300]}",
                hint="check the feed's sizes and values against what the model was made for",
            ) from error


def _own(value: Any) -> Any:
    """As ONNX Runtime would give it: no view of a feed or a weight, and strings as objects."""
    if value is None or isinstance(value, dict):
        return value
    if isinstance(value, list):
        return [_own(item) for item in value]
    array = np.array(value, order="C")
    return array.astype(object) if array.dtype.kind == "U" else array
