"""Errors that are both shoal's and ONNX Runtime's, so that an existing `except` catches them."""

from functools import cache
from typing import Any

from shoal.errors import InputError, ModelError, ShoalError

# It has no common base for them, and tells a model's faults apart in other ways than shoal does.
_OF_MODELS = ("Fail", "InvalidArgument", "InvalidGraph", "InvalidProtobuf", "NoSuchFile")


def catchable(error: ShoalError, *others: type) -> ShoalError:
    """The error, as also an instance of the classes that ONNX Runtime has for such a fault."""
    if not isinstance(error, InputError | ModelError):
        return error
    from onnxruntime.capi import onnxruntime_pybind11_state as ort

    cause: BaseException | None = error
    while cause and type(cause).__module__ != ort.__name__:
        cause = cause.__cause__
    names = _OF_MODELS if isinstance(error, ModelError) else ("InvalidArgument",)
    theirs = [*(getattr(ort, name) for name in names), *others, *([type(cause)] if cause else [])]
    return _like(error, theirs, error.message).with_traceback(error.__traceback__)


def joined(ours: Exception, theirs: Exception) -> Exception:
    """One error for what both have refused. Programs also look for words in ONNX Runtime's."""
    if not isinstance(ours, ShoalError) or isinstance(theirs, ShoalError):
        return theirs
    message = f"{ours.message}\nONNX Runtime refuses it too: {theirs}"
    return _like(ours, [type(theirs)], message)


def _like(error: ShoalError, theirs: list[type], message: str) -> ShoalError:
    bases = getattr(error, "_classes", (type(error),))
    further = (kind for kind in dict.fromkeys(theirs) if not isinstance(error, kind))
    return _instance((*bases, *further), message, error.hint)


def _instance(bases: tuple[type, ...], message: str, hint: str) -> ShoalError:
    kind = _subclass(bases)
    error: ShoalError = kind.__new__(kind)  # The other classes may want other arguments.
    error.args, error.message, error.hint = (message, hint), message, hint
    return error


@cache
def _subclass(bases: tuple[type, ...]) -> Any:
    def reduce(error: ShoalError) -> tuple[Any, ...]:
        """Pickle cannot find such a class by its name, and a pool's worker must send the error."""
        return _instance, (bases, error.message, error.hint)

    namespace = {"__module__": bases[0].__module__, "__reduce__": reduce, "_classes": bases}
    return type(bases[0].__name__, bases, namespace)
