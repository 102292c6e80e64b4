import numpy as np
import pyarrow as pa
import pytest

from shoal.batching.equal_rows import copies_among

A, B = {"bytes": b"a", "path": None}, {"bytes": b"a", "path": "a.png"}


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([["a", "", None, "a", None]], {0: [3], 2: [4]}),
        ([["a", "a", "a"], ["x", "y", "x"]], {0: [2]}),
        ([[0.0, -0.0, np.nan, None, np.nan, 0.0]], {0: [5], 2: [4]}),
        ([[[1, 2], [2, 1], [3], [1, 2], [1, 2, 0]]], {0: [3]}),
        ([[[[1], [2]], [[1, 2]], [[1], [2]]]], {0: [2]}),
        ([[[0, None], [0, 0], [], []]], {2: [3]}),
        ([[["a", "b"], ["ab"], ["a", "b"]]], {0: [2]}),
        ([[A, B, None, A]], {0: [3]}),
        ([pa.array(["a", "b", "a"]).dictionary_encode()], {0: [2]}),
        ([[True, False, True]], {0: [2]}),
        ([], {}),
    ],
)
def test_only_rows_that_are_the_same_are_copies(cells, expected):
    columns = [pa.array(column) for column in cells]
    assert copies_among(columns, np.ones(len(cells[0]) if cells else 3, bool)) == expected


def test_an_unwanted_row_stands_for_no_other():
    assert copies_among([pa.array(["a"] * 3)], np.array([False, True, True])) == {1: [2]}
