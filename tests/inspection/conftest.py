import json

import onnx
import pytest

from shoal.cli import invoke


@pytest.fixture
def inspect(tmp_path, monkeypatch, capsys):
    """Runs the command on a model, saved as m.onnx, or on a path. Returns stdout, or its JSON."""
    monkeypatch.chdir(tmp_path)

    def run(model, *flags, status=0):
        if isinstance(model, onnx.ModelProto):
            onnx.save(model, "m.onnx")
            model = "m.onnx"
        found = invoke(["inspect", model, "--threads", "1", *flags])
        out, run.stderr = capsys.readouterr()
        assert found == status, run.stderr
        return json.loads(out) if "--json" in flags else out

    return run
