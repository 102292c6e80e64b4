import gzip
import io
import os
import pickle
import random
import zipfile

import numpy as np
import onnx
import pytest
from encoders import Builder, encoder
from model.building import findings, only_fault, parse
from model.mutations import damaged_bytes, damaged_fields
from onnx import TensorProto, helper

from shoal import ShoalError
from shoal.model.reading import limits, proto
from shoal.model.reading.source import ModelSource, hashing_once

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"


def load(model):
    return proto.load(ModelSource(model))


def zipped(name):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(name, b"0" * 99)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty.*an empty file"),
        (LFS, "a Git LFS pointer"),
        (b"\xef\xbb\xbf\n<!-- cached -->\n<!DOCTYPE HTML><p>", "an HTML page"),
        (zipped("archive/data.pkl"), "is a PyTorch checkpoint"),
        (pickle.dumps(0x1950A86A20F9469CFC6C, 2), "is a PyTorch checkpoint"),
        (pickle.dumps({}), "a Python pickle"),
        (zipped("config.json"), "a zip archive"),
        (b'\x08\0\0\0\0\0\0\0{"a":{}}', "safetensors"),
        (b"GGUF\3\0\0\0", "GGUF"),
        (gzip.compress(b"model", mtime=0), "compressed"),
        (b'{"architectures": []}', "JSON"),
        (b"\x14\0\0\0ORTM", "ONNX Runtime's own format"),
        (b"id,text\n1,a\n", "is not an ONNX model"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_foreign_file_is_named(content, words):
    with pytest.raises(ShoalError, match=f"(?s){words}") as caught:
        load(content)
    assert caught.value.hint
    assert only_fault(content).cause == caught.value.message


def test_a_file_cut_anywhere_is_named_as_truncated():
    content = parse("(float[n] x) => (y) { y = Relu(x) }", '"" : 18').SerializeToString()
    for length in range(1, len(content)):
        with pytest.raises(ShoalError, match="a truncated file"):
            load(content[:length])


def test_a_name_that_is_not_utf8_is_escaped_throughout():
    content = parse("(float[2] x) => (y) { QQ = Relu(x) y = Neg(QQ) }").SerializeToString()
    first, second = load(content.replace(b"QQ", b"\xb5\xc4")).graph.node
    assert first.output[0] == second.input[0] == r"\xb5\xc4"


def with_weight(**fields):
    model = parse("(float[n, 4] x) => (y) { y = Add(x, w) }")
    model.graph.initializer.add(**{"name": "w", "data_type": TensorProto.FLOAT} | fields)
    return model


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"dims": [4], "raw_data": bytes(15)}, r"15 bytes, but its shape \[4\] needs 16"),
        ({"dims": [4], "float_data": [1]}, "1 values, but"),
        ({"dims": [-4]}, "impossible shape"),
        ({"dims": [4], "data_type": 99}, "element type 99"),
    ],
)
def test_a_damaged_tensor_is_named(fields, words):
    with pytest.raises(ShoalError, match=f"'w'.*{words}"):
        load(with_weight(**fields))


def save_external(path, dims=(4,), **entries):
    entries = [
        {"key": key, "value": str(x)} for key, x in ({"location": "w.bin"} | entries).items()
    ]
    model = with_weight(dims=dims, data_location=TensorProto.EXTERNAL, external_data=entries)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


def weight_of(path):
    return proto.self_contained(ModelSource(path)).graph.initializer[0].raw_data


def test_external_data_without_a_length_has_the_size_of_its_tensor(tmp_path):
    (tmp_path / "w.bin").write_bytes(bytes(range(40)))
    assert weight_of(save_external(tmp_path / "m.onnx", offset=8)) == bytes(range(8, 24))


