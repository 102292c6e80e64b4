import threading

import pytest
from cli.conftest import folder, shoal
from job.conftest import fast, slow
from job.workers.models import write_network

from shoal.cluster.endpoint import ChildEndpoint
from shoal.cluster.links import LinkLost
from shoal.cluster.messages import Message
from shoal.job.workers.worker import Worker

__all__ = ["fast", "folder", "shoal", "slow"]


class Thread(ChildEndpoint):
    """A worker in this process, which starts at no cost and sees the test's patches."""

    def __init__(self, said):
        super().__init__(Worker, "127.0.0.1")
        threading.Thread(target=self.serve, daemon=True).start()
        self._said, self._is_ended = said, False

    def send(self, frames):
        self._said.append(Message.from_frames(frames))
        self.give([bytes(frame) for frame in frames])

    def receive(self):
        frames = self.take()
        if self._is_ended:
            raise LinkLost("was ended")
        self._said.append(Message.from_frames(frames))
        return [bytes(frame) for frame in frames]

    def end(self):
        self._is_ended = True
        self._outbox.put(Message("alive"))


@pytest.fixture
def said(monkeypatch):
    """Makes workers threads. Calling it gives the messages of one kind, whoever sent them."""
    messages = []
    monkeypatch.setattr("shoal.job.workers.launchers.Process", lambda *_: Thread(messages))
    return lambda kind: [message for message in messages if message.kind == kind]


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """However busy the machine is, no worker counts as frozen."""
    monkeypatch.setattr("shoal.job.workers.liveness.SILENCE_SECONDS", 1e6)


@pytest.fixture
def net(folder):
    return write_network()


@pytest.fixture
def parts_of(monkeypatch):
    def limit(rows):
        monkeypatch.setattr("shoal.job.workers.driver._most_rows", lambda row_bytes: rows)

    return limit
