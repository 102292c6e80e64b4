import pytest

from shoal.backends.cpu.tuning.formats import FormatTrials

SECONDS = {"float32": 4.0, "int16": 2.0, "bfloat16": 2.0, "int8": 1.0}


@pytest.fixture
def narrower_is_faster(monkeypatch):
    """Timings are made up, so that speed decides nothing."""
    measured = FormatTrials.seconds_of

    def made_up(self, step):
        return {name: SECONDS[name] for name in measured(self, step)}

    monkeypatch.setattr(FormatTrials, "seconds_of", made_up)
    monkeypatch.setattr("shoal.backends.cpu.tuning.formats._LEAST_SHARE", 0)
    monkeypatch.setattr("shoal.runtime.tuning.tuner.Tuner.tune", lambda *_: None)
