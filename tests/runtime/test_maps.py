"""ZipMap, DictVectorizer and CastMap, for every type that they allow."""

import numpy as np
import onnxruntime
import pytest
from encoders import Builder, on_ort
from onnx import TensorProto, helper

import shoal
from shoal.runtime.boundary.maps import MapColumns
from shoal.runtime.engine import Engine

STRING, INT64, FLOAT, DOUBLE = (
    getattr(TensorProto, x) for x in ("STRING", "INT64", "FLOAT", "DOUBLE")
)
ML = "ai.onnx.ml"


def finished(b, **outputs):
    model = b.model(**outputs)
    model.opset_import.append(helper.make_opsetid(ML, 1))
    return model


def from_map(op_type, key, value, then=lambda b, x: x, **attributes):
    b = Builder()
    kind = helper.make_map_type_proto(key, helper.make_tensor_type_proto(value, []))
    b.inputs.append(helper.make_value_info("x", kind))
    return finished(b, y=then(b, getattr(b, op_type)("x", domain=ML, **attributes)))


def to_map(**labels):
    b = Builder()
    model = finished(b)
    model.graph.input.append(helper.make_tensor_value_info("x", FLOAT, ["n", 2]))
    model.graph.node.append(helper.make_node("ZipMap", ["x"], ["y"], domain=ML, **labels))
    model.graph.output.add(name="y")
    return model


@pytest.mark.parametrize(
    ("key", "value", "given", "blank"),
    [
        (STRING, INT64, 2**60 + 1, 0),
        (STRING, FLOAT, 1.5, 0),
        (STRING, DOUBLE, 0.1, 0),
        (INT64, STRING, "007", ""),
        (INT64, FLOAT, 1.5, 0),
        (INT64, DOUBLE, 0.1, 0),
    ],
)
def test_dict_vectorizer(key, value, given, blank):
    first, second, unknown = ("b", "a", "c") if key == STRING else (7, -1, 0)
    vocabulary = {f"{'string' if key == STRING else 'int64'}_vocabulary": [first, second]}
    model = from_map("DictVectorizer", key, value, **vocabulary)
    session = shoal.InferenceSession(model)
    (theirs,) = onnxruntime.InferenceSession(model.SerializeToString()).get_inputs()
    assert (session.get_inputs()[0].type, session.get_inputs()[0].shape) == (
        theirs.type,
        theirs.shape,
    )
    assert session.run(None, {"x": {second: given}})[0].tolist() == [[blank, given]]
    assert session.run(None, {"x": {}})[0].tolist() == [[blank, blank]]
    (y,) = session.run(None, {"x": [{first: given, unknown: given}, {}]})
    assert y.tolist() == [[given, blank], [blank, blank]]
    assert y.dtype == helper.tensor_dtype_to_np_dtype(value)
    assert session.run(None, {"x": []})[0].shape == (0, 2)


@pytest.mark.parametrize("form", ["DENSE", "SPARSE"])
@pytest.mark.parametrize("to", ["TO_FLOAT", "TO_INT64", "TO_STRING"])
def test_cast_map(form, to):
    settings = {"cast_to": to, "map_form": form, "max_map": 4}
    model, numbers = from_map("CastMap", INT64, FLOAT, **settings), {3: 2.5, 1: -7.0, 9: 1.0}
    session, (expected,) = shoal.InferenceSession(model), on_ort(model, {"x": numbers})
    np.testing.assert_array_equal(session.run(None, {"x": numbers})[0], expected, strict=True)
    assert session.run(None, {"x": [numbers] * 2})[0].tolist() == expected.tolist() * 2
    assert session.run(None, {"x": {}})[0].shape == (1, 4 if form == "SPARSE" else 0)
    (y,) = shoal.InferenceSession(from_map("CastMap", INT64, STRING, **settings)).run(
        None, {"x": {3: "2", 1: "-7"}}
    )
    assert y[0, 1 :: 2 if form == "SPARSE" else 1].tolist()[-1] == ("2" if to == "TO_STRING" else 2)


@pytest.mark.parametrize(
    "labels", [{"classlabels_strings": ["b", "a"]}, {"classlabels_int64s": [9, 2]}]
)
def test_zip_map(labels):
    model, x = to_map(**labels), np.float32([[0.1, 0.9], [1, 0]])
    session = shoal.InferenceSession(model)
    (theirs,) = onnxruntime.InferenceSession(model.SerializeToString()).get_outputs()
    assert (session.get_outputs()[0].type, session.get_outputs()[0].shape) == (
        theirs.type,
        theirs.shape,
    )
    for rows in (x, x, x, x[:0]):
        assert session.run(None, {"x": rows}) == on_ort(model, {"x": rows})


def test_a_list_of_dicts_gives_each_the_answer_that_it_would_get_alone():
    def mixing(b, x):
        return b.Sub(x, b.ReduceMax(x))

    session = shoal.InferenceSession(
        from_map("DictVectorizer", INT64, FLOAT, mixing, int64_vocabulary=[0, 1])
    )
    assert session.run(None, {"x": [{0: 1}, {1: 5}]})[0].tolist() == [[0, -1], [-5, 0]]


def test_batches_keep_maps_as_columns():
    values = np.float32([[1, 2], [3, 4]])
    ((columns,),) = Engine(to_map(classlabels_int64s=[9, 2])).run_batches([{"x": values}])
    assert (columns.keys, columns.values.tolist()) == ([9, 2], values.tolist())
    engine = Engine(from_map("DictVectorizer", INT64, FLOAT, int64_vocabulary=[9, 2]))
    ((y,),) = engine.run_batches([{"x": MapColumns([9, 2], values)}])
    assert y.tolist() == values.tolist()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({1: 1.0}, "has the key 1"),
        ({"a": "rome"}, "has the value 'rome'"),
        ({"a": None}, "has the value None"),
        ([{"a": 1}, 2], "is a list"),
        (np.ones(2), "is a ndarray"),
    ],
)
def test_a_dict_of_other_types_is_refused(given, message):
    session = shoal.InferenceSession(
        from_map("DictVectorizer", STRING, FLOAT, string_vocabulary=["a"])
    )
    with pytest.raises(shoal.ShoalError, match=message):
        session.run(None, {"x": given})


def test_other_inputs_go_whole_with_each_dict():
    def scaled(b, x):
        return b.Mul(x, b.input("w", ["k"]))

    session = shoal.InferenceSession(
        from_map("DictVectorizer", INT64, FLOAT, scaled, int64_vocabulary=[0, 1])
    )
    assert session.run(None, {"x": [{0: 1, 1: 1}] * 2, "w": [10, 20]})[0].tolist() == [[10, 20]] * 2
