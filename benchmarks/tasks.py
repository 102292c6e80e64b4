"""A loaded model, from text to answer, beside sentence-transformers and fastembed.

    python -m benchmarks.tasks [--rounds N] [corpus] [query] [rerank] [start]

All have the same weights, limit of tokens and threads, and each peer has its best batch size.
"""

import argparse
import csv
import os
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import cycle
from pathlib import Path
from typing import Any

from benchmarks import paragraphs
from benchmarks.common import (
    PARAGRAPHS,
    THREADS,
    Gain,
    heading,
    measure,
    milliseconds,
    require_close,
)
from benchmarks.zoo import build

# From the rows and a batch size to the answers.
Engine = Callable[[Sequence[Any], int], Any]

BATCH_SIZES = (1, 4, 8, 16, 32, 64)
QUERIES = (
    "how do I sort a list",
    "what does the yield statement do",
    "difference between a class and an instance attribute",
    "exception chaining",
    "when is a name bound in the enclosing scope of a function",
)
MINILM = build.EXPORTS["minilm"][0]
FASTEMBED_RERANKER = "Xenova/ms-marco-MiniLM-L-6-v2"
STARTS = {
    "shoal": f"""import shoal
shoal.load(sys.argv[1], threads={THREADS})([{QUERIES[0]!r}])["embedding"]""",
    "fastembed": f"""from fastembed import TextEmbedding
model = TextEmbedding({MINILM!r}, threads={THREADS}, specific_model_path=sys.argv[1])
list(model.embed([{QUERIES[0]!r}]))""",
}


@cache
def texts() -> list[str]:
    paragraphs.write(PARAGRAPHS)
    with PARAGRAPHS.open(newline="", encoding="utf-8") as file:
        return [row["text"] for row in csv.DictReader(file)]


def on_onnx() -> dict[str, Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    settings = {"session_options": options, "provider": "CPUExecutionProvider"}
    return {"backend": "onnx", "model_kwargs": settings}


def with_limit(peer: Any, tokens: int) -> Any:
    """fastembed would take the limit and the fixed padding that tokenizer.json was saved with."""
    peer.model.tokenizer.enable_truncation(tokens)
    peer.model.tokenizer.enable_padding()
    return peer


@cache
def embedders() -> dict[str, Engine]:
    from fastembed import TextEmbedding
    from sentence_transformers import SentenceTransformer

    import shoal

    folder = str(build.folder("minilm"))
    ours = shoal.load(folder, threads=THREADS)
    torch = SentenceTransformer(MINILM, device="cpu")
    onnx = SentenceTransformer(folder, device="cpu", **on_onnx())
    fast = TextEmbedding(MINILM, threads=THREADS, specific_model_path=folder)
    with_limit(fast, torch.max_seq_length)
    return {
        "shoal": lambda rows, _: ours(rows)["embedding"],
        "torch": lambda rows, size: torch.encode(rows, batch_size=size),
        "ONNX": lambda rows, size: onnx.encode(rows, batch_size=size),
        "fastembed": lambda rows, size: list(fast.embed(rows, batch_size=size)),
    }


def rerankers() -> dict[str, Engine]:
    from fastembed.rerank.cross_encoder import TextCrossEncoder
    from sentence_transformers import CrossEncoder

    import shoal

    folder = build.folder("reranker")
    ours = shoal.load(folder, threads=THREADS)
    torch = CrossEncoder(build.EXPORTS["reranker"][0], device="cpu")
    onnx = CrossEncoder(str(folder), device="cpu", **on_onnx())
    with tempfile.TemporaryDirectory() as links:  # fastembed looks for onnx/model.onnx.
        for name, target in {"onnx": folder, **{x.name: x for x in folder.iterdir()}}.items():
            Path(links, name).symlink_to(target)
        fast = TextCrossEncoder(FASTEMBED_RERANKER, threads=THREADS, specific_model_path=links)
    with_limit(fast, torch.tokenizer.model_max_length)
    return {
        "shoal": lambda rows, _: ours(rows)["score"],
        "torch": lambda rows, size: torch.predict(rows, batch_size=size),
        "ONNX": lambda rows, size: onnx.predict(rows, batch_size=size),
        "fastembed": lambda rows, size: list(fast.rerank_pairs(rows, batch_size=size)),
    }


def best_size(engine: Engine, rows: Sequence[Any]) -> int:
    def seconds(size: int) -> float:
        start = time.perf_counter()
        engine(rows, size)
        return time.perf_counter() - start

    return min(BATCH_SIZES, key=seconds)


def compare(
    work: str, engines: Mapping[str, Engine], calls: Sequence[Sequence[Any]], rounds: int
) -> None:
    """Each engine goes round the `calls`. Its answers are first held to those on torch."""
    from shoal.tuning.turns import in_turns

    sample = calls[0][:: 1 + len(calls[0]) // 400]
    expected, sizes, runs = engines["torch"](sample, 8), {}, []
    for name, engine in engines.items():
        require_close(engine(sample, 8), expected)
        size = 1
        if name != "shoal" and len(sample) > 1:
            size = sizes[name] = best_size(engine, sample)
        runs.append(
            partial(lambda run, rows, size: run(next(rows), size), engine, cycle(calls), size)
        )
    times = in_turns(runs, rounds)
    print(f"  {work:28}{milliseconds(*times)}  {Gain.over(*times)}", flush=True)
    if sizes:
        print(f"    best batch sizes: {', '.join(f'{name} {n}' for name, n in sizes.items())}")


def start(rounds: int) -> None:
    folder = build.folder("minilm")
    times: dict[str, list[float]] = {name: [] for name in STARTS}
    for _ in range(1 + rounds):
        for name, program in STARTS.items():
            code = f"import os, sys\n{program}\nos._exit(0)"
            times[name].append(measure(sys.executable, "-c", code, folder).seconds)
    ours, theirs = (seconds[1:] for seconds in times.values())  # The first round warms up.
    columns = f"{milliseconds(ours)}{'':22}{milliseconds(theirs)}"
    print(f"  {'start to the first vector':28}{columns}  {Gain.over(ours, theirs)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("parts", nargs="*", default=["start", "query", "rerank", "corpus"])
    given = parser.parse_args()
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS"):
        os.environ[name] = str(THREADS)
    heading("From text to answer, in ms; torch and ONNX are sentence-transformers' back ends")
    print(f"  {'':28}{''.join(f'{x:>11}' for x in ('shoal', 'torch', 'ONNX', 'fastembed'))}  gain")
    if "start" in given.parts:
        start(given.rounds)
    if "query" in given.parts:
        compare("one short query", embedders(), [[query] for query in QUERIES], given.rounds)
    if "rerank" in given.parts:
        pairs = [(QUERIES[1], passage) for passage in texts()[::16][:100]]
        compare("reranking 100 passages", rerankers(), [pairs], given.rounds)
    if "corpus" in given.parts:
        compare(f"embedding {len(texts()):,} paragraphs", embedders(), [texts()], given.rounds)


if __name__ == "__main__":
    main()
