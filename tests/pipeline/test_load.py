import logging
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from cli.tiny import WIDTH, token_vectors, write_encoder
from job import categories
from job.workers.models import COLUMNS, features, weights
from tasks.images import pictures

import shoal
from shoal.runtime.engine import Engine
from shoal.tables.readers.objects import open_objects
from shoal.tables.source import Wanted

TEXTS = ["a b", "c", "d e f"]


def means(texts):
    return [token_vectors(text).mean(axis=0) for text in texts]


@pytest.fixture
def embed(folder):
    return shoal.load("model.onnx", pool="mean")


def test_texts_in_every_form(embed, folder):
    polars = pytest.importorskip("polars")
    forms = [
        TEXTS,
        tuple(TEXTS),
        np.array(TEXTS),
        np.array(TEXTS, object),
        pa.array(TEXTS),
        pd.Series(TEXTS, name="body"),
        pd.Series(TEXTS, dtype=object),
        polars.Series(TEXTS),
        polars.LazyFrame({"body": TEXTS}),
        {"n": [1, 2, 3], "body": TEXTS},
        [{"text": text} for text in TEXTS],
    ]
    for rows in forms:
        found = embed(rows)["embedding"]
        assert (found.dtype, found.flags.writeable) == (np.float32, True)
        np.testing.assert_allclose(found, means(TEXTS), rtol=1e-4)
        written = shoal.run("model.onnx", rows, pool="mean")["embedding"]
        written = written.to_pylist() if isinstance(written, pa.ChunkedArray) else written.to_list()
        np.testing.assert_array_equal(written, found)
    np.testing.assert_allclose(embed(iter(TEXTS))["embedding"], means(TEXTS), rtol=1e-4)


def test_one_text_none_and_a_null(embed, caplog):
    np.testing.assert_allclose(embed("a b")["embedding"], means(["a b"]), rtol=1e-4)
    assert embed([])["embedding"].shape == (0, WIDTH)
    with caplog.at_level(logging.WARNING):
        embed([None])
        found = embed(["c", None])["embedding"]
    np.testing.assert_allclose(found, [*means("c"), [np.nan] * WIDTH], rtol=1e-4)
    assert caplog.text.count("with no text") == 1


def test_a_lone_text_gets_what_it_would_among_others(folder, caplog):
    embed = shoal.load("model.onnx", pool="mean", prefix="h ", max_length=6, normalize=True)
    texts = ["a", "b c", "", "a b c", "a b c d e", "a" + " " * 2000]
    with caplog.at_level(logging.WARNING):
        alone = [embed(text)["embedding"][0] for text in texts]
    assert "1 row cut" in caplog.text
    np.testing.assert_allclose(alone, embed(texts)["embedding"], rtol=1e-5)
    with pytest.raises(shoal.ShoalError, match="surrogate"):
        embed("\ud800")


def test_a_lazy_frame_is_never_held_whole(folder, monkeypatch):
    polars = pytest.importorskip("polars", "1.34")
    monkeypatch.setattr("shoal.tables.readers.objects._LAZY_ROWS", 2)
    kinds = polars.Series(list("xyz"), dtype=polars.Categorical)
    query = polars.LazyFrame({"text": TEXTS, "kind": kinds})
    sources = [open_objects(query, Wanted()) for _ in range(2)]
    assert [len(batch) for batch in sources[0].read(["text"], 0, 100)] == [2, 1]
    assert sources[0].fingerprint() == sources[1].fingerprint()
    found = shoal.run("model.onnx", query, pool="mean", keep="kind")
    np.testing.assert_allclose(found["embedding"].to_list(), means(TEXTS), rtol=1e-4)
    assert found["kind"].equals(kinds, check_dtypes=True)
    assert shoal.run("model.onnx", query.clear(), pool="mean", text="text").is_empty()


def test_pairs_are_one_row_each_and_none_is_no_error(folder):
    model = shoal.load("model.onnx", pool="mean", text=["query", "passage"])
    pairs = [("a", "b c"), ("a", "d")]
    expected = model({"passage": ["b c", "d"], "query": ["a", "a"]})["embedding"]
    np.testing.assert_array_equal(model(pairs)["embedding"], expected)
    assert not np.allclose(*expected)
    assert model([])["embedding"].shape == (0, WIDTH)
    # A pipeline that has met only single texts must not drop the second of a pair.
    unnamed = shoal.load("model.onnx", pool="mean")
    np.testing.assert_array_equal(unnamed(pairs)["embedding"], expected)


