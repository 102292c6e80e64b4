"""Programs that make ONNX Runtime's sessions themselves."""

import os
import pickle

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import InferenceSession as ImportedEarlier
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument, InvalidProtobuf, NoSuchFile
from plan.support import Case
from session.models import WEIGHTS, X, assert_on_kernels, assert_right, dense, echo

import shoal
from shoal.runtime.loading import seed

pytestmark = pytest.mark.filterwarnings("error:shoal")


class Doubling(ImportedEarlier):
    def __init__(self, path):
        self.path = path
        super().__init__(path, providers=["CPUExecutionProvider"], unknown="ignored")

    def run(self, outputs, feed):
        return [2 * y for y in super().run(outputs, feed)]


class Reopening(Doubling):
    def run(self, outputs, feed):
        return [2 * y for y in ImportedEarlier.run(self, outputs, feed)]

    def __reduce__(self):
        return self.__class__, (self.path,)


def test_sessions_are_shoals_only_while_it_is_patched(path):
    before = ImportedEarlier(path)
    shoal.patch()
    shoal.patch()
    during = [ImportedEarlier(path), onnxruntime.InferenceSession(dense().SerializeToString())]
    shoal.unpatch()
    shoal.unpatch()
    assert type(before) is type(ImportedEarlier(path)) is ImportedEarlier
    for session in during:
        assert isinstance(session, shoal.InferenceSession) and isinstance(session, ImportedEarlier)
        binding = onnxruntime.IOBinding(session)
        binding.bind_cpu_input("x", X)
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        assert_right(binding.copy_outputs_to_cpu()[0])
        assert isinstance(session.io_binding(), onnxruntime.IOBinding)
        assert_on_kernels(session, 1)


@pytest.mark.parametrize("kind", [Doubling, Reopening])
def test_a_subclass_keeps_its_methods_and_gains_the_kernels(patched, path, kind):
    for session in (kind(path), pickle.loads(pickle.dumps(kind(path)))):
        assert isinstance(session, kind) and session.path == path
        assert_right(session.run(["y"], {"x": X})[0] / 2)
        assert_on_kernels(session, 1)


def test_shoals_class_can_be_assigned_to_orts_name(monkeypatch, path, tmp_path):
    monkeypatch.setattr(onnxruntime, "InferenceSession", shoal.InferenceSession)
    session = onnxruntime.InferenceSession(path, cache_dir=tmp_path / "empty")
    assert_right(session.run(None, {"x": X})[0])
    assert_right(session._sess.run(["y"], {"x": X}, None)[0])
    with pytest.raises(InvalidArgument):
        session.run(None, {"x": X[0]})
    with pytest.raises(NoSuchFile):
        onnxruntime.InferenceSession(tmp_path / "absent.onnx")


@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.parametrize(
    "providers", [None, onnxruntime.get_available_providers(), ["CUDAExecutionProvider"]], ids=str
)
def test_a_session_has_all_that_orts_has(path, providers, request):
    theirs = ImportedEarlier(path, None, providers)
    request.getfixturevalue("patched")
    ours = ImportedEarlier(path, None, providers)
    for method in ("get_providers", "get_provider_options", "end_profiling", "disable_fallback"):
        assert getattr(ours, method)() == getattr(theirs, method)()
    assert (ours._model_path, ours._providers) == (theirs._model_path, theirs._providers)
    ours.get_inputs()[0].shape[0] = 1
    assert ours._inputs_meta[0].shape == theirs._inputs_meta[0].shape
    ours.set_providers(["CPUExecutionProvider"])
    ours.run(None, {"x": X})
    assert_on_kernels(ours, 1)
    assert [name for name in dir(theirs) if not hasattr(ours, name)] == []
    assert len(ours.get_input_memory_infos()) == 1


def test_overrides_of_free_dimensions_show_in_the_signature(patched, path):
    options = onnxruntime.SessionOptions()
    options.add_free_dimension_override_by_name("n", 2)
    session = ImportedEarlier(path, options)
    assert (session.get_inputs()[0].shape, session.get_outputs()[0].shape) == ([2, 4], [2, 3])
    assert_right(session.run(None, {"x": X})[0])
    assert_on_kernels(session, 1)


