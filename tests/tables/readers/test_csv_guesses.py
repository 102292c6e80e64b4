"""Where a file could be read in two ways, the job stops, and an option settles it."""

import pyarrow as pa
import pytest
from tables.reading import opened, read, save, tolerant

from shoal.base.notes import Omission
from shoal.errors import DataError

F64 = pa.float64()
WAVELENGTHS = ",".join(map(str, range(400, 500, 10)))


@pytest.mark.parametrize(
    "content",
    [
        "2,4,6\n3.5,4,5\n",
        "1;2;3\n0,5;4;5\n",
        "2019,2020,2021\n5,6,7\n",
        ",2019,2020,2021\n0,0.5,6,7\n",
        "0\n1\n1\n0\n",
        "0,1\n1,1\n0,0\n",
        "NA\n1.5\n2\n",
    ],
)
def test_a_first_line_that_may_be_a_row_is_asked_about(tmp_path, content):
    path, lines = tmp_path / "t.csv", content.count("\n")
    with pytest.raises(DataError, match=r"(?s)is a row of data.*--no-header.*--header"):
        opened(path, content)
    headless, headed = opened(path, content, header=False), opened(path, content, header=True)
    assert len(read(headless)["column_1"]) == lines
    assert content.startswith(read(headless)["column_1"][0])
    assert headed.count_rows() == lines - 1
    assert content.partition("\n")[0].endswith(headed.names[-1])


@pytest.mark.parametrize(
    "content",
    [
        "0,1,2\n0.5,1.5,2.5\n",
        "0,1,2\n1,0,2\n0,1,2\n",
        ",0,1\n0,1,1\n1,0,1\n",
        "0\n0.0\n1.0\n",
        "0,1,label\n0.5,2.5,cat\n",
        "name,0\nAlice,0.5\n",
        "country,2019,2020\nPeru,1200,3400\n",
        "country,2020,2019\nPeru,0.5,7\n",
        "country,2020\nPeru,0.5\n",
        "x,0.1,0.5,0.9\n1,2,3,4\n",
        f"{WAVELENGTHS}\n{'0.5,' * 9}1\n",
        f"sample,{WAVELENGTHS}\na{',900' * 10}\n",
        "x1,x2\n1,2\n",
        "id,2024-01\n1,5\n",
        "text,label\nsome text,1\n",
        "How did you hear about us,colour\nweb,red\n",
    ],
)
def test_a_plain_header_needs_no_option(tmp_path, content):
    source = opened(tmp_path / "t.csv", content)
    assert source.names[-1] == content.partition("\n")[0].split(",")[-1]
    assert source.count_rows() == content.count("\n") - 1
    assert not source.has_weak_header


@pytest.mark.parametrize(
    "content", ["1,2,3\n4,5,6\n", "2,4,7\n3.5,4,5\n", "1990,2001\n1985,1999\n"]
)
def test_a_plain_row_needs_no_option(tmp_path, content):
    assert opened(tmp_path / "t.csv", content).count_rows() == 2


@pytest.mark.parametrize(
    "content",
    [
        "5.1,3.5,setosa\n4.9,3.0,virginica\n",
        "Alice,1990\nBob,1985\n",
        "Alice,0\nBob,35\n",
        "a,1,2,3\nb,4,5,6\n",
        "0.5,oops,3\n1.5,2,4\n",
        "2024-01-31,rain\n2024-02-01,sun\n",
        "Ann,TRUE\nBob,FALSE\n",
        "cat.jpg\ndog.jpg\n",
        "A-17\tgood\nA-204\tbad\n",
        "red,big\nblue,big\n",
        "red,NA\nblue,3\nred,4\n",
        "I liked it a lot\nNot for me\n",
    ],
)
def test_a_header_with_words_may_be_too_weak_to_bind_columns_in_order(tmp_path, content):
    path, lines = tmp_path / "t.csv", content.count("\n")
    source = opened(path, content)
    assert source.has_weak_header and "--no-header" in source.describe_columns()
    assert not opened(path, content, header=True).has_weak_header
    assert len(read(opened(path, content, header=False))["column_1"]) == lines


