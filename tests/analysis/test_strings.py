"""Strings at a model's edges become codes, unless something could tell the difference."""

import sys

import numpy as np
import onnx
import pytest
from plan.support import assert_same, unoptimised

from shoal.analysis.strings import strip_edges
from shoal.errors import InputError
from shoal.runtime.engine import Engine

ENCODE = 'ai.onnx.ml.LabelEncoder<keys_strings=["a", "b"], values_int64s=[5, 6]>'
DECODE = 'ai.onnx.ml.LabelEncoder<keys_int64s=[5], values_strings=["five"]>'
WORDS = np.array(["a", "b", "", "other", "b", "another"], object)
FEED = {"x": WORDS, "z": WORDS[::-1]}


def parsed(output, body, version=3):
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": {version}]>'
        f'g (string[n] x, string[n] z) => ({output}[m] y) <string blank = {{""}}> {{ {body} }}'
    )


# The output's type, the graph, the edges that get codes, and the version of ai.onnx.ml.
MODELS = {
    "joined": ("int64", f"j = Concat<axis=0>(x, z) y = {ENCODE}(j)", "xz", 3),
    "there and back": ("string", f"i = {ENCODE}(x) y = {DECODE}(i)", "xyz", 3),
    "imputed": (
        "int64",
        'b = Constant<value_string="b">() e = Equal(x, blank) w = Where(e, b, x)'
        f"c = Cast<to=8>(w) y = {ENCODE}(c)",
        "xz",
        3,
    ),
    "old operators": (
        "string",
        'i = ai.onnx.ml.CategoryMapper<cats_strings=["b", "a"], cats_int64s=[1, 0]>(x)'
        'y = ai.onnx.ml.LabelEncoder<classes_strings=["p", "q"], default_string="?">(i)',
        "xyz",
        1,
    ),
    "tensors": (
        "string",
        'y = ai.onnx.ml.LabelEncoder<keys_tensor=string[1] {"b"}, values_tensor=string[1] {"B"},'
        'default_tensor=string[1] {"-"}>(x)',
        "xyz",
        4,
    ),
    "passed on": ("string", "y = Identity(x)", "z", 3),
    "inputs compared": ("bool", "y = Equal(x, z)", "", 3),
    "computed": ("string", f"s = StringConcat(x, z) i = {ENCODE}(s) y = {DECODE}(i)", "y", 3),
    "beside a computed one": (
        "int64",
        f"s = StringConcat(z, z) j = Concat<axis=0>(x, s) y = {ENCODE}(j)",
        "",
        3,
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_answers_stay(name):
    output, body, coded, version = MODELS[name]
    edges = strip_edges(parsed(output, body, version))
    assert "".join(sorted(edge.name for edge in edges)) == coded
    model = parsed(output, body, version)
    engine, reference = Engine(model), unoptimised(model)
    assert [x.type for x in engine.signature.inputs] == ["tensor(string)"] * 2
    for _ in range(3):
        assert_same(engine.run(FEED), reference.run(None, FEED))
    assert not engine.plan.notes or "x" not in coded


def test_strings_that_are_nearly_alike_are_told_apart():
    words = [
        "x" * place + odd + "x" * (length - place - 1)
        for length in range(1, 21)
        for place in range(length)
        for odd in "y\0é"
    ]
    words += ["x" * length for length in range(21)]
    model = parsed("int64", f"y = {ENCODE}(x)")
    keys, values = model.graph.node[0].attribute
    keys.strings[:], values.ints[:] = [x.encode() for x in words[::2]], range(0, len(words), 2)
    engine, x = Engine(model), np.array(words * 2, object)
    expected = [-1 if i % 2 else i for i in range(len(words))] * 2
    assert engine.run({"x": x, "z": x})[0].tolist() == expected


def test_other_forms_of_strings_are_converted_or_refused():
    engine = Engine(parsed("int64", f"y = {ENCODE}(x)"))
    for x in (["b", "c"], np.array(["b", "c"]), np.array([b"b", "c"], object)):
        assert engine.run({"x": x, "z": x})[0].tolist() == [6, -1]
    for bad, message in [
        (np.array(["a", None], object), "input 'x' holds None"),
        (np.array([0, 1]), "input 'x' holds 0"),
        (np.array(["a", "\ud800"], object), "not valid Unicode"),
        (np.array([["a"]], object), "input 'x' has shape"),
    ]:
        with pytest.raises(InputError, match=message):
            engine.run({"x": bad, "z": WORDS[:2]})
    with pytest.raises(InputError, match="input 'z' is missing"):
        engine.run({"x": WORDS})


def test_maps_are_made_without_a_leak():
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3]>'
        "g (float[n, 2] x) => (seq(map(string, float)) y)"
        '{ p = Neg(x) y = ai.onnx.ml.ZipMap<classlabels_strings=["a", "b"]>(p) }'
    )
    engine, feed = Engine(model), {"x": np.ones((500, 2), np.float32)}
    for _ in range(3):
        assert engine.run(feed) == [[{"a": -1, "b": -1}] * 500]
    before = sys.getallocatedblocks()
    for _ in range(10):
        engine.run(feed)
    assert sys.getallocatedblocks() - before < 500
