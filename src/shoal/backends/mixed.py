"""A model that ONNX Runtime cannot run as it stands, run in pieces behind the same interface."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from time import perf_counter
from typing import TYPE_CHECKING, Any

from shoal.backends.ort import OrtSession, OrtSettings
from shoal.errors import UnsupportedError
from shoal.model.signature import ModelMetadata, NodeArg, Signature

if TYPE_CHECKING:
    import onnx

    from shoal.backends.reference import ReferenceSession


@dataclass(frozen=True)
class LoadedPiece:
    """`reasons` say why it runs on the reference evaluator. With none, ONNX Runtime runs it."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: tuple[str, ...]
    reasons: tuple[str, ...]
    session: "OrtSession | ReferenceSession"
    fed_weights: Mapping[str, Any]

    @property
    def backend(self) -> str:
        return "reference evaluator" if self.reasons else "ONNX Runtime"


@dataclass(frozen=True)
class _Loaded:
    parts: list[LoadedPiece]
    signature: Signature
    constant_outputs: dict[str, Any]


class MixedSession:
    """Loads on first use. `model` gives it normalised, with its external data read."""

    def __init__(
        self, model: Callable[[], "onnx.ModelProto"], name: str, settings: OrtSettings
    ) -> None:
        self._model, self._name, self._settings = model, name, settings
        self._loaded: _Loaded | None = None
        self.seconds = 0.0

    def load(self) -> _Loaded:
        loaded = self._loaded = self._loaded or self._create()
        return loaded

    def unload(self) -> None:
        self._loaded = None

    def unoptimised(self) -> "MixedSession":
        return MixedSession(self._model, self._name, replace(self._settings, optimise=False))

    def signature(self) -> Signature:
        return self.load().signature

    def run(
        self, outputs: Sequence[str], feed: Mapping[str, Any], options: Any = None
    ) -> list[Any]:
        loaded, start = self.load(), perf_counter()
        absent = (arg.name for arg in loaded.signature.inputs if arg.name not in feed)
        values = {name: array.copy() for name, array in loaded.constant_outputs.items()}
        values |= {**dict.fromkeys(absent), **feed}
        for part in loaded.parts:
            given = {name: values[name] for name in part.inputs if name in values}
            results = part.session.run(part.outputs, {**given, **part.fed_weights}, options)
            values |= zip(part.outputs, results, strict=True)
        self.seconds += perf_counter() - start
        return [values[name] for name in outputs]

    def try_run(self, outputs: Sequence[str], feed: Mapping[str, Any], options: Any) -> None:
        """The reference evaluator takes no unchecked feed."""

    def plain(self) -> Any:
        raise UnsupportedError(
            f"this needs ONNX Runtime to run all of {self._name} as it stands, which it cannot do "
            "correctly",
            hint="`shoal check` says why; `InferenceSession.run` and `shoal run` work regardless",
        )

    at_its_best = plain

    def _create(self) -> _Loaded:
        from onnx import numpy_helper

        from shoal.backends.division import Division
        from shoal.backends.reference import ReferenceSession
        from shoal.model.graph.nodes import label_of

        model, parts = self._model(), []
        division = Division(model, self._settings.options)
        for piece in division.pieces():
            session: OrtSession | ReferenceSession
            if piece.reasons:
                session = ReferenceSession(piece.model, self._name)
            else:
                session = OrtSession(piece.model.SerializeToString, self._name, self._settings)
                session.load()
            nodes = tuple(map(label_of, piece.model.graph.node))
            parts.append(
                LoadedPiece(
                    piece.inputs, piece.outputs, nodes, piece.reasons, session, piece.fed_weights
                )
            )
        outputs = {value.name for value in model.graph.output}
        constants = {
            t.name: numpy_helper.to_array(t) for t in model.graph.initializer if t.name in outputs
        }
        return _Loaded(parts, _signature(model, division.types), constants)


def _signature(model: "onnx.ModelProto", types: Mapping[str, "onnx.TypeProto"]) -> Signature:
    from shoal.model.types import size_of, spell

    edges = (*model.graph.input, *model.graph.output)
    declared = {dim.dim_param for value in edges for dim in value.type.tensor_type.shape.dim}

    def argument(value: "onnx.ValueInfoProto") -> NodeArg:
        kind = types.get(value.name, value.type)
        sizes = map(size_of, kind.tensor_type.shape.dim)
        shape = [size if isinstance(size, int) or size in declared else None for size in sizes]
        return NodeArg(value.name, spell(kind), shape)

    graph = model.graph
    weights = {tensor.name for tensor in graph.initializer}
    properties = {entry.key: entry.value for entry in model.metadata_props}
    return Signature(
        [argument(value) for value in graph.input if value.name not in weights],
        [argument(value) for value in graph.output],
        [
            argument(value)
            for value in graph.input
            if value.name in weights and model.ir_version > 3
        ],
        ModelMetadata(
            model.producer_name,
            graph.name,
            graph.doc_string,
            model.domain,
            model.doc_string,
            model.model_version,
            properties,
        ),
    )


# Whatever runs a whole ONNX model, or a region that has no generated kernels.
General = OrtSession | MixedSession
