"""Runs a model before and after an edit, on made-up feeds, and objects to any difference."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from shoal.analysis.randomness import draws_random_numbers
from shoal.base.plurals import counted
from shoal.editing.batch.layouts import FixedBatch, RowLayout, shape_of
from shoal.editing.dimensions import evaluate
from shoal.editing.running import Snapshot
from shoal.editing.samples import Feed, Samples, Style
from shoal.editing.zipmap import Labels
from shoal.errors import InputError, ModelError, UnsupportedError
from shoal.model.graph.value_types import dims_of
from shoal.model.types import size_of
from shoal.tuning.checks import difference

_NOTHING_WRITTEN = "nothing was written; export the model again with this change instead"
# One feed with more elements than this says enough, and another would be slow.
_LARGE = 1 << 20


def working_style(before: Snapshot, samples: Samples) -> Style:
    try:
        return samples.style(before)
    except InputError as error:
        raise UnsupportedError(
            f"cannot verify the edit, since no made-up input suits {before.name}: {error.message}",
            hint="choose sizes at which the model works; `shoal check` lists its faults",
        ) from error


def same_results(
    before: Snapshot, after: Snapshot, samples: Samples, labels: Mapping[str, Labels] | None = None
) -> str:
    """What was verified. The outputs in `labels` were maps, and are now tensors."""
    count = 0
    for feed, expected in _feeds(before, samples, working_style(before, samples)):
        count += 1
        actual = _run(after, feed)
        _check_declared(after, feed, actual, before, expected)
        for i, name in enumerate(before.outputs):
            if labels and name in labels:
                rows = np.reshape(actual[i], (-1, len(labels[name]))).tolist()
                keyed = [dict(zip(labels[name], row, strict=True)) for row in rows]
                actual[i] = [
                    {x: row[x] for x in old} for row, old in zip(keyed, expected[i], strict=False)
                ]
        if draws_random_numbers(before.model) and [*map(shape_of, actual)] == [
            *map(shape_of, expected)
        ]:
            return "outputs have the same shapes; their values are random, so were not compared"
        _compare(before, actual, expected, "")
    return f"same outputs on {counted(count, 'made-up feed')}, within {before.tolerance:.0e}"


def same_rows(
    before: Snapshot,
    after: Snapshot,
    batch: FixedBatch,
    layouts: Mapping[str, RowLayout],
    style: Style,
) -> str:
    """Run rows together, and as the original takes them, with other values than the repairs saw."""
    counts = sorted({1, batch.fixed, batch.fixed + 3})
    for rows in counts:
        for lengths in (tuple(n + rows for n in style.lengths), style.lengths):
            feed = after.samples.feed(replace(style, lengths=lengths), rows, {batch.name: rows})
            try:
                groups = [before(group) for group in batch.groups(feed, rows)]
                break
            except InputError:
                if lengths == style.lengths:
                    raise
        expected = [
            layouts[name].join(values, range(rows)) if name in layouts else values[0]
            for name, values in zip(before.outputs, zip(*groups, strict=True), strict=True)
        ]
        _compare(before, _run(after, feed), expected, f" in a batch of {rows}")
    sizes = f"{', '.join(map(str, counts[:-1]))} and {counts[-1]}"
    return (
        f"rows are proven independent, and in batches of {sizes} each gets the original's "
        f"outputs, within {before.tolerance:.0e}"
    )


def runs_at_other_sizes(after: Snapshot, style: Style, freed: Mapping[str, int], hint: str) -> str:
    """The original takes no other size, so there are only the outputs' shapes to go by."""
    usual, refusal = (
        after.samples.feed(style, sizes=freed),
        f"cannot free {', '.join(map(repr, freed))}",
    )
    usual_results, worked, failed = after(usual), [], []
    nearby = {name: size + 1 for name, size in freed.items()}
    for sizes in (nearby, {name: max(4, 2 * size) for name, size in freed.items()}):
        spelled = ", ".join(f"{name}={size}" for name, size in sizes.items())
        feed = after.samples.feed(style, sizes=sizes)
        try:
            results = after(feed)
        except InputError as error:
            failed.append((spelled, error.message))
            continue
        # A Reshape to [-1, n] runs with any multiple of n, by making up rows.
        for name, old, new in zip(after.outputs, usual_results, results, strict=True):
            if _rows(usual.values()) == _rows(feed.values()) == _rows([old]) != _rows([new]):
                reason = f"with {spelled}, output {name!r} gets more rows than the inputs have"
                raise UnsupportedError(f"{refusal}: {reason}", hint)
        worked.append(spelled)
    if not worked:
        raise UnsupportedError(f"{refusal}: with {failed[0][0]}, {failed[0][1]}", hint)
    limits = "".join(f", but not with {spelled}" for spelled, _ in failed)
    return f"runs with {' and with '.join(worked)}{limits}"


