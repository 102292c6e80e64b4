"""Errors for a user's mistake. Each names its cause and carries a remedy."""

# Libraries report it as a fault of a model, a thread that does not start or a failed import.
_NO_MEMORY = (
    *("bad_alloc", "Arena alloc failed", "Failed to allocate", "Failed to serialize"),
    *("Cannot allocate memory", "pthread_create failed", "failed to map segment"),
)


class ShoalError(Exception):
    """Base of every error that bad input can cause. `hint` says what to do about it."""

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message, hint)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}\nhint: {self.hint}" if self.hint else self.message


class ModelError(ShoalError):
    """The model cannot be found, read or run."""


class InputError(ShoalError, ValueError):
    """A feed or an argument does not fit the model."""


class PromptTooLongError(InputError):
    """A prompt leaves the model no room for an answer."""


class DataError(ShoalError):
    """A data file, tokenizer or log cannot be read, or an output cannot be written."""


class MissingColumnError(InputError, DataError):
    """A table lacks a column that the model or an option asks for."""


class UnsupportedError(ShoalError):
    """The request is valid, but shoal cannot do it."""


class OutOfMemoryError(ShoalError, MemoryError):
    """The work needs more memory than the process may have."""


def error_named(name: str, message: str, hint: str) -> ShoalError:
    """An error that another process has told of. A kind that is not one of these is a plain one."""
    kind = globals().get(name)
    if isinstance(kind, type) and issubclass(kind, ShoalError):
        return kind(message, hint)
    return ShoalError(message, hint)


def lacks_memory(error: BaseException | None) -> bool:
    while error is not None:
        if isinstance(error, MemoryError) or any(x in str(error) for x in _NO_MEMORY):
            return True
        error = error.__cause__ or error.__context__
    return False


def needs_whole_model(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"{what} is not possible in a session with a `group`",
        hint="make a new session, without `group` if it needs the whole model",
    )
