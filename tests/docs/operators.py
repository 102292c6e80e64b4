"""Writes the table of operators, from the rules that lower them."""

from pathlib import Path

import onnx

from shoal.operators.registry import CHECKED, OPERATORS

PAGE = Path(__file__).parents[2] / "docs" / "reference" / "models" / "operators.md"
HEAD = """\
# Operators

<!-- Written by `python tests/docs/operators.py`. -->

An operator in the middle column runs on shoal's kernels in its usual forms. Any other form, and any
other operator, runs on [another back end](backends.md), unless the planner folds it into a constant
or converts it at the model's edge, as it does `ZipMap` and `CategoryMapper`. `shoal inspect` shows
what runs where for a given model.

| Domain | With a kernel | Without |
|---|---|---|
"""


def standard_operators(domain):
    """Those of the operator sets that the rules know, so that a new onnx changes nothing."""
    schemas = sorted(onnx.defs.get_all_schemas_with_history(), key=lambda s: s.since_version)
    newest = {s.name: s for s in schemas if s.domain == domain and s.since_version in CHECKED}
    return {name for name, schema in newest.items() if not schema.deprecated}


def page():
    text, lowered = HEAD, [key for key, operator in OPERATORS.items() if operator.lowering]
    lowered += [("", name) for name in ("If", "Loop", "Scan")]  # The planner takes these itself.
    for domain in sorted({domain for domain, _ in lowered}):
        compiled = {name for owner, name in lowered if owner == domain}
        others = ", ".join(sorted(standard_operators(domain) - compiled)) or "All others"
        text += f"| `{domain or 'ai.onnx'}` | {', '.join(sorted(compiled))} | {others} |\n"
    return text


if __name__ == "__main__":
    PAGE.write_text(page())
