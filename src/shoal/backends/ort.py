"""ONNX Runtime as a back end: within the thread budget, safe to fork, and with clear errors."""

import ctypes
import dataclasses
import os
import re
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from shoal.errors import InputError, ModelError
from shoal.memory import release_freed
from shoal.model.signature import ModelMetadata, NodeArg, Signature

_FATAL_ONLY = 4
# The status code, and the places in ONNX Runtime's own source.
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : "
    r"|Non-zero status code returned while running |Status Message: "
    r"|/\S+\.(?:cc|h):\d+ .*?\)(?: const)?(?: \[with .*?\])? (?=\w)"
)


@dataclass(frozen=True)
class OrtSettings:
    """`options` and `arguments` are the user's own, for `onnxruntime.InferenceSession`."""

    threads: int
    options: Any = None
    arguments: Mapping[str, Any] = field(default_factory=dict)


class OrtSession:
    """Loads on first use. `model` gives the bytes or the path, and `name` is for messages."""

    def __init__(self, model: Callable[[], bytes | str], name: str, settings: OrtSettings) -> None:
        self._model, self._name, self._settings = model, name, settings
        self._session: Any = None
        self._loading = threading.Lock()
        _sessions.add(self)

    def load(self) -> Any:
        """The `onnxruntime.InferenceSession`."""
        with self._loading:
            if self._session is None:
                self._session = self._create()
            return self._session

    def unload(self) -> None:
        self._session = None
        release_freed()

    def plain(self) -> Any:
        """ONNX Runtime's own session, for the parts of its interface that shoal passes on."""
        return self.load()

    def at_its_best(self) -> "OrtSession":
        """Another session of this model, with the spinning threads that it has by default."""
        import onnxruntime

        settings = OrtSettings(self._settings.threads, onnxruntime.SessionOptions())
        return OrtSession(self._model, self._name, settings)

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
        session = self._session or self.load()
        try:
            return list(session.run(outputs, feed, options))
        except MemoryError:
            raise
        except Exception as error:  # Its exceptions share no narrower base.
            raise InputError(
                f"the model failed on this feed: {_plain(error)}",
                hint="check the feed's sizes and values against what the model was made for",
            ) from error

    def _create(self) -> Any:
        import onnxruntime

        model, options = self._model(), self._settings.options
        if options is None:
            options = onnxruntime.SessionOptions()
            options.log_severity_level = _FATAL_ONLY  # Errors are raised, so need no log.
            # Between runs, its spinning threads would fight ours.
            options.add_session_config_entry("session.force_spinning_stop", "1")
        # Options cannot be copied, so the user's are changed and put back.
        asked, options.intra_op_num_threads = options.intra_op_num_threads, self._settings.threads
        try:
            return onnxruntime.InferenceSession(
                model, options, providers=["CPUExecutionProvider"], **self._settings.arguments
            )
        except MemoryError:
            raise
        except Exception as error:
            raise ModelError(
                f"{self._name} cannot be loaded: {_plain(error)}",
                hint="export it again with standard operators, or upgrade onnxruntime if it is new",
            ) from error
        finally:
            options.intra_op_num_threads = asked

    def _after_fork(self) -> None:
        self._loading = threading.Lock()
        if self._session is not None:
            # Its threads are gone, and destroying it would wait for them forever.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._session))
            self._session = None


def _plain(error: Exception) -> str:
    return " ".join(_NOISE.sub("", str(error)).split())


_sessions: weakref.WeakSet[OrtSession] = weakref.WeakSet()


def _after_fork() -> None:
    for session in list(_sessions):
        session._after_fork()


os.register_at_fork(after_in_child=_after_fork)
