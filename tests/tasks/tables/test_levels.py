"""Forests that were trained on the codes of categories, against the libraries that trained them."""

import json
import logging

import lightgbm
import numpy as np
import onnxmltools
import pandas as pd
import pyarrow as pa
import pytest
import xgboost
from onnx import helper, numpy_helper
from onnxmltools.convert.common.data_types import FloatTensorType
from tasks.tables.formats import FORMATS, saved
from tasks.tables.graphs import FLOAT, INT64, model, node, tensor

import shoal
from shoal.base.options import Options
from shoal.errors import DataError
from shoal.job.options import Job
from shoal.job.resume.identity import identify
from shoal.job.setup import open_data, set_up
from shoal.tasks.tables.options import ColumnOptions

STORES = [10, 20, 30, 40, 50]
LEVELS = {
    "size": ["small", "middle", "large"],
    "store": STORES,
    "is new": [False, True],
    "unused": ["only"],
    "rate": [0.1, 2.0, 2.5],
    "zip": ["007", "7", "NA", "Zürich"],
}


def shop(rows, seed, names=tuple(LEVELS)):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({"spend": random.normal(size=rows).round(2), "visits": range(rows)})
    frame["visits"] %= 3
    for name in names:
        codes = random.integers(len(LEVELS[name]), size=rows)
        frame[name] = pd.Categorical.from_codes(codes, LEVELS[name], ordered=name == "size")
    return frame


def target(frame):
    codes = frame.select_dtypes("category").apply(lambda column: column.cat.codes)
    return frame["spend"] + frame["visits"] / 2 + (codes % 2).sum(axis=1)


def exported(fitted, width, convert=onnxmltools.convert_lightgbm):
    return convert(fitted, initial_types=[("x", FloatTensorType([None, width]))])


def trained(names):
    frame = shop(1500, 0, names)
    fitted = lightgbm.LGBMRegressor(n_estimators=12, verbose=-1, n_jobs=1).fit(frame, target(frame))
    return fitted.booster_, exported(fitted, frame.shape[1])


@pytest.fixture(scope="module")
def everything():
    return trained(list(LEVELS))


@pytest.fixture(scope="module")
def stores():
    return trained(["store"])


@pytest.fixture
def as_file(tmp_path):
    def as_file(content):
        path = tmp_path / "levels"
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    return as_file


def scores(graph, data, **options):
    found = shoal.run(graph.SerializeToString(), data, **options)
    return np.array(pa.table(found).column(0))


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-5)


def with_strangers():
    """Levels in another order than in training, with some that are new or missing."""
    frame = shop(60, 1)
    for at, (name, new) in enumerate({"store": 2, "rate": 1.0, "zip": "07", "size": "?"}.items()):
        frame[name] = frame[name].cat.set_categories([new, *LEVELS[name][::-1]])
        frame.loc[[at, 10], name] = new
    for at, name in enumerate(LEVELS):
        frame.loc[[20 + at, 30], name] = None
    return frame


@pytest.mark.parametrize("form", FORMATS)
def test_every_kind_of_level_gives_lightgbm_s_answer(everything, form, as_file, tmp_path, caplog):
    (booster, graph), frame = everything, with_strangers()
    found = scores(
        graph, saved(frame, form, tmp_path), categories=as_file(booster.model_to_string())
    )
    assert_close(found, booster.predict(frame))
    warned = [each.getMessage() for each in caplog.records if each.levelno == logging.WARNING]
    assert "column 'zip' has 2 values not among its levels, fed as missing: '07', ''" in warned


@pytest.mark.parametrize("form", ["by column", "lists", "dump", "saved on Windows"])
def test_every_kind_of_file_gives_the_same_levels(everything, form, as_file, tmp_path):
    (booster, graph), frame = everything, with_strangers()
    content = {
        "by column": {name.upper(): levels for name, levels in LEVELS.items()},
        "lists": booster.pandas_categorical,
        "dump": booster.dump_model(),
        "saved on Windows": booster.model_to_string().replace("\n", "\r\n"),
    }[form]
    found = scores(graph, saved(frame, "csv", tmp_path), categories=as_file(content))
    assert_close(found, booster.predict(frame))


