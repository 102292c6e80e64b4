import pyarrow as pa
import pytest
from tables.reading import read, save

from shoal.errors import DataError


@pytest.fixture(autouse=True, params=[1 << 20, 7], ids=["whole", "in_blocks"])
def blocks(request, monkeypatch):
    monkeypatch.setattr("shoal.tables.readers.csv.csv_source.BLOCK_BYTES", request.param)


@pytest.mark.parametrize("header", ["id, item, n\n", "id,item,n\n", '"id", "item", "n"\n'])
def test_a_space_may_come_before_a_quote(tmp_path, header):
    rows = '1, "soap, 2 bars", 3\n2,  " a ""b""\nc" , "4"\n3, tea, 5\n4, "Dune" is long, 6\n'
    assert read(save(tmp_path / "t.csv", header + rows), n=pa.float64()) == {
        "id": ["1", "2", "3", "4"],
        "item": ["soap, 2 bars", ' a "b"\nc', "tea", '"Dune" is long'],
        "n": [3, 4, 5, 6],
    }


def test_quoted_cells_may_go_without_the_space(tmp_path):
    path = save(tmp_path / "t.csv", 'id, item\n1, tea\n2,"soap, 2 bars"\n')
    assert read(path) == {"id": ["1", "2"], "item": ["tea", "soap, 2 bars"]}


def test_a_spaced_quote_may_come_late(tmp_path):
    content = "id, item\n" + "1, tea\n" * 250 + '2, "a, b"\n3, "open\n'
    with pytest.raises(DataError, match=r"line 253 of .*never closed"):
        read(save(tmp_path / "t.csv", content))
    assert read(save(tmp_path / "t.csv", content[:-9]))["item"][-2:] == ["tea", "a, b"]


@pytest.mark.parametrize(
    "cells",
    [
        ['"Dune" is long', "b"],
        ['"Hello"', '"Dune" is long', '""', 'say "hi"'],
        ['"never closed', "b"],
        ['"opened here', "b", 'closed here"'],
        ['"Hello"', *"b" * 250, '"Dune" is long'],
    ],
    ids=lambda cells: cells[0],
)
@pytest.mark.parametrize("delimiter", "\t|")
def test_quotes_are_text_where_the_writer_did_not_quote(tmp_path, cells, delimiter):
    lines = (f"{n}{delimiter}{cell}\n" for n, cell in enumerate(cells))
    assert read(save(tmp_path / "t.tsv", f"id{delimiter}text\n{''.join(lines)}"))["text"] == cells


def test_quotes_are_text_in_a_first_column_and_in_a_list(tmp_path):
    assert read(save(tmp_path / "t.tsv", 't\tn\n"Dune" is\t1\n')) == {
        "t": ['"Dune" is'],
        "n": ["1"],
    }
    assert read(save(tmp_path / "t.txt", 't\n"Dune" is\n"a"\n')) == {"t": ['"Dune" is', '"a"']}


@pytest.mark.parametrize("cell", ['"Dune" is long', "a\tb", "a\nb", "one\ntwo\tthree", "plain"])
def test_quoted_tabs_stay_quoted(tmp_path, cell):
    quoted = cell.replace('"', '""')
    content = f'id\ttext\n1\t"Hello"\n2\t"{quoted}"\n'
    assert read(save(tmp_path / "t.tsv", content))["text"] == ["Hello", cell]


@pytest.mark.parametrize("start", ['"id"\t"text"\n1\t"a"\n', 'id\ttext\n1\t"5"" disk"\n'])
def test_a_quoted_file_that_was_cut_short_is_an_error(tmp_path, start):
    with pytest.raises(DataError, match=r"line 3 of .*never closed"):
        read(save(tmp_path / "t.tsv", f'{start}2\t"cut sh'))
