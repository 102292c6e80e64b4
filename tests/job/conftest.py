import pytest
from cli.conftest import folder, shoal

from shoal.runtime.engine import Engine

__all__ = ["folder", "shoal"]


class Stop(BaseException):
    """Stands for Ctrl-C."""


@pytest.fixture
def feeds(monkeypatch):
    """Runs feeds one by one, counts their rows, and stops the job once `limit` rows are done."""

    class Feeds:
        rows, limit = 0, None

        def stopped(self, rows, run, *arguments):
            self.rows, self.limit = 0, rows
            with pytest.raises(Stop):
                run(*arguments)
            done, self.rows, self.limit = self.rows, 0, None
            return done

    state, original = Feeds(), Engine.run_batches

    def run_batches(self, feeds, outputs=None):
        for feed in feeds:
            if state.limit is not None and state.rows >= state.limit:
                raise Stop
            [results] = original(self, [feed], outputs)
            state.rows += len(next(iter(feed.values())))
            yield results

    monkeypatch.setattr(Engine, "run_batches", run_batches)
    return state


@pytest.fixture(autouse=True)
def fast(monkeypatch):
    """However busy the machine is, no feed counts as slow. Equal rows all run, to be counted."""
    monkeypatch.setattr("shoal.batching.windows.copies_among", lambda cells, wanted: {})
    monkeypatch.setattr("shoal.batching.feed_timer.FEED_SECONDS", 1e9)
    monkeypatch.setattr("shoal.job.stream.SAVE_SECONDS", 1e9)


@pytest.fixture
def short_windows(monkeypatch):
    monkeypatch.setattr("shoal.batching.windows.WINDOW_BYTES", 160)


@pytest.fixture
def slow(fast, monkeypatch):
    """As if every feed took a second."""
    monkeypatch.setattr("shoal.job.stream.SAVE_SECONDS", 0)
