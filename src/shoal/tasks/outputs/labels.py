"""Turns a classifier's output into its best labels, with the scores that a pipeline gives."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from shoal.base.cache import digest
from shoal.base.plurals import counted
from shoal.errors import DataError, InputError, ShoalError
from shoal.model.reading.declared import declared
from shoal.tables.source import listed
from shoal.tasks.model_files import beside, model_config, read_json, read_text
from shoal.tasks.outputs.activations import sigmoid, softmax
from shoal.tasks.outputs.results import ResultColumn

if TYPE_CHECKING:
    from shoal.runtime.model import Model


@dataclass(frozen=True)
class Classes:
    """A classifier's `names`, the file that they are from, and its config's problem_type."""

    names: tuple[str, ...] | None
    file: str | None
    problem: str | None

    @property
    def digest(self) -> str:
        return digest(json.dumps([self.names, self.problem]).encode())


def read_classes(model: Any, file: Path | None) -> Classes:
    config, names = model_config(model).values, None
    if file:
        is_json = file.suffix.lower() == ".json"
        names = _names(read_json(file), file) if is_json else _lines(read_text(file))
    elif config.get("id2label") and (file := beside(model, "config.json")):
        names = _names(config, file)
    problem = config.get("problem_type")
    return Classes(
        None if names is None else tuple(names),
        str(file) if file else None,
        str(problem) if problem else None,
    )


def unnamed(count: int) -> tuple[str, ...]:
    """What transformers calls classes that have no names."""
    return tuple(f"LABEL_{number}" for number in range(count))


def offer_labels(model: Any, results: list[ResultColumn], note: Callable[[str], None]) -> None:
    """Mention --top where it would give names. A job without it needs no config.json."""
    if not any(map(_is_scores, results)):
        return
    try:
        names = read_classes(model, None).names
    except ShoalError:
        return
    if names and any(_is_scores(each) and _count(each) == len(names) for each in results):
        note("writing the model's outputs as they are; --top 5 gives the best labels by name")


def with_labels(
    classes: Classes,
    top: int | None,
    engine: Model,
    results: list[ResultColumn],
    note: Callable[[str], None],
) -> list[ResultColumn]:
    """The results, with a label and a score for each of the `top` classes in place of one.

    Without a `top`, those of the best class are added.
    """
    chosen = _scores_among(results, classes, "--top" if top else "the task classify")
    count = _count(chosen) or len(classes.names or ())
    if classes.names is not None and len(classes.names) != count:
        raise DataError(
            f"{classes.file} has {counted(len(classes.names), 'label')}, "
            f"but the model's output {chosen.output!r} has {counted(count, 'value')}",
            hint="give --labels a file with one name a line, in the order of the model's classes",
        )
    names = np.array(
        classes.names or ([*map(str, range(count))] if top else unnamed(count)), object
    )

    score: Callable[[NDArray[Any]], NDArray[Any]] = np.asarray
    if maker := declared(engine.info.source, engine.info.cache).scored.get(chosen.output):
        how = f"as the model's {maker} gives it"
    elif classes.problem == "regression":
        how = "as it is"
    elif classes.problem == "multi_label_classification" or count == 1:
        score, how = sigmoid, "after a sigmoid"
    else:
        score, how = softmax, "after a softmax"
    named = (
        f"named by {classes.file}" if classes.file else "numbers, as no --labels file names them"
    )
    note(f"scores are the output {chosen.output!r} {how}; labels are {named}")

    ranking = _Ranking(chosen.output, names, score)
    columns = []
    for rank in range(min(top or 1, count)):
        for word, dtype in (("label", object), ("score", np.float32)):
            name = f"predicted_{word}" if any(each.name == word for each in results) else word
            columns.append(
                replace(
                    chosen,
                    name=f"{word}_{rank + 1}" if top else name,
                    dtype=np.dtype(dtype),
                    sizes=(),
                    column=None,
                    derive=_Pick(ranking, rank, is_label=word == "label"),
                )
            )
    if not top:
        return [*results, *columns]
    at = results.index(chosen)
    if taken := [
        r.name for r in results if r is not chosen and r.name in {c.name for c in columns}
    ]:
        raise InputError(
            f"the model's output {taken[0]!r} has the name of a column that --top writes",
            hint="leave out --top, or rename the output with `shoal edit`",
        )
    return [*results[:at], *columns, *results[at + 1 :]]


class _Ranking:
    """Sorts a feed's classes once, for all the columns that are taken from it."""

    def __init__(
        self, output: str, names: NDArray[Any], score: Callable[[NDArray[Any]], NDArray[Any]]
    ) -> None:
        self._output, self.names, self._score = output, names, score
        self._last: tuple[NDArray[Any], NDArray[np.intp], NDArray[Any]] | None = None

    def of(self, tensor: NDArray[Any], rows: int) -> tuple[NDArray[np.intp], NDArray[Any]]:
        """Each row's classes from the best down, and the score of each class."""
        last = self._last
        if last is None or last[0] is not tensor:
            if tensor.size != rows * len(self.names) or (rows > 1 and len(tensor) != rows):
                raise DataError(
                    f"the model's output {self._output!r} has shape {list(tensor.shape)} for "
                    f"{counted(rows, 'row')}, but there are {counted(len(self.names), 'label')}",
                    hint="give --labels a file with a name for each of the model's classes",
                )
            values = tensor.reshape(rows, -1).astype(np.float32)
            with np.errstate(all="ignore"):
                scores = self._score(values)
            # Scores that round to the same number still have an order.
            last = self._last = tensor, np.argsort(-values, axis=1, kind="stable"), scores
        return last[1], last[2]


