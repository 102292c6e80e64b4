"""A job from before a correction starts again if that could reach it, and otherwise resumes."""

from pathlib import Path

import numpy as np
import onnx.parser
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from job.conftest import Stop
from PIL import Image

from shoal.job.resume.corrections import REVISION

HEAD = '<ir_version: 9, opset_import: ["": 19, "ai.onnx.ml": 2]>'
PLAIN = "g(float[n,4] x) => (float[n,4] y) { y = Relu(x) }"
ENCODER = """g(string[n] x) => (int64[n] y) {
    y = ai.onnx.ml.LabelEncoder<keys_strings=["1", "2", "nan"], values_int64s=[1, 2, 3]>(x)
}"""
PIXELS = "g(uint8[n,1,8,8] x) => (uint8[n,1,8,8] y) { y = Identity(x) }"
QUOTIENT = "g(int64[n,4] x) => (int64[n,4] y) <int64 one = {1}> { q = Div(one, x) y = Mul(q, x) }"
RESIZE = """g(float[n,1,4] x) => (float[n,1,6] y) <int64[1] sizes = {6}> {
    y = Resize<axes=[2]>(x, , , sizes)
}"""


def save(graph, **weights):
    model = onnx.parser.parse_model(f"{HEAD} {graph}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, k) for k, x in weights.items())
    onnx.save(model, "model.onnx")


def lists(width):
    pq.write_table(pa.table({"x": [[1.0] * width] * 3}), "in.parquet")
    return "in.parquet"


@pytest.fixture
def after_upgrade(shoal, monkeypatch):
    """What a job says when it finds its own rows, as a shoal of another revision left them."""

    def stop(self):
        raise Stop

    def run(arguments, revision=0):
        line = f"run model.onnx {arguments} -o out.jsonl"
        with monkeypatch.context() as patch:
            patch.setattr("shoal.job.output.REVISION", revision)
            patch.setattr("shoal.job.output.FileOutput.finish", stop)
            with pytest.raises(Stop):
                shoal(line)
        return shoal(line)

    return run


def check(said, corrected):
    assert ("resuming with" in said) == (corrected is None), said
    assert corrected is None or ("starting again" in said and corrected in said), said


@pytest.mark.parametrize(
    ("graph", "corrected"),
    [(PLAIN, None), (QUOTIENT, "ONNX Runtime got wrong"), (RESIZE, "Resize")],
)
def test_operators(after_upgrade, graph, corrected):
    save(graph)
    check(after_upgrade(lists(4)), corrected)


def test_the_angles_of_a_spectrum(after_upgrade):
    save("""g (float[n, 4] x) => (float[n, 1, 3, 2] y) <int64 four = {4}> {
        spectrum = STFT(x, four, , four)  y = Atan(spectrum)
    }""")
    check(after_upgrade(lists(4), revision=1), "STFT")


@pytest.mark.parametrize(
    ("depth", "flags", "corrected"),
    [(4600, "", None), (50_000, "", "long sums"), (8, "--tolerance 1e-2", "tolerance")],
)
def test_products(after_upgrade, depth, flags, corrected):
    graph = f"g(float[n,{depth}] x) => (float[n,2] y) {{ y = MatMul(x, w) }}"
    save(graph, w=np.ones((depth, 2), np.float32))
    check(after_upgrade(f"{lists(depth)} {flags}"), corrected)


@pytest.mark.parametrize(("taps", "corrected"), [(1, None), (3, "convolutions")])
def test_convolutions(after_upgrade, taps, corrected):
    filters = np.random.default_rng(0).standard_normal((16, 16, taps, taps), np.float32)
    save("g(float[n,16,8,8] x) => (float[n,16,?,?] y) { y = Conv(x, w) }", w=filters)
    check(after_upgrade(lists(16 * 8 * 8)), corrected)


@pytest.mark.parametrize(
    ("name", "content", "corrected"),
    [
        ("in.csv", 'id,x\n"a, ""b""",1\n', None),
        ("in.csv", 'x, id\n1, "a"\n', "quotes"),
        ("in.csv", "id,x\na,\nb,1\n", "categories"),
        ("in.csv", "id,x\na,1.0\n", "categories"),
        ("in.csv", "id,x\na,3\n", None),
        ("in.jsonl", '{"id": [1.5, "1.50"], "x": "1"}\n', None),
        ("in.jsonl", '{"id": 12345678901234567.89, "x": "1"}\n', "JSON numbers"),
    ],
)
def test_text(after_upgrade, name, content, corrected):
    save(ENCODER)
    Path(name).write_text(content)
    check(after_upgrade(f"{name} --keep id"), corrected)


@pytest.mark.parametrize(
    ("content", "corrected"),
    [
        ("id;x\n1.1;1.234\n1.2;2\n", "decimal mark"),
        ("id\tx\n1,1\t1.234\n1,2\t2\n", "decimal mark"),
        ("id\tx\n1.1\t1.234\n1.2\t2\n", None),
        ("id;x\n1.1;1,234\n1.2;2,5\n", None),
    ],
)
def test_decimal_marks(after_upgrade, content, corrected):
    save("g(float[n,1] x) => (float[n,1] y) { y = Relu(x) }")
    Path("in.csv").write_text(content)
    check(after_upgrade("in.csv --keep id --rejects bad.csv"), corrected)


@pytest.mark.parametrize(("year", "corrected"), [("2020", None), ("1900", "kept times")])
def test_zoned_times(after_upgrade, year, corrected):
    save(ENCODER)
    times = pa.array(np.array([year], "datetime64[s]"), pa.timestamp("s", "Europe/Amsterdam"))
    pq.write_table(pa.table({"id": times, "x": ["1"]}), "in.parquet")
    check(after_upgrade("in.parquet --keep id"), corrected)


@pytest.mark.parametrize(("dtype", "corrected"), [(np.uint8, None), (np.uint16, "images")])
def test_images(after_upgrade, dtype, corrected):
    save(PIXELS)
    Image.fromarray(np.full((8, 8), 200, dtype)).save("a.png")
    check(after_upgrade("a.png --preprocessor none"), corrected)


@pytest.mark.parametrize(("revision", "corrected"), [(REVISION, None), (REVISION + 1, "newer")])
def test_other_revisions(after_upgrade, revision, corrected):
    save(RESIZE)
    check(after_upgrade(lists(4), revision), corrected)


@pytest.mark.parametrize(("name", "corrected"), [("part-0", "absent members"), ("0.jsonl", None)])
def test_json_parts_for_a_map(after_upgrade, name, corrected):
    save("""g(map(string,float) x) => (float[1,2] y) {
        y = ai.onnx.ml.DictVectorizer<string_vocabulary=["a", "b"]>(x)
    }""")
    Path("parts").mkdir()
    Path("parts", name).write_text('{"a": 1}\n{"b": 2}\n')
    check(after_upgrade("parts", revision=1), corrected)
