import datetime
import io
import re
import zipfile

import numpy as np
import openpyxl
import pyarrow as pa
import pytest
from openpyxl.chart import BarChart
from tables.reading import read, save
from tables.workbooks import MAIN, OFFICE, inline, parts, workbook, zipped

from shoal.base.notes import Omission
from shoal.errors import DataError
from shoal.tables.formats import open_source
from shoal.tables.table_options import TableOptions

F64 = pa.float64()
PLAIN = workbook([["text"], ["a"]])
SHEET, BOOK, LINKS = "xl/worksheets/sheet1.xml", "xl/workbook.xml", "xl/_rels/workbook.xml.rels"
STYLES, TEXTS = "xl/styles.xml", "xl/sharedStrings.xml"
USUAL = parts(
    "<row r='1'><c r='A1' t='s'><v>0</v></c><c r='B1' t='s'><v>1</v></c></row>"
    "<row r='2'><c r='A2' s='1'><v>45293</v></c><c r='B2'><v>1.5</v></c></row>",
    "<si><t>day</t></si><si><t>x</t></si>",
    [14],
)


@pytest.fixture
def opened(tmp_path):
    """Opens a workbook, given as its bytes or its parts."""

    def opened(content, **options):
        path = save(tmp_path / "t.xlsx", zipped(content) if isinstance(content, dict) else content)
        return open_source(path, options=TableOptions(**options))

    return opened


def column(*cells, **rest):
    """These cells under the name `x`, with a label beside each."""
    rows = (f"<row>{inline('label')}{cell}</row>" for cell in (inline("x"), *cells))
    return parts("".join(rows), **rest)


def edited(old, new, members=USUAL):
    assert any(re.search(old, name + content) for name, content in members.items())
    return {re.sub(old, new, name): re.sub(old, new, each) for name, each in members.items()}


def without(name):
    return {key: content for key, content in USUAL.items() if key != name}


@pytest.mark.parametrize(
    ("stored", "text"),
    [
        ("<t>0x005F_AB</t>", "0x005F_AB"),
        ("<t>a_x000D_\nb_x0009_</t>", "a\r\nb\t"),
        ("<t>_x005F_x000D_</t>", "_x000D_"),
        ("<t>_xD83D__xDE00_</t>", "😀"),
        ("<t xml:space='preserve'>  a, \"b\" </t>", '  a, "b" '),
        ("<t><![CDATA[<a>]]> &amp; b</t>", "<a> & b"),
        ("<t>a</t><r><rPr><b/></rPr><t> b</t></r><r/><r><t>c</t></r>", "a bc"),
        ("<t>東京</t><rPh sb='0' eb='2'><t>トウキョウ</t></rPh><phoneticPr fontId='1'/>", "東京"),
        ("", ""),
    ],
)
def test_text_comes_out_as_it_went_in(opened, stored, text):
    cells = "<c t='s'><v>1</v></c>", f"<c t='inlineStr'><is>{stored}</is></c>"
    assert read(opened(column(*cells, texts=f"<si/><si>{stored}</si>")))["x"] == [text, text]