def test_one_row_of_unknown_levels_is_enough_to_place_lightgbm_s_lists(everything, as_file):
    (booster, graph), frame = everything, with_strangers()[10:11]
    found = scores(graph, frame.astype(object), categories=as_file(booster.model_to_string()))
    assert_close(found, booster.predict(frame))


def test_levels_are_found_under_a_decimal_comma_and_in_single_precision(as_file, tmp_path):
    (booster, graph), frame = trained(["rate"]), shop(40, 1, ["rate"])
    frame.astype({"rate": float}).to_csv(tmp_path / "in.csv", sep=";", decimal=",", index=False)
    narrow = {"rate": np.array(LEVELS["rate"], np.float32).tolist()}
    for data in (tmp_path / "in.csv", frame.astype({"rate": np.float32})):
        for levels in (narrow, [LEVELS["rate"]]):
            assert_close(scores(graph, data, categories=as_file(levels)), booster.predict(frame))


@pytest.mark.parametrize("form", FORMATS)
def test_levels_are_never_fed_as_numbers(stores, form, tmp_path):
    data, bad = saved(shop(200, 1, ["store"]), form, tmp_path), tmp_path / "bad.csv"
    with pytest.raises(DataError, match=r"(?s)'store'.*10, 20, 30, 40, 50.*--categories FILE"):
        scores(stores[1], data, rejects=bad)
    assert not bad.exists()


@pytest.mark.parametrize("levels", [[1, 2, 3, 4, 5], [1, 0, 2, 3, 4], list("abcde")])
def test_a_stored_category_stops_even_one_row(stores, levels):
    frame = shop(1, 1, []).assign(store=pd.Categorical.from_codes([0], levels))
    with pytest.raises(DataError, match="'store' is categorical"):
        scores(stores[1], frame)


def test_text_for_codes_is_a_fault_of_the_job(stores, score):
    text = "spend,visits,store\n1,1,north\n1,1,\n"
    assert "are 'north'" in score(stores[1], text, "--rejects", "bad.csv", status=1)


def test_codes_are_fed_as_they_are(stores):
    (booster, graph), frame = stores, shop(50, 1, ["store"])
    codes = frame.assign(store=frame["store"].cat.rename_categories(range(5)))
    for data in (codes, codes.astype({"store": int})):
        assert_close(scores(graph, data), booster.predict(frame))
    numbers = frame.to_numpy(float)
    assert_close(scores(graph, frame, categories="codes"), booster.predict(numbers))


@pytest.mark.parametrize("form", ["frame", "parquet"])
def test_stored_codes_need_not_all_be_in_use(form, tmp_path):
    frame = pd.DataFrame({"spend": 0.5, "store": pd.Categorical([0, 2, 4] * 1000, range(5))})
    assert not scores(MATRIX, saved(frame, form, tmp_path)).any()


@pytest.mark.parametrize("levels", [STORES, [1, 2, 3, 4, 5], list("abcde")])
def test_an_ordered_category_is_not_fed_as_numbers(levels, as_file, tmp_path):
    frame = shop(1000, 0, ["store"])
    frame["store"] = frame["store"].cat.rename_categories(levels).cat.as_ordered()
    fitted = lightgbm.LGBMRegressor(n_estimators=12, verbose=-1, n_jobs=1).fit(frame, target(frame))
    graph, file = exported(fitted, 3), as_file(fitted.booster_.model_to_string())
    for data in (frame, saved(frame, "parquet", tmp_path)):
        with pytest.raises(DataError, match="'store' is categorical"):
            scores(graph, data)
        assert_close(scores(graph, data, categories=file), fitted.predict(frame))
    codes = frame.assign(store=frame["store"].cat.rename_categories(range(5)))
    assert_close(scores(graph, codes), fitted.predict(frame))


@pytest.mark.parametrize("levels", [STORES, [1, 2, 3, 4, 5]])
def test_a_category_may_feed_a_forest_that_was_trained_on_its_values(levels):
    frame = shop(1000, 0, ["store"])
    frame["store"] = frame["store"].cat.rename_categories(levels)
    numbers = frame.to_numpy(float)
    fitted = lightgbm.LGBMRegressor(n_estimators=12, verbose=-1, n_jobs=1)
    graph = exported(fitted.fit(numbers, target(frame)), 3)
    assert_close(scores(graph, frame), fitted.booster_.predict(numbers))


