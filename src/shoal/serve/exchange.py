"""A request and its reply, once HTTP is out of the way. Both can travel to a worker and back."""

import logging
import traceback
from collections.abc import Callable
from typing import Any, Protocol

import msgspec

from shoal.errors import PromptTooLongError, ShoalError, lacks_memory

JSON = "application/json"

# Sends a part of a streamed reply, and never waits.
Emit = Callable[[bytes], None]
# What clients are told of a model: its `name`, `task`, `inputs`, `outputs` and an `example`.
Card = dict[str, Any]


class Invocation(msgspec.Struct):
    """`number` is random. With the parts already `sent`, another worker can go on with a stream."""

    endpoint: str
    model: str
    body: bytes
    headers: dict[str, str]
    number: int = 0
    sent: list[bytes] = []


class Reply(msgspec.Struct):
    """After any parts that were emitted, the `body` is the last."""

    body: bytes
    media_type: str = JSON
    status: int = 200
    headers: dict[str, str] = {}
    prompt_tokens: int = 0
    generated_tokens: int = 0


class Refused(Exception):
    """An error for the client. `param` names the parameter at fault, and `code` the kind."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(status, message, param, code)
        self.status, self.message, self.param, self.code = status, message, param, code


class ServingBackend(Protocol):
    """Has the models, in this process or in others."""

    cards: dict[str, Card]
    has_started: bool

    @property
    def is_ready(self) -> bool: ...

    async def start(self) -> None:
        """Returns once every model is loaded and warm."""

    async def answer(self, call: Invocation, emit: Emit) -> Reply:
        """Raises `Refused` and nothing else. Cancelling it withdraws the call's rows."""

    async def close(self) -> None: ...


def as_refusal(error: Exception) -> Refused:
    if isinstance(error, Refused):
        return error
    if lacks_memory(error):
        return Refused(413, "the request needs more memory than there is")
    if isinstance(error, ShoalError):
        code = "context_length_exceeded" if isinstance(error, PromptTooLongError) else None
        return Refused(400, "; ".join(filter(None, [error.message, error.hint])), code=code)
    # Without its message, which may quote the request.
    frames = "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger("shoal").error("a request failed with %s\n%s", type(error).__name__, frames)
    return Refused(500, f"the server failed with {type(error).__name__}")
