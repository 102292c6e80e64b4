import pytest
from group.teams import Process


@pytest.fixture
def spawn():
    """Starts member processes, and ends them however the test does."""
    started = []

    def start(count, prefix=()):
        started.extend(Process(prefix) for _ in range(count))
        return started[-count:]

    yield start
    for process in started:
        process.end()
