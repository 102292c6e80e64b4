import pytest
from encoders import Builder
from model.building import findings, only_fault

from shoal.analysis.inference import analyse

B, C, T, F = "DATA_BATCH", "DATA_CHANNEL", "DATA_TIME", "DATA_FEATURE"
TO_LAST, TO_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]


def denote(value, denotations):
    for dim, denotation in zip(value.type.tensor_type.shape.dim, denotations, strict=False):
        dim.denotation = denotation


def start(*denotations, shape=("n", 3, 8, 8)):
    b = Builder()
    b.input("x", shape)
    denote(b.inputs[0], denotations)
    return b


def conv(b, x, channels=3):
    return b.Conv(x, b.normal(4, channels, 1, 1))


def test_operators_imply_denotations_forwards_and_backwards():
    b = start(shape=("n", 8, 8, 3))
    y = b.Relu(conv(b, b.Transpose(b.Mul(b.normal(3), "x"), perm=TO_FIRST)))
    values = analyse(b.model(y=y)).values
    assert values["x"].denotations == (B, F, F, C)
    assert values["y"].denotations == (B, C, F, F)
    assert values[b.weights[-1].name].denotations[:3] == (
        "FILTER_OUT_CHANNEL",
        "FILTER_IN_CHANNEL",
        "FILTER_SPATIAL",
    )


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda b: b.Transpose("x", perm=[2, 0, 3, 1]), (T, B, F, C)),
        (lambda b: b.Add(b.normal(3, 1, 1), b.Softplus("x")), (B, C, T, F)),
        (lambda b: b.Reshape("x", [0, 0, -1]), (B, C, "")),
        (lambda b: b.Reshape("x", [-1, 8]), ("", F)),
        (lambda b: b.ReduceMean("x", [2], keepdims=0), (B, C, F)),
        (lambda b: b.Squeeze(b.Unsqueeze("x", [0, 2]), [0]), (B, "", C, T, F)),
        (lambda b: b.Gather("x", 0, axis=1), (B, T, F)),
        (lambda b: b.MatMul("x", b.normal(8, 8)), (B, C, T, "")),
        (lambda b: b.Concat("x", b.Slice("x", [1], [2], [1]), axis=1), (B, C, T, F)),
        (lambda b: b.Flatten(b.GlobalAveragePool("x")), (B, C)),
    ],
)
def test_denotations_are_carried(make, expected):
    b = start(B, C, T, F)
    analysis = analyse(b.model(y=make(b)))
    assert (analysis.values["y"].denotations, analysis.faults) == (expected, [])


@pytest.mark.parametrize("is_declared", [True, False])
@pytest.mark.parametrize("pool", ["MaxPool", "AveragePool", "GlobalAveragePool"])
def test_pooling_across_a_transposed_channel_axis_is_one_fault(pool, is_declared):
    b = start(B, C, F, F) if is_declared else start()
    x = b.Relu(b.Transpose("x" if is_declared else conv(b, "x"), perm=TO_LAST))
    y = getattr(b, pool)(x, **{} if "Global" in pool else {"kernel_shape": [2, 2]})
    fault = only_fault(b.model(y=b.GlobalMaxPool(y)))
    assert fault.operator == pool
    assert f"is [{B}, {F}, {F}, {C}], but the node expects [{B}, {C}, {F}, {F}]" in fault.cause


def test_transposing_back_is_no_fault():
    b = start(B, C, F, F)
    x = b.Transpose(b.Transpose("x", perm=TO_LAST), perm=TO_FIRST)
    assert findings(b.model(y=b.MaxPool(x, kernel_shape=[2, 2]))) == []


def test_networks_that_cross_channels_on_purpose_have_no_fault():
    b = start()
    x = conv(b, "x")
    tokens = b.Transpose(b.Reshape(x, [0, 0, -1]), perm=[0, 2, 1])
    model = b.model(
        mixer=b.Conv(tokens, b.normal(2, 64, 1)),
        response_norm=b.AveragePool(b.Unsqueeze(x, [1]), kernel_shape=[3, 1, 1]),
        maxout=b.MaxPool(tokens, kernel_shape=[2]),
    )
    assert only_fault(model, is_warning=True).operator == "MaxPool"


def test_declared_denotations_are_held_to_more():
    b = start(B, F, F, C, shape=("n", 3, 3, 3))
    assert only_fault(b.model(y=conv(b, "x"))).operator == "Conv"
    b = start(B, C, F, F, shape=("n", 3, 3, 3))
    assert (
        f"pairs {C} with {F}"
        in only_fault(b.model(y=b.Add("x", b.Transpose("x", perm=TO_LAST)))).cause
    )
    b = start(B, T, F, shape=("n", 5, 2))
    y = b.RNN("x", b.normal(1, 3, 2), b.normal(1, 3, 3), hidden_size=3)
    assert f"expects [{T}, {B}, ?]" in only_fault(b.model(y=y)).cause


def test_an_output_must_be_what_it_is_declared_as():
    b = start(B, C, F, F, shape=("n", 3, 3, 3))
    model = b.model(y=b.Transpose("x", perm=TO_LAST))
    model.graph.output[0].type.CopyFrom(model.graph.input[0].type)
    assert f"but is [{B}, {F}, {F}, {C}]" in only_fault(model).cause


def test_a_denotation_that_onnx_lacks_is_carried_with_a_warning():
    b = start("DATA_BACH")
    model = b.model(y=conv(b, "x"))
    assert "'DATA_BACH'" in only_fault(model, is_warning=True).cause
    assert analyse(model).values["y"].denotations[0] == "DATA_BACH"
