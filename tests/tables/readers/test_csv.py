import csv
import gzip
import io
import re

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tables.reading import read, save, tolerant

from shoal.errors import DataError
from shoal.tables.formats import open_source

F64 = pa.float64()
CLEAN = 'zip,città,price\n007,NA,1.5\n02139,"a ""b""\nc",\n1e3,Zürich €,-0.125\n'
TABLE = {
    "zip": ["007", "02139", "1e3"],
    "città": ["NA", 'a "b"\nc', "Zürich €"],
    "price": [1.5, None, -0.125],
}
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def each_row(change):
    rows = list(csv.reader(io.StringIO(CLEAN)))
    text = io.StringIO()
    csv.writer(text).writerows(change(n, row) for n, row in enumerate(rows))
    return text.getvalue()


VARIANTS = {
    "clean.csv": CLEAN,
    "mark.CSV": "\ufeff" + CLEAN,
    "crlf.csv": each_row(lambda _, row: row),
    "cr.csv": each_row(lambda _, row: row).replace("\r\n", "\r"),
    "unended.csv": CLEAN.rstrip(),
    "utf16.txt": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf16le.csv": CLEAN.encode("utf-16-le"),
    "utf16be.csv": CLEAN.encode("utf-16-be"),
    "utf32.csv": CLEAN.encode("utf-32"),
    "windows.csv": GERMAN.encode("cp1252"),
    "semicolons.csv": CLEAN.replace(",", ";"),
    "declared.csv": "sep=;\r\n" + GERMAN,
    "tabs.tsv": GERMAN.replace(";", "\t"),
    "bars.txt": CLEAN.replace(",", "|"),
    "quoted_commas.csv": each_row(lambda _, row: [cell.replace(".", ",") for cell in row]),
    "title.csv": "Prices\n" + CLEAN,
    "titles.csv": "Prices, 2024\nby zip code\n\n" + CLEAN,
    "padded_title.csv": "Prices,,\n,,\n" + CLEAN,
    "wide_title.csv": "Prices, zips, cities\n\n" + CLEAN,
    "german_title.csv": "Preise, Mai\n" + GERMAN,
    "gaps.csv": "\n\n" + CLEAN.replace("1.5\n", "1.5\n\n,,\n  \n") + ",,\n,,\n",
    "pandas_index.csv": each_row(lambda n, row: [n - 1 if n else "", *row]),
    "r_index.csv": '"zip"' + each_row(lambda n, row: [n, *row] if n else row)[3:],
    "empty_columns.csv": each_row(lambda _, row: ["", *row, "", ""]),
    "spare_delimiter.csv": each_row(lambda n, row: [*row, ""] if n else row),
    "t.csv.gz": gzip.compress(CLEAN[:30].encode(), mtime=0)
    + gzip.compress(CLEAN[30:].encode(), mtime=0),
    "t.csv.zst": pa.compress(GERMAN.encode("utf-16"), "zstd", asbytes=True),
    "secretly_gzip.csv": gzip.compress(CLEAN.encode(), mtime=0),
    "no_extension": CLEAN,
}


@pytest.fixture(params=[1 << 20, 7], ids=["whole", "in_blocks"])
def blocks(request, monkeypatch):
    monkeypatch.setattr("shoal.tables.readers.csv.csv_source.BLOCK_BYTES", request.param)


@pytest.mark.parametrize("name", VARIANTS)
def test_every_way_of_saving_gives_the_same_table(tmp_path, blocks, name):
    source = open_source(save(tmp_path / name, VARIANTS[name]))
    names = [name for name in source.names if name not in source.index_columns]
    assert read(source, names=names, price=F64) == TABLE


def test_what_was_detected_is_said(tmp_path):
    source = open_source(save(tmp_path / "t.csv", f"Preise\n{GERMAN}\n".encode("cp1252")))
    read(source, price=F64)
    for finding in ("Windows-1252", "semicolons", "'Preise'", "decimal commas"):
        assert sum(finding in note for note in source.notes) == 1
    assert source.blank_lines == 1
    clean = open_source(save(tmp_path / "clean.csv", CLEAN))
    assert read(clean, price=F64) == TABLE
    assert clean.notes == []


