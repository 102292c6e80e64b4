import pytest
from cli.tiny import write_encoder, write_tokenizer

from shoal.cli import invoke


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working directory, holding model.onnx, its tokenizer and a small in.csv."""
    monkeypatch.chdir(tmp_path)
    write_encoder(tmp_path / "model.onnx")
    write_tokenizer(tmp_path / "tokenizer.json")
    (tmp_path / "in.csv").write_text("id,text\n007,a b c\nNA,d\n3,e f g\n")
    return tmp_path


@pytest.fixture
def shoal(folder, capsys):
    """Runs a command line, checks its exit status, and returns its stderr."""

    def run(line, status=0):
        found = invoke(line.split() if isinstance(line, str) else line)
        out, err = capsys.readouterr()
        assert (found, out) == (status, ""), err
        if status:
            assert "error: " in err
            assert "\nhint: " in err
        return err

    return run