def test_levels_that_count_from_one_are_not_taken_for_codes():
    graph = forest([odd_codes(codes=[0, 2])], [tensor("x", FLOAT, ["n", 2])])
    with pytest.raises(DataError, match="its splits use 0, 2, but the values are 1, 2, 3"):
        scores(graph, columns([1, 2, 3] * 20))
    for values in ([1, 2] * 40, [1, 2, 3] * 20_000 + [0]):
        assert scores(graph, columns(values)).tolist() == [value in (0, 2) for value in values]


def test_xgboost_s_categories(as_file):
    frame = shop(500, 0, ["store", "zip"])
    frame.loc[::7, "store"] = None
    frame.columns = [f"f{at}" for at in range(4)]
    fitted = xgboost.XGBRegressor(n_estimators=5, enable_categorical=True, n_jobs=1)
    fitted.fit(frame, target(frame.rename(columns={"f0": "spend", "f1": "visits"})))
    graph = exported(fitted, 4, onnxmltools.convert_xgboost)
    with pytest.raises(DataError, match="'f2'"):
        scores(
            graph, frame.astype({"f2": float, "f3": "category"}).assign(f3=frame["f3"].cat.codes)
        )
    found = scores(graph, frame, categories=as_file({"f2": STORES, "f3": LEVELS["zip"]}))
    assert_close(found, fitted.predict(frame))


def odd_codes(source="x", feature=1, codes=(1, 3)):
    """1 for the codes, and otherwise 0."""
    return helper.make_node(
        "TreeEnsemble",
        [source],
        ["y"],
        domain="ai.onnx.ml",
        n_targets=1,
        tree_roots=[0],
        nodes_modes=numpy_helper.from_array(np.array([6], np.uint8)),
        nodes_featureids=[feature],
        nodes_splits=numpy_helper.from_array(np.zeros(1, "f")),
        membership_values=numpy_helper.from_array(np.array([*codes, np.nan], "f")),
        nodes_truenodeids=[0],
        nodes_trueleafs=[1],
        nodes_falsenodeids=[1],
        nodes_falseleafs=[1],
        leaf_targetids=[0, 0],
        leaf_weights=numpy_helper.from_array(np.array([1, 0], "f")),
    )


def forest(nodes, inputs, **weights):
    graph = model(nodes, inputs, [tensor("y", FLOAT, ["n", 1])], **weights)
    graph.opset_import[1].version, graph.ir_version = 5, 10
    return graph


MATRIX = forest([odd_codes()], [tensor("x", FLOAT, ["n", 2])])
OPEN = forest([odd_codes()], [tensor("x", FLOAT, ["n", "k"])])
NAMED = forest(
    [
        node("Cast", ["store"], "number", to=FLOAT),
        node("Unsqueeze", ["number", "last"], "column"),
        node("Neg", ["spend"], "negated"),
        node("Reshape", ["negated", "shape"], "other"),
        node("Concat", ["spend", "column", "other"], "x", axis=1),
        odd_codes(),
    ],
    [tensor("store", INT64, ["n"]), tensor("spend", FLOAT, ["n", 1])],
    last=np.array([1]),
    shape=np.array([-1, 1]),
)


def columns(values):
    return pa.table({"spend": [0.5] * len(values), "store": values})


def lists(values):
    return pa.table({"x": [[0.5, value] for value in values]})


def json_lists(values):
    return pa.table({"x": [json.dumps([0.5, value]) for value in values]})


@pytest.mark.parametrize(
    ("graph", "table", "name"),
    [
        (MATRIX, columns, "store"),
        (MATRIX, lists, "x[1]"),
        (MATRIX, json_lists, "x[1]"),
        (NAMED, columns, "store"),
    ],
)
def test_a_feature_is_followed_from_every_kind_of_input(graph, table, name, as_file):
    with pytest.raises(DataError, match="its splits use 1, 3, but the values are 10, 20"):
        scores(graph, table(STORES * 40))
    for levels in ([STORES], {name: STORES}):
        found = scores(graph, table([*STORES, 1, None]), categories=as_file(levels))
        assert found.tolist() == [0, 1, 0, 1, 0, 0, 0]


