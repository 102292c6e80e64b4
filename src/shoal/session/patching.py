"""Makes every new session of ONNX Runtime's in this process shoal's.

A library may hold ONNX Runtime's class under any name, or derive from it. So the class stays, and
its `__init__` is replaced by one that moves the new object to a class with shoal's methods
before ONNX Runtime's. Where shoal refuses, the object moves back, and the real `__init__` runs.
"""

import copyreg
import inspect
import os
import warnings
from functools import cache, wraps
from typing import Any

import onnxruntime
from onnxruntime import get_available_providers
from onnxruntime.capi import onnxruntime_inference_collection as ort

from shoal.errors import ModelError, ShoalError, UnsupportedError
from shoal.runtime.boundary.feeds import Feed
from shoal.runtime.devices import CPU_PROVIDER, IDLE_PROVIDER
from shoal.runtime.execution.calls import Calls
from shoal.runtime.loading.seed import set_seed
from shoal.session import journal
from shoal.session.binding import IOBinding, has_only_numbers
from shoal.session.inference import ORT_KEYWORDS, InferenceSession
from shoal.session.ort_errors import joined

_session_init = inspect.unwrap(ort.InferenceSession.__init__)
_binding_init = inspect.unwrap(ort.IOBinding.__init__)
_set_seed = onnxruntime.set_seed
_WAYS_TO_RUN = {"run", "run_async", "run_with_iobinding", "run_with_ort_values"}


def patch() -> None:
    """From now on, every new `onnxruntime.InferenceSession` in this process is shoal's."""
    ort.InferenceSession.__init__, ort.IOBinding.__init__ = _start_session, _start_binding
    onnxruntime.set_seed = set_seed
    for name in _WAYS_TO_RUN:
        setattr(ort.InferenceSession, name, _for_either_kind(name))


def unpatch() -> None:
    """New sessions are ONNX Runtime's again. Those made meanwhile stay shoal's."""
    ort.InferenceSession.__init__ = _session_init
    onnxruntime.set_seed = _set_seed
    for name in _WAYS_TO_RUN & vars(ort.InferenceSession).keys():
        delattr(ort.InferenceSession, name)


class PatchedSession(InferenceSession, ort.InferenceSession):  # type: ignore[misc]
    """Whatever shoal refuses goes to ONNX Runtime, which then decides whether it is an error."""

    _written_as: type = ort.InferenceSession
    _insists_on_right_answers = False

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        _start_session(self, *arguments, **keywords)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: {} for name in self._provider_names}

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        try:
            self._provider_names = _on_cpu(providers, provider_options)
        except UnsupportedError:
            model = self._model_path or self._model_bytes
            _start_session(self, model, self.get_session_options(), providers, provider_options)

    def io_binding(self) -> Any:
        return PatchedBinding(self)

    def _after_refusal(self, error: Exception, outputs: Any, feed: Feed, options: Any) -> list[Any]:
        try:
            results: list[Any] = self._ort_session().run(outputs, feed, options)
        except Exception as theirs:
            raise joined(error, theirs) from None
        self._engine.report.calls.left_plan(_reason(error))
        warnings.warn(f"shoal leaves a call to ONNX Runtime: {_reason(error)}", stacklevel=3)
        return results

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle can find only the class that the program wrote."""
        make, arguments, *state = super().__reduce_ex__(protocol)
        if make is copyreg.__newobj__:  # type: ignore[attr-defined]
            return _blank_session, (self._written_as,), *state
        return self._written_as if make is type(self) else make, arguments, *state


class PatchedBinding(IOBinding, ort.IOBinding):  # type: ignore[misc]
    """Some libraries make their binding themselves, rather than ask the session."""

    _written_as: type = ort.IOBinding


@wraps(_session_init)
def _start_session(
    self: Any,
    path_or_bytes: Any,
    sess_options: Any = None,
    providers: Any = None,
    provider_options: Any = None,
    **kwargs: Any,
) -> None:
    written_as: Any = getattr(self, "_written_as", type(self))
    try:
        names = _on_cpu(providers, provider_options)
        _check_model(path_or_bytes, sess_options)
        self.__class__ = _with_methods_of(PatchedSession, written_as)
        known = {name: x for name, x in kwargs.items() if name in ORT_KEYWORDS}
        self._open_on_shoal(path_or_bytes, sess_options, ["cpu"], known)
    except Exception as refusal:
        reason = _reason(refusal)
        self.__class__ = written_as
        vars(self).pop("_engine", None)
        try:
            _session_init(self, path_or_bytes, sess_options, providers, provider_options, **kwargs)
        except Exception as theirs:
            raise joined(refusal, theirs) from None
        journal.note(self._model_path, self._model_bytes, Calls(f"ONNX Runtime ({reason})"))
    else:
        self._provider_names = names
        if not (reason := self._recipe.only_ort):
            return
    name = self._model_path or "a model"
    warnings.warn(f"shoal leaves {name} to ONNX Runtime: {reason}", stacklevel=2)


@wraps(_binding_init)
def _start_binding(self: Any, session: Any) -> None:
    """It stays after `unpatch`, for the sake of the sessions that do."""
    if isinstance(session, InferenceSession) and has_only_numbers(session._engine.signature):
        written_as: Any = type(self)
        self.__class__ = _with_methods_of(PatchedBinding, written_as)
        IOBinding.__init__(self, session)
    else:
        _binding_init(self, session)


def _for_either_kind(name: str) -> Any:
    """A subclass may call `InferenceSession.run(self, ...)`, which passes over shoal's class."""
    ours, theirs = getattr(PatchedSession, name), getattr(ort.Session, name)

    @wraps(theirs)
    def method(self: Any, *arguments: Any, **keywords: Any) -> Any:
        return (ours if isinstance(self, PatchedSession) else theirs)(self, *arguments, **keywords)

    return method


@cache
def _with_methods_of(patched: Any, written_as: Any) -> Any:
    """A subclass's own methods come first, and its `super()` reaches shoal's."""
    if written_as is patched._written_as:
        return patched
    namespace = {"_written_as": written_as, "__module__": written_as.__module__}
    return type(written_as.__name__, (written_as, patched), namespace)


def _blank_session(written_as: type) -> Any:
    return object.__new__(_with_methods_of(PatchedSession, written_as))


def _on_cpu(providers: Any, provider_options: Any) -> list[str]:
    """The providers that ONNX Runtime would report. It warns of those that it lacks."""
    available = get_available_providers()
    asked, _ = ort.check_and_normalize_provider_args(providers, provider_options, available)
    names = list(dict.fromkeys(name for name in (*asked, CPU_PROVIDER) if name in available))
    for name in names[: names.index(CPU_PROVIDER)]:
        if name != IDLE_PROVIDER:
            raise UnsupportedError(f"the program asks for {name}")
    return names


def _check_model(model: Any, options: Any) -> None:
    # Given a name that is no file, ONNX Runtime fails, where shoal might look for it on the Hub.
    if not isinstance(model, bytes) and not os.path.isfile(model):
        raise ModelError(f"{os.fspath(model)!r} is not a file", hint="give a model's path or bytes")
    if options is not None and options.has_providers():
        raise UnsupportedError("the session options choose a provider")


def _reason(error: Exception) -> str:
    return error.message if isinstance(error, ShoalError) else repr(error)