@pytest.mark.parametrize(
    ("kind", "value", "shown", "text"),
    [
        ("n", "1234567890123456789", 0, "1234567890123456789"),
        ("n", "12345678901234567.89", 0, "12345678901234567.89"),
        ("n", "1.23456789012345E+18", "0", "1234567890123450000"),
        ("n", "1E+300", 0, "1e+300"),
        ("n", "1.2345678E7", 0, "12345678"),
        ("n", "4.5999999999999996", "0.00", "4.6"),
        ("n", "2139.0", "00000", "02139"),
        ("n", "-12", "00000", "-00012"),
        ("n", "2.5", "00000", "2.5"),
        ("n", "NaN", 14, "nan"),
        ("n", "3", '0.0 "days"', "3"),
        ("n", "3", "#,##0 USD", "3"),
        ("n", "3", "[Red]General", "3"),
        ("n", "45293", 31, "2024-01-02"),
        ("n", "45293", "[$-th-TH]d mmm yyyy;@", "2024-01-02"),
        ("n", "45293", 22, "2024-01-02 00:00:00"),
        ("n", "45293.5", 14, "2024-01-02 12:00:00"),
        ("n", "1", 14, "1900-01-01"),
        ("n", "20240102", 14, "20240102"),
        ("n", "0.520833333333333", 20, "12:30:00"),
        ("n", "0.00001736111", "mm:ss.0", "00:00:01.500000"),
        ("n", "1.0833333333333333", 46, "26:00:00"),
        ("n", "-0.0625", "[h]:mm", "-1:30:00"),
        ("d", "2024-01-02", 0, "2024-01-02"),
        ("d", "2024-01-02T00:00:00.000Z", 14, "2024-01-02"),
        ("d", "2024-01-02T12:29:59.99999999999650", 22, "2024-01-02 12:30:00"),
        ("d", "2024-01-02T12:00:00+02:00", 22, "2024-01-02T12:00:00+02:00"),
        ("d", "12:30:00.000", 20, "12:30:00"),
        ("b", "false", 0, "FALSE"),
        ("b", "1", 0, "TRUE"),
        ("e", "#DIV/0!", 14, "#DIV/0!"),
        ("str", "a_x000D_", 0, "a\r"),
        ("inlineStr", "007", 0, "007"),
        ("s", "", 0, ""),
    ],
)
def test_a_value_comes_out_as_it_went_in(opened, kind, value, shown, text):
    cell = f"<c t='{kind}' s='1'><v>{value}</v></c>"
    assert read(opened(column(cell, formats=[shown])))["x"] == [text]


def test_spaces_before_every_cell_are_kept(opened):
    assert read(opened(workbook([["a", " b"], ["c", " d"]]))) == {"a": ["c"], " b": [" d"]}


def test_dates_may_count_from_1904(opened):
    cells = (f"<c s='{s}'><v>{v}</v></c>" for s, v in [(1, 43831), (1, 0), (2, 0.5), (3, 2)])
    properties = "<workbookPr date1904='true'/><extLst><ext><workbookPr/></ext></extLst>"
    book = column(*cells, formats=[14, 20, 46], properties=properties)
    assert read(opened(book))["x"] == ["2024-01-02", "1904-01-01", "12:00:00", "48:00:00"]


ODD = {
    "strict": edited(
        MAIN,
        "http://purl.oclc.org/ooxml/spreadsheetml/main",
        edited(OFFICE, "http://purl.oclc.org/ooxml/officeDocument/relationships"),
    ),
    "prefixes": edited("xmlns=", "xmlns:x=", edited(r"<(/?)(?!/|Rel)", r"<\1x:")),
    "another prefix for links": edited(r"\br([:=])(?=id|'http)", r"link\1"),
    "backslashes": edited("(xl|worksheets|_rels)/", r"\1\\"),
    "capitals": {name.upper(): content for name, content in USUAL.items()},
    "absolute targets": edited("Target='(?=work|s)", "Target='/xl/"),
    "targets from the root": edited("Target='(?=work|s)", "Target='xl/"),
    "renamed parts": edited(r"(workbook|styles|Strings)\.xml", r"\g<1>2.xml"),
    "no root links": without("_rels/.rels"),
    "no addresses": edited(r" r='\w+'", ""),
    "small letters": edited("r='B", "r='b"),
    "a row for each cell": edited("</c><c r='B(.)'", r"</c></row><row><c r='B\1'"),
    "wrong dimension": edited("<sheetData>", "<dimension ref='A1:'/><sheetData>"),
    "odd styles": edited("<cellXfs>", "<fills><fill/></fills><fonts><b v='?'/></fonts><cellXfs>"),
    "wrapped styles": edited("<xf numFmtId='14'/>", r"<mc:Choice>\g<0></mc:Choice>"),
    "unknown style": edited("r='B2'", "r='B2' s='99'"),
    "empty style": edited("r='B2'", "r='B2' s='' t=''"),
    "macros": edited("<sheets>", "<sheets><sheet name='Module' state='veryHidden' r:id=''/>"),
    "utf-16": {name: content.encode("utf-16") for name, content in USUAL.items()},
}


@pytest.mark.parametrize("name", ODD)
def test_other_tools_workbooks_are_read(opened, monkeypatch, name):
    monkeypatch.setattr("shoal.tables.readers.xlsx.xlsx_book._BLOCK_BYTES", 7)
    source = opened(ODD[name])
    assert (read(source), source.notes) == ({"day": ["2024-01-02"], "x": ["1.5"]}, [])