@dataclass(frozen=True)
class _Pick:
    ranking: _Ranking
    rank: int
    is_label: bool

    def __call__(self, tensor: NDArray[Any], rows: int) -> NDArray[Any]:
        order, scores = self.ranking.of(tensor, rows)
        classes = order[:, self.rank]
        best: NDArray[Any] = scores[np.arange(rows), classes]
        if not self.is_label:
            return best
        labels: NDArray[Any] = self.ranking.names[classes]
        labels[np.isnan(best)] = None
        return labels


def _is_scores(result: ResultColumn) -> bool:
    """Some classifiers end in [batch, classes, 1, 1]."""
    is_vector = sum(size != 1 for size in result.sizes) <= 1 and not result.per_token
    return result.dtype.kind == "f" and is_vector and result.name == result.output


def _count(result: ResultColumn) -> int:
    """The number of classes, or 0 if the model leaves it open."""
    return math.prod(size or 0 for size in result.sizes)


def _scores_among(results: list[ResultColumn], classes: Classes, asker: str) -> ResultColumn:
    found = [each for each in results if _is_scores(each) and (_count(each) or classes.names)]
    found = [each for each in found if each.output == "logits"] or found
    found = [each for each in found if _count(each) == len(classes.names or ())] or found
    if len(found) != 1:
        raise InputError(
            f"{asker} needs one output with a score for each class, and the model has "
            + (f"several: {listed([each.name for each in found])}" if found else "none"),
            hint=("leave out --top" if asker == "--top" else "give --task raw")
            + f" to write {listed([each.name for each in results])}",
        )
    return found[0]


def _lines(text: str) -> list[str]:
    return [line.strip() for line in re.split(r"\r\n?|\n", text.strip())]


def _names(content: Any, file: Path) -> list[str]:
    """From a list, or from a map of numbers to names, which may be a config's id2label."""
    if isinstance(content, dict):
        content = content.get("id2label", content)
    if isinstance(content, dict):
        content = [content.get(str(number)) for number in range(len(content))]
    if not isinstance(content, list) or not all(isinstance(x, str | int) for x in content):
        raise DataError(
            f"{file} does not give a name to each class from 0 up",
            hint='give --labels a file with one name a line, or JSON such as ["cat", "dog"]',
        )
    # JSON can spell half of a surrogate pair, which no output could hold.
    return [str(name).encode(errors="replace").decode() for name in content]
