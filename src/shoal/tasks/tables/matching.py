"""Chooses the columns for each of a model's inputs: as asked, by name, or by their count.

Columns in the wrong places give wrong answers and no error, so a choice is made only where there
is no other, and is always told.
"""

from __future__ import annotations

import csv
import re
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from shoal.base.notes import Omission
from shoal.base.plurals import counted
from shoal.errors import InputError, MissingColumnError, UnsupportedError
from shoal.model.signature import NodeArg, numpy_dtype
from shoal.tables import json_text
from shoal.tables.names import match_names, spell_columns
from shoal.tables.source import WEAK_HEADER, ZERO_IF_ABSENT, listed
from shoal.tasks.tables.columns import Columns
from shoal.tasks.tables.map_input import MapInput, Vocabulary
from shoal.tasks.tables.tensor_inputs import Input, ListInput, MatrixInput, fit, row_width
from shoal.tasks.tables.usage import InputUsage
from shoal.tasks.token_inputs import takes_tokens

if TYPE_CHECKING:
    from shoal.runtime.model import Model

_BIND = "say which columns feed an input with --bind INPUT=COLUMN,COLUMN"
_NO_FEATURE = re.compile(r"\s*(id|index|row[ _]?(id|number)?|label|target)\s*", re.IGNORECASE)
_AN_ID = re.compile(r"(?i:[\W_]id)$|[a-z]I[dD]$")
_MOST_PRINTED = 64