def test_a_matrix_of_open_width_has_its_features_too(as_file):
    with pytest.raises(DataError, match="item 1 of column 'x'"):
        scores(OPEN, lists(STORES * 40))
    assert scores(OPEN, lists(STORES), categories=as_file([STORES])).tolist() == [0, 1, 0, 1, 0]


@pytest.mark.parametrize(
    "values",
    [[4], [99], [0, 2, 4] * 100, [np.nan] * 2000, [0] * 20_000 + [1] + [4] * 40_000],
    ids=["one", "one unknown", "unused", "missing", "sorted"],
)
def test_codes_that_no_split_uses_are_no_fault(values):
    assert scores(MATRIX, columns(values)).tolist() == [value == 1 for value in values]


def test_too_few_rows_to_judge_by_get_a_warning(caplog):
    scores(MATRIX, columns(STORES[:1]))
    assert "if these are levels" in caplog.text


def test_two_values_far_beyond_the_codes_stop_the_job():
    with pytest.raises(DataError, match="--categories codes"):
        scores(MATRIX, columns(STORES[:2]))


@pytest.mark.parametrize("values", [[0, 2] * 1024, [1] + [50] * 40_000], ids=["first", "later"])
def test_a_full_window_without_a_code_stops_the_job(values):
    with pytest.raises(DataError, match="--categories codes"):
        scores(MATRIX, columns(values))
    assert scores(MATRIX, columns(values), categories="codes").sum() == values.count(1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"stoer": STORES}, "levels for 'stoer', which the table has no column for"),
        ({"store": [10, 20]}, "2 levels for 'store', but the model's splits use the code 3"),
        ({"store": [10, 20, 30, 10]}, "one level twice"),
        ({"store": "10,20"}, "not a list"),
        ({"spend": [0.5]}, "its splits use 1, 3"),
        ([STORES] * 3, "not clear which"),
        ("store: 10", "cannot read levels"),
        ("tree\nversion=v4\n", "it has no 'feature_names'"),
    ],
)
def test_levels_that_do_not_fit_stop_the_job(content, message, as_file):
    with pytest.raises(DataError, match=message):
        scores(MATRIX, columns(STORES * 40), categories=as_file(content))


def test_a_list_that_two_features_have_a_claim_to_is_not_guessed_at(as_file):
    table = pa.table({"size": STORES, "store": range(5)})
    with pytest.raises(DataError, match="not clear which"):
        scores(MATRIX, table, categories=as_file([STORES]))


def test_lightgbm_s_file_must_fit_the_model_and_the_order_of_columns(stores, everything, as_file):
    file, frame = as_file(stores[0].model_to_string()), shop(5, 1)
    with pytest.raises(DataError, match="is another model"):
        scores(everything[1], frame, categories=file)
    with pytest.raises(DataError, match="--bind x=spend,visits,store"):
        scores(stores[1], frame[["visits", "spend", "store"]], categories=file)


def test_a_predictor_checks_every_batch_and_takes_levels(as_file):
    predictor = shoal.Predictor(MATRIX.SerializeToString())
    predictor(columns([0]))
    with pytest.raises(DataError, match="--categories"):
        predictor(columns(STORES * 40))
    predictor = shoal.Predictor(MATRIX.SerializeToString(), categories=as_file([STORES]))
    for values in (pa.array([50, 20]).dictionary_encode(), [10, 20], [np.nan, 40.0]):
        assert predictor(columns(values))["y"].to_pylist() == [0, 1]


def test_workers_are_sent_the_levels(everything, as_file, tmp_path, caplog):
    (booster, graph), frame = everything, with_strangers()
    file = as_file(booster.model_to_string())
    found = scores(graph, saved(frame, "csv", tmp_path), categories=file, workers=1)
    assert_close(found, booster.predict(frame))
    assert "'store' has 2 values not among its levels" in caplog.text


def test_only_levels_change_a_job_s_identity(as_file):
    def identity(categories):
        options = Options.of(ColumnOptions(categories=categories))
        job = Job(MATRIX.SerializeToString(), columns([1]), None, options=options)
        setup = set_up(job, open_data(job, print), print)
        return identify(job, setup.task, "", [])

    assert identity(None) == identity("codes") != identity(str(as_file([STORES])))
    assert identity(str(as_file([STORES]))) == identity(str(as_file({"store": STORES})))
    assert identity(str(as_file([STORES]))) != identity(str(as_file([STORES[::-1]])))
