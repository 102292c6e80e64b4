"""Which of cuDNN's engines runs, and what is recorded of those that may not."""

from dataclasses import replace

import pytest
from backends.cuda.models import STRICT, dense, on_gpu, relative_error
from backends.cuda.simulated_cudnn import Engine
from plan.support import unoptimised

import shoal
from shoal.backends.cuda.candidates import MOST_SCRATCH
from shoal.tuning.logs.reader import read_log
from shoal.tuning.logs.writer import write_log

pytestmark = pytest.mark.filterwarnings(STRICT)
CASE, MODEL = dense()
FEED = CASE.feed(n=5)


@pytest.fixture(autouse=True)
def short_contests(monkeypatch):
    monkeypatch.setattr("shoal.tuning.whole_runs._BURST_SECONDS", 0)
    monkeypatch.setattr("shoal.tuning.search._ROUND_SECONDS", 0)


@pytest.fixture
def machine(simulated, monkeypatch):
    """Whole runs are timed by the simulated clock too."""
    from shoal.tuning.whole_runs import compare_runs

    def by_its_clock(contenders, expected, deadline, tolerance):
        return compare_runs(contenders, expected, 1e9, lambda: simulated.cupy.now, tolerance)

    monkeypatch.setattr("shoal.backends.cuda.tuner.compare_runs", by_its_clock)
    return simulated


def engine_of(machine, session=None):
    """The one that serves a call, or None for the generated kernel."""
    session = session or on_gpu(MODEL)
    session.run(None, FEED)
    machine.cudnn.ran.clear()
    assert relative_error(session.run(None, FEED)[0], unoptimised(MODEL).run(None, FEED)[0]) < 1e-5
    return next(iter(machine.cudnn.ran), None)


def tuned():
    return on_gpu(MODEL)._engine.tune([FEED], 600)


@pytest.mark.parametrize(
    ("flaw", "failure", "message"),
    [
        ({"fault": "wrong"}, "wrong_result", "relative error 1.0e-02"),
        ({"fault": "rounded"}, "wrong_result", "relative error"),
        ({"fault": "overrun"}, "redzone_modified", "outside its buffers"),
        ({"fault": "scribble"}, "redzone_modified", "to an input"),
        ({"fault": "refuses"}, "disqualified", "deselected"),
        ({"notes": ("TENSOR_CORE",)}, "disqualified", "deselected"),
        ({"notes": ("WINOGRAD",)}, "disqualified", "deselected"),
        ({"scratch": MOST_SCRATCH + 1}, "disqualified", "64 MiB"),
    ],
    ids=str,
)
def test_a_flawed_engine_never_runs_however_fast(machine, flaw, failure, message):
    machine.cudnn.engines = [Engine(7, 1e-6, **flaw), Engine(8)]
    assert engine_of(machine) == 8
    record, _ = tuned()
    flawed = [result for result in record.results if result.config.get("engine") == 7]
    assert flawed
    assert all(r.failure == failure and message in r.message and not r.seconds for r in flawed)
    assert record.results[record.winner].config["engine"] == engine_of(machine) == 8


def test_the_generated_kernel_stands_in_and_may_win(machine):
    machine.cudnn.engines = [Engine(7, seconds=1.0, scratch=512)]
    assert engine_of(machine) == 7
    record, _ = tuned()
    winner = record.results[record.winner]
    assert (winner.backend, winner.scratch_bytes, engine_of(machine)) == ("shoal-cuda", 0, None)


@pytest.mark.parametrize("change", [{"cudnn_version": "9.20.0"}, {"name": "Another"}], ids=str)
def test_a_winner_serves_only_its_own_cudnn_and_gpu(machine, change):
    machine.cudnn.engines = [Engine(1), Engine(2, 1e-5, scratch=4096)]
    assert not on_gpu(MODEL)._engine.is_tuned(FEED)
    tuned()
    built = machine.cudnn.built
    assert on_gpu(MODEL)._engine.is_tuned(FEED)
    assert (engine_of(machine), machine.cudnn.built) == (2, built)
    machine.card = replace(machine.card, **change)
    assert (engine_of(machine), machine.cudnn.built) == (1, built + 1)


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ('cudnn = ["9.19"]', 1),
        ('cudnn = ["8", "9.19.0"]', 1),
        ('cudnn = ["9.1", "9.19.1"]', 2),
        ('cudnn = ["9"]\ngraph = "attention"', 2),
    ],
)
def test_a_denylist_overrules_a_stored_winner(machine, monkeypatch, tmp_path, entry, expected):
    machine.cudnn.engines = [Engine(1), Engine(2, 1e-5)]
    tuned()
    (tmp_path / "deny.toml").write_text(f"[[deny]]\nengine = 2\n{entry}")
    monkeypatch.setenv("SHOAL_CUDNN_DENYLIST", str(tmp_path / "deny.toml"))
    assert engine_of(machine) == expected


@pytest.mark.parametrize(
    "text",
    [None, "engine 2", "[[denny]]", "[[deny]]\nengine = 2", "[[deny]]\nengine = 2\ncudnn = [9.1]"],
)
def test_a_denylist_that_is_not_understood_is_an_error(machine, monkeypatch, tmp_path, text):
    if text:
        (tmp_path / "deny.toml").write_text(text)
    monkeypatch.setenv("SHOAL_CUDNN_DENYLIST", str(tmp_path / "deny.toml"))
    with pytest.raises(shoal.ShoalError, match="denylist"):
        on_gpu(MODEL)


def test_deterministic_mode_heeds_neither_racy_engines_nor_timings(machine, monkeypatch):
    machine.cudnn.engines = [Engine(1, notes=("NONDETERMINISTIC",)), Engine(2), Engine(3, 1e-6)]
    tuned()
    assert engine_of(machine) == 3
    monkeypatch.setenv("SHOAL_DETERMINISTIC", "1")
    session = on_gpu(MODEL)
    session.tune([FEED])
    assert engine_of(machine, session) == engine_of(machine) == 2


def test_the_log_names_the_gpu_and_every_engine(gpu, tmp_path):
    write_log(tmp_path / "log.pb", on_gpu(MODEL, tolerance=1e-2)._engine.tune([FEED], 600))
    arithmetic, product, whole = (
        record for record in read_log(tmp_path / "log.pb").records if "map" not in record.name
    )
    for record in (arithmetic, product, whole):
        assert (record.cudnn_version, record.compute_capability, record.pci_bus_id) == (
            gpu.card.cudnn_version,
            gpu.card.capability,
            gpu.card.pci_bus_id,
        )
    assert any("knobs" in result.config and result.seconds for result in product.results)
    assert any(result.backend == "shoal-cuda" and result.seconds for result in product.results)
