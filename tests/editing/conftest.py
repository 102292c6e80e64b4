import onnx
import pytest

from shoal.cli import invoke


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def shoal(folder, capsys):
    """Runs `shoal edit`, checks its exit status, and returns its stderr."""

    def run(*arguments, status=0):
        found = invoke(["edit", *map(str, arguments)])
        out, err = capsys.readouterr()
        assert (found, out) == (status, ""), err
        assert ("error: " in err and "\nhint: " in err) == bool(status)
        assert not list(folder.rglob("*.partial"))
        return err

    return run


@pytest.fixture
def edited(shoal, folder):
    """Edits a model, and returns the result. What the command said is kept as `edited.said`."""

    def run(model, *flags):
        onnx.save(model, "in.onnx")
        run.said = shoal("in.onnx", "-o", "out.onnx", *flags)
        assert "changed: " in run.said
        assert "verified: " in run.said
        return onnx.load("out.onnx")

    return run


@pytest.fixture
def refused(shoal, folder):
    """Fails to edit a model, and returns what the command said."""

    def run(model, *flags, status=1):
        onnx.save(model, "in.onnx")
        said = shoal("in.onnx", "-o", "never.onnx", *flags, status=status)
        assert not (folder / "never.onnx").exists()
        return said

    return run