@pytest.mark.parametrize("members", [without(STYLES), USUAL | {STYLES: ""}])
def test_styles_may_be_missing(opened, members):
    assert read(opened(members)) == {"day": ["45293"], "x": ["1.5"]}


BROKEN = {
    "not a zip": PLAIN[:-99],
    "another kind of archive": {"content.xml": "<a/>"},
    "without sheets": USUAL | {BOOK: "<document/>"},
    "sheet1.xml is missing": without(SHEET),
    "text 0, which is missing": without(TEXTS),
    "text -1, which is missing": edited("<v>0</v>", "<v>-1</v>"),
    "no element found": edited("</sheetData></worksheet>", ""),
    "mismatched tag": edited("</cellXfs>", ""),
    "entities": edited("<sst", "<!DOCTYPE sst [<!ENTITY a 'b'>]><sst"),
    "row 2 .* after row 3": edited("row r='1'", "row r='3'"),
    "1,048,576 rows": edited("row r='2'", "row r='9999999999'"),
    "is empty": workbook([]),
    "cell A3 .* no saved value": workbook([["text"], ["a"], ["=1+1"]]),
    "cell B2 .* no saved value": column("<c t='str'><f>A2</f></c>"),
    "cell B3 .* no saved value": column(
        "<c><v>1</v></c>", "<c><f>B2</f><v>0</v></c>", properties="<calcPr fullCalcOnLoad='1'/>"
    ),
}


@pytest.mark.parametrize("message", BROKEN)
def test_what_cannot_be_read_faithfully_is_an_error(opened, message):
    with pytest.raises(DataError, match=message) as caught:
        opened(BROKEN[message])
    assert caught.value.hint


def test_damaged_xml_is_read_or_explained(opened):
    random, explained = np.random.default_rng(0), 0
    for name in [SHEET, SHEET, BOOK, LINKS, STYLES] * 20:
        damaged = list(USUAL[name])
        values = [
            at for m in re.finditer(r"'[^']*'|<v>\w*", USUAL[name]) for at in range(*m.span())
        ]
        damaged[random.choice(values)] = random.choice(["", "-", "e999", "Z", "9" * 30])
        try:
            read(opened(USUAL | {name: "".join(damaged)}))
        except DataError as error:
            explained += bool(error.hint)
    assert explained


def test_a_formula_gives_its_saved_value(opened):
    zero, nothing = "<c><f>1-1</f><v>0</v></c>", "<c t='str'><f>A9</f><v></v></c>"
    assert read(opened(column(zero)))["x"] == ["0"]
    book = column(zero, nothing, properties="<calcPr fullCalcOnLoad='1'/>")
    assert read(opened(book))["x"] == ["0", ""]


def test_a_cell_in_the_far_corner_does_not_widen_every_row(opened):
    rows = f"<row>{inline('x')}</row>" + "<row><c><v>7</v></c></row>" * 1000
    source = opened(parts(f"{rows}<row r='1048576'>{inline('stray', 'XFD1048576')}</row>"))
    assert read(source, names=["x"]) == {"x": ["7"] * 1000 + [""]}
    assert source.place(1001).startswith("row 1048576 of")
    assert source.file.size < 3 << 20


def test_a_row_that_would_fill_memory_is_refused(opened, monkeypatch):
    monkeypatch.setattr("shoal.tables.readers.xlsx.xlsx_book.MAX_RECORD_BYTES", 50_000)
    assert opened(column(*[inline("a" * 20_000)] * 9)).count_rows() == 9
    with pytest.raises(DataError, match="a row or a text above"):
        opened(column(inline("a" * 100_000)))


@pytest.fixture(scope="module")
def several():
    names = ["Lists", "Blank", "Cover", "Q1 sales", "1"]
    book = openpyxl.load_workbook(
        io.BytesIO(workbook([["h"], [1]], [], [["Sales"], ["=TODAY()"]], *[[["x"], [2]]] * 2))
    )
    for sheet, name in zip(book, names, strict=True):
        sheet.title = name
    book["Lists"].sheet_state, book["1"]["A2"], book.active = "hidden", 3, 1
    book.create_chartsheet("Chart", 0).add_chart(BarChart())
    book.save(file := io.BytesIO())
    return file.getvalue()


