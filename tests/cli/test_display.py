import sys

import pytest

from shoal.cli.display import Progress, duration


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(0.26, "0.3 s"), (42.2, "42 s"), (59.7, "1 min 0 s"), (7300, "2 h 1 min")],
)
def test_durations(seconds, text):
    assert duration(seconds) == text


def test_a_log_gets_an_occasional_plain_line(capsys):
    progress = Progress(clock=iter([100, 100.5, 102, 103, 112]).__next__)
    for done in (0, 50, 200, 300, 1200):
        progress.advance(done, 2000)
    progress.clear()
    assert capsys.readouterr().err == (
        "200/2,000 rows (10%), 100 rows/s, 18 s left\n"
        "1,200/2,000 rows (60%), 100 rows/s, 8.0 s left\n"
    )


def test_workers_are_counted(capsys):
    progress = Progress(clock=iter([0, 2]).__next__)
    progress.advance(0, 100)
    progress.count_workers(3, 1200)
    progress.advance(50, 100)
    assert capsys.readouterr().err.endswith(" left, 3 workers alive, 1,200 rows redone\n")


def test_a_terminal_gets_a_bar_that_makes_way_for_notes(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", "1")
    progress = Progress(clock=iter([0, 1]).__next__)
    progress.advance(0, 100)
    progress.advance(25, 100)
    progress.note("tuning")
    assert capsys.readouterr().err == (
        "\r[#####---------------] 25/100 rows (25%), 25 rows/s, 3.0 s left\x1b[K"
        "\r\x1b[Knote: tuning\n"
    )
