"""Starts servers and loads them. It shares their cores, so a request costs it very little."""

import asyncio
import itertools
import json
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import NamedTuple

import httptools


@contextmanager
def started(*command: object) -> Iterator[int]:
    """The port of a server that is ready."""
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as server:
        try:
            told = ""
            while "ready: " not in told:
                told += server.stderr.readline() or sys.exit(told)
            threading.Thread(
                target=sys.stderr.writelines, args=[server.stderr], daemon=True
            ).start()
            yield int(re.search(r"listening on http://127.0.0.1:(\d+)", told)[1])
        finally:
            server.kill()
            server.wait()


def request(path: str, body: object = None) -> bytes:
    content = (
        body if isinstance(body, bytes) else b"" if body is None else json.dumps(body).encode()
    )
    head = f"{'GET' if body is None else 'POST'} {path} HTTP/1.1\r\nHost: 127.0.0.1\r\n"
    return f"{head}Content-Length: {len(content)}\r\n\r\n".encode() + content


class Connection(asyncio.Protocol):
    @classmethod
    async def to(cls, port: int) -> "Connection":
        return (await asyncio.get_running_loop().create_connection(cls, "127.0.0.1", port))[1]

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.write, self.close = transport.write, transport.close
        self._parser, self._body, self._answer = httptools.HttpResponseParser(self), [], None

    def ask(self, content: bytes) -> asyncio.Future[tuple[int, bytes]]:
        self._answer, self._body = asyncio.Future(), []
        self.write(content)
        return self._answer

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, piece: bytes) -> None:
        self._body.append(piece)

    def on_message_complete(self) -> None:
        if self._answer:
            self._answer.set_result((self._parser.get_status_code(), b"".join(self._body)))

    def connection_lost(self, error: Exception | None) -> None:
        if self._answer and not self._answer.done():
            self._answer.set_exception(ConnectionError("the server closed the connection"))


async def ask(port: int, content: bytes) -> bytes:
    with closing(await Connection.to(port)) as connection:
        status, body = await connection.ask(content)
    return body if status == 200 else sys.exit(f"{status}: {body}")


class Turn(NamedTuple):
    """The seconds that each request took, and those between one answer and the next."""

    latencies: list[float]
    interval: float


async def load(
    ports: Sequence[int], requests: Sequence[bytes], clients: int, seconds: float
) -> Turn:
    """Each client sends a request as soon as it has the last one's answer."""
    connections = [await Connection.to(ports[at % len(ports)]) for at in range(clients)]
    bodies, latencies, start = itertools.cycle(requests), [], time.perf_counter()

    async def client(connection: Connection) -> None:
        with closing(connection):
            while (sent := time.perf_counter()) < start + seconds:
                status, body = await connection.ask(next(bodies))
                latencies.append(time.perf_counter() - sent)
                assert status == 200, body

    await asyncio.gather(*map(client, connections))
    return Turn(latencies, (time.perf_counter() - start) / len(latencies))
