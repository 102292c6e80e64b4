"""Sessions that are pickled, as `multiprocessing` does, and sessions that ask for CUDA."""

import multiprocessing
import pickle
from operator import methodcaller

import numpy as np
import onnx
import onnxruntime
import pytest
from encoders import assert_close, encoder, on_ort, tokens

import shoal
from shoal.errors import UnsupportedError
from shoal.runtime.engine import Engine

FEED = tokens(2, 7)
CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_pool_may_be_handed_sessions_before_and_after_they_have_run(model, path, method):
    sessions = [shoal.InferenceSession(x, threads=2) for x in (path, model.SerializeToString())]
    with multiprocessing.get_context(method).Pool(1) as pool:
        for _ in range(2):
            results = pool.map_async(methodcaller("run", None, FEED), sessions).get(120)
            for session, [states] in zip(sessions, results, strict=True):
                np.testing.assert_array_equal(states, session.run(None, FEED)[0])


def test_a_path_travels_in_place_of_the_weights_and_loads_once(model, path, monkeypatch):
    monkeypatch.chdir(path.parent)
    options = onnxruntime.SessionOptions()
    pickled = pickle.dumps(shoal.InferenceSession(path.name, options, threads=1))
    monkeypatch.chdir("/")
    first, second = pickle.loads(pickled), pickle.loads(pickle.dumps(pickle.loads(pickled)))
    assert len(pickled) < 2000 and first._engine is second._engine and first._engine.threads == 1
    assert_close(second.run(None, FEED)[0], on_ort(model, FEED)[0])


def test_a_deleted_file_travels_whole_and_a_changed_one_is_an_error_at_first_use(model, path):
    session = shoal.InferenceSession(path)
    by_path = pickle.dumps(session)
    path.unlink()
    onnx.save(encoder(seed=1), path)
    assert_close(pickle.loads(pickle.dumps(session)).run(None, FEED)[0], on_ort(model, FEED)[0])
    shoal.runtime.pickling._taken_over.clear()
    stale = pickle.loads(by_path)
    with pytest.raises(shoal.ShoalError, match="has changed since"):
        stale.run(None, FEED)


def test_attributes_that_the_user_added_travel_too(model):
    session = shoal.InferenceSession(model)
    session.labels = ["no", "yes"]
    assert pickle.loads(pickle.dumps(session)).labels == ["no", "yes"]


def test_options_that_replace_weights_cannot_travel(model):
    weight, options = model.graph.initializer[-1], onnxruntime.SessionOptions()
    value = onnxruntime.OrtValue.ortvalue_from_numpy(onnx.numpy_helper.to_array(weight) + 1)
    options.add_initializer(weight.name, value)
    with pytest.raises(shoal.ShoalError, match="cannot be pickled"):
        pickle.dumps(shoal.InferenceSession(model, options))


@pytest.fixture
def one_gpu(monkeypatch):
    """As if only cuda:1 could be used."""

    def engine(model, device, **keywords):
        if device not in ("cpu", "cuda:1"):
            raise UnsupportedError(f"there is no {device}")
        return Engine(model, **keywords)

    monkeypatch.setattr("shoal.runtime.pickling.load_engine", engine)
    monkeypatch.setattr("shoal.session.inference.check_device", lambda _: None)


@pytest.mark.parametrize(
    "arguments", [([(CUDA, {"device_id": 1})],), ([CUDA, CPU], [{"device_id": "1"}, {}])], ids=str
)
def test_the_cuda_provider_means_its_device(model, one_gpu, arguments):
    session = shoal.InferenceSession(model, None, *arguments)
    assert session.get_provider_options() == {CUDA: {"device_id": "1"}, CPU: {}}
    session.set_providers([CPU])
    assert session.get_providers() == [CPU]


def test_only_a_list_with_the_cpu_falls_back_to_it(model, one_gpu):
    with pytest.warns(UserWarning, match="there is no cuda:0"):
        assert shoal.InferenceSession(model, None, [CUDA, CPU]).get_providers() == [CPU]
    with pytest.raises(UnsupportedError, match="there is no cuda:0"):
        shoal.InferenceSession(model, None, [CUDA])
    assert shoal.InferenceSession(model, None, [CUDA], device="cpu").get_providers() == [CPU]
