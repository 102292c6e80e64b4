"""A kept date reads back from text as the same moment, or the job stops."""

from datetime import UTC, datetime

import pandas as pd
import pyarrow as pa
import pytest

from shoal.errors import UnsupportedError
from shoal.tables import json_text


def test_a_zone_before_standard_time_loses_no_seconds():
    moments = [datetime(year, 7, 1, tzinfo=UTC) for year in (1, 1800, 2024, 9999)]
    column = pa.array([None, *moments], pa.timestamp("us", "America/New_York"))
    nothing, *texts = json_text.scalar_texts(column)
    assert (nothing, list(map(datetime.fromisoformat, texts))) == (None, moments)
    assert texts[2].endswith("-0400")


@pytest.mark.parametrize(
    "column", [pa.array([2**63 - 1], pa.timestamp("us", "UTC")), pa.array([2**31 - 1], pa.date32())]
)
def test_the_infinity_of_databases_is_no_date(column):
    with pytest.raises(UnsupportedError, match="30,000 years"):
        json_text.spell(column)


def test_a_period_is_not_written_as_its_number():
    months = pa.array(pd.period_range("2020-01", periods=1, freq="M").array)
    with pytest.raises(UnsupportedError, match="cannot be written as text"):
        json_text.check_spellable(pa.schema({"month": months.type}))