def test_a_column_is_both_kept_as_written_and_parsed(tmp_path):
    source = open_source(save(tmp_path / "t.csv", "a;b\n1,50;x\n NA ;y\n007;z\n"))
    [(kept, parsed)] = source.batches([source.field("a", "typed"), pa.field("a", F64)])
    assert kept.to_pylist() == ["1,50", " NA ", "007"]
    assert parsed.to_pylist() == [1.5, None, 7]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("x;y\n1,234;a\n0,5;b", [1.234, 0.5]),
        ("x;y\n1.234;a\n0.5;b", [1.234, 0.5]),
        ("x;y\n1.234,5;a\n2.000;b\n1.000.000;c", [1234.5, 2000, 1e6]),
        ('x,y\n"1,234.5",a\n"2,000",b', [1234.5, 2000]),
        ("x;y\n1,5;a\n2.5;b", [1.5, 2.5]),
        ("x;y\n1,5e3;1.2\n2;1.3", [1500, 2]),
        ("x;y\n0,5;a\n−1\u00a0234,5;b", [0.5, -1234.5]),
        ("x\ty\n1.234\ta", [1.234]),
        ("x\n1,5\n2,25\n3", [1.5, 2.25, 3]),
        ("x;y\n1,234;a\n" + "7;b\n" * 300 + "0,5;c", [1.234, *[7] * 300, 0.5]),
        ("x;y\n1,5;a\nmany, 2;b\n;c", ["1.5", "many, 2", None]),
    ],
    ids=lambda value: str(value)[:24],
)
def test_decimal_marks_go_by_evidence(tmp_path, content, expected):
    assert read(save(tmp_path / "t.csv", content), names=["x"], x=F64) == {"x": expected}


