"""Decides which of a forest's features are categories, and which levels each has.

LightGBM and XGBoost train on the codes 0, 1, 2 ... of a pandas category, and their ONNX exports
keep no trace of the levels. A level that is fed as a number gives a wrong answer and no error.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from shoal.base.plurals import counted
from shoal.errors import DataError
from shoal.tables.names import match_names
from shoal.tables.source import listed
from shoal.tasks.feeder import CategoryLevels, Level
from shoal.tasks.tables.categories import Coded, Leveled, Lookup, Ranked
from shoal.tasks.tables.columns import Columns
from shoal.tasks.tables.level_files import Trained, read_level_file
from shoal.tasks.tables.matching import bind_flag
from shoal.tasks.tables.tensor_inputs import Input, ListInput, MatrixInput, row_width
from shoal.tasks.tables.usage import InputUsage

_BY_NAME = 'give the levels by column, as JSON such as {"store": [10, 20, 30]}'


@dataclass(frozen=True)
class _Feature:
    """One of an input's numbers. It has `codes` if a forest splits it by equality."""

    input: MatrixInput | ListInput
    place: int
    codes: Sequence[int]

    @property
    def column(self) -> str | None:
        return self.input.reads[self.place].name if isinstance(self.input, MatrixInput) else None

    @property
    def name(self) -> str:
        return self.column or f"{self.input.reads[0].name}[{self.place}]"

    def with_levels(self, levels: tuple[Level, ...] | None) -> CategoryLevels:
        return CategoryLevels(self.input.arg.name, self.place, levels)


class Categories:
    def __init__(self, inputs: Sequence[Input], columns: Columns, usage: InputUsage) -> None:
        self._columns, self._usage = columns, usage
        self._inputs = {
            each.arg.name: each
            for each in inputs
            if isinstance(each, MatrixInput | ListInput) and each.dtype.kind in "fiu"
        }
        self._codes = {at: codes for at, codes in usage.codes.items() if self._has(*at)}
        self._ranks = {at: top for at, top in usage.ranks.items() if self._has(*at)}

    def find(self, given: str | None, note: Callable[[str], None]) -> tuple[CategoryLevels, ...]:
        """What --categories says of each feature."""
        if given is None or self._columns.source.is_blank:
            return ()
        as_codes = {at: CategoryLevels(*at, None) for at in (*self._codes, *self._ranks)}
        if given == "codes":
            return tuple(as_codes.values())
        file = read_level_file(given)
        if isinstance(file.levels, dict):
            found = self._by_name(file.levels, given)
        else:
            found = self._in_order(file.levels, file.features, given)
        for feature, levels in found:
            if levels is not None and max(feature.codes, default=-1) >= len(levels):
                raise DataError(
                    f"{given} has {counted(len(levels), 'level')} for {feature.name!r}, but the "
                    f"model's splits use the code {max(feature.codes)}",
                    hint="list all the levels that the model was trained with",
                )
        if names := [feature.name for feature, levels in found if levels is not None]:
            note(f"the levels in {given} give the codes for {listed(names)}")
        own = {(f.input.arg.name, f.place): f.with_levels(levels) for f, levels in found}
        # LightGBM's file lists every column that it took the codes of.
        return tuple(((as_codes if file.features else {}) | own).values())

    def attach(self, found: Sequence[CategoryLevels]) -> list[Coded | Ranked]:
        """Give each feature its reader. Returns those of the features that nothing was said of."""
        said = {(each.input, each.place): each.levels for each in found}
        watched: list[Coded | Ranked] = []
        for name, place in self._codes | said:
            feature, use = self._feature(name, place), self._usage.column(name, place)
            own, label = feature.input, feature.input.label(place)
            if (levels := said.get((name, place))) is not None:
                own.readers[place] = Leveled(label, levels, use)
                if feature.column:
                    own.reads[place] = self._columns.category(feature.column, _dtype(levels))
            elif (name, place) not in said:
                own.readers[place] = coded = Coded(label, feature.column, feature.codes, use)
                watched.append(coded)
        for at, top in self._ranks.items():
            if at not in said and (column := self._feature(*at).column):
                watched.append(Ranked(column, top))
        return watched

    def _has(self, name: str, place: int) -> bool:
        each = self._inputs.get(name)
        return isinstance(each, ListInput) or bool(each and place < len(each.reads))

    def _feature(self, name: str, place: int) -> _Feature:
        return _Feature(self._inputs[name], place, self._codes.get((name, place), ()))

    def _features(self, open_width: int = 0) -> list[_Feature]:
        """Those of every input, in order. A list of open length has at least `open_width`."""
        features = []
        for name, each in self._inputs.items():
            width = len(each.reads) if isinstance(each, MatrixInput) else row_width(each.arg)
            known = max((place + 1 for own, place in self._codes if own == name), default=0)
            features += [self._feature(name, at) for at in range(width or max(known, open_width))]
        return features

    def _by_name(
        self, levels: dict[str, tuple[Level, ...] | None], path: str
    ) -> list[tuple[_Feature, tuple[Level, ...] | None]]:
        """A name is a column's, or else that of an input which has one column."""
        features, hint = self._features(), f"spell the columns in {path} as the table does"
        alone = {f.input.arg.name: f.name for f in features if row_width(f.input.arg) == 1}
        names = [*(feature.name for feature in features), *self._columns.source.names]
        matches = match_names(list(levels), names, hint)
        rest = match_names([key for key in levels if key not in matches], list(alone), hint)
        matches |= {key: alone[name] for key, name in rest.items()}
        fed = {feature.name for feature in features}
        matches |= {k: alone[n] for k, n in matches.items() if n not in fed and n in alone}
        if strangers := [key for key in levels if key not in matches]:
            raise DataError(
                f"{path} has levels for {listed(strangers)}, which the table has no column for",
                hint=f"the model's numbers are read from {listed(sorted(fed)) or 'no column'}",
            )
        if levels and fed.isdisjoint(matches.values()):
            raise DataError(
                f"{path} has levels only for {listed(list(levels))}, "
                "which the model does not take as numbers",
                hint="leave out --categories",
            )
        by_name = {name: levels[key] for key, name in matches.items()}
        return [(each, by_name[each.name]) for each in features if each.name in by_name]

    def _in_order(
        self, lists: list[tuple[Level, ...]], trained: list[Trained] | None, path: str
    ) -> list[tuple[_Feature, tuple[Level, ...] | None]]:
        """The lists are in the order of the forest's features, but only some features have one."""
        order = self._usage.features
        if order and all(at and self._has(*at) for at in order):
            features = [self._feature(*at) for at in order if at]
        else:
            features = self._features(len(trained or ()))
        if trained:
            _check_features(features, trained, path, named=bool(lists))
        told = trained or [Trained("", bool(each.codes)) for each in features]
        columns = [self._first_texts(each.column) if each.column else [] for each in features]
        scores = []
        for levels in lists:
            score = partial(_score, Lookup(levels), len(levels))
            scores.append(list(map(score, features, told, columns)))
        places = _best_alignment(scores, len(features))
        if places is None:
            raise DataError(
                f"{path} has {counted(len(lists), 'list')} of levels, and it is not clear "
                "which of the model's features they belong to",
                hint=_BY_NAME,
            )
        return [(features[at], levels) for at, levels in zip(places, lists, strict=True)]

    def _first_texts(self, column: str) -> list[str | None] | None:
        """None if the column is plainly a category, by its words or by how it is stored."""
        columns = self._columns
        is_numbers = columns.holds_numbers(column) and columns.source.levels(column) is None
        return columns.first_texts(column) if is_numbers else None


