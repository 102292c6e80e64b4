import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import __version__, constants, utils
from mock_hub import COMMIT, point_at, serving

from shoal.base.notes import warn_once
from shoal.errors import ModelError
from shoal.model.reading.hub import fetch_relative, find_beside, find_relative, locate, onnx_files
from shoal.tasks.text.recipe.transformers import TransformersFiles

MODEL = "hf://acme/tiny/onnx/model.onnx"
FILES = {
    "onnx/model.onnx": b"graph",
    "onnx/model.onnx_data": b"weights",
    "tokenizer.json": b"root tokenizer",
    "tokenizer_config.json": b'{"model_max_length": 8192}',
    "french/model.onnx": b"french graph",
    "french/tokenizer.json": b"french tokenizer",
}


def set_offline(monkeypatch, is_offline):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
    # Before 1.0 a session keeps the mode that it was made in.
    if hasattr(utils, "reset_sessions"):
        utils.reset_sessions()


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """Serves FILES as the repository acme/tiny, to an empty cache."""
    set_offline(monkeypatch, False)
    monkeypatch.setattr(
        "huggingface_hub.utils._http.time",
        SimpleNamespace(**vars(time) | {"sleep": lambda _: None}),
    )
    warn_once.cache_clear()
    with serving({"acme/tiny": FILES}, monkeypatch, tmp_path / "hub") as hub:
        yield hub
    set_offline(monkeypatch, False)


@pytest.fixture
def requests(hub):
    return hub.requests


def test_a_local_model_keeps_its_symbolic_link(tmp_path):
    (tmp_path / "blob").write_bytes(b"graph")
    (tmp_path / "model.onnx").symlink_to("blob")
    assert locate(tmp_path / "model.onnx") == tmp_path / "model.onnx"


@pytest.fixture(params=["folder", "repository"])
def holding(request, tmp_path, hub):
    """Gives a model that consists of these files, each of which holds its own path."""

    def make(*paths):
        files = {path: path.encode() for path in paths}
        if request.param == "repository":
            hub.repositories["acme/tiny"] = files
            return "hf://acme/tiny"
        for path, content in files.items():
            (file := tmp_path / "tiny" / path).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
        return str(tmp_path / "tiny")

    return make


@pytest.mark.parametrize(
    "files",
    [
        ["model.onnx", "onnx/model.onnx"],
        ["onnx/model.onnx", "onnx/model_O4.onnx", "other.onnx"],
        ["net.onnx", "net_int8.onnx", "net.fp16.onnx"],
        ["export/net.onnx"],
    ],
)
def test_a_folder_stands_for_its_plain_file(holding, files, requests):
    model = holding(*files, "config.json")
    assert locate(model).read_text() == files[0]
    assert find_beside(model, "config.json").read_text() == "config.json"
    requests.clear()
    assert locate(f"{model}/").read_text() == files[0]
    assert requests == []


def test_a_subfolder_stands_for_its_plain_file(holding):
    model = holding("model.onnx", "onnx/model.onnx", "config.json")
    assert locate(f"{model}/onnx").read_text() == "onnx/model.onnx"
    assert find_beside(f"{model}/onnx", "config.json")


def test_several_graphs_are_listed_and_still_have_neighbours(holding):
    graphs = ["onnx/decoder.onnx", "onnx/encoder.onnx"]
    model = holding(*graphs, "config.json")
    with pytest.raises(ModelError, match=r"(?s)decoder\.onnx, onnx/encoder\.onnx.*tiny/onnx/dec"):
        locate(model)
    assert onnx_files(model) == graphs
    assert find_beside(model, "config.json").read_text() == "config.json"


def test_a_model_without_a_graph_gets_the_command_that_exports_it(holding):
    with pytest.raises(ModelError, match=r"optimum-cli export onnx --model \S*tiny "):
        locate(holding("model.safetensors"))