def test_sheets_that_are_left_out_are_told_and_offered(opened, several):
    source = opened(several)
    assert (source.names, source.other_sheets) == (["Sales"], ["Q1 sales", "1"])
    [note] = source.notes
    assert isinstance(note, Omission)
    assert "only 'Cover' is read, not 'Lists', 'Q1 sales', '1'" in note
    with pytest.raises(DataError, match="'Cover', is a formula"):
        read(source)
    assert opened(workbook([["x"], [1]], [[" "]])).notes == []


def test_a_folder_of_workbooks_offers_their_sheets(tmp_path, several):
    for name in ("a.xlsx", "b.xlsx"):
        save(tmp_path / name, several)
    source = open_source(tmp_path)
    assert source.other_sheets == ["Q1 sales", "1"]
    assert sum(isinstance(note, Omission) for note in source.notes) == 1
    assert read(open_source(tmp_path, options=TableOptions("Q1 sales"))) == {"x": ["2", "2"]}


def test_one_line_of_prose_is_no_table(opened):
    assert read(opened(workbook([["Figures, as of May"]], [["x"], [1]]))) == {"x": ["1"]}


@pytest.mark.parametrize(
    ("given", "expected"),
    [("q1_Sales", {"x": ["2"]}), ("4", {"x": ["2"]}), ("1", {"x": ["3"]}), ("Lists", {"h": ["1"]})],
)
def test_a_sheet_is_chosen_by_name_or_by_place(opened, several, given, expected):
    source = opened(several, sheet=given)
    assert (read(source), source.other_sheets) == (expected, [])
    assert not any(isinstance(note, Omission) for note in source.notes)


@pytest.mark.parametrize(
    ("given", "message"), [("Q2", "no sheet 'Q2'"), ("6", "no sheet"), ("Chart", "is empty")]
)
def test_a_wrong_choice_lists_the_sheets(opened, several, given, message):
    with pytest.raises(DataError, match=message) as caught:
        opened(several, sheet=given)
    assert "'Lists' (hidden), 'Blank', 'Cover'" in caught.value.hint


def test_a_cover_whose_header_is_in_doubt_can_still_be_passed_over(opened):
    content = workbook([[2, 4, 6], [3.5, 4, 5]], [["x"], [1]])
    source = opened(content)
    assert source.other_sheets == ["Sheet1"]
    with pytest.raises(DataError, match="cannot tell whether"):
        read(source)
    assert read(opened(content, header=True))["2"] == ["3.5"]
    assert read(opened(content, header=False))["column_1"] == ["2", "3.5"]


def test_a_decimal_comma_applies_to_text_alone(opened):
    cells = [1.234, "1,234", "1.234", -1.5e-07, 7]
    source = opened(workbook([["x"], *([cell] for cell in cells)]), decimal=",", encoding="cp1251")
    assert read(source, x=F64) == {"x": [1.234, 1.234, 1234, -1.5e-07, 7]}
    assert read(source) == {"x": list(map(str, cells))}


def test_a_workbooks_cells_read_as_they_are_meant(tmp_path):
    rows = [
        [],
        [None, "code", "when", "x"],
        [None, 2139, datetime.date(2024, 1, 2), 1.234],
        [None, "a\nb", datetime.datetime(2024, 1, 2, 3, 4), "#DIV/0!"],
        [],
        [None, True],
    ]
    book = openpyxl.load_workbook(io.BytesIO(workbook([], rows, [["other"]])))
    book.worksheets[1]["B3"].number_format = "00000"
    book.worksheets[1]["D6"].number_format = "0.00"
    book.save(tmp_path / "t.xlsx")
    source = open_source(tmp_path / "t.xlsx")
    assert read(source, x=F64) == {
        "code": ["02139", "a\nb", "TRUE"],
        "when": ["2024-01-02", "2024-01-02 03:04:00", ""],
        "x": ["1.234", "#DIV/0!", None],
    }
    assert source.place(3).startswith("row 6 of")
    assert "only 'Sheet1' is read" in source.notes[-1]


def test_a_workbook_that_would_fill_memory_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("shoal.tables.readers.xlsx.xlsx_source.MAX_HELD_BYTES", 1 << 20)
    with zipfile.ZipFile(path := save(tmp_path / "t.xlsx", PLAIN), "a") as archive:
        archive.writestr("xl/moreStrings.xml", " " * (2 << 20))
    with pytest.raises(DataError, match="of text or styles"):
        open_source(path)
