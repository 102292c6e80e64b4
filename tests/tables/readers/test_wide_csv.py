import pyarrow as pa
import pytest
from tables.reading import read, save, tolerant

ROWS = {
    "plain": ['"a,\nb",1,2.5,3,x', "c,4,NA, 6,y"],
    "gaps": ["a,1,,3,", ",,,,", "", "c,,5,,y"],
    "ragged": ["a,1,2,3", "b,1,2,3,x,y", "c,4,5,6,y"],
    "quoted": ['a,1,"2",3,x', 'c,4,"5,5",6,y'],
    "words": ["a,1,two,3,x", "c,4,5,0x6,y"],
}


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("numbers", ["", "abc", "ac"])
@pytest.mark.parametrize("name", ROWS)
def test_a_wide_table_reads_as_a_narrow_one_does(tmp_path, monkeypatch, name, numbers, end):
    path = save(tmp_path / "t.csv", end.join(["id,a,b,c,last", *ROWS[name]]))

    def reading():
        source = tolerant(path)
        return read(source, **dict.fromkeys(numbers, pa.float64())), source.bad_rows

    narrow = reading()
    monkeypatch.setattr("shoal.tables.readers.csv.csv_arrow.WIDE_COLUMNS", 2)
    assert reading() == narrow