class ColumnMatcher:
    def __init__(
        self, engine: Model, columns: Columns, usage: InputUsage, note: Callable[[str], None]
    ) -> None:
        self._args = engine.signature.inputs
        self._maps = engine.info.edges.inputs
        self._columns, self._source = columns, columns.source
        self._usage, self._note = usage, note

    def inputs(self, bind: Sequence[str]) -> list[Input]:
        for arg in self._args:
            if arg.name not in self._maps and numpy_dtype(arg) is None:
                raise UnsupportedError(
                    f"the model's input {arg.name!r} is {arg.type}, "
                    "which cannot be read from a table",
                    hint="call the model from Python, with shoal.InferenceSession",
                )
        if self._source.is_blank:
            return [self._input(arg, [arg.name]) for arg in self._args]
        chosen = self._asked(bind)
        rest = {arg.name: arg for arg in self._args if arg.name not in chosen}
        named = match_names(list(rest), self._source.names, _BIND)
        for name, column in named.items():
            if self._can_fill(rest[name], column):
                chosen[name] = [column]
        left = [arg for arg in self._args if arg.name not in chosen]
        taken = {column for columns in chosen.values() for column in columns}
        free = [name for name in self._columns.data if name not in taken]

        if len(left) == 1 and left[0].name in self._maps:
            chosen[left[0].name] = self._for_map(left[0], free)
        elif len(left) == 1 and (found := self._for_matrix(left[0], free)):
            chosen[left[0].name] = found
        else:
            # A column of the right name and the wrong kind is best explained by its first cell.
            chosen |= {a.name: [named[a.name]] for a in left if a.name in named and len(free) == 1}
            if left := [arg for arg in left if arg.name not in chosen]:
                raise self._unbound(left, free)
        inputs = [self._input(arg, chosen[arg.name]) for arg in self._args]
        self._tell(chosen)
        return inputs

    def _asked(self, bind: Sequence[str]) -> dict[str, list[str]]:
        chosen: dict[str, list[str]] = {}
        inputs = [arg.name for arg in self._args]
        for entry in bind:
            own = [name for name in inputs if entry.startswith(f"{name}=")]
            given = max(own, key=len, default=entry.partition("=")[0])
            name = match_names([given], inputs, _BIND).get(given)
            if name is None or not (text := entry[len(given) + 1 :]):
                raise InputError(
                    f"--bind {entry!r} names no {'columns' if name else 'input of the model'}",
                    hint=f"write --bind INPUT=COLUMN,COLUMN; the inputs are {listed(inputs)}",
                )
            if name in chosen:
                raise InputError(
                    f"--bind names the input {name!r} twice",
                    hint="list all of its columns in one --bind, with commas between them",
                )
            parts = [text]
            if text not in self._source.names:
                with suppress(csv.Error):  # A line break outside quotes is part of one name.
                    parts = next(csv.reader([text], skipinitialspace=True)) or parts
            found = match_names(parts, self._source.names, "spell the columns as the table does")
            chosen[name] = [found.get(part, part) for part in parts]
            for column in chosen[name]:
                self._source.require(column)
        return chosen

    def _can_fill(self, arg: NodeArg, column: str) -> bool:
        """A column `x` is not the matrix `x`, but may be one of its columns."""
        columns = self._columns
        if arg.name in self._maps:
            return columns.holds_maps(column) or columns.starts_empty(column)
        if fit(arg, []) is not None or columns.holds_lists(column):
            return True
        return columns.starts_empty(column) and len(columns.data) != row_width(arg)

    def _for_matrix(self, arg: NodeArg, free: list[str]) -> list[str] | None:
        width, columns = row_width(arg), self._columns
        if (width == 1 and len(self._args) > 1) or takes_tokens([arg]):
            return None  # It is a named feature, for which no other column may stand in.
        lists = columns.with_lists(free)
        self._source.cells_chose |= len(lists) > 1
        options = [[name] for name in lists if width is None or width in columns.list_sizes(name)]
        unkept = [name for name in free if name not in columns.kept]
        for names in (free, unkept):
            if len(names) == width and not set(names) & set(lists) and names not in options:
                options.append(names)
        if any(not columns.kept.issuperset(names) for names in options):
            options = [names for names in options if not columns.kept.issuperset(names)]
        if len(options) > 1:
            raise InputError(
                f"the model's input {_spelled(arg)} could be read from "
                + ", or from ".join(map(listed, options)),
                hint=f"choose with {bind_flag(arg, options[0])}",
            )
        if options and len(free) == len(columns.data):  # Else an input has named a column.
            columns.check_header(has_values=self._are_categories(arg, options[0]))
        if options and len(options[0]) > 1:
            self._doubt(arg, options[0])
        return options[0] if options else None

    def _are_categories(self, arg: NodeArg, names: list[str]) -> bool:
        """Whether the model knows each column's name as a value of that column."""
        return numpy_dtype(arg) == np.dtype(object) and all(
            name in (self._usage.column(arg.name, place).categories or ())
            for place, name in enumerate(names)
        )

    def _doubt(self, arg: NodeArg, names: list[str]) -> None:
        """The count may fit by chance, if a feature is missing and something else is there."""
        kept = self._columns.kept
        odd = [n for n in names if _NO_FEATURE.fullmatch(n) or (n in kept and _AN_ID.search(n))]
        if odd:
            raise InputError(
                f"the model's input {_spelled(arg)} takes as many columns as {self._source.path} "
                f"offers, but {listed(odd)} may be no feature, and then one is missing",
                hint=f"if these are the features, in training order, say {bind_flag(arg, names)}",
            )
        numbered = [re.fullmatch(r"(\D*)(\d{1,9})", name) for name in names]
        numbers = [int(each[2]) for each in numbered if each]
        if (
            all(numbered)
            and len({each[1] for each in numbered if each}) == 1
            and numbers != sorted(numbers)
        ):
            self._note(
                f"the columns for {arg.name!r} are not in the order of their numbers; "
                "if the model was trained in another order, give it with --bind"
            )

    def _for_map(self, arg: NodeArg, free: list[str]) -> list[str]:
        vocabulary, columns = Vocabulary(self._maps[arg.name]), self._columns
        keyed = list(_keys_of(vocabulary, free))
        options = [[name] for name in free if name not in keyed and columns.holds_maps(name)]
        options += [keyed] if keyed else []
        options = [names for names in options if not columns.kept.issuperset(names)] or options
        if len(options) > 1:
            raise InputError(
                f"the model's map {arg.name!r} could be read from "
                + ", or from ".join(map(listed, options)),
                hint=f"choose with {bind_flag(arg, options[0])}",
            )
        if not options:
            wanted = listed(vocabulary.names) or "integers"
            raise MissingColumnError(
                f"{self._source.path} has no column for the model's map {arg.name!r}",
                hint=f"give it a column of maps or JSON objects, or columns named after its keys, "
                f"which are {wanted}; {self._source.describe_columns()}",
            )
        if options[0] is not keyed and len(self._args) == 1:
            columns.check_header()
        unused = [name for name in free if name not in keyed and name not in columns.kept]
        if options[0] is keyed and unused:
            self._note(
                Omission(
                    f"the model has no key for {counted(len(unused), 'column')}: {listed(unused)}"
                )
            )
        return options[0]

    def _input(self, arg: NodeArg, names: list[str]) -> Input:
        columns, use = self._columns, partial(self._usage.column, arg.name)
        dtype = numpy_dtype(arg)
        if dtype is None:
            return self._map_input(arg, names)
        is_scalar = fit(arg, []) is not None
        if len(names) == 1:
            # Where one value will do, text that starts with "[" is just that.
            or_json = dtype.kind != "O" if row_width(arg) == 1 or not arg.shape else True
            or_json &= len(arg.shape) != 1
            if not is_scalar or columns.holds_lists(names[0], or_json=or_json):
                whole = partial(self._usage.overall, arg.name)
                return ListInput(
                    arg, dtype, columns.field(names[0]), whole, self._usage.apart(arg.name)
                )
        elif fit(arg, [len(names)]) is None:
            raise InputError(
                f"--bind gives {counted(len(names), 'column')} to the input {_spelled(arg)}",
                hint=f"give it {counted(row_width(arg) or 1, 'column')}, or one column of lists",
            )
        reads = [
            columns.category(name, dtype)
            if dtype.kind == "O" and use(place).blank is not None
            else columns.field(name, dtype)
            for place, name in enumerate(names)
        ]
        return MatrixInput(arg, dtype, reads, use)

    def _map_input(self, arg: NodeArg, names: list[str]) -> Input:
        edge, columns = self._maps[arg.name], self._columns
        vocabulary = Vocabulary(edge)
        keys = _keys_of(vocabulary, names)
        # A column that gives no key is still read, to be reported, unless it stands alone.
        is_whole = {n: n not in keys and (len(names) == 1 or columns.holds_maps(n)) for n in names}
        pairs = [None if is_whole[name] else keys.get(name, name) for name in names]
        supplied = {*keys.values(), *(key.partition("=")[0] for key in keys.values())}
        if None not in pairs and (absent := [n for n in vocabulary.names if n not in supplied]):
            self._note(
                Omission(
                    f"no column supplies {counted(len(absent), 'key')} of {arg.name!r}, "
                    f"left absent from every row: {listed(absent)}"
                )
            )

        def field(name: str, key: str | None) -> pa.Field:
            if key in vocabulary.categorical:
                return columns.category(name, np.dtype(object))
            is_key = key is not None and vocabulary.place(key) is not None
            found = columns.field(name, edge.value_dtype if is_key else None)
            # To a vectorizer an absent key is 0, but a null is a missing number.
            is_number = is_key and edge.keys and edge.value_dtype.kind == "f"
            if is_number and columns.source.has_members and json_text.is_bare(found.type):
                return pa.field(name, pa.float64(), metadata=ZERO_IF_ABSENT)
            return found

        reads = list(map(field, names, pairs))
        use = partial(self._usage.column, arg.name)
        return MapInput(arg, edge, reads, pairs, use, sparse=columns.source.has_members)

    def _tell(self, chosen: dict[str, list[str]]) -> None:
        """Inputs that are read from the column of their very name go without saying."""
        for arg in self._args:
            names = chosen[arg.name]
            if len(names) > 1:
                order = "" if arg.name in self._maps else ", in this order"
                self._note(
                    f"input {arg.name!r} is read from {counted(len(names), 'column')}{order}: "
                    + listed(names, _MOST_PRINTED)
                )
            elif names != [arg.name]:
                self._note(f"input {arg.name!r} is read from the column {names[0]!r}")

    def _unbound(self, left: list[NodeArg], free: list[str]) -> MissingColumnError:
        source, columns = self._source, self._columns
        if takes_tokens(left):
            return MissingColumnError(
                "the model takes token ids, so it needs a column of text",
                hint=f"name one in {source.path} with --text; {source.describe_columns()}",
            )
        arg, width = left[0], row_width(left[0])
        if len(left) > 1 or not width or width == 1:
            wanted = ", ".join(map(_spelled, left[:8])) + (" and more" if len(left) > 8 else "")
            return MissingColumnError(
                f"{source.path} has no column for the model's input {wanted}",
                hint=f"name a column after each input, or {_BIND}; {source.describe_columns()}",
            )
        unkept = [name for name in free if name not in columns.kept]
        numbers = [name for name in unkept if columns.holds_numbers(name)]
        likely = [n for n in numbers if not (_NO_FEATURE.fullmatch(n) or _AN_ID.search(n))]
        guess = next((names for names in (numbers, likely) if len(names) == width), None)
        aside = " besides those that are kept, an index or bound" if unkept != source.names else ""
        how = (
            f", perhaps {bind_flag(arg, guess)}"
            if guess
            else f" with {bind_flag(arg, ['COLUMN'] * 2)}"
        )
        return MissingColumnError(
            f"the model's input {_spelled(arg)} takes {width:,} unnamed columns, and {source.path} "
            f"has {len(unkept):,}{aside}: {listed(unkept, _MOST_PRINTED) or 'none'}",
            hint=(f"{WEAK_HEADER}; " if source.has_weak_header else "")
            + f"list the features in training order{how}",
        )


def _keys_of(vocabulary: Vocabulary, names: Sequence[str]) -> dict[str, str]:
    """For each column that has one, the name under which the model knows it."""
    exact = {n for n in names if n in vocabulary.categorical or vocabulary.place(n) is not None}
    wanted = [key for key in vocabulary.names if key not in exact]
    near = match_names([n for n in names if n not in exact], wanted, "spell it as the model does")
    return {name: near.get(name, name) for name in names if name in exact or name in near}


def _spelled(arg: NodeArg) -> str:
    sizes = ", ".join(str(size or "?") for size in arg.shape)
    return f"{arg.name!r} [{sizes}]" if sizes else repr(arg.name)


def bind_flag(arg: NodeArg, names: Sequence[str]) -> str:
    shown = names if len(names) <= _MOST_PRINTED else [*names[:3], "..."]
    return f"--bind {shlex.quote(arg.name + '=' + spell_columns(shown))}"
