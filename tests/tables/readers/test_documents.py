import gzip
from pathlib import Path

import pytest

from shoal.errors import DataError
from shoal.tables.formats import open_source
from shoal.tables.source import Wanted

TEXT = Wanted(text=lambda: True)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(exist_ok=True, parents=True)
        Path(name).write_bytes(content)


def rows(source, skip=0):
    batches = source.batches([source.field(name, "text") for name in source.names], skip)
    return [row for batch in batches for row in zip(*(x.to_pylist() for x in batch), strict=True)]


def test_a_folder_is_a_row_for_each_file():
    write(
        {
            "d/10.txt": "café, thé\r\nnaïve".encode("cp1252"),
            "d/2.MD": "# 魚\n".encode("utf-8-sig"),
            "d/sub/_index.md": "ré".encode("utf-16"),
            "d/sub/empty.txt": b"",
            "d/sub/z.txt.gz": gzip.compress(b"packed"),
            "d/.git/notes.txt": b"hidden",
            "d/logo.png": b"\x89PNG\r\n",
            "d/package.json": b"{}",
        }
    )
    source = open_source("d", wanted=TEXT)
    assert rows(source) == [
        ("d/2.MD", "# 魚\n"),
        ("d/10.txt", "café, thé\r\nnaïve"),
        ("d/sub/_index.md", "ré"),
        ("d/sub/empty.txt", ""),
        ("d/sub/z.txt.gz", "packed"),
    ]
    assert rows(source, 4) == rows(source)[4:]
    assert "left out d/logo.png and 1 more, as neither .txt nor .md" in source.notes
    assert rows(open_source("d/1*.txt", wanted=TEXT)) == rows(source)[1:2]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_one_file_is_a_row_for_each_line(end, encoding):
    lines = ["text", 'a, "b', "", "c\fd\u2028é"]
    write({"a.txt": (end.join(lines) + end).encode(encoding)})
    source = open_source("a.txt", wanted=TEXT)
    assert rows(source) == [(line,) for line in lines]
    assert (rows(source, 3), source.place(4)) == ([(lines[3],)], "line 4 of a.txt")


def test_tables_stay_tables():
    write({"a.txt": b"id,body\n1,a\n", "d/README.md": b"about", "d/a.csv": b"id,body\n1,a\n"})
    for address, wanted in [("d", TEXT), ("a.txt", Wanted()), ("a.txt", Wanted(names=("body",)))]:
        assert open_source(address, wanted=wanted).names == ["id", "body"]


def test_a_file_that_is_no_text_is_one_bad_row():
    write({"d/1.txt": b"a", "d/2.txt": "нет да".encode("cp1251"), "d/3.txt": b"c"})
    source = open_source("d", wanted=TEXT)
    with pytest.raises(DataError, match=r"d/2.txt is neither UTF-8"):
        rows(source)
    source.tolerant = True
    assert ([text for _, text in rows(source)], list(source.bad_rows)) == (["a", None, "c"], [2])


def test_a_stray_zero_does_not_make_a_text_utf_16():
    write({"a.txt": b"Hello there\0\nnext line\n\n"})
    assert rows(open_source("a.txt", wanted=TEXT))[1] == ("next line",)
