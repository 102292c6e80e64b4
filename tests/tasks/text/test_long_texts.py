"""Chunks and entities, and the places of tokens that both rest on."""

from itertools import pairwise

import numpy as np
import pytest
from cli import tiny
from cli.tiny import WORDS, write_tokenizer
from onnx import TensorProto, helper
from tasks.text.models import write_config, write_modules

from shoal.tasks.text.recipe import Tokenizing
from shoal.tasks.text.tokens.offsets import Tracer
from shoal.tasks.text.tokens.tokenizer import Tokenizer

TAGS = {"a": 1, "b": 2, "c": 3}


def sentences(count, longest):
    random = np.random.default_rng(longest)
    lengths = random.integers(1, longest + 1, count)
    return "  ".join(" ".join(random.choice(list("abcdefgh"), n)) + " ." for n in lengths)


@pytest.mark.parametrize(("longest", "limit"), [(5, 24), (12, 24), (60, 24), (5, 5)])
def test_chunks_fit_overlap_and_cover_the_text(run, longest, limit):
    write_modules(max_seq_length=limit)
    text = sentences(20, longest)
    result = run({"id": [1, 2, 3], "text": ["a b", text, None]}, keep="id", chunk=True, prefix="h ")
    assert list(result) == ["id", "start", "end", "chunk", "embedding"]
    rows = list(zip(*result.values(), strict=True))
    assert (rows[0][:4], rows[-1]) == ((1, 0, 3, "a b"), (3, None, None, None, None))
    spans = [row[1:3] for row in rows if row[0] == 2]
    assert (spans[0][0], spans[-1][1]) == (0, len(text))
    for (start, end), (next_start, next_end) in pairwise(spans):
        assert start < next_start and end < next_end
        assert next_start < end or (limit == 5 and not text[end:next_start].strip())
    for _, start, end, chunk, vector in rows[1:-1]:
        assert chunk == text[start:end] and len(chunk.split()) <= limit - 3
        assert chunk.endswith(".") or longest > limit - 5
        np.testing.assert_allclose(vector, tiny.token_vectors(f"h {chunk}").mean(0), 1e-4, 1e-4)


@pytest.fixture
def tagger():
    """The word a begins an X, b goes on with one, and c is a Y."""
    scores = 2 * np.eye(4, dtype=np.float32)[[TAGS.get(word, 0) for word in WORDS]]
    nodes = [helper.make_node("Gather", ["scores", "input_ids"], ["logits"])]
    inputs = [("input_ids", TensorProto.INT64, ["n", "s"])]
    outputs = [("logits", TensorProto.FLOAT, ["n", "s", 4])]
    tiny.write_model("model.onnx", nodes, inputs, outputs, scores=scores)
    write_config("TokenClassification", ["O", "B-X", "I-X", "Y"], max_position_embeddings=12)


def test_tags_are_grouped_into_entities(run, tagger):
    first, *others = run(["é a  b a c c d b", "", None])["entities"]
    found = [(x["label"], x["text"], x["start"], x["end"]) for x in first]
    assert found == [("X", "a  b", 2, 6), ("X", "a", 7, 8), ("Y", "c c", 9, 12), ("X", "b", 15, 16)]
    assert first[0]["score"] == pytest.approx(np.e**2 / (np.e**2 + 3))
    assert others == [[], None]


def test_a_long_text_has_each_entity_once_and_whole(run, tagger):
    [found] = run(["d a b b e f " * 30])["entities"]
    assert [(x["start"], x["text"]) for x in found] == [(2 + 12 * n, "a b b") for n in range(30)]


_BERT = {
    "normalizer": {
        "type": "BertNormalizer",
        "strip_accents": None,
        **dict.fromkeys(("clean_text", "handle_chinese_chars", "lowercase"), True),
    },
    "pre_tokenizer": {"type": "BertPreTokenizer"},
    "model": {
        "type": "WordPiece",
        "unk_token": "?",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
        "vocab": {"?": 0, "e": 1, "##a": 2, ",": 3},
    },
}
_UNIGRAM = {
    "normalizer": {"type": "NFKC"},
    "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"},
    "model": {"type": "Unigram", "unk_id": 0, "vocab": [[x, -1] for x in ("?", "▁", "▁fi", "é")]},
}
_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
_BYTES = {
    "pre_tokenizer": _LEVEL,
    "post_processor": _LEVEL,
    "model": {
        "type": "BPE",
        "vocab": {token: at for at, token in enumerate(["a", "Ġ", "Ġa", "Ã", "©", "Ċ"])},
        "merges": ["Ġ a"],
    },
}


def replacing(pattern, content):
    return {"normalizer": {"type": "Replace", "pattern": pattern, "content": content}}


@pytest.mark.parametrize(
    ("parts", "text", "pieces"),
    [
        (_BERT, "É\u200bA 東京 e😀e,e", ["É", "A", "東", "京", "e😀e", ",", "e"]),
        (_UNIGRAM, "ﬁe\u0301 ﬁ😀😀é", ["ﬁ", "e\u0301", " ﬁ", "😀😀", "é"]),
        (_BERT | replacing({"String": "''"}, ","), "e'' e", ["e", "''", "e"]),
        (_BERT | replacing({"Regex": "[|.]"}, ""), "e. ea", ["e", "e", "a"]),
        (_BYTES, "é a", ["é", "é", "a"]),
        (_BYTES | {"pre_tokenizer": _LEVEL | {"add_prefix_space": True}}, "\n a", ["", "\n", "a"]),
    ],
)
def test_tokens_are_traced_to_their_characters(folder, parts, text, pieces):
    file = write_tokenizer(folder / "tokenizer.json", special=False, **parts)
    tokenizer = Tokenizer(file, Tokenizing(), threads=1)
    offsets = Tracer(tokenizer).offsets(text, tokenizer.encode([text]).ids.tolist())
    assert [text[start:end] for start, end in offsets] == pieces


def test_a_text_that_cannot_be_traced_is_rejected(run, tagger, folder):
    """A regular expression that rewrites several characters cannot be followed one at a time."""
    rule = {"type": "Replace", "pattern": {"Regex": "gh"}, "content": "a"}
    write_tokenizer(folder / "tokenizer.json", normalizer=rule)
    found = run(["c", "d gh"], rejects="rejects.csv", workers=1, tolerance=0.01)["entities"]
    assert (found[0][0]["text"], found[1]) == ("c", None)
    assert "cannot be traced" in (folder / "rejects.csv").read_text()


def test_each_chunk_can_be_classified(run):
    tiny.write_encoder("model.onnx", outputs=("logits", "embedded"))
    write_config("SequenceClassification", "wxyz", max_position_embeddings=8)
    found = run([sentences(5, 3)], chunk=True)
    alone = run(found["chunk"])
    assert len(alone["label"]) > 1 and alone == {name: found[name] for name in alone}
