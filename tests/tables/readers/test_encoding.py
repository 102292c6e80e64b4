import bz2
import gzip

import pyarrow as pa
import pytest
from tables.reading import opened, read, save

from shoal.errors import DataError

WESTERN = ["é", "£5", "25°C", "½", "don’t", "Très bon café, déjà vu", "Hämäläinen", "€ § ©", "a"]
OTHERS = ["👍🏽🎉", "日本語のテキスト", "Привет", "مرحبا", "é\x01\x1b[0m", "┌──┐"]
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


def table(cells):
    return "id;text\n" + "".join(f"{n};{cell}\n" for n, cell in enumerate(cells))


@pytest.mark.parametrize("encoding", [*UNICODE, "cp1252"])
def test_text_reads_back_however_little_or_odd(tmp_path, encoding):
    for word in WESTERN + OTHERS * (encoding != "cp1252"):
        for cells in ([word], [word] * 30, ["plain"] * 30 + [word]):
            path = save(tmp_path / "t.csv", table(cells).encode(encoding))
            assert read(path)["text"] == cells


@pytest.mark.parametrize("encoding", UNICODE)
def test_a_block_may_end_inside_a_character(tmp_path, encoding):
    for start in ("", "a"):
        cells = [start + "😀" * 1500, "é" * 40_000]
        assert read(save(tmp_path / "t.csv", table(cells).encode(encoding)))["text"] == cells


@pytest.mark.parametrize("encoding", UNICODE)
@pytest.mark.parametrize("content", [' [{"t": "é"}]', '{"t": "é"}\n'])
def test_json_shows_its_form_in_any_encoding(tmp_path, encoding, content):
    assert read(save(tmp_path / "t", content.encode(encoding))) == {"t": ["é"]}


@pytest.mark.parametrize(
    ("word", "encoding"),
    [
        ("Привет", "cp1251"),
        ("да нет", "cp1251"),
        ("Да Нет", "cp1251"),
        ("Привет мир", "koi8-r"),
        ("Zażółć gęślą jaźń", "cp1250"),
        ("Καλημέρα", "cp1253"),
        ("こんにちは、世界", "shift_jis"),
        ("中文文本", "gbk"),
    ],
)
@pytest.mark.parametrize("before", [0, 9000])
def test_another_encoding_must_be_named(tmp_path, word, encoding, before):
    content = table(["plain"] * before + [word, "plain"]).encode(encoding)
    with pytest.raises(DataError, match="--encoding"):
        read(opened(tmp_path / "t.csv", content))
    assert read(opened(tmp_path / "t.csv", content, encoding=encoding))["text"][-2] == word
    line = f'{{"t": "{word}"}}'.encode(encoding)
    assert read(opened(tmp_path / "t.jsonl", line, encoding=encoding)) == {"t": [word]}


def test_a_named_encoding_is_held_to(tmp_path):
    assert opened(tmp_path / "t.csv", "\ufeffa\né\n", encoding="utf-8").names == ["a"]
    for encoding in ("utf-8", "utf-16"):
        with pytest.raises(DataError, match="--encoding"):
            opened(tmp_path / "t.csv", b"ab\n\xe9\xe9\n", encoding=encoding)


@pytest.mark.parametrize("encodings", [("utf-8", "cp1252"), ("cp1252", "utf-8")])
@pytest.mark.parametrize("between", [0, 200_000])
def test_a_mixture_is_an_error(tmp_path, encodings, between):
    first, second = ("café\n".encode(encoding) for encoding in encodings)
    with pytest.raises(DataError, match=r"(?s)mixes UTF-8.*--encoding"):
        read(save(tmp_path / "t.csv", b"text\n" + first + b"plain\n" * between + second))


@pytest.mark.parametrize("codec", ["gzip", "bz2", "zstd", "lz4"])
@pytest.mark.parametrize(("name", "line"), [("t.csv", "{}\n"), ("t.jsonl", '{{"t": "{}"}}\n')])
def test_compressed_streams_are_read_to_their_end(tmp_path, codec, name, line):
    def packed(*words):
        content = "".join(map(line.format, words)).encode()
        own = {"gzip": gzip.compress, "bz2": bz2.compress}.get(codec)
        return own(content) if own else pa.compress(content, codec, asbytes=True)

    first, second = packed("t", "a"), packed("b", "c")
    assert read(save(tmp_path / name, first + second))["t"][-3:] == ["a", "b", "c"]
    for damaged in (*(second[:cut] for cut in range(1, len(second), 3)), b"more text\n"):
        with pytest.raises(DataError, match="cannot decompress"):
            read(save(tmp_path / name, first + damaged))


def test_utf8_that_looks_garbled_is_still_utf8(tmp_path):
    assert read(save(tmp_path / "t.csv", "t\nÃ©\n")) == {"t": ["Ã©"]}
