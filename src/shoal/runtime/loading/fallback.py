"""A whole model on the general back ends, read again whenever they need it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from shoal.backends.mixed import General, MixedSession
from shoal.backends.ort import OrtSession, OrtSettings
from shoal.errors import ModelError
from shoal.model.reading.source import ModelSource

if TYPE_CHECKING:
    import onnx


class Fallback:
    """`session` runs the core wherever the plan does not. `original` runs the very file."""

    def __init__(self, session: General, original: General, *, has_edges: bool) -> None:
        self.session, self.original, self._has_edges = session, original, has_edges

    @property
    def with_edges(self) -> General:
        """For what only ONNX Runtime's own session can do."""
        is_on_ort = isinstance(self.session, OrtSession)
        return self.original if self._has_edges and is_on_ort else self.session

    def baseline(self) -> OrtSession:
        """ONNX Runtime as it would run this file by itself, to be timed."""
        is_on_ort = isinstance(self.session, OrtSession)
        return (self.original if is_on_ort else self.session).at_its_best()

    def stop_optimising(self) -> None:
        self.session, self.original = self.session.unoptimised(), self.original.unoptimised()


def fallback_session(
    source: ModelSource,
    external: Mapping[str, str],
    settings: OrtSettings,
    mixed: bool,
    respell: bool = False,
) -> General:
    """`external` has the digests of the model's other files, which must not have changed.

    With `respell`, it has nodes that ONNX Runtime cannot be trusted with as they stand.
    """

    def check_files() -> None:
        is_moved = external and not source.is_in_place()
        if is_moved or any(source.neighbour_digest(name) != was for name, was in external.items()):
            raise ModelError(
                f"the files of {source.name} changed after it was loaded", hint="load it again"
            )

    def respelled() -> "onnx.ModelProto":
        from shoal.analysis.workarounds.aborts import without_aborts
        from shoal.analysis.workarounds.summing import with_exact_sums
        from shoal.operators.spatial.exact_resize import with_exact_resizes

        check_files()
        return with_exact_resizes(with_exact_sums(without_aborts(normalised(source))))

    def as_it_stands() -> bytes | str:
        check_files()
        # Given a path, ONNX Runtime finds external data, and keeps no copy of the file.
        return str(source.path) if source.is_in_place() else bytes(source.read())

    if mixed:
        return MixedSession(respelled, source.name, settings)
    if respell:
        return OrtSession(lambda: respelled().SerializeToString(), source.name, settings)
    return OrtSession(as_it_stands, source.name, settings)


def normalised(source: ModelSource) -> "onnx.ModelProto":
    from shoal.model.graph import opsets
    from shoal.model.reading import proto

    model = proto.self_contained(source)
    opsets.normalise(model)
    return model


def core_of(source: ModelSource, content: bytes) -> ModelSource:
    core = ModelSource(content)
    core.name = source.name
    return core
