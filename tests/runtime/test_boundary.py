"""Feeds that generated code must never see as they are."""

import pickle

import numpy as np
import pytest
from encoders import POSITIONS, VOCABULARY, Builder, assert_close, on_ort, tokens
from onnx import TensorProto

import shoal

IDS, MASK = tokens(4, 6).values()


def misaligned(array):
    copy = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    copy[:] = array
    return copy


@pytest.mark.parametrize(
    "form",
    [
        np.asfortranarray,
        np.ndarray.tolist,
        misaligned,
        lambda x: x.astype(">i8"),
        lambda x: x[::-1].copy()[::-1],
        lambda x: np.repeat(x, 2, axis=1)[:, ::2],
        lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
        lambda x: x.astype(float).tolist(),
    ],
)
def test_any_layout_gives_the_same_answer(session, form, without_ort):
    (expected,) = session.run(None, {"ids": IDS, "mask": MASK})
    (actual,) = session.run(None, {"ids": form(IDS), "mask": form(MASK)})
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({"ids": IDS}, "input 'mask' is missing"),
        ({"ids": IDS, "mask": MASK, "msk": MASK}, "no input 'msk'.*\n.*'ids', 'mask'"),
        ([IDS, MASK], "the feed is a list"),
        ({"ids": IDS.astype("int32"), "mask": MASK}, r"int32.*\n.*astype\('int64'\)"),
        ({"ids": IDS[0], "mask": MASK}, r"shape \(6,\).*\(batch, length\)\n.*x\[None\]"),
        ({"ids": [[1, 2], [3]], "mask": MASK}, "no regular array"),
        ({"ids": (IDS + 0.5).tolist(), "mask": MASK}, "no regular array of int64"),
        ({"ids": None, "mask": MASK}, "NoneType"),
        ({"ids": np.ma.masked_less(IDS, 9), "mask": MASK}, "masked values"),
        ({"ids": IDS, "mask": MASK[:, :5]}, "axis 1 of 'mask' has size 5, but length is 6"),
        ({"ids": IDS * 0 + VOCABULARY, "mask": MASK}, "index 50 is out of range.*'ids'"),
        ({"ids": IDS * 0 - VOCABULARY - 1, "mask": MASK}, "index -51 is out of range"),
        ({"ids": IDS * 0 + 2**62, "mask": MASK}, f"index {2**62} is out of range"),
        (tokens(1, POSITIONS + 1), "length <= 160.*length is 161"),
    ],
)
def test_a_bad_feed_is_explained_and_harms_nothing(model, session, feed, message):
    with pytest.raises(shoal.ShoalError, match=message) as caught:
        session.run(None, feed)
    assert caught.value.hint
    assert_close(session.run(None, tokens(2, 3))[0], on_ort(model, tokens(2, 3))[0])


def test_a_bad_index_is_found_in_any_chunk_of_a_large_batch(session):
    feed = tokens(64, 100)
    feed["ids"][-1, -1] = 777
    with pytest.raises(shoal.ShoalError, match="index 777"):
        session.run(None, feed)


def test_outputs_are_checked_by_name(session):
    with pytest.raises(shoal.ShoalError, match="no output 'state'"):
        session.run(["state"], tokens(1, 1))
    with pytest.raises(shoal.ShoalError, match="list of names"):
        session.run("states", tokens(1, 1))


@pytest.mark.parametrize(
    "feed",
    [
        tokens(0, 5),
        {"ids": IDS, "mask": MASK * 0},
        {"ids": IDS - VOCABULARY, "mask": MASK},
        {"ids": IDS, "mask": MASK[:1]},
    ],
    ids=["empty", "fully masked", "counted from the end", "broadcast mask"],
)
def test_odd_feeds_come_out_as_the_model_defines(model, session, feed):
    assert_close(session.run(None, feed)[0], on_ort(model, feed)[0])