@pytest.mark.parametrize("above", ["31.12.2024\n", "3\n", "20240131,,\n", "2023,2024\n\n"])
def test_a_date_a_count_or_years_are_a_title(tmp_path, above):
    source = opened(tmp_path / "t.csv", f"{above}name,age,n\nBob,25,1\nEve,41,2\nJoe,9,3\n")
    assert read(source)["age"] == ["25", "41", "9"]


def test_a_table_may_start_far_down(tmp_path):
    source = opened(tmp_path / "t.csv", "\r\n" * 70_000 + "a,b\n1,2\n")
    assert read(source) == {"a": ["1"], "b": ["2"]}
    assert source.place(1).startswith("line 70002 ")


@pytest.mark.parametrize("above", ["7,8\n\n", "7,8,\n\n", "a,b\n1,2\n\n", "Ann,30,5\n\n"])
def test_a_title_that_may_be_a_row_is_asked_about(tmp_path, above):
    content = f"{above}name,age,n\nBob,25,1\nEve,41,2\nJoe,9,3\n"
    with pytest.raises(DataError, match="is a row of data"):
        opened(tmp_path / "t.csv", content)
    source = opened(tmp_path / "t.csv", content, header=True)
    assert read(source)["age"] == ["25", "41", "9"]
    assert [type(note) for note in source.notes] == [Omission]


def test_the_header_options_decide_about_titles(tmp_path):
    titled = opened(tmp_path / "t.csv", "Doses\n2,4,6\n3.5,4,5\n", header=True)
    assert read(titled) == {"2": ["3.5"], "4": ["4"], "6": ["5"]}
    sparse = opened(tmp_path / "t.csv", "a,,\nb,c,d\ne,f,g\n", header=False)
    assert read(sparse)["column_1"] == ["a", "b", "e"]
    assert read(opened(tmp_path / "t.csv", "x\n1,5\n2,5\n", header=True)) == {"x": ["1,5", "2,5"]}


@pytest.mark.parametrize(
    ("content", "with_point", "with_comma"),
    [
        ("x;version\n1.234;1.1\n7;1.2\n", [1.234, 7], [1234, 7]),
        ("x;tags\n1,234;2,5\n7;3\n", [1234, 7], [1.234, 7]),
        ("x\tprice\n1.234\t2,5\n7\t3\n", [1.234, 7], [1234, 7]),
        ("x\ty\n1.250\ta\n900\tb\n", [1.25, 900], [1250, 900]),
        ('x,y\n"1,234",a\n7,b\n', [1234, 7], [1.234, 7]),
    ],
)
def test_only_numbers_or_the_option_settle_the_decimal_mark(
    tmp_path, content, with_point, with_comma
):
    path = tmp_path / "t.csv"
    with pytest.raises(DataError, match=r"(?s)line 2 of .*--decimal"):
        read(opened(path, content), x=F64)
    assert read(opened(path, content, decimal="."), x=F64)["x"] == with_point
    assert read(opened(path, content, decimal=","), x=F64)["x"] == with_comma


def test_a_point_is_not_both_marks_in_one_file(tmp_path):
    source = tolerant(save(tmp_path / "t.csv", "x;y\n1.234,5;a\n" + "1;a\n" * 300 + "2.5;b\n"))
    read(source, x=F64)
    assert list(source.bad_rows) == [302]
    with pytest.raises(DataError, match=r"line 3 of .*'2\.5' .* has a decimal point"):
        read(opened(tmp_path / "t.csv", "x;y\n1.234;a\n2.5;b\n", decimal=","), x=F64)


def test_the_decimal_option_reaches_lone_columns_and_json_strings(tmp_path):
    lone = opened(tmp_path / "t.csv", "1,5\n2,25\n", decimal=",")
    assert read(lone, column_1=F64) == {"column_1": [1.5, 2.25]}
    lines = opened(tmp_path / "t.jsonl", '{"x": "1.234", "y": 1.234}\n{"x": "0,5"}', decimal=",")
    assert read(lines, x=F64, y=F64) == {"x": [1234, 0.5], "y": [1.234, None]}
