"""ONNX Runtime as a back end: within the thread budget, safe to fork, and with clear errors."""

import ctypes
import dataclasses
import os
import re
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from shoal.backends.ort_options import changed, own_options, turn_off, unpatched_session
from shoal.base.memory import release_freed
from shoal.errors import InputError, ModelError, OutOfMemoryError, ShoalError, lacks_memory
from shoal.model.reading.source import ModelSource
from shoal.model.signature import ModelMetadata, NodeArg, Signature

# The status code, and the places in ONNX Runtime's own source.
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : "
    r"|Non-zero status code returned while running |Status Message: "
    r"|/\S+\.(?:cc|h):\d+ .*?\)(?: const)?(?: \[with .*?\])? (?=\w)"
)


@dataclass(frozen=True)
class OrtSettings:
    """`options` and `arguments` are the user's, for `onnxruntime.InferenceSession`.

    `rewrites_off` are those of its optimiser that could change this model's answer. Where they are
    not known yet, the session reads the model to find them.
    """

    threads: int
    options: Any = None
    arguments: Mapping[str, Any] = field(default_factory=dict)
    optimise: bool = True
    rewrites_off: Sequence[str] | None = None
    will_run: bool = True


class OrtSession:
    """Loads on first use. `model` gives the bytes or the path, and `name` is for messages.

    `seconds` is how long its runs have taken.
    """

    def __init__(self, model: Callable[[], bytes | str], name: str, settings: OrtSettings) -> None:
        self._model, self._name, self._settings = model, name, settings
        self.seconds = 0.0
        self._session: Any = None
        self._spare: OrtSession | None = None
        self._pinned = self._feeds_are_bad = False
        self._loading = threading.Lock()
        _sessions.add(self)

    def load(self) -> Any:
        """The `onnxruntime.InferenceSession`."""
        with self._loading:
            if self._session is None:
                self._session = self._create()
            return self._session

    def unload(self) -> None:
        if not self._pinned:
            self._session = self._spare = None
            release_freed()

    def plain(self) -> Any:
        """ONNX Runtime's own session, which then stays, as what it hands out belongs to it."""
        self._pinned = True
        return self.load()

    def under(self, settings: OrtSettings) -> "OrtSession":
        """Another session of this model."""
        if settings.rewrites_off is None:
            settings = dataclasses.replace(settings, rewrites_off=self._settings.rewrites_off)
        return OrtSession(self._model, self._name, settings)

    def unoptimised(self) -> "OrtSession":
        """Another session, which runs the model as it is written. Its answer is the standard."""
        return self.under(dataclasses.replace(self._settings, optimise=False))

    def at_its_best(self) -> "OrtSession":
        """Another session, to be timed: with every rewrite and spinning threads, as by default."""
        import onnxruntime

        options = onnxruntime.SessionOptions()
        return self.under(OrtSettings(self._settings.threads, options, rewrites_off=()))

    def signature(self) -> Signature:
        session = self.load()
        parts = (
            session.get_inputs(),
            session.get_outputs(),
            session.get_overridable_initializers(),
        )
        inputs, outputs, weights = ([NodeArg(a.name, a.type, a.shape) for a in p] for p in parts)
        metadata = session.get_modelmeta()
        fields = (getattr(metadata, f.name) for f in dataclasses.fields(ModelMetadata))
        return Signature(inputs, outputs, weights, ModelMetadata(*fields))

    def run(
        self, outputs: Sequence[str], feed: Mapping[str, Any], options: Any = None
    ) -> list[Any]:
        session, start = self._session or self.load(), perf_counter()
        try:
            # The wrapper around it would check the feed once more.
            answer: list[Any] = session._sess.run(outputs, feed, options)
            self.seconds += perf_counter() - start
            return answer
        except MemoryError:
            raise
        except Exception as error:  # Its exceptions share no narrower base.
            if self._may_be_the_optimiser(error, feed, options):
                spare = self._spare or self.unoptimised()
                with suppress(ShoalError):
                    results = spare.run(outputs, feed, options)
                    self._spare = spare
                    return results
                self._feeds_are_bad = self._spare is None
            raise InputError(
                f"the model failed on this feed: {_plain(error)}",
                hint="check the feed's sizes and values against what the model was made for",
            ) from error

    def try_run(
        self, outputs: Sequence[str], feed: Mapping[str, Any], options: Any
    ) -> list[Any] | None:
        """As `run` with nothing around it, for calls of microseconds. None if it fails."""
        try:
            return self._session._sess.run(outputs, feed, options)  # type: ignore[no-any-return]
        except Exception:  # It may not even be loaded.
            return None

    def _may_be_the_optimiser(
        self, error: Exception, feed: Mapping[str, Any], options: Any
    ) -> bool:
        """It assumes that no tensor is empty, and some fused nodes broadcast less than their parts.

        To find out takes a second session, which a run of bad rows must not load again and again.
        """
        if not self._settings.optimise or lacks_memory(error) or (options and options.terminate):
            return False
        is_empty = any(getattr(value, "size", 1) == 0 for value in feed.values())
        # A second session would write over the optimised model that the first has saved.
        is_saved = self._settings.options and self._settings.options.optimized_model_filepath
        return is_empty or not (self._feeds_are_bad or is_saved)

    def _create(self) -> Any:
        import onnxruntime

        model, settings = self._model(), self._settings
        options = settings.options or own_options()
        if not (settings.will_run or settings.options):
            options.add_session_config_entry("session.disable_prepacking", "1")
        unoptimised = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        level = options.graph_optimization_level if settings.optimise else unoptimised
        # There is no other provider to fall back to, and trying prints to stdout.
        arguments = {**settings.arguments, "enable_fallback": False}
        if level != unoptimised:
            theirs = arguments.get("disabled_optimizers") or ()
            rewrites = _wrong_for(model) if settings.rewrites_off is None else settings.rewrites_off
            arguments["disabled_optimizers"] = turn_off(options, [*theirs, *rewrites])
        try:
            with changed(
                options, intra_op_num_threads=settings.threads, graph_optimization_level=level
            ):
                return unpatched_session(model, options, **arguments)
        except Exception as error:
            if lacks_memory(error):
                raise OutOfMemoryError(
                    f"there is not enough memory for ONNX Runtime to load {self._name}",
                    hint="use fewer threads, or allow more memory",
                ) from error
            if level != unoptimised:  # Its optimiser rejects some valid models.
                return self.unoptimised().load()
            raise ModelError(
                f"{self._name} cannot be loaded: {_plain(error)}",
                hint="export it again with standard operators, or upgrade onnxruntime if it is new",
            ) from error

    def _after_fork(self) -> None:
        self._loading = threading.Lock()
        if self._session is not None:
            # Its threads are gone, and destroying it would wait for them forever.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._session))
            self._session = None


def _wrong_for(model: bytes | str) -> list[str]:
    from shoal.analysis.workarounds.rewrites import to_turn_off_in

    return to_turn_off_in(ModelSource(model))


def _plain(error: Exception) -> str:
    return " ".join(_NOISE.sub("", str(error)).split())


_sessions: weakref.WeakSet[OrtSession] = weakref.WeakSet()


def _after_fork() -> None:
    for session in list(_sessions):
        session._after_fork()


os.register_at_fork(after_in_child=_after_fork)