def test_everything_is_loaded_at_once_and_only_once(folder, monkeypatch):
    with pytest.raises(shoal.ShoalError, match="at least 3"):
        shoal.load("model.onnx", max_length=2)
    embed = shoal.load("model.onnx", pool="mean")
    (folder / "tokenizer.json").unlink()
    monkeypatch.delattr(Engine, "__init__")
    np.testing.assert_allclose(embed(TEXTS)["embedding"], means(TEXTS), rtol=1e-4)


def test_values_for_each_token_are_a_list_and_outputs_can_be_chosen(folder):
    write_encoder("all.onnx", ("last_hidden_state", "logits", "label"))
    model = shoal.load("all.onnx", outputs=["label", "last_hidden_state"], text="t", keep="label")
    for texts in (TEXTS, TEXTS[:1]):
        found = model({"t": texts, "label": ["x"] * len(texts)})
        assert list(found) == ["label", "predicted_label", "last_hidden_state"]
        assert (found["label"], found["predicted_label"].dtype) == (["x"] * len(texts), np.int64)
        assert isinstance(found["last_hidden_state"], list)
        for vectors, text in zip(found["last_hidden_state"], texts, strict=True):
            np.testing.assert_allclose(vectors, token_vectors(text), rtol=1e-4)
    with pytest.raises(shoal.ShoalError, match="no output 'logit'"):
        shoal.load("all.onnx", outputs="label,logit")


def test_rows_of_numbers_in_every_form(net):
    model, x, (first, second) = shoal.load(net), features(5), weights(16)
    columns = dict(zip(COLUMNS, x.T, strict=True))
    dicts = pd.DataFrame(columns).to_dict("records")
    backwards = dict(reversed(columns.items()))  # They keep the places that they first had.
    for rows in (x, x.tolist(), list(x), columns, dicts, backwards, np.rec.fromarrays(x.T)):
        np.testing.assert_allclose(model(rows)["y"], np.maximum(x @ first, 0) @ second, atol=1e-4)
    assert model(dicts[0])["y"].shape == (1, 3)
    assert model([])["y"].shape == (0, 3)


def test_images_in_every_form(folder):
    pictures.write_classifier()
    pictures.write_json("preprocessor_config.json", pictures.VIT)
    images = [pictures.picture(seed) for seed in range(2)]
    paths = [pictures.save(f"photos/{seed}.png", seed) or f"photos/{seed}.png" for seed in (0, 1)]
    model, expected = shoal.load("model.onnx"), [pictures.logits(seed) for seed in range(2)]
    forms = [
        images,
        list(map(str, paths)),
        [Path(paths[0]), images[1].convert("RGBA")],
        list(map(pictures.encoded, images)),
        np.stack(images),
        Path("photos"),
    ]
    for rows in forms:
        np.testing.assert_allclose(model(rows)["logits"], expected, atol=1e-4)
    np.testing.assert_allclose(shoal.run("model.onnx", images)[0].to_pylist(), expected, atol=1e-4)


@pytest.mark.parametrize(
    "rows", [7, {"a", "b"}, ["a", 1], [("a", "b"), ("c",)], {"a": ["x"], "b": "y"}, ["\ud800"]]
)
def test_what_is_no_table_is_refused(embed, rows):
    with pytest.raises(shoal.ShoalError, match="cannot read"):
        embed(rows)


def test_a_bad_row_fails_only_its_own_call(folder):
    categories.write_model("categories.onnx")
    model = shoal.load("categories.onnx")
    model({"age": 1, "city": "rome", "colour": "red"})  # A good row shows which cell is bad.

    def call(age):
        try:
            return model({"age": age, "city": "oslo" if age % 5 else "paris", "colour": "red"})
        except shoal.ShoalError as error:
            return error.message

    with ThreadPoolExecutor(8) as pool:
        for age, found in enumerate(pool.map(call, range(200))):
            assert found["twice"] == [2 * age] if age % 5 else "'paris'" in found


def test_a_copy_works_from_another_folder(embed, monkeypatch):
    monkeypatch.chdir("/")
    copy = pickle.loads(pickle.dumps(embed))
    np.testing.assert_array_equal(copy(TEXTS)["embedding"], embed(TEXTS)["embedding"])


def test_what_belongs_to_a_job_is_refused():
    with pytest.raises(shoal.ShoalError, match="takes no workers"):
        shoal.load("model.onnx", workers=2)