@pytest.mark.parametrize(
    "content",
    [
        "x;y\n7;a\n1,234;b",
        "x;y\n7;a\n1.234;b",
        "x;y\n0,5;a\n1.234;b",
        "x;y\n0.5;a\n1,234;b",
        'x,y\n7,a\n"1,234",b',
        "x\ty\n7\ta\n1,234\tb",
    ],
)
def test_a_number_that_may_be_thousands_is_never_guessed(tmp_path, content):
    path = save(tmp_path / "t.csv", content)
    with pytest.raises(DataError, match=r"line 3 of .*'1.234' in column 'x' may be a fraction"):
        read(path, x=F64)
    source = tolerant(path)
    read(source, x=F64)
    assert list(source.bad_rows) == [2]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("1.5,2\n3,4\n", {"column_1": ["1.5", "3"], "column_2": ["2", "4"]}),
        ("1,5;2\n3;4,5\n", {"column_1": ["1,5", "3"], "column_2": ["2", "4,5"]}),
        ("0,1\n3,4\n", {"0": ["3"], "1": ["4"]}),
        ("2020,2021,2022\n0.5,1,2\n", {"2020": ["0.5"], "2021": ["1"], "2022": ["2"]}),
        ("Title\n0,1\n3,4\n", {"0": ["3"], "1": ["4"]}),
        ("Title,\na,b\n3,4\n", {"a": ["3"], "b": ["4"]}),
        ("a,b\nNA,x\n3,4\n", {"a": ["NA", "3"], "b": ["x", "4"]}),
        ("a,b\n\nNA,NA\n3,4\n", {"a": ["NA", "3"], "b": ["NA", "4"]}),
        ('a, b\n1, x y\n2, "z"\n', {"a": ["1", "2"], "b": ["x y", "z"]}),
        ("a,b\n1, x\n", {"a": ["1"], "b": [" x"]}),
        ("a,b\n", {"a": [], "b": []}),
        ('a,b\n5" disk,"x\ny"\n', {"a": ['5" disk'], "b": ["x\ny"]}),
        ("a,b\n\ufeffx,y\n", {"a": ["\ufeffx"], "b": ["y"]}),
        ("id,tags\n1,a;b\n2,c;d\n", {"id": ["1", "2"], "tags": ["a;b", "c;d"]}),
        ("net, eur;n\n1,5;2\n", {"net, eur": ["1,5"], "n": ["2"]}),
        ('text\nWell, yes\n\n""\nNo, not so\n', {"text": ["Well, yes", "", "No, not so"]}),
        ("text\nWell, yes\nNo, not so\n", {"text": ["Well, yes", "No, not so"]}),
        ('a,b\n1,2\n,\n"",""\n', {"a": ["1", ""], "b": ["2", ""]}),
        # Where every column has gaps, a row may well have nothing else.
        ("a,b\n1,\n,\n\n,2\n", {"a": ["1", "", ""], "b": ["", "", "2"]}),
    ],
    ids=lambda value: str(value)[:24],
)
def test_headers_and_rows_are_told_apart(tmp_path, blocks, content, expected):
    assert read(save(tmp_path / "t.csv", content)) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("\n \n", "is empty"),
        ('id,text\n1,"a\nb"\n2,"open\n3,lost\n', "line 4 of .*a quote is never closed"),
        ('id,text\n1,"open\n2,"b"\n', "line 2 of .*not closed at its cell's end"),
        ('id,text\n1,"a" b\n', "line 2 of .*goes on after its closing quote"),
        ("id,text\n1,a\n2\n", "line 3 of .*the header has 2 columns, but this row has 1"),
        ("id,text\n1,a,b\n", "line 2 of .*this row has 3"),
        ("id,text\nx,a,b\ny,c,d\nz,e,f\n", "line 2 of .*this row has 3"),
        ("a,b;c\nd,e;f\n", "cannot tell whether commas or semicolons"),
        ("text,text\na,b\n", "2 columns named 'text'"),
        ("text\ncafé\n".encode() + b"caf\xe9\n", "mixes UTF-8"),
        (b"text\n\x81\n", "neither UTF-8 nor Windows-1252"),
        ("text\na".encode("utf-16")[:-1], "not text in UTF-16"),
        (b"\x01\0\0\0\x07binary", "is not text"),
        (gzip.compress(b"text\n" + b"a\n" * 99, mtime=0)[:-12], "cannot decompress"),
        ("," * 100_001 + "a\n", "more than 100,000 cells"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_what_cannot_be_read_faithfully_is_an_error(tmp_path, blocks, content, message):
    with pytest.raises(DataError, match=message) as caught:
        read(save(tmp_path / "t.csv", content))
    assert caught.value.hint


def test_bad_records_keep_their_rows_and_lines(tmp_path, blocks):
    content = 'Title\n\nx,t\n1,"a\nb"\n2\n\n3,c,d\n4,"e"f\n' + "5,g\n" * 4
    source = tolerant(save(tmp_path / "t.csv", content))
    assert read(source, x=F64) == {
        "x": [1, None, None, None, 5, 5, 5, 5],
        "t": ["a\nb", None, None, None, "g", "g", "g", "g"],
    }
    assert list(source.bad_rows) == [2, 3, 4]
    assert [place.split()[1] for place in source.places([5, 1, 2, 3])] == ["10", "4", "6", "8"]
    assert source.place(1) == f"line 4 of {tmp_path / 't.csv'}"


def test_letters_late_in_a_file_settle_its_encoding(tmp_path):
    path = save(tmp_path / "t.csv", ("text\n" + "plain text\n" * 200_000 + "é").encode("cp1252"))
    assert read(path, skip=200_000) == {"text": ["é"]}
    assert open_source(path).estimate_rows() == pytest.approx(200_000, rel=0.01)


def test_long_cells_are_read_whole_in_short_batches(tmp_path):
    cell = "word\n" * 600_000
    source = open_source(save(tmp_path / "t.csv", "text\n" + f'"{cell}"\n' * 2))
    batches = source.batches([source.field("text", "text")])
    assert [texts.to_pylist() for (texts,) in batches] == [[cell], [cell]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"text\n" + b"a" * (65 << 20), "a line longer than 64 MiB"),
        (b'text\n"' + (b"a" * 1023 + b"\n") * (65 << 10), "not closed within 64 MiB"),
        (b"," * (5 << 20), "first line of .* longer than 4 MiB"),
    ],
    ids=["line", "quote", "header"],
)
def test_endless_records_are_refused(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        read(save(tmp_path / "t.csv.zst", pa.compress(content, "zstd", asbytes=True)))


def test_a_bomb_is_refused(tmp_path):
    frame = pa.compress(b"a\n" * (8 << 20), "zstd", asbytes=True)
    with pytest.raises(DataError, match="expands to more than 1,000 times"):
        open_source(save(tmp_path / "t.csv.zst", frame * 4096))


def test_memory_does_not_grow_with_the_file(tmp_path):
    source = open_source(save(tmp_path / "t.csv", b"a,b\n" + b"0.123456789,1.5\n" * 2_500_000), 2)
    before = pa.total_allocated_bytes()
    held = [pa.total_allocated_bytes() - before for _ in source.batches([pa.field("a", F64)])]
    assert max(held) < 16 << 20


def test_short_lines_under_a_wide_header_take_little_memory(tmp_path):
    header = ",".join(f"c{n}" for n in range(1000))
    source = tolerant(save(tmp_path / "t.csv", f"{header}\n" + "\n" * 99_000 + "1\n" * 9000))
    sizes = [len(cells) for (cells,) in source.batches([pa.field("c0", F64)])]
    assert (sum(sizes), len(source.bad_rows), source.blank_lines) == (9000, 9000, 99_000)
    assert max(sizes) < 3000


CELLS = st.text('ab1 ,;"\n\r\té', max_size=5)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    rows=st.lists(st.tuples(st.integers(-9, 9), CELLS, CELLS), max_size=8),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    size=st.integers(1, 40),
    skip=st.integers(0, 9),
)
def test_what_a_writer_wrote_reads_back(tmp_path_factory, rows, delimiter, quoting, size, skip):
    text, lines = io.StringIO(), []
    writer = csv.writer(text, delimiter=delimiter, quoting=quoting)
    for row in [("n", "s", "t"), *rows]:
        lines.append(len(re.findall(r"\r\n|\r|\n", text.getvalue())) + 1)
        writer.writerow(row)
    source = open_source(save(tmp_path_factory.getbasetemp() / "t.csv", text.getvalue()), 2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shoal.tables.readers.csv.csv_source.BLOCK_BYTES", size)
        assert list(zip(*read(source, skip=skip, n=F64).values(), strict=True)) == rows[skip:]
        places = source.places(range(1, len(rows) + 1))
    assert [int(place.split()[1]) for place in places] == lines[1:]


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    rows=st.lists(
        st.tuples(*[st.sampled_from([None, 0.5, 7, -1.125, 2024])] * 3), min_size=1, max_size=4
    ),
    width=st.integers(1, 3),
    delimiter=st.sampled_from(",;\t"),
    has_commas=st.booleans(),
    title=st.sampled_from(["", "Sales\n", "Sales 2024\n\n", "Sales{pad}\n{pad}\n", "A\nB\n\n"]),
    missing=st.sampled_from(["", "NA"]),
)
def test_small_tables_are_never_misread(
    tmp_path_factory, rows, width, delimiter, has_commas, title, missing
):
    table = [("id", *"abc"[:width]), *((n, *row[:width]) for n, row in enumerate(rows))]
    lines = [delimiter.join(missing if x is None else str(x) for x in row) for row in table]
    content = title.format(pad=delimiter * width) + "\n".join(lines)
    content = content.replace(".", ",") if has_commas and delimiter != "," else content
    source = tolerant(save(tmp_path_factory.getbasetemp() / "t.csv", content))
    found = read(source, **dict.fromkeys(table[0], F64))
    assert tuple(found) == table[0]
    for row, values in enumerate(zip(*found.values(), strict=True), 1):
        if row in source.bad_rows:
            assert -1.125 in table[row]
        else:
            assert tuple(None if x is None else float(x) for x in values) == table[row]