@pytest.mark.parametrize(
    ("outputs", "feed"),
    [(None, {}), (None, {"x": X[0]}), (None, {"x": X.astype("f8")}), (["z"], {"x": X}), ("y", X)],
)
def test_an_error_is_of_the_class_that_ort_raises(path, outputs, feed, request):
    with pytest.raises(Exception) as theirs:
        ImportedEarlier(path).run(outputs, feed)
    request.getfixturevalue("patched")
    session = ImportedEarlier(path)
    os.remove(path)
    with pytest.raises(theirs.type) as ours:
        session.run(outputs, feed)
    sent = pickle.loads(pickle.dumps(ours.value))
    assert isinstance(sent, theirs.type) and isinstance(sent, shoal.ShoalError)
    assert str(theirs.value) in sent.message


def test_a_model_that_nobody_loads_is_orts_error(patched):
    with pytest.raises(NoSuchFile):
        ImportedEarlier("hf://owner/repository/model.onnx")
    with pytest.raises(InvalidProtobuf):
        ImportedEarlier(b"no model")


def test_a_feed_that_only_ort_takes_still_runs(patched):
    session = ImportedEarlier(echo())
    with pytest.warns(UserWarning, match="leaves a call to ONNX Runtime: input 'x' holds None"):
        assert session.run(None, {"x": np.array([None])})[0].tolist() == ["None"]


def test_a_fault_in_shoal_leaves_the_model_to_ort(patched, path, monkeypatch):
    monkeypatch.setattr("shoal.runtime.pickling.load_engine", lambda *_, **__: 1 / 0)
    with pytest.warns(UserWarning, match=r"leaves .*dense\.onnx to ONNX Runtime.*ZeroDivision"):
        session = Doubling(path)
    assert type(session) is Doubling
    assert_right(session.run(["y"], {"x": X})[0] / 2)


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_another_provider_keeps_its_session(patched, path, monkeypatch):
    other = "CoreMLExecutionProvider"
    available = [other, "CPUExecutionProvider"]
    monkeypatch.setattr("shoal.session.patching.get_available_providers", lambda: available)
    moved = ImportedEarlier(path)
    with pytest.warns(UserWarning, match=f"the program asks for {other}"):
        moved.set_providers(available)
        sessions = [moved, ImportedEarlier(path, providers=available)]
    for session in sessions:
        assert type(session) is ImportedEarlier
        assert_right(session.run(None, {"x": X})[0])


def test_what_only_ort_can_load_runs_there_aloud(patched, path, tmp_path):
    saving, supplying = onnxruntime.SessionOptions(), onnxruntime.SessionOptions()
    saving.optimized_model_filepath, saving.log_severity_level = str(tmp_path / "dense.ort"), 3
    ImportedEarlier(path, saving)
    onnx.save(dense(), path, save_as_external_data=True, location="w", size_threshold=0)
    (tmp_path / "w").unlink()
    weights = onnxruntime.OrtValue.ortvalue_from_numpy(WEIGHTS)
    supplying.add_external_initializers(["w"], [weights])
    for model, options, why in ((tmp_path / "dense.ort", None, "format"), (path, supplying, "opt")):
        with pytest.warns(UserWarning, match=f"to ONNX Runtime: .*{why}"):
            session = ImportedEarlier(model, options)
        assert_right(session.run(None, {"x": X})[0])


def test_set_seed_gives_the_numbers_of_onnx_runtime(patched, monkeypatch):
    monkeypatch.setattr(seed, "_is_set", False)
    c = Case()
    x = c.MatMul(c.given("n", 8), c.normal(8, 8))
    model, feed = c.giving(c.Add(x, c.RandomNormalLike(x))).SerializeToString(), c.feed(n=2)

    def draws(library, number):
        library.set_seed(number)
        session = library.InferenceSession(model)
        return np.array([session.run(None, feed) for _ in range(2)])

    assert shoal.InferenceSession(model)._engine.plan.regions
    while_patched = draws(onnxruntime, 7)
    assert shoal.InferenceSession(dense().SerializeToString())._engine.plan.regions
    shoal.unpatch()
    np.testing.assert_array_equal(while_patched, draws(onnxruntime, 7))
    np.testing.assert_array_equal(while_patched, draws(shoal, 7))
    assert not np.array_equal(while_patched, draws(shoal, 8))
