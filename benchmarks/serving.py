"""`shoal serve` on loopback, against FastAPI and uvicorn around ONNX Runtime.

    python -m benchmarks.serving [--rounds N] [latency] [throughput] [trees] [chats] [soak]

The peer is the better of one process with two threads, and two with one that share the clients.
"""

import argparse
import asyncio
import json
import random
import re
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import onnxruntime
import uvloop

from benchmarks import fastapi_server, forests
from benchmarks.common import (
    BUILD,
    SHOAL,
    THREADS,
    Gain,
    heading,
    milliseconds,
    relative_error,
    require_close,
)
from benchmarks.http_load import Connection, Turn, ask, load, request, started
from benchmarks.zoo import build

CLIENTS, CHATS, NEW_TOKENS, SOAK = 32, 16, 64, 100_000
TURN_SECONDS = 1.5
TREES = BUILD / "models" / "lightgbm.onnx"
EMBED, PREDICT, INFER = "/v1/embeddings", "/models/trees/predict", "/v2/models/trees/infer"
SENTENCES = [
    f"{who} {does} {what}{when}."
    for who in ("The keeper", "A marine biologist", "Nobody", "My neighbour's daughter")
    for does in ("counted", "wrote about", "could not find", "photographed")
    for what in ("the fish", "a school of herring", "the old lighthouse", "two grey seals")
    for when in ("", " today", " before the storm", " on the last morning of March")
]
random.Random(0).shuffle(SENTENCES)
TOPICS = """reefs, tides, whales, maps, bread, chess, clocks, volcanoes, bees, jazz, glass, rivers,
trains, paper, comets, wool""".replace("\n", " ").split(", ")


def shoal_serve(*arguments: object):
    return started(*SHOAL, "serve", *arguments, "--port", 0, "--threads", THREADS)


@contextmanager
def rivals(ours: object, model: object, *tokenizer: object) -> Iterator[list[list[int]]]:
    """The ports of shoal, of the peer in one process, and of the peer in two."""
    with ExitStack() as stack:

        def peer(threads: int) -> int:
            command = sys.executable, "-m", "benchmarks.fastapi_server", model, threads
            return stack.enter_context(started(*command, *tokenizer))

        yield [[stack.enter_context(shoal_serve(ours))], [peer(THREADS)], [peer(1), peer(1)]]


async def compare(
    name: str,
    servers: list[list[int]],
    requests: list[bytes],
    read: Callable[[dict], object],
    clients: int,
    rounds: int,
) -> None:
    ours, theirs = [read(json.loads(await ask(port, requests[0]))) for [port] in servers[:2]]
    error = require_close(ours, theirs)
    turns: list[list[Turn]] = [[] for _ in servers]
    for _ in range(rounds):
        for ports, own in zip(servers, turns, strict=True):
            await asyncio.sleep(0.1)  # For the last one's threads to stop spinning.
            await load(ports, requests, clients, 0.2)
            own.append(await load(ports, requests, clients, TURN_SECONDS))
    print(f"  {name}, error {error:.0e}")
    if clients == 1:
        medians = [[statistics.median(turn.latencies) for turn in own] for own in turns]
        print(f"    {'median, ms':32}{milliseconds(*medians)}   {Gain.over(*medians)}")
        return
    intervals = [[turn.interval for turn in own] for own in turns]
    rates = "".join(f"{1 / statistics.median(own):11.0f}" for own in intervals)
    print(f"    {'requests a second':32}{rates}   {Gain.over(*intervals)}")
    tails = [[np.percentile(turn.latencies, 99) for turn in own] for own in turns]
    print(f"    {'99th percentile, ms':32}{milliseconds(*tails)}   {Gain.over(*tails)}")


def embedding_in(reply: dict) -> list[float]:
    return reply["data"][0]["embedding"]


def chances_in(reply: dict) -> list[float]:
    return reply["outputs"][1]["data"] if "outputs" in reply else reply["rows"][0]["probabilities"]


def as_row(values: np.ndarray) -> list[dict[str, float]]:
    return [{f"f{at}": value for at, value in enumerate(values.tolist())}]


