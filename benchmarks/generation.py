"""Generating text with SmolLM2-135M, beside ONNX Runtime GenAI on the same files.

    python -m benchmarks.generation [--rounds N] [answer] [int4] [prompt] [mixed] [shared] [memory]

Both are greedy and loaded beforehand. shoal goes from text to text, and the peer from tokens to
tokens. For many prompts the peer has its best fixed batch, of prompts that are sorted by length.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from benchmarks.common import THREADS, Gain, heading, measure

# The peer takes no more than 32.
BATCH_SIZES = (8, 16, 32)
QUESTION = "Why is the sky blue, and why is a sunset red? The answer lies in"
INSTRUCTION_TOKENS, MIXED_LENGTHS, MIXED_ANSWER = 200, (8, 64), 48


class Peer:
    def __init__(self, folder: Path) -> None:
        import onnxruntime_genai as genai

        config, threads = genai.Config(str(folder)), {"intra_op_num_threads": THREADS}
        config.overlay(json.dumps({"model": {"decoder": {"session_options": threads}}}))
        self._genai, self._model = genai, genai.Model(config)
        self._pad = json.loads((folder / "genai_config.json").read_text())["model"]["pad_token_id"]

    def __call__(self, prompts: Sequence[list[int]], new: int, size: int = 1) -> list[list[int]]:
        order, answers = sorted(range(len(prompts)), key=lambda i: len(prompts[i])), {}
        for start in range(0, len(order), size):
            rows = order[start : start + size]
            answers.update(zip(rows, self._batch([prompts[i] for i in rows], new), strict=True))
        return [answers[i] for i in range(len(prompts))]

    def _batch(self, prompts: Sequence[list[int]], new: int) -> list[list[int]]:
        import numpy as np

        longest, options = max(map(len, prompts)), self._genai.GeneratorParams(self._model)
        total = longest + new
        options.set_search_options(batch_size=len(prompts), max_length=total, min_length=total)
        generator = self._genai.Generator(self._model, options)
        padded = [prompt + [self._pad] * (longest - len(prompt)) for prompt in prompts]
        generator.append_tokens(np.array(padded, np.int32))
        while not generator.is_done():
            generator.generate_next_token()
        return [generator.get_sequence(i)[longest:].tolist() for i in range(len(prompts))]


def ours(folder: Path) -> Callable[[Sequence[str], int], list[str]]:
    import shoal

    model = shoal.load(folder, threads=THREADS, chat=False)
    return lambda texts, new: model(texts, max_new_tokens=new, min_new_tokens=new)["generated_text"]


def folder_of(precision: str) -> Path:
    from benchmarks.zoo import build

    return build.folder(f"smollm2_genai_{precision}")


@cache
def tokenizer() -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(folder_of("fp32") / "tokenizer.json"))


@cache
def engines(precision: str) -> tuple[Any, Peer]:
    return ours(folder_of(precision)), Peer(folder_of(precision))


def passages(lengths: Sequence[int]) -> list[str]:
    """Of about so many tokens, from Python's own manual."""
    from pydoc_data.topics import topics

    paragraphs = (" ".join(x.split()) for text in topics.values() for x in text.split("\n\n"))
    prose = dict.fromkeys(x for x in paragraphs if len(x) > 200 and x[0].isupper())
    tokens = [tokenizer().encode(text).ids for text in prose]
    runs = (
        [token for each in tokens[i : i + 9] for token in each] for i in range(0, len(tokens), 3)
    )
    return [tokenizer().decode(run[:length]) for length, run in zip(lengths, runs, strict=False)]


def mixed_prompts() -> list[str]:
    least, most = MIXED_LENGTHS
    return passages([least + i * 23 % (most - least + 1) for i in range(64)])


@cache
def best_batch() -> int:
    """The peer's, on the mixed prompts."""
    prompts = [tokenizer().encode(text).ids for text in mixed_prompts()]

    def seconds(size: int) -> float:
        start = time.perf_counter()
        engines("fp32")[1](prompts, MIXED_ANSWER, size)
        return time.perf_counter() - start

    return min(BATCH_SIZES, key=seconds)


def race(
    title: str, precision: str, texts: Sequence[str], new: int, rounds: int, size: int = 1
) -> None:
    own, peer = engines(precision)
    prompts = [tokenizer().encode(text).ids for text in texts]
    runs = (lambda: own(texts, new), lambda: tokenizer().decode_batch(peer(prompts, new, size)))
    times, answers = [list[float](), list[float]()], [[], []]
    own(texts[:1], new)
    peer(prompts[:1], new)
    for _ in range(rounds):
        for i, run in enumerate(runs):
            time.sleep(0.1)  # Until the other's threads have stopped spinning.
            start = time.perf_counter()
            answers[i] = run()
            times[i].append(time.perf_counter() - start)
    same = sum(a == b for a, b in zip(*answers, strict=True))
    # In 4 bits the rows are rounded to bytes, and one rounding that falls the other way spreads.
    if precision == "fp32" and same < 0.9 * len(texts):
        sys.exit(f"only {same} of {len(texts)} answers are the peer's")
    tokens = len(prompts[0]) if new == 1 else new * len(texts)
    rates = "".join(f"{tokens / statistics.median(each):9.0f}" for each in times)
    print(f"{title:44}{rates}  {Gain.over(*times)}, {same} of {len(texts)} equal", flush=True)


def memory(rounds: int) -> None:
    """Of a whole process that answers once, with shoal's cache warm."""
    folder, tokens = folder_of("fp32"), tokenizer().encode(QUESTION).ids
    start = "from pathlib import Path; from benchmarks.generation import Peer, ours; "
    scripts = [
        f"{start}ours(Path({str(folder)!r}))([{QUESTION!r}], 128)",
        f"{start}Peer(Path({str(folder)!r}))([{tokens}], 128)",
    ]
    measure(sys.executable, "-c", scripts[0])
    own, peer = (measure(sys.executable, "-c", script).peak_megabytes for script in scripts)
    print(f"{'peak memory in MB, float32':44}{own:9.0f}{peer:9.0f}  {own / peer:.2f}× the peer's")


def shared(rounds: int) -> None:
    [instruction] = passages([INSTRUCTION_TOKENS])
    texts = [f"{instruction}\n\n{text}" for text in mixed_prompts()]
    title = f"the same behind {INSTRUCTION_TOKENS} tokens"
    race(title, "fp32", texts, MIXED_ANSWER, min(rounds, 2), best_batch())


def mixed(rounds: int) -> None:
    title = f"64 mixed prompts, the peer's batch {best_batch()}"
    race(title, "fp32", mixed_prompts(), MIXED_ANSWER, rounds, best_batch())


# Memory comes first, since a child inherits its parent's peak.
PARTS: dict[str, Callable[[int], None]] = {
    "memory": memory,
    "answer": lambda rounds: race("one answer of 128, float32", "fp32", [QUESTION], 128, rounds),
    "int4": lambda rounds: race("one answer of 128, 4 bits", "int4", [QUESTION], 128, rounds),
    "prompt": lambda rounds: race(
        "a prompt of 128, float32", "fp32", passages([128]), 1, 5 * rounds
    ),
    "mixed": mixed,
    "shared": shared,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}")
    heading("Generation, in tokens a second")
    print(f"{'':44}{'shoal':>9}{'GenAI':>9}")
    for name, part in PARTS.items():
        if name in (arguments.parts or PARTS):
            part(arguments.rounds)


if __name__ == "__main__":
    main()
