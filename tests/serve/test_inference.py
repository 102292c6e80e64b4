"""The Open Inference Protocol, through Triton's own client."""

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        yield client


def inputs(binary=True, **feed):
    return [
        triton.InferInput(name, list(x.shape), np_to_triton_dtype(x.dtype)).set_data_from_numpy(
            x, binary
        )
        for name, x in feed.items()
    ]


def test_health_and_metadata(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("churn") and client.is_model_ready("churn", "1")
    assert not client.is_model_ready("other") and not client.is_model_ready("churn", "2")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    found = client.get_model_metadata("churn")
    assert found["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 3]}]
    assert client.get_model_config("echo")["input"][0]["data_type"] == "TYPE_STRING"


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("rows", [0, 2, 400])
def test_tensors_go_as_json_or_as_bytes(client, binary, rows):
    x = np.arange(3 * rows, dtype=np.float32).reshape(rows, 3)
    x[:1, 0] = np.inf
    wanted = [triton.InferRequestedOutput("risk", binary)]
    result = client.infer("churn", inputs(binary, x=x), outputs=wanted, request_id="7")
    np.testing.assert_allclose(result.as_numpy("risk"), x @ [1, 10, 100], rtol=1e-6)
    assert result.get_response()["id"] == "7"


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_every_kind_of_tensor_is_carried(client, compression):
    s, b = np.array(["é", ""], object), np.array([True, False])
    h, u = np.array([[0.5], [np.nan]], np.float16), np.array(200, np.uint8)
    given = [*inputs(s=s, h=h, u=u), *inputs(False, b=b)]
    result = client.infer("echo", given, request_compression_algorithm=compression)
    assert result.as_numpy("s2").tolist() == ["é".encode(), b""]
    for name, expected in (("b2", ~b), ("h2", h), ("u2", u)):
        np.testing.assert_array_equal(result.as_numpy(name), expected, strict=True)


def test_maps_of_classes_are_a_matrix(client):
    result = client.infer("zipped", inputs(x=np.zeros((1, 2), np.float32)))
    assert result.as_numpy("chances").tolist() == [[0.5, 0.5]]
    assert client.get_model_metadata("zipped")["outputs"][0]["parameters"] == {"keys": "3,7"}


def test_errors_reach_the_client(client):
    given = inputs(x=np.zeros((1, 3), np.float32))
    for model, more, words in (
        ("other", {}, "no model 'other'"),
        ("writer", {}, "no single pass"),
        ("churn", {"sequence_id": 3}, "sequence_id"),
        ("churn", {"outputs": [triton.InferRequestedOutput("y")]}, "outputs are 'risk'"),
        ("churn", {"outputs": [triton.InferRequestedOutput("risk", class_count=1)]}, "classific"),
    ):
        with pytest.raises(InferenceServerException, match=words):
            client.infer(model, given, **more)


@pytest.mark.parametrize(
    "change",
    [
        {"data": [1.5]},
        {"data": ["1"]},
        {"data": [True]},
        {"data": [2**63]},
        {"data": [9]},
        {"data": [[1], []]},
        {"shape": [2**31 - 1] * 2},
        {"shape": [1, 1]},
        {"shape": [-1]},
        {"datatype": "INT32"},
        {"name": "x"},
        {"data": None, "parameters": {"binary_data_size": 8}},
        {"parameters": {"shared_memory_region": "a"}},
    ],
    ids=str,
)
def test_a_tensor_is_never_made_to_fit(server, change):
    given = {"name": "id", "shape": [1], "datatype": "INT64", "data": [1]}
    good = server.ask("/v2/models/lookup/infer", {"inputs": [given]})
    assert good.json["outputs"][0]["data"] == [1.5]
    reply = server.ask("/v2/models/lookup/infer", {"inputs": [given | change]})
    assert (reply.status, type(reply.json["error"])) == (400, str)