async def minilm(parts: list[str], rounds: int) -> None:
    requests = [request(EMBED, {"model": "minilm", "input": text}) for text in SENTENCES]
    folder = build.folder("minilm")
    with rivals(folder, folder / "model.onnx", folder / "tokenizer.json") as servers:
        if "latency" in parts:
            await compare("MiniLM, one client", servers, requests, embedding_in, 1, rounds)
        if "throughput" in parts:
            name = f"MiniLM, {CLIENTS} clients"
            await compare(name, servers, requests, embedding_in, CLIENTS, rounds)


async def trees(rounds: int) -> None:
    forests.boosted(zipmap=False)
    requests = [request(PREDICT, as_row(row)) for row in forests.rows(4096, seed=1)]
    with rivals(f"trees={TREES}", TREES) as servers:
        await compare(
            f"LightGBM, {CLIENTS} clients", servers, requests, chances_in, CLIENTS, rounds
        )


def chat(topic: str, turn: int, tokens: int = NEW_TOKENS) -> bytes:
    """No two have the same question, so they share only the template's own start."""
    messages = [{"role": "user", "content": f"{turn}. Tell me a story about {topic}."}]
    asked = {"model": "smollm2", "messages": messages, "temperature": 0, "stream": True}
    lengths = {"min_tokens": tokens, "max_tokens": tokens}
    return request(
        "/v1/chat/completions", asked | lengths | {"stream_options": {"include_usage": True}}
    )


async def chats(rounds: int) -> None:
    async def seconds_a_token(topics: list[str], turn: int) -> float:
        start = time.perf_counter()
        replies = await asyncio.gather(*(ask(port, chat(topic, turn)) for topic in topics))
        counts = (int(re.search(rb'"completion_tokens":(\d+)', reply)[1]) for reply in replies)
        return (time.perf_counter() - start) / sum(counts)

    with shoal_serve(build.folder("smollm2")) as port:
        await seconds_a_token(TOPICS[:CHATS], 0)
        alone, together = [], []
        for turn in range(1, rounds + 1):
            alone.append(await seconds_a_token([TOPICS[turn % CHATS]], 2 * turn))
            together.append(await seconds_a_token(TOPICS[:CHATS], 2 * turn + 1))
    rates = [1 / statistics.median(each) for each in (together, alone)]
    print(f"  SmolLM2, streams of {NEW_TOKENS} tokens: {rates[0]:.0f} a second for {CHATS} chats,")
    print(f"    {rates[1]:.1f} for one   {Gain.over(together, alone)}")


def good_requests() -> list[list[tuple[bytes, Callable[[dict], object], np.ndarray]]]:
    """Of each kind, with a way to read the answer, and ONNX Runtime's."""
    rows = forests.rows(2000, seed=1)
    quiet = onnxruntime.SessionOptions()
    quiet.log_severity_level = 3
    forest = onnxruntime.InferenceSession(forests.boosted(zipmap=False).SerializeToString(), quiet)
    chances = forest.run(None, {"x": rows})[1]

    def as_tensor(row: np.ndarray) -> bytes:
        tensor = {"name": "x", "shape": [1, len(row)], "datatype": "FP32", "data": row.tolist()}
        return request(INFER, {"inputs": [tensor]})

    def as_csv(row: np.ndarray) -> bytes:
        [named] = as_row(row)
        lines = ",".join(named), ",".join(map(str, named.values()))
        return request(PREDICT, "\n".join(lines).encode())

    spellings = (lambda row: request(PREDICT, as_row(row)), as_tensor, as_csv)
    kinds = [
        [(spell(x), chances_in, y) for x, y in zip(rows, chances, strict=True)]
        for spell in spellings
    ]
    encoder = onnxruntime.InferenceSession(build.folder("minilm") / "model.onnx")
    tokenizer = fastapi_server.unpadded(build.folder("minilm") / "tokenizer.json")
    vectors = (fastapi_server.embedding(encoder, tokenizer, text) for text in SENTENCES)
    bodies = (request(EMBED, {"input": text}) for text in SENTENCES)
    return [*kinds, [(x, embedding_in, y) for x, y in zip(bodies, vectors, strict=True)]]


