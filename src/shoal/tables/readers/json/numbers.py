"""JSON numbers that remember how they were written, so that a kept one comes out the same."""

import math
from decimal import Decimal, InvalidOperation
from typing import Any

from shoal.tables.json_text import quote


class Spelled(float):
    """A number that Python would write otherwise, such as 1.10, 1e400 or one of 20 digits."""

    __slots__ = ("text",)
    text: str

    def is_exact(self) -> bool:
        """Whether the float gives the number back, when written with as many digits."""
        try:
            written = Decimal(self.text)
        except InvalidOperation:  # The exponent is absurd.
            return False
        digits = len("".join(map(str, written.as_tuple().digits)).rstrip("0"))
        return written in (Decimal(repr(self)), Decimal(f"{self:.{digits}g}"))


def parse_float(text: str) -> float:
    number = float(text)
    if repr(number) == text:
        return number
    spelled = Spelled(number)
    spelled.text = text
    return spelled


def as_written(value: Any) -> str:
    """A decoded value as JSON. Python writes NaN for a missing value, so that is null."""
    if isinstance(value, Spelled):
        return value.text
    if isinstance(value, list):
        return f"[{', '.join(map(as_written, value))}]"
    if isinstance(value, dict):
        members = (f"{quote(key)}: {as_written(item)}" for key, item in value.items())
        return f"{{{', '.join(members)}}}"
    if isinstance(value, float) and not math.isinf(value):
        return "null" if math.isnan(value) else repr(value)
    return str(value) if type(value) is int else quote(value)
