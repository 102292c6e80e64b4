"""Runs the manual's examples as a reader would: a page at a time, in an empty folder.

A `python` block is run, and must print the `text` block that directly follows it. In a `console`
block, each command must print the lines below it, and fail only if they show an error. `...` stands
for any text. After the comment `<!-- varies -->`, the output depends on the machine and is not
compared. Other blocks are not run.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
GUIDES = ROOT / "docs" / "guides"
# The guides whose models must be exported first, which tests/libraries does, and the zoo's names.
EXPORTED = {"classify": "sst2", "rerank": "reranker", "entities": "ner", "generate": "smollm2"}
BLOCK = re.compile(
    r"^(?P<varies><!-- varies -->\n)?```(?P<language>python|console)\n(?P<code>.*?)^```\n"
    r"(?:\n```text\n(?P<printed>.*?)^```\n)?",
    re.MULTILINE | re.DOTALL,
)
COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
# Only a slow run shows its progress.
PROGRESS = re.compile(r"^[\d,]+(/[\d,]+)? rows.* rows/s.*\n", re.MULTILINE)
FRACTION = r"(-?\d+\.\d+)"


def shows(shown, printed):
    """Whether the manual's text is what was printed, but for `...` and the rounding of numbers."""
    pattern, numbers = "", []
    for piece in re.split(rf"(\.\.\.\n?|{FRACTION[1:-1]})", shown):
        if piece.startswith("..."):
            pattern += ".*?"
        elif re.fullmatch(FRACTION, piece):
            pattern += FRACTION
            numbers.append(float(piece))
        else:
            pattern += re.escape(piece)
    match = re.fullmatch(pattern, printed, re.DOTALL)
    return bool(match) and [*map(float, match.groups())] == pytest.approx(numbers, abs=0.011)


def in_shell(command):
    shoal_function = f'shoal() {{ "{sys.executable}" -m shoal "$@"; }}'
    return subprocess.run(
        ["bash", "-c", f"{shoal_function}\n{command}"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def follow(page, capsys):
    blocks, variables = list(BLOCK.finditer(page.read_text())), {}
    assert blocks
    for block in blocks:
        if block["language"] == "python":
            exec(block["code"], variables)
            printed = capsys.readouterr().out
            assert shows(block["printed"] or "", printed), f"{block['code']}\n{printed}"
            continue
        for command, shown in COMMAND.findall(block["code"]):
            result = in_shell(command)
            printed = PROGRESS.sub("", result.stdout)
            assert bool(result.returncode) == ("error: " in shown), f"$ {command}\n{printed}"
            assert block["varies"] or shows(shown, printed), f"$ {command}\n{printed}"
