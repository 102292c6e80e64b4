"""What is proven of the outputs that a job writes. A warm job imports no onnx to learn it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property
from typing import TYPE_CHECKING

from shoal.cache import key_of
from shoal.errors import ModelError

if TYPE_CHECKING:
    from shoal.engine import Engine

_Reasons = dict[str, dict[str, str | None]]


class Proofs:
    """Each answer is None where independence is proven, and otherwise the reason."""

    def __init__(self, engine: Engine, outputs: Sequence[str]) -> None:
        self._engine, self._outputs = engine, outputs

    @property
    def mixes_rows(self) -> str | None:
        # A compiled plan carries a proof of its own, from the addresses that it uses.
        return None if self._engine.rows_independent else self._first("mixes_rows")

    @property
    def reads_padding(self) -> str | None:
        return self._first("reads_padding")

    def _first(self, question: str) -> str | None:
        return next(filter(None, (self._reasons[name][question] for name in self._outputs)), None)

    @cached_property
    def _reasons(self) -> _Reasons:
        # The proofs read no external data, so the model's own file decides them.
        cache, key = self._engine.machine.cache, key_of(self._engine.source.digest, "rows")
        reasons: _Reasons | None = cache.get_json("plans", key)
        if reasons is None:
            from shoal.model import proto
            from shoal.model.rows import Proof, prove

            try:
                proofs = prove(proto.load(self._engine.source))
            except ModelError:  # It runs, so it is in ONNX Runtime's own format.
                unread = Proof(*["its graph cannot be read as ONNX"] * 2)
                return {name: asdict(unread) for name in self._outputs}
            reasons = {name: asdict(proof) for name, proof in proofs.items()}
            cache.put_json("plans", key, reasons)
        return reasons