@pytest.mark.parametrize("odd", ["True", "na", " ", "?", "Infinity", "-nan", "1 000", "−3"])
def test_an_odd_value_does_not_make_the_first_row_a_header(tmp_path, odd):
    path = save(tmp_path / "a.csv", f"0.5,{odd},3\n1.5,2,4\n")
    assert read(path)["column_2"] == [odd, "2"]


def test_a_header_that_is_mostly_numbers_is_noted(tmp_path):
    [note] = open_source(save(tmp_path / "a.csv", "id,10,50\n1.5,2,4\n")).notes
    assert "taken as the columns' names" in note


def test_hexadecimal_is_no_integer(tmp_path):
    path = save(tmp_path / "a.csv", "a,b\n0xFFFFFFFFFFFFFFFF,1\n7,2\n")
    expected = {"a": ["0xFFFFFFFFFFFFFFFF", "7"], "b": [1, 2]}
    assert read(path, a=pa.int64(), b=pa.int64()) == expected


@pytest.mark.parametrize("skip", [0, 1])
def test_a_part_takes_its_decimal_mark_from_the_others(tmp_path, skip):
    save(tmp_path / "1.tsv", "a\tb\n0,5\t1\n")
    save(tmp_path / "2.tsv", "a\tb\n1,234\t1\n1.234\t1\n")
    source = tolerant(tmp_path)
    assert read(source, skip=skip, a=F64)["a"][-2] == 1.234
    assert list(source.bad_rows) == [3]


@pytest.mark.parametrize("title", ["Report\n", "Report\n\n", "Report,,\n"])
def test_a_title_above_a_header_without_rows(tmp_path, title):
    assert read(save(tmp_path / "a.csv", f"{title}id,a,b\n")) == {"id": [], "a": [], "b": []}


def test_a_lone_sentence_is_no_header(tmp_path):
    assert read(save(tmp_path / "a.csv", "text\nyes, no,maybe\n")) == {"text": ["yes, no,maybe"]}
