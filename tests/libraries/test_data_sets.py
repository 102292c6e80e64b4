"""Hugging Face's data sets as rows."""

import datasets
import pytest
from PIL import Image

from shoal.errors import InputError
from shoal.tables.formats import open_source

ROWS = datasets.Dataset.from_dict({"text": list("abcd"), "n": [1, 2, 3, 4]})


def column(data, name="text"):
    source = open_source(data)
    return [x for [cells] in source.batches([source.field(name, "typed")]) for x in cells.tolist()]


def test_a_data_set_is_read_as_it_shows_itself():
    assert column(ROWS.select([3, 0]).with_format("numpy")) == ["d", "a"]
    assert column(ROWS["text"]) == column(ROWS.to_iterable_dataset()) == list("abcd")
    shouting = ROWS.with_transform(lambda rows: {"text": [text.upper() for text in rows["text"]]})
    assert column(shouting) == list("ABCD")


def test_its_images_stay_encoded():
    [cell] = column(datasets.Dataset.from_dict({"image": [Image.new("RGB", (2, 2))]}), "image")
    assert cell["bytes"].startswith(b"\x89PNG")


def test_a_split_must_be_chosen():
    with pytest.raises(InputError, match="give one of 'train'"):
        open_source(datasets.DatasetDict(train=ROWS))
