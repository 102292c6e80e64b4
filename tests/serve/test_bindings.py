"""Requests share bindings, but what one client sent never decides another's answer."""

import base64

import numpy as np
import onnx
import pytest
from serve.conftest import hosted
from serve.models import vector
from tasks.images.pictures import save
from tasks.tables.test_levels import MATRIX


def test_the_text_is_chosen_by_each_requests_own_cells(server):
    for row in ({"p": "a b", "q": "123"}, {"p": "123", "q": "a b"}) * 2:
        [found] = server.ask("/models/embedder/predict", row).json["rows"]
        np.testing.assert_allclose(found["embedding"], vector("a b"), atol=1e-5)
    assert server.ask("/models/embedder/predict", {"p": "a", "q": "b"}).status == 400


def test_so_is_the_list(server):
    for row in ({"p": [1, 2, 3], "q": [0]}, {"p": [0], "q": [1, 2, 3]}) * 2:
        assert server.ask("/models/churn/predict", row).json["rows"] == [{"risk": 321}]


def test_so_is_the_image(server, tmp_path):
    save(tmp_path / "a.png", 1)
    image = base64.b64encode((tmp_path / "a.png").read_bytes()).decode()
    expected = server.ask("/models/seer/predict", [image]).json["rows"]
    for row in ({"p": image, "q": "a cat"}, {"p": "a cat", "q": image}) * 2:
        assert server.ask("/models/seer/predict", row).json["rows"] == expected


@pytest.mark.parametrize("row", [lambda x: {"spend": 1, "store": x}, lambda x: [1, x]])
def test_codes_are_judged_for_each_request(tmp_path, row):
    def ask(*stores):
        return server.ask("/models/forest/predict", list(map(row, stores)))

    onnx.save(MATRIX, tmp_path / "forest.onnx")
    with hosted(tmp_path / "forest.onnx") as server:
        for _ in range(2):
            [warning] = ask(8675309).json["warnings"]
            assert "8675309" in warning
            assert ask(1).json == {"rows": [{"y": 1}]}
            assert ask(*[10, 20] * 20).status == 400
