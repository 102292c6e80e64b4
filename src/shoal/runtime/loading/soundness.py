"""Whether a model can run at all, and what it takes and gives, as the general back ends see it."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import onnx

from shoal.backends.ort import OrtSession, OrtSettings
from shoal.errors import ModelError
from shoal.model.reading import tensors
from shoal.model.reading.source import ModelSource
from shoal.model.signature import Signature
from shoal.runtime.loading.fallback import fallback_session

_MOST_COPIED_BYTES = 256 << 20


@dataclass(frozen=True)
class Outline:
    """A model whose large matrices are inputs, so that ONNX Runtime need not read them."""

    content: bytes
    matrices: frozenset[str]

    @classmethod
    def of(cls, model: onnx.ModelProto) -> "Outline | None":
        """The matrices are the weights that are still external. None if it would not serve."""
        weights = model.graph.initializer
        matrices = frozenset(t.name for t in weights if tensors.is_external(t))
        rest = sum(
            tensors.byte_size(t.data_type, t.dims) for t in weights if t.name not in matrices
        )
        inputs = {value.name for value in model.graph.input}
        is_overridable = model.ir_version >= 4 and not matrices.isdisjoint(inputs)
        if not matrices or is_overridable or rest > _MOST_COPIED_BYTES:
            return None
        outline = copy.deepcopy(model)
        graph = outline.graph
        for i, t in reversed(list(enumerate(weights))):
            if t.name in matrices:
                del graph.initializer[i]
                if t.name not in inputs:
                    graph.input.append(
                        onnx.helper.make_tensor_value_info(t.name, t.data_type, t.dims)
                    )
        return cls(outline.SerializeToString(), matrices)

    def signature(self, settings: OrtSettings) -> Signature:
        found = OrtSession(lambda: self.content, "an outline", settings).signature()
        return replace(found, inputs=[x for x in found.inputs if x.name not in self.matrices])


def judge(
    original: ModelSource,
    core: ModelSource,
    external: Mapping[str, str],
    outline: Outline | None,
    settings: OrtSettings,
    mixed: bool,
) -> tuple[Signature, bool]:
    """The core's signature, and whether it needs the `mixed` back end. A faulty model raises."""
    if outline:
        with suppress(ModelError):  # Some operators insist on constant weights.
            return outline.signature(settings), False
    if not mixed:
        with suppress(ModelError):
            return fallback_session(core, external, settings, mixed=False).signature(), False
    _require_sound(original)
    return fallback_session(core, external, settings, mixed=True).signature(), True


def _require_sound(source: ModelSource) -> None:
    """The reference evaluator would run nonsense that ONNX Runtime refuses."""
    from shoal.analysis.check import faults

    found = [fault for fault in faults(source) if not fault.is_warning]
    if found:
        others = f"; `shoal check` lists all {len(found)} faults" if len(found) > 1 else ""
        first = found[0]
        place = f"node {first.node!r} ({first.operator}): " if first.node else ""
        raise ModelError(
            f"{source.name} cannot be run: {place}{first.cause}", first.remedy + others
        )
