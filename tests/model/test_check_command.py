import json

import pytest
from encoders import encoder
from model.building import parse
from onnx import TensorProto

from shoal.cli import invoke


@pytest.fixture
def check(tmp_path, capsys):
    def run(model, *options):
        (tmp_path / "m.onnx").write_bytes(model and model.SerializeToString())
        return invoke(["check", str(tmp_path / "m.onnx"), *options]), *capsys.readouterr()

    return run


def faulty():
    model = parse("""(float[n, 4] x, float[5] z) => (a, b, float[1, 4] c) {
        [sum] a = Add(x, z)  b = Frob(w)  c = Neg(x) }""")
    place = [{"key": "location", "value": "w.bin"}]
    model.graph.initializer.add(
        name="w", data_type=1, data_location=TensorProto.EXTERNAL, external_data=place
    )
    return model


def test_a_sound_model_passes(check):
    assert check(encoder()) == (0, "0 faults, 0 warnings\n", "")


def test_warnings_alone_pass(check):
    model = parse("(float[1, 6, 1] x) => (y) { y = DFT(x) }")
    status, out, err = check(model)
    assert (status, err) == (0, "")
    assert out.startswith("warning: node 'y' (DFT): ONNX Runtime")


def test_all_faults_are_listed_in_one_pass(check):
    status, out, err = check(faulty())
    assert status == 1
    assert "fault: node 'sum' (Add): the sizes 4 and 5 conflict" in out
    assert (out.count("\n  remedy: "), out.splitlines()[-1]) == (4, "3 faults, 1 warning")
    assert err.startswith("error: ")
    assert "missing external data" in err


def test_json_has_the_same_findings(check):
    status, out, _ = check(faulty(), "--json")
    report = json.loads(out)
    assert (status, report["version"], len(report["warnings"])) == (1, 1, 1)
    places = [(fault["node"], fault["operator"]) for fault in report["faults"]]
    assert places == [(None, None), ("b", "Frob"), ("sum", "Add")]
    assert all(fault["cause"] and fault["remedy"] for fault in report["faults"])


def test_a_file_that_is_no_model_is_an_error_and_still_json(check):
    assert check(b"")[:2] == (1, "")
    status, out, err = check(b"", "--json")
    assert (status, "is empty" in err) == (1, True)
    assert "is empty" in json.loads(out)["faults"][0]["cause"]


def test_names_from_the_model_stay_text(check):
    model = faulty()
    model.graph.node[1].op_type = "\x1b[2J\nfault: forged"
    _, out, _ = check(model)
    assert "\x1b" not in out
    assert "\nfault: forged" not in out