def test_a_file_that_another_names_is_found_from_that_one(holding):
    model = holding("onnx/model.onnx", "modules.json", "pool/config.json")
    modules = find_beside(model, "modules.json")
    assert find_relative(model, modules, "pool/config.json").read_text() == "pool/config.json"
    assert find_relative(model, modules, "dense/config.json") is None
    with pytest.raises(ModelError, match="outside its folder"):
        find_relative(model, modules, "../config.json")


def test_a_folder_takes_no_files_from_above(tmp_path):
    (tmp_path / "tiny").mkdir()
    (tmp_path / "tiny" / "model.onnx").touch()
    (tmp_path / "config.json").touch()
    assert find_beside(tmp_path / "tiny", "config.json") is None


def test_a_named_folders_own_files_go_before_its_exports_copies(tmp_path, monkeypatch):
    files = {"onnx/model.onnx": b"", "onnx/config.json": b"stale", "config.json": b"own"}
    (tmp_path / "onnx").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    assert find_beside(tmp_path, "config.json").read_bytes() == b"own"
    assert find_beside(tmp_path / "onnx", "config.json").read_bytes() == b"stale"
    with serving({"acme/both": files}, monkeypatch, tmp_path / ".hub"):
        assert find_beside("hf://acme/both", "config.json").read_bytes() == b"own"


def test_a_missing_file_is_not_a_model(tmp_path):
    with pytest.raises(ModelError, match="does not exist"):
        locate(tmp_path / "other.onnx")


def test_local_neighbours_are_found_nearest_first(tmp_path, monkeypatch):
    (tmp_path / "onnx").mkdir()
    monkeypatch.chdir(tmp_path / "onnx")
    assert find_beside("model.onnx", "vocab.txt") is None
    for folder in (tmp_path, tmp_path / "onnx"):
        (folder / "vocab.txt").touch()
        assert find_beside("model.onnx", "vocab.txt") == folder / "vocab.txt"


def test_what_was_fetched_or_found_absent_is_not_asked_for_again(requests):
    def everything():
        return (
            locate(MODEL).read_bytes(),
            fetch_relative(MODEL, "model.onnx_data").read_bytes(),
            find_beside(MODEL, "tokenizer.json").read_bytes(),
            find_beside(MODEL, "config.json"),
        )

    assert everything() == (b"graph", b"weights", b"root tokenizer", None)
    requests.clear()
    assert everything() == (b"graph", b"weights", b"root tokenizer", None)
    assert requests == []
    assert fetch_relative(MODEL, "model.onnx_data").parent == locate(Path(MODEL)).parent


def test_external_data_is_fetched_for_a_model_that_was_located_before():
    assert fetch_relative(locate(MODEL), "model.onnx_data").read_bytes() == b"weights"


