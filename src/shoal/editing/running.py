"""Runs a model exactly as it is written, so that two versions of it can be compared."""

from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx
from onnx import TensorProto

from shoal.backends.mixed import MixedSession
from shoal.backends.ort import OrtSession, OrtSettings
from shoal.base.threads import available_threads
from shoal.editing.graphs import parts
from shoal.editing.output import serialised
from shoal.editing.samples import Feed, Samples
from shoal.errors import ModelError
from shoal.model.graph.nodes import op_of
from shoal.model.graph.opsets import normalise
from shoal.model.graph.value_types import is_narrow, weightless
from shoal.model.reading.tensors import fill, is_external, location, read, span

_FATAL_ONLY = 4


class Snapshot:
    """A snapshot, of which `model` is a weightless copy. `folder` holds its external data."""

    def __init__(self, model: onnx.ModelProto, folder: Path, name: str) -> None:
        model = deepcopy(model)
        self.name, self._folder = name, folder
        self.outputs = [value.name for value in model.graph.output]
        self.ort_refusal = ""
        normalise(model)
        for node in model.graph.node:
            # A made-up category is often unknown, and would otherwise end the run.
            if op_of(node) == "ai.onnx.ml.OneHotEncoder":
                for attribute in node.attribute:
                    if attribute.name == "zeros":
                        attribute.i = 1
        self._content, self.model = serialised(model), weightless(model)

    def __call__(self, feed: Feed) -> list[Any]:
        return self.session.run(self.outputs, feed)

    @cached_property
    def samples(self) -> Samples:
        return Samples(self.model)

    @cached_property
    def tolerance(self) -> float:
        """Coarse types turn the last bit of a sum into a whole step."""
        halves = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
        types = [tensor.data_type for tensor in parts(self.model, TensorProto)]
        types += [tensor.elem_type for tensor in parts(self.model, onnx.TypeProto.Tensor)]
        quantises = any("QuantizeLinear" in node.op_type for node in self.model.graph.node)
        return 1e-2 if quantises or any(kind in halves for kind in types) else 1e-4

    @cached_property
    def session(self) -> OrtSession | MixedSession:
        graph, content, settings = self.model.graph, self._content, self._settings()
        if not any(is_narrow(value.type) for value in (*graph.input, *graph.output)):
            session = OrtSession(lambda: content, self.name, settings)
            try:
                session.load()
                return session
            except ModelError as error:
                self.ort_refusal = error.message.partition("cannot be loaded: ")[2]
        model = onnx.ModelProto.FromString(content)
        for tensor in filter(is_external, parts(model, TensorProto)):
            fill(tensor, read(self._folder / location(tensor), span(tensor)))
        mixed = MixedSession(lambda: model, self.name, settings)
        mixed.load()
        return mixed

    def _settings(self) -> OrtSettings:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        # Fusions depend on shapes and versions, and would differ where the models do not.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = False
        entries = {
            "session.model_external_initializers_file_folder_path": str(self._folder),
            # External weights then stay mapped, and shared between the two models.
            "session.disable_prepacking": "1",
            "session.force_spinning_stop": "1",
        }
        for key, value in entries.items():
            options.add_session_config_entry(key, value)
        return OrtSettings(available_threads(), options)
