import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
from cli.tiny import token_vectors
from job.workers.models import check, features, table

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


def test_a_kept_column_may_change_its_type_between_batches(net):
    predictor = shoal.Predictor(net, keep="id")
    for ids in ([None], [1], [1.5], ["x"]):
        assert predictor({"id": np.array(ids), "x": features(1)})["id"].to_pylist() == ids


@pytest.mark.parametrize("odd", [np.ones(3), np.array([1, "x"], object)], ids=["long", "mixed"])
def test_a_batch_that_is_no_table(net, odd):
    with pytest.raises(shoal.ShoalError, match="cannot read the batch"):
        shoal.Predictor(net)({"x": features(2), "odd": odd})


def test_keywords_are_checked_at_once(net):
    with pytest.raises(shoal.ShoalError, match="threads is 0"):
        shoal.Predictor(net, threads=0)


def test_a_used_predictor_can_be_copied_and_shared_among_threads(net):
    predictor, sizes = shoal.Predictor(net, keep="id"), range(3000, 3016)
    predictor(table(1))
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(pickle.loads(pickle.dumps(predictor)), map(table, sizes))
        for each, size in zip(found, sizes, strict=True):
            check(each, size)