def test_a_cached_model_needs_no_hub_library():
    path = locate(MODEL)
    script = (
        f"import sys; from shoal.model.reading.hub import locate; print(locate({MODEL!r}));"
        "assert 'huggingface_hub' not in sys.modules"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert result.stdout.decode().strip() == str(path)


def test_a_mirror_that_gives_no_error_codes_is_understood(hub, requests):
    hub.names_errors = False
    assert find_beside(MODEL, "tokenizer.json").read_bytes() == b"root tokenizer"
    assert find_beside(MODEL, "config.json") is None
    requests.clear()
    assert find_beside(MODEL, "config.json") is None
    assert requests == []


def test_what_a_mirror_lacks_is_asked_of_another_server(hub, monkeypatch, tmp_path):
    hub.names_errors = False
    assert find_beside(MODEL, "config.json") is None
    with serving({"acme/tiny": FILES | {"config.json": b"{}"}}, monkeypatch, tmp_path / "hub"):
        assert find_beside(MODEL, "config.json").read_bytes() == b"{}"


@pytest.mark.parametrize("file", ["onnx/model.onnx", "net.onnx"])
def test_an_export_that_is_published_later_is_found(hub, monkeypatch, file):
    hub.repositories["acme/tiny"] = {"config.json": b"{}"}
    with pytest.raises(ModelError, match="has no ONNX file"):
        locate("hf://acme/tiny")
    hub.repositories["acme/tiny"][file] = b"graph"
    monkeypatch.setattr("mock_hub.COMMIT", "1" * 40)
    assert locate("hf://acme/tiny").read_bytes() == b"graph"


def test_a_subfolder_keeps_its_own_tokenizer_when_the_root_one_is_cached():
    find_beside(MODEL, "tokenizer.json")
    found = find_beside("hf://acme/tiny/french/model.onnx", "tokenizer.json")
    assert found.read_bytes() == b"french tokenizer"


def test_neighbours_come_from_the_commit_of_the_model(requests):
    model = "hf://acme/tiny@v1/onnx/model.onnx"
    locate(model)
    assert "/v1/" in requests[0]
    fetch_relative(model, "model.onnx_data")
    assert f"/{COMMIT}/" in requests[-1]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("acme/tiny", "as hf://acme/tiny"),
        ("https://huggingface.co/acme/tiny", "as hf://acme/tiny"),
        ("hf://acme", "does not name a model"),
        ("hf://acme/tiny/../other/model.onnx", "does not name a model"),
        ("hf://acme/tinny", "does not exist on the Hub"),
        ("hf://acme/tiny/model.onnx", "has no file 'model.onnx'"),
        ("hf://acme/tinny/model.onnx", "does not exist on the Hub"),
        ("hf://acme/tiny@v9/onnx/model.onnx", "has no revision 'v9'"),
    ],
)
def test_a_wrong_address_is_explained(model, message):
    with pytest.raises(ModelError, match=message) as caught:
        locate(model)
    assert caught.value.hint


@pytest.mark.parametrize("relative", ["../tokenizer.json", "/weights", ""])
def test_external_data_stays_in_the_folder_of_the_model(relative):
    with pytest.raises(ModelError, match="outside its folder"):
        fetch_relative(MODEL, relative)


def test_offline_mode_is_named(monkeypatch, requests):
    set_offline(monkeypatch, True)
    with pytest.raises(ModelError, match="offline mode"):
        locate(MODEL)
    assert requests == []


def test_a_dead_server_is_an_error(monkeypatch):
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        point_at(monkeypatch, dead.getsockname()[1])
        with pytest.raises(ModelError, match="cannot download"):
            locate(MODEL)


def test_an_address_may_say_that_it_is_a_models():
    assert locate("hf://models/acme/tiny@v1/onnx/model.onnx").read_bytes() == b"graph"
    assert locate("hf://models/acme/tiny/onnx/model.onnx") == locate(MODEL)


def limit():
    return TransformersFiles(MODEL, {}).limit()[0]


@pytest.mark.parametrize("method", ["HEAD", "GET"])
@pytest.mark.parametrize("status", [401, 403, 429, 500, 503])
def test_only_a_404_means_that_a_file_is_absent(hub, method, status):
    hub.failures[method, "tokenizer_config.json"] = [status] * 100
    with pytest.raises(ModelError, match=r"tokenizer_config\.json"):
        limit()
    hub.failures.clear()
    assert limit() == 8192


@pytest.mark.skipif(__version__.startswith("0.36."), reason="it gives up at a 429")
@pytest.mark.parametrize("method", ["HEAD", "GET"])
def test_a_passing_failure_is_tried_again(hub, method):
    hub.failures[method, "tokenizer_config.json"] = [429, 429]
    assert limit() == 8192


def test_offline_a_downloaded_model_does_without_optional_files(monkeypatch, requests, caplog):
    locate(MODEL)
    find_beside(MODEL, "tokenizer.json")
    requests.clear()
    set_offline(monkeypatch, True)
    assert find_beside("hf://acme/tiny/french/model.onnx", "tokenizer.json").exists()
    assert not caplog.messages
    assert find_beside(MODEL, "config.json") is None
    assert "going without config.json" in caplog.messages[0]
    assert requests == []