@pytest.mark.parametrize(
    ("content", "entries", "words"),
    [
        (bytes(16), {"location": "other"}, "missing external data"),
        (bytes(16), {"location": "nul\0"}, "missing external data"),
        (bytes(16), {"location": "../inner/w.bin"}, "outside its folder"),
        (bytes(16), {"location": ""}, "without a location"),
        (bytes(16), {"offset": -1}, "the offset '-1'"),
        (bytes(16), {"offset": 4}, "a truncated file: it has 16 bytes.*ends at 20"),
        (bytes(32), {"length": 32}, "32 bytes of external data.*needs 16"),
        (b"", {}, "an empty file"),
        (LFS, {}, "a Git LFS pointer"),
    ],
)
def test_bad_external_data_is_refused(tmp_path, content, entries, words):
    path = save_external(tmp_path / "inner/m.onnx", **entries)
    (path.parent / "w.bin").write_bytes(content)
    with pytest.raises(ShoalError, match=words):
        load(path)


@pytest.mark.parametrize("way", ["absolute path", "linked file", "linked folder", "linked blobs"])
def test_external_data_cannot_leave_the_folder(tmp_path, monkeypatch, way):
    outside, folder = tmp_path / "outside", tmp_path / "models--a--b/snapshots/1"
    outside.mkdir()
    folder.mkdir(parents=True)
    (outside / "w.bin").write_bytes(bytes(16))
    (folder / "linked file").symlink_to(outside / "w.bin")
    (folder / "sub").symlink_to(outside)
    (folder / "../../blobs").symlink_to(outside)
    (folder / "linked blobs").symlink_to("../../blobs/w.bin")
    ways = {"absolute path": outside / "w.bin", "linked folder": "sub/w.bin"}
    save_external(folder / "m.onnx", location=ways.get(way, way))
    monkeypatch.chdir(folder)
    with pytest.raises(ShoalError, match="outside its folder"):
        load("m.onnx")


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_hugging_face_cache_loads_wherever_it_is(tmp_path, is_shared):
    repository = tmp_path / "models--acme--tiny"
    save_external(repository / "blobs/aa")
    weights = tmp_path / "blobs/0f/0f12" if is_shared else repository / "blobs/bb"
    weights.parent.mkdir(parents=True, exist_ok=True)
    weights.write_bytes(b"sixteen bytes!!!")
    if is_shared:
        (repository / "blobs/bb").symlink_to("../../blobs/0f/0f12")
    (folder := repository / "snapshots/c0ffee/onnx").mkdir(parents=True)
    (folder / "m.onnx").symlink_to("../../../blobs/aa")
    (folder / "w.bin").symlink_to("../../../blobs/bb")
    assert weight_of(folder / "m.onnx") == b"sixteen bytes!!!"


def test_large_weights_are_checked_without_being_read(tmp_path):
    path = save_external(tmp_path / "m.onnx", dims=(2**33, 1, 4))
    (tmp_path / "w.bin").touch()
    os.truncate(tmp_path / "w.bin", 2**37)
    assert findings(path) == []


def test_shapes_that_were_moved_out_of_the_file_are_checked(tmp_path):
    b = Builder()
    model = b.model(y=b.Reshape(b.input("x", [2, 3]), [4, 2]))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    assert "sizes 6 and 8" in only_fault(tmp_path / "m.onnx").cause


@pytest.mark.parametrize(("head", "words"), [(b"\x08\x08", "limit of 2 GiB"), (b"GGUF", "GGUF")])
def test_a_file_past_the_limit_is_refused_unread(tmp_path, head, words):
    (tmp_path / "m.onnx").write_bytes(head)
    os.truncate(tmp_path / "m.onnx", 2**37)
    with pytest.raises(ShoalError, match=words):
        ModelSource(tmp_path / "m.onnx")


def nested_ifs(depth):
    model = parse("(bool c) => (y) { }")
    graph = model.graph
    for level in range(depth):
        node = graph.node.add(op_type="If", input=["c"], output=[graph.output[0].name])
        for name in ("else_branch", "then_branch"):
            graph = node.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
            graph.output.add(name=f"{name}{level}")
            if name == "else_branch" or level == depth - 1:
                graph.node.add(op_type="Not", input=["c"], output=[f"{name}{level}"])
    return model


def nested_calls(depth, calls=1):
    model = parse("(float[2] x) => (y) { y = f.F0(x) }", '"" : 18, "f" : 1')
    for level in range(depth):
        callee = (
            {"op_type": f"F{level + 1}", "domain": "f"} if level < depth - 1 else {"op_type": "Neg"}
        )
        nodes = [
            onnx.NodeProto(input=[f"v{i}"], output=[f"v{i + 1}"], **callee) for i in range(calls)
        ]
        model.functions.append(
            helper.make_function("f", f"F{level}", ["v0"], [f"v{calls}"], nodes, model.opset_import)
        )
    return model


