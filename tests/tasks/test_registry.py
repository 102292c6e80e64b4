"""A task that is only named in `TASKS` gets its flags, its keywords and its identity."""

import inspect
import subprocess
import sys
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Annotated

import numpy as np
import pyarrow as pa
import pytest
import typer
from cli.tiny import write_model
from onnx import TensorProto, helper

import shoal
from shoal import tasks
from shoal.base.options import NO_OPTIONS, Option, OptionGroup
from shoal.cli.data_flags import with_data_flags
from shoal.job import Job
from shoal.job.resume.identity import identify
from shoal.job.setup import open_data, set_up
from shoal.tasks.feeder import Prepared
from shoal.tasks.limits import FeedLimits
from shoal.tasks.task import Task


@dataclass(frozen=True)
class LengthOptions(OptionGroup):
    words: Annotated[str | None, Option("COLUMN", "The column to measure.")] = None
    at_most: Annotated[int | None, Option("N", "The longest length.", "count")] = None


class LengthTask(Task):
    """Feeds the length of each text."""

    def __init__(self, request):
        self.options = request.options[LengthOptions]
        reads = [request.source.field(self.options.words, "text")]
        feeder = SimpleNamespace(reads=reads, prepare=self.prepare, example=dict, remarks=list)
        super().__init__(request, feeder)

    def prepare(self, columns, first_row, *, trim):
        texts = columns[0].to_pylist()
        lengths = np.array([len(text[: self.options.at_most]) for text in texts], np.int64)
        return Prepared(np.ones_like(lengths), np.ones_like(lengths), lambda at: {"x": lengths[at]})

    def _feed_limits(self, results):
        return FeedLimits(100)

    def _identity(self):
        return {"--words": self.options.words, "--at-most": self.options.at_most}

    def _portable_options(self):
        return self.options


@pytest.fixture
def model(tmp_path, monkeypatch):
    def bind(request):
        return LengthTask(request) if LengthOptions in request.options else None

    modules = {
        "options": SimpleNamespace(OPTIONS=LengthOptions),
        "task": SimpleNamespace(bind=bind),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, f"shoal.tasks.lengths.{name}", module)
    monkeypatch.setattr(tasks, "TASKS", ("lengths", *tasks.TASKS))
    x, y = ("x", TensorProto.INT64, ["n"]), ("y", TensorProto.INT64, ["n"])
    return write_model(tmp_path / "m.onnx", [helper.make_node("Neg", ["x"], ["y"])], [x], [y])


WORDS = pa.table({"w": ["a", "reef", "shoals"]})


def test_keywords_follow_from_the_options(model):
    assert shoal.run(model, WORDS, words="w", at_most=5)["y"].to_pylist() == [-1, -4, -5]
    assert shoal.Predictor(model, words="w")(WORDS)["y"].to_pylist() == [-1, -4, -6]
    with pytest.raises(shoal.ShoalError, match="at_most is 0"):
        shoal.run(model, WORDS, words="w", at_most=0)


def test_flags_and_identity_follow_from_the_options(model):
    app, given = typer.Typer(), []

    @app.command()
    @with_data_flags()
    def command(data: str, table=None, task_options=NO_OPTIONS):
        given.append(task_options)

    app(["in.csv", "--words", "w"], standalone_mode=False)
    job = Job(model, WORDS, None, options=given[0])
    identity = identify(job, set_up(job, open_data(job, print), print).task, "", [])
    assert {key: identity[key] for key in identity if key.startswith("--")} == {"--words": "w"}


def test_the_keywords_show_in_a_signature():
    assert {"text", "max_length", "crop", "top"} < set(
        inspect.signature(shoal.Predictor).parameters
    )
    assert {"bind", "pool", "sheet", "workers"} < set(inspect.signature(shoal.run).parameters)


def test_an_unknown_keyword_is_refused():
    with pytest.raises(TypeError, match="unexpected keyword argument 'max_lenght'"):
        shoal.run("model.onnx", WORDS, text="w", max_lenght=5)
    with pytest.raises(TypeError, match="unexpected keyword argument 'sheet'"):
        shoal.Predictor("model.onnx", sheet="one")


def test_the_flags_are_made_without_a_slow_import():
    program = "import sys, shoal.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"numpy", "pyarrow", "tokenizers", "PIL"} & set(loaded)
