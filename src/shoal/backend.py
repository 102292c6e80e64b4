"""shoal behind `onnx.backend.base.Backend`. The module itself suits ONNX's test runner."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from shoal.base.settings import check_platform
from shoal.errors import InputError

check_platform()  # What follows needs `fork` even to be imported.

from shoal.session.inference import InferenceSession  # noqa: E402

__all__ = [
    "Backend",
    "BackendRep",
    "is_compatible",
    "prepare",
    "run_model",
    "run_node",
    "supports_device",
]

_SESSION_KEYWORDS = ("threads", "tolerance", "cache_dir")


class BackendRep(base.BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._inputs = [arg.name for arg in session.get_inputs()]
        self._outputs = base.namedtupledict("Outputs", [arg.name for arg in session.get_outputs()])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes inputs by name, in order, or alone. Outputs can be had by position or by name."""
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(values) > len(self._inputs):
                raise InputError(
                    f"{len(values)} inputs were given, but the model takes {len(self._inputs)}",
                    hint=f"give {', '.join(map(repr, self._inputs)) or 'none'}",
                )
            inputs = dict(zip(self._inputs, values, strict=False))
        return self._outputs(*self._session.run(None, inputs))


class Backend(base.Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """Test runners pass settings of their own, so only `InferenceSession`'s are used."""
        settings = {name: kwargs[name] for name in _SESSION_KEYWORDS if name in kwargs}
        return BackendRep(
            InferenceSession(model, device=device.lower().replace("cpu:0", "cpu"), **settings)
        )

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one node on tensors, at `opset_version` or else the newest of its domain."""
        names = [name for name in node.input if name]
        given = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=False))
        feed = {name: np.asarray(value) for name, value in given.items()}
        graph = helper.make_graph(
            [node],
            "node",
            [
                helper.make_tensor_value_info(
                    name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape
                )
                for name, x in feed.items()
            ],
            [onnx.ValueInfoProto(name=name) for name in node.output if name],
        )
        newest = {
            "": onnx.defs.onnx_opset_version(),
            "ai.onnx.ml": onnx.defs.onnx_ml_opset_version(),
        }
        domain = "" if node.domain == "ai.onnx" else node.domain
        versions = {"": newest[""], domain: kwargs.get("opset_version", newest.get(domain, 1))}
        opsets = [helper.make_opsetid(*entry) for entry in versions.items()]
        return cls.prepare(helper.make_model(graph, opset_imports=opsets), device, **kwargs).run(
            feed
        )

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.upper() in ("CPU", "CPU:0")


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
