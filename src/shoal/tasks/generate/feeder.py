"""Makes a `Prompt` of each row, and the row's cells of its `Completion`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shoal.errors import InputError
from shoal.tasks.feeder import Prepared, Reject, Remark, Tensors
from shoal.tasks.generate.prompter import Prompt, Prompter, Rules
from shoal.tasks.generate.prompts.columns import PromptColumns
from shoal.tasks.generate.prompts.encoder import Content
from shoal.tasks.generate.writer import Completion
from shoal.tasks.outputs.layout import Layout

PROMPT = "prompt"
_FIELDS = (
    pa.field("generated_text", pa.string()),
    pa.field("generated_tokens", pa.int64()),
    pa.field("finish_reason", pa.string()),
)


class PromptFeeder:
    """A feed is one `Prompt`."""

    def __init__(self, columns: PromptColumns, prompter: Prompter, rules: Rules) -> None:
        self.reads = columns.fields
        self._columns, self._prompter, self.rules = columns, prompter, rules
        own = rules.schema.fields.columns if rules.schema else []
        self.writes = [*_FIELDS, *Layout((), own).beside([x.name for x in _FIELDS]).fields]
        self._empty = self._cut = 0

    def prepare(self, columns: Sequence[pa.Array], first_row: int, *, trim: bool) -> Prepared:
        prompts: list[Prompt | None] = []
        rejects = []
        for row, content in enumerate(self._columns.contents(columns), first_row):
            try:
                prompts.append(self._prompt(content, row))
            except InputError as error:
                prompts.append(None)
                rejects.append(self._reject(row, content, error.message))
        return self.prepared(prompts, rejects)

    def prepared(
        self, prompts: Sequence[Prompt | None], rejects: Sequence[Reject] = ()
    ) -> Prepared:
        each = np.fromiter(prompts, object, len(prompts))
        kind = np.array([prompt is not None for prompt in prompts], np.int64)
        return Prepared(kind, kind, lambda at: {PROMPT: each[at]}, rejects, combine=self._cells)

    def example(self) -> Tensors:
        return self.prepared([self._prompt("a", 1)]).feed(np.zeros(1, np.intp))

    def count_finished(self, columns: Sequence[pa.Array]) -> None:
        self._cut += columns[len(_FIELDS) - 1 - len(self.writes)].to_pylist().count("length")

    def remarks(self) -> list[Remark]:
        cut = "reached the limit of tokens, with the finish_reason 'length'"
        if self.rules.schema:
            cut += " and empty fields"
        remarks = (
            Remark("limit", f"{cut}; see --max-new-tokens", self._cut, is_omission=True),
            Remark("null", "with no prompt, given empty outputs", self._empty, is_omission=True),
        )
        return [each for each in remarks if each.rows]

    def _prompt(self, content: Content | None, row: int) -> Prompt | None:
        if content is None or not (tokens := self._prompter.encode(content, self.rules)):
            self._empty += 1
            return None
        return self._prompter.prompt(tokens, self.rules, row)

    def _reject(self, row: int, content: Content | None, reason: str) -> Reject:
        if self._columns.template:
            return Reject(row, "", None, reason)
        return Reject(row, self.reads[0].name, str(content), reason)

    def _cells(self, row: int, values: list[list[NDArray[Any]]]) -> Sequence[Any]:
        completion: Any = values[0][0]
        assert isinstance(completion, Completion)
        count = len(self.writes) - len(_FIELDS)
        return [*completion[: len(_FIELDS)], *(completion.fields or [None] * count)]