def nested_type(depth):
    model = parse("(float[2] x) => (x) { }")
    kind = model.graph.input[0].type
    for _ in range(depth - 1):
        kind = kind.sequence_type.elem_type
    kind.tensor_type.elem_type = TensorProto.FLOAT
    return model


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (nested_ifs, limits.SUBGRAPH_DEPTH),
        (nested_calls, limits.CALL_DEPTH),
        (nested_type, limits.TYPE_DEPTH),
    ],
)
def test_nesting_works_up_to_its_limit(make, limit):
    assert findings(make(limit)) == []
    for depth in (limit + 1, 10 * limit):
        with pytest.raises(ShoalError, match="too deeply; shoal's limit is"):
            load(make(depth))


def test_sizes_past_a_limit_are_refused():
    sparse = with_weight(dims=[4], float_data=range(4))
    sparse.graph.sparse_initializer.add(dims=[2**30], values={"data_type": TensorProto.FLOAT})
    for model in (
        nested_calls(40, 2),
        with_weight(dims=[2**62] * 2),
        with_weight(dims=[1] * 65),
        sparse,
    ):
        with pytest.raises(ShoalError, match="shoal's limit is"):
            load(model)


def test_recursive_functions_are_refused():
    model = nested_calls(3)
    model.functions[2].node[0].MergeFrom(onnx.NodeProto(op_type="F1", domain="f"))
    assert "'F1' and 'F2' call each other" in only_fault(model).cause
    with pytest.raises(ShoalError, match="recursive"):
        load(model)


def seeds(folder):
    b = Builder()
    image = b.Conv(b.input("x", ["n", 2, "h", 8]), b.normal(2, 2, 3, 3), pads=[1] * 4)
    image = b.Resize(b.MaxPool(image, kernel_shape=[2, 2]), "", np.float32([1, 1, 2, 2]))
    loop = """(float[n, 2] x, int64 m) => (y, p) {
        y, all = Loop(m, "", x) <body = b (int64 i, bool c, v) => (d, w, s) {
            d = Identity(c)  w = Concat<axis = 0>(v, x)  s = Gather(x, i) }>
        l, scores = ai.onnx.ml.LinearClassifier<
            coefficients = [1.0, 2.0], intercepts = [0.5], classlabels_ints = [3, 4]>(y)
        p = ai.onnx.ml.ZipMap<classlabels_int64s = [3, 4]>(scores) }"""
    (folder / "w.bin").write_bytes(bytes(32))
    external = save_external(folder / "seed.onnx", offset=8, length=16).read_bytes()
    return [
        *(encoder(width=4, layers=1), b.model(y=image), parse(loop)),
        *(nested_ifs(2), nested_calls(3, 2), onnx.ModelProto.FromString(external)),
    ]


def test_a_mutated_file_gives_a_result_or_a_shoal_error(tmp_path):
    outcomes, path = set(), tmp_path / "m.onnx"
    for number, model in enumerate(seeds(tmp_path) * 150):
        chance = random.Random(number)
        content = model.SerializeToString()
        by_field = chance.random() < 0.6
        path.write_bytes(
            damaged_fields(model, chance) if by_field else damaged_bytes(content, chance)
        )
        is_sound = all(fault.is_warning for fault in findings(path))
        try:
            proto.self_contained(ModelSource(path))
            outcomes.add(("loads", is_sound))
        except ShoalError:
            outcomes.add(("refused", is_sound))
    assert outcomes == {("loads", True), ("loads", False), ("refused", False)}


def test_a_file_is_hashed_again_though_its_times_stay(tmp_path, monkeypatch):
    """As they do when it is changed through a memory map."""
    monkeypatch.setattr("shoal.model.reading.source._version", lambda status: ())
    (path := tmp_path / "m.onnx").write_bytes(b"one")
    with hashing_once():
        first = ModelSource(path).digest
        path.write_bytes(b"two")
        assert ModelSource(path).digest == first
    assert ModelSource(path).digest == ModelSource(b"two").digest
