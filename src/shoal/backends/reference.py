"""ONNX's reference evaluator: slow, but it runs what ONNX Runtime refuses or gets wrong."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from shoal.backends.reference_repairs import Evaluator
from shoal.errors import InputError, ModelError
from shoal.operators.spatial.exact_resize import with_exact_resizes


class ReferenceSession:
    def __init__(self, model: onnx.ModelProto, name: str) -> None:
        try:
            self._evaluator = Evaluator(with_exact_resizes(model, for_ort=False))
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
