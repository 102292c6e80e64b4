import numpy as np
import pyarrow as pa
import pytest
from cli.tiny import token_vectors
from workers.models import check, features, table

import shoal


@pytest.mark.parametrize("form", ["arrays", "matrix", "arrow", "pandas"])
def test_each_of_ray_datas_formats(net, form):
    rows = table(50)
    batch = {
        "arrays": {name: rows[name].to_numpy() for name in rows.column_names},
        "matrix": {"id": rows["id"].to_numpy(), "x": features(50)},
        "arrow": rows,
        "pandas": rows.to_pandas(),
    }[form]
    predictor = shoal.Predictor(net, keep="id")
    for _ in range(2):
        check(predictor(batch), 50)


def test_text(folder):
    predictor = shoal.Predictor("model.onnx", text="text", pool="mean")
    for texts in (["a b", "c"], ["d e f"], []):
        found = predictor({"text": np.array(texts, object)})["embedding"].to_pylist()
        np.testing.assert_allclose(found, [token_vectors(t).mean(0) for t in texts], rtol=1e-4)


def test_a_bad_row_is_named(net):
    with pytest.raises(shoal.ShoalError, match="row 2 of the batch, column 'b'"):
        shoal.Predictor(net)(pa.table({"a": [1, 2], "b": ["1", "two"], "c": [1, 2], "d": [1, 2]}))