def _rows(values: Iterable[Any]) -> tuple[int, ...]:
    return shape_of(next(iter(values)))[:1]


def check_loads(before: Snapshot, after: Snapshot, may_outgrow_ort: bool) -> str | None:
    """Why ONNX Runtime cannot load the result, where that is both new and allowed."""
    _ = before.session
    try:
        _ = after.session
    except ModelError as error:
        raise UnsupportedError(error.message, _NOTHING_WRITTEN) from error
    if before.ort_refusal or not after.ort_refusal:
        return None
    if not may_outgrow_ort:
        message = f"ONNX Runtime could not load the edited model: {after.ort_refusal}"
        raise UnsupportedError(message, _NOTHING_WRITTEN)
    return after.ort_refusal


def check_standard(original: Path, edited: Path) -> bool:
    """Whether the result passes ONNX's checker, as it must wherever the original does."""

    def objection(path: Path, full: bool) -> str:
        try:
            onnx.checker.check_model(path, full_check=full)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            return " ".join(str(error).split())
        return ""

    for full in (True, False):
        if not (found := objection(edited, full)):
            return True
        if not objection(original, full):
            raise UnsupportedError(f"the edited model would be invalid: {found}", _NOTHING_WRITTEN)
    return False


def _feeds(before: Snapshot, samples: Samples, style: Style) -> Iterator[tuple[Feed, list[Any]]]:
    feed = samples.feed(style)
    yield feed, before(feed)
    if sum(np.size(x) for x in feed.values() if isinstance(x, np.ndarray)) > _LARGE:
        return
    other = replace(style, rows=2, lengths=tuple(2 * length for length in style.lengths))
    for feed in (samples.feed(other, 1), samples.feed(style, 1)):
        try:
            expected = before(feed)
        except InputError:
            continue
        yield feed, expected
        return


def _run(after: Snapshot, feed: Feed) -> list[Any]:
    try:
        return after(feed)
    except InputError as error:
        raise UnsupportedError(f"after the edit, {error.message}", _NOTHING_WRITTEN) from error


def _compare(before: Snapshot, actual: Sequence[Any], expected: Sequence[Any], where: str) -> None:
    for name, new, old in zip(before.outputs, actual, expected, strict=True):
        if found := difference(new, old, before.tolerance):
            message = f"the edit would change output {name!r}{where}: {found}"
            raise UnsupportedError(message, _NOTHING_WRITTEN)


def _check_declared(
    after: Snapshot, feed: Feed, actual: Sequence[Any], before: Snapshot, expected: Sequence[Any]
) -> None:
    """An edit may leave a false size as it is, but must not state one."""
    excused = dict(_false_sizes(before, feed, expected))
    for place, claim in _false_sizes(after, feed, actual):
        if place not in excused:
            raise UnsupportedError(
                f"axis {place[1]} of output {place[0]!r} would be declared as {claim}",
                hint="an output's size follows from the inputs, so set theirs instead",
            )


def _false_sizes(
    runner: Snapshot, feed: Feed, results: Sequence[Any]
) -> Iterator[tuple[tuple[str, int], str]]:
    def sizes(value: onnx.ValueInfoProto, given: Any) -> list[tuple[int | str | None, int]]:
        return list(zip(map(size_of, dims_of(value.type)), shape_of(given), strict=False))

    inputs = (pair for x in runner.samples.inputs for pair in sizes(x, feed[x.name]))
    named = {name: size for name, size in inputs if isinstance(name, str)}
    for value, result in zip(runner.model.graph.output, results, strict=True):
        for axis, (declared, size) in enumerate(sizes(value, result)):
            stated = evaluate(declared, named) if isinstance(declared, str) else declared
            if stated not in (None, size):
                yield (value.name, axis), f"{declared!r}, but has size {size} in a run"
