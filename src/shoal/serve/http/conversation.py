"""One request's traffic with its client, who may be slow, send too much, or go away."""

import asyncio
import time
import zlib
from collections.abc import Awaitable
from dataclasses import dataclass

from starlette.types import Receive, Scope, Send

from shoal.serve.exchange import Refused, Reply
from shoal.serve.http.watchdog import Watchdog

# The longest that a client may leave its request unfinished, or its reply unread, with no progress.
PATIENCE_SECONDS = 30.0
# Not HTTP's own. It stands in the metrics for a client that left.
GONE = 499

# Anybody may send or be sent this much, however full the memory for large bodies is.
_FREE_BYTES = 64 << 10
_PIECE_BYTES = 256 << 10
_SLOWEST_BYTES_A_SECOND = 8 << 10
_STREAM = Reply(b"", "text/event-stream", headers={"cache-control": "no-cache"})


@dataclass
class Memory:
    """The bytes that are `left` for the bodies and replies of all clients."""

    left: int


class Conversation:
    """It belongs to the task that makes it."""

    def __init__(
        self, scope: Scope, receive: Receive, send: Send, memory: Memory, watchdog: Watchdog
    ) -> None:
        task = asyncio.current_task()
        assert task
        self._receive, self._send, self._task = receive, send, task
        self._memory, self._watchdog = memory, watchdog
        self.headers = {k.decode("latin-1"): v.decode("latin-1") for k, v in scope["headers"]}
        self._held, self._deadline = 0, time.monotonic() + PATIENCE_SECONDS
        self._parts: asyncio.Queue[bytes | None] | None = None
        self._speaker: asyncio.Task[None] | None = None

    @property
    def is_streaming(self) -> bool:
        return self._parts is not None

    async def read(self, most: int) -> bytes:
        """The body, decompressed."""
        declared = self.headers.get("content-length", "")
        if declared.isdecimal() and (len(declared) > 18 or int(declared) > most):
            raise _too_large(most)
        body = await self._watchdog.over(self._task, self._body(most), self._until_late)
        if (encoding := self.headers.get("content-encoding", "identity").lower()) != "identity":
            self._hold(most)
            body = await asyncio.to_thread(_decompressed, body, encoding, most)
            self._hold(len(body))
        return body

    def while_there(self, work: Awaitable[Reply]) -> Awaitable[Reply]:
        """Cancels the work if the client goes away."""
        return self._watchdog.over(self._task, work, self._until_gone)

    def emit(self, part: bytes) -> None:
        """Parts wait here for a slow client, so that no model does."""
        if self._parts is None:
            self._parts = asyncio.Queue()
            self._speaker = asyncio.create_task(self._speak(self._parts))
        self._parts.put_nowait(part)

    async def finish(self, reply: Reply) -> None:
        body = reply.body
        try:
            if self._parts and self._speaker:
                self._parts.put_nowait(body)
                self._parts.put_nowait(None)
                await self._speaker
                return
            await self._start(reply, [(b"content-length", b"%d" % len(body))])
            if len(body) <= _FREE_BYTES:
                await self._send({"type": "http.response.body", "body": body})
                return
            self._hold(len(body), insists=True)
            for start in range(0, len(body), _PIECE_BYTES):
                await self._write(body[start : start + _PIECE_BYTES], has_more=True)
            await self._write(b"", has_more=False)
        except TimeoutError:
            pass  # The server closes a connection whose reply is unfinished.

    def close(self) -> None:
        self._memory.left += self._held
        if self._speaker:
            self._speaker.cancel()

    async def _body(self, most: int) -> bytes:
        pieces, size = [], 0
        while (message := await self._receive())["type"] != "http.disconnect":
            pieces.append(piece := message.get("body", b""))
            if (size := size + len(piece)) > most:
                raise _too_large(most)
            if size > _FREE_BYTES:
                self._hold(size)
            if not message.get("more_body"):
                return b"".join(pieces)
            earned = self._deadline + len(piece) / _SLOWEST_BYTES_A_SECOND
            self._deadline = min(earned, time.monotonic() + PATIENCE_SECONDS)
        raise _gone()

    async def _until_late(self) -> Refused:
        while (seconds := self._deadline - time.monotonic()) > 0:
            await asyncio.sleep(seconds)
        return Refused(408, "the body came too slowly")

    async def _until_gone(self) -> Refused:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        return _gone()

    async def _speak(self, parts: asyncio.Queue[bytes | None]) -> None:
        await self._start(_STREAM, [])
        while (part := await parts.get()) is not None:
            await self._write(part, has_more=True)
        await self._write(b"", has_more=False)

    def _start(self, reply: Reply, headers: list[tuple[bytes, bytes]]) -> Awaitable[None]:
        headers.append((b"content-type", reply.media_type.encode()))
        for name, value in reply.headers.items():
            headers.append((name.encode(), value.encode()))
        return self._send(
            {"type": "http.response.start", "status": reply.status, "headers": headers}
        )

    async def _write(self, piece: bytes, *, has_more: bool) -> None:
        async with asyncio.timeout(PATIENCE_SECONDS):
            await self._send({"type": "http.response.body", "body": piece, "more_body": has_more})

    def _hold(self, size: int, *, insists: bool = False) -> None:
        more = max(0, size - _FREE_BYTES) - self._held
        if more > max(0, self._memory.left) and not insists:
            raise Refused(429, "the server holds too many large requests; try again shortly")
        self._memory.left -= more
        self._held += more


def _gone() -> Refused:
    return Refused(GONE, "the client went away")


def _too_large(most: int) -> Refused:
    return Refused(413, f"the body is larger than the limit of {most:,} bytes")


def _decompressed(body: bytes, encoding: str, most: int) -> bytes:
    if encoding not in ("gzip", "deflate"):
        raise Refused(415, "the Content-Encoding is neither gzip nor deflate")
    stream = zlib.decompressobj(zlib.MAX_WBITS | 32)  # Either header.
    try:
        whole = stream.decompress(body, most + 1)
    except zlib.error:
        whole = b""
    if len(whole) > most:
        raise _too_large(most)
    if not stream.eof or stream.unused_data:
        raise Refused(400, f"the body is not one whole stream of {encoding}")
    return whole