def test_nan_and_infinity_stay_in_their_own_rows(without_ort):
    b = Builder()
    hidden = b.Gelu(b.MatMul(b.input("x", ["n", 9]), b.normal(9, 5)))
    model = b.model(y=b.Softmax(b.LayerNormalization(hidden, np.ones(5))))
    x = b.random.standard_normal((8, 9), np.float32)
    x[1, 2], x[3, 8], x[6, 0] = np.nan, np.inf, -np.inf
    (y,) = shoal.InferenceSession(model).run(None, {"x": x})
    assert_close(y, on_ort(model, {"x": x})[0])
    assert np.isnan(y).any(axis=1).nonzero()[0].tolist() == [1, 3, 6]


def test_results_are_the_callers_own(session):
    (first,) = session.run(None, tokens(2, 5, seed=1))
    kept = first.copy()
    session.run(None, tokens(2, 5, seed=2))
    np.testing.assert_array_equal(first, kept)


def test_strings_of_every_kind_arrive_whole():
    b = Builder()
    session = shoal.InferenceSession(b.model(y=b.input("x", ["n"], TensorProto.STRING)))
    words = ["ab", "né", ""]
    for form in (words, np.array(words), np.array([word.encode() for word in words])):
        assert session.run(None, {"x": form})[0].tolist() == words
    with pytest.raises(shoal.ShoalError, match="holds None"):
        session.run(None, {"x": ["a", None]})
    with pytest.raises(shoal.ShoalError, match="holds nan"):
        session.run(None, {"x": np.array(["a", np.nan], object)})


@pytest.mark.parametrize("rows", [1, 2, 300])
def test_ort_gets_no_feed_that_it_would_misread(rows):
    b = Builder()
    texts, x = b.input("texts", ["n"], TensorProto.STRING), b.input("x", ["n"])
    session = shoal.InferenceSession(b.model(same=texts, y=b.Hardmax(x)))
    numbers = np.arange(1, rows + 1, dtype="f4")
    for word, order in (("plain", "<"), ("a\0b", "<"), ("🐟", "<"), ("plain", ">")):
        words = np.array([word] * rows, f"{order}U5")
        for given in (numbers, numbers.astype(">f4"), misaligned(numbers)):
            same, y, again = session.run(["same", "y", "y"], {"texts": words, "x": given})
            assert not np.shares_memory(y, again)
            same, y = session.run(None, {"texts": words, "x": given})
            assert same.tolist() == [word] * rows and y[-1] == 1
    with pytest.raises(shoal.ShoalError, match="has shape"):
        session.run(None, {"texts": np.array(["a"]), "x": numbers[None]})
    with pytest.raises(shoal.ShoalError):
        session.run(None, {"texts": np.array(["\ud800"] * rows), "x": numbers})


def test_a_repeated_small_call_is_checked_like_the_first(model, without_ort):
    session = shoal.InferenceSession(model)
    feeds = [tokens(2, 4, seed=seed) for seed in range(5)]
    results = [session.run(None, {name: x[::-1] for name, x in feed.items()})[0] for feed in feeds]
    for feed, states in zip(feeds, results, strict=True):
        assert_close(states[::-1], on_ort(model, feed)[0])
    with pytest.raises(shoal.ShoalError, match="index 99"):
        session.run(None, feeds[0] | {"ids": np.full((2, 4), 99)})
    with pytest.raises(shoal.ShoalError, match="float64"):
        session.run(None, feeds[0] | {"ids": np.zeros((2, 4))})
    first, second = session.run(iter(["states", "states"]), feeds[0])
    assert_close(first, on_ort(model, feeds[0])[0])
    assert not np.shares_memory(first, second)


def test_an_array_from_another_process_goes_straight_to_onnx_runtime():
    b = Builder()
    session = shoal.InferenceSession(b.model(y=b.Asinh(b.input("x", [2]))))
    x, suits_ort = np.ones(2, np.float32), session._engine.info.boundary.suits_ort
    assert suits_ort({"x": pickle.loads(pickle.dumps(x))}, None)
    assert not suits_ort({"x": x.astype(x.dtype.newbyteorder())}, None)
    assert not suits_ort({"other": x.astype(float)}, None)
