"""Writes real text to embed: the paragraphs of Python's own language reference."""

import csv
import re
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks.common import PARAGRAPHS


def write(path: Path, copies: int = 1) -> int:
    """The distinct paragraphs of five words or more. Returns the number of rows."""
    pieces = (piece.split() for text in topics.values() for piece in re.split(r"\n\s*\n", text))
    texts = list(dict.fromkeys(" ".join(words) for words in pieces if len(words) >= 5)) * copies
    path.parent.mkdir(exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("id", "text"), *enumerate(texts)])
    return len(texts)


if __name__ == "__main__":
    print(f"wrote {write(PARAGRAPHS):,} paragraphs")