def _score(
    levels: Lookup, count: int, feature: _Feature, trained: Trained, texts: list[str | None] | None
) -> float:
    """A point if the model has the feature as a category, and one if the table does."""
    if any(code % 1 or not 0 <= code < count for code in (*feature.codes, *trained.extremes)):
        return -math.inf
    if texts is None:
        return trained.is_categorical + 1.5  # Small counts may be among the levels by chance.
    found = sum(levels.place(text) is not None for text in texts)
    return trained.is_categorical + (2 * found > sum(not levels.is_missing(x) for x in texts))


def _check_features(
    features: Sequence[_Feature], trained: Sequence[Trained], path: str, *, named: bool
) -> None:
    """Whether the file is this model's, and the columns are in its order.

    Only a data frame gives LightGBM levels, and names that are not made up.
    """
    if len(trained) != len(features) or any(
        own.codes and not told.is_categorical for own, told in zip(features, trained, strict=True)
    ):
        raise DataError(
            f"{path} is another model: its {counted(len(trained), 'feature')}, or the categories "
            "among them, are not those of the ONNX model",
            hint=f"name the file that it was exported from, or {_BY_NAME}",
        )
    names, fed = [each.name for each in trained], [each.name for each in features]
    matches = match_names(names, fed, _BY_NAME) if named else {}
    wanted = [matches.get(name, name) for name in names]
    if any(name in matches and matches[name] != own for name, own in zip(names, fed, strict=True)):
        raise DataError(
            f"{path} has the features {listed(names)}, but the model is fed {listed(fed)}",
            hint=f"give them in training order, with {bind_flag(features[0].input.arg, wanted)}",
        )


def _best_alignment(scores: Sequence[Sequence[float]], width: int) -> tuple[int, ...] | None:
    """A rising place for each row of `scores`, if one choice has a greater sum than all others."""
    # For the rows so far among the first j places: the best sum, and its places unless it is a tie.
    best: list[tuple[float, tuple[int, ...] | None]] = [(0, ())] * (width + 1)
    for row in scores:
        before, best = best, [(-math.inf, None)]
        for place, ((total, places), score) in enumerate(zip(before, row, strict=False)):
            if total + score > best[-1][0]:
                best.append((total + score, None if places is None else (*places, place)))
            else:
                best.append((total + score, None) if total + score == best[-1][0] else best[-1])
    return best[-1][1]


def _dtype(levels: Sequence[Level]) -> np.dtype[np.generic]:
    """How a reader is to parse the column, since only it knows the file's decimal mark."""
    kinds = set(map(type, levels))
    return np.dtype(np.int64 if kinds == {int} else np.float64 if kinds <= {int, float} else object)