def bad_requests() -> list[bytes]:
    [row] = as_row(np.zeros(forests.FEATURES))
    return [
        *(request(PREDICT, x) for x in ([row | {"f3": "many"}], [{"f0": 1}], b"[{", b"[" * 9000)),
        *(request(EMBED, x) for x in ({"input": []}, {"input": [10**6]}, {"input": "a", "n": 2})),
        request(INFER, {"inputs": [{"name": "x", "shape": [9], "datatype": "FP32", "data": [1]}]}),
        request("/models/other/predict", [row]),
        request("/v1/chat/completions", {"messages": [{"role": "user"}]}),
    ]


async def soak() -> None:
    kinds, bad, draw = good_requests(), bad_requests(), random.Random(0)
    outcomes = Counter[str]()

    async def abandon() -> None:
        """In the middle of the request, of the wait, or now and then of a stream."""
        connection, is_chat = await Connection.to(port), draw.random() < 0.01
        content = (
            chat("reefs", draw.randrange(99), 256)
            if is_chat
            else draw.choice(draw.choice(kinds))[0]
        )
        connection.write(content[:-5] if draw.random() < 0.3 else content)
        await asyncio.sleep(0.5 if is_chat else 0)
        connection.close()

    async def outcome(connection: Connection) -> str:
        if (chance := draw.random()) < 0.05:
            await abandon()
            return "abandoned"
        if chance < 0.1:
            status, _ = await connection.ask(draw.choice(bad))
            return "refused" if 400 <= status < 500 else f"status {status}"
        content, read, expected = draw.choice(draw.choices(kinds, (65, 30, 1, 4))[0])
        status, body = await connection.ask(content)
        if status != 200:
            return f"status {status}"
        if not (error := relative_error(read(json.loads(body)), expected)) < 1e-4:
            print(f"an error of {error:.1e} in {body[:200]}, for {content}", file=sys.stderr)
            return "wrong"
        return "right"

    async def megabytes_after(count: int) -> float:
        async def client() -> None:
            connection = await Connection.to(port)
            for _ in turns:
                found = await outcome(connection)
                outcomes[found] += 1
            connection.close()

        turns = iter(range(count))
        await asyncio.gather(*(client() for _ in range(CLIENTS)))
        metrics = await ask(port, request("/metrics"))
        if failed := re.findall(rb'shoal_errors_total\{.*status="5.*', metrics):
            sys.exit(f"the server failed: {failed}")
        return float(re.search(rb"\nprocess_resident_memory_bytes (.*)", metrics)[1]) / 1e6

    models = f"trees={TREES}", build.folder("minilm"), build.folder("smollm2")
    with shoal_serve(*models) as port:
        start = time.perf_counter()
        early, late = await megabytes_after(SOAK // 10), await megabytes_after(SOAK - SOAK // 10)
    counts = ", ".join(f"{count:,} {name}" for name, count in outcomes.most_common())
    print(f"  {SOAK:,} mixed requests in {time.perf_counter() - start:.0f} s: {counts}")
    print(
        f"    {early:.0f} MB after a tenth, and {late:.0f} MB at the end ({late / early - 1:+.1%})"
    )
    if outcomes.keys() - {"right", "refused", "abandoned"}:
        sys.exit("some requests went wrong")


async def main(parts: list[str], rounds: int) -> None:
    heading("Serving")
    print(f"{'':36}{'shoal':>11}{'peer 1 × 2':>11}{'peer 2 × 1':>11}   gain")
    if {"latency", "throughput"} & set(parts):
        await minilm(parts, rounds)
    if "trees" in parts:
        await trees(rounds)
    if "chats" in parts:
        await chats(rounds)
    if "soak" in parts:
        await soak()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", default=["latency", "throughput", "trees", "chats", "soak"]
    )
    parser.add_argument("--rounds", type=int, default=9)
    uvloop.run(main(**vars(parser.parse_args())))
