from pathlib import Path

import numpy as np
from editing.models import parse
from encoders import VOCABULARY, encoder

from shoal.editing.running import Snapshot
from shoal.editing.samples import Samples


def accepted(model):
    samples = Samples(model)
    return samples.feed(samples.style(Snapshot(model, Path(), "it")))


def test_tokens_vary_within_their_table_and_masks_are_padding():
    feed = accepted(encoder(layers=1))
    assert len(np.unique(feed["ids"], axis=0)) == len(feed["ids"]) > 1
    assert 5 < feed["ids"].max() < VOCABULARY
    assert set(feed["mask"].ravel()) == {0, 1}
    assert (np.diff(feed["mask"]) <= 0).all()


def test_maps_take_their_keys_from_the_model():
    model = parse(
        """g(map(string, float) m) => (float[1,2] y) {
            y = ai.onnx.ml.DictVectorizer<string_vocabulary=["height", "age"]>(m) }"""
    )
    assert list(accepted(model)["m"]) == ["height", "age"]


def test_a_size_that_is_a_sum_of_others():
    model = parse(
        """g(float[1,"past + 1"] all, float[1,past] old, float[1,1] new) => (float[1,?] y) {
            both = Concat<axis=1>(old, new) y = Add(all, both) }"""
    )
    feed = accepted(model)
    assert feed["all"].shape[1] == feed["old"].shape[1] + 1 > 2


def test_sizes_and_values_are_tried_until_results_are_finite():
    model = parse("g(float[n,m] x) => (float[?,32] y) { r = Reshape(x, s) y = Log(r) }", s=[-1, 32])
    assert (accepted(model)["x"] > 0).all()
