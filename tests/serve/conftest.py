import socket
import threading
from contextlib import contextmanager

import openai
import pytest
import uvicorn
from serve.clients import Client, until
from serve.models import write_models

import shoal.serve


@pytest.fixture(scope="session")
def paths(tmp_path_factory):
    return write_models(tmp_path_factory.mktemp("served"))


@contextmanager
def hosted(*models, threads=1, **options):
    """The client has the server's `models`, for a test to hold them up."""
    application = shoal.serve.application(*models, threads=threads, **options)
    host = uvicorn.Server(uvicorn.Config(application, log_config=None, ws="none", lifespan="on"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=host.run, args=[[listener]], daemon=True)
        thread.start()
        until(lambda: host.started or not thread.is_alive())
        assert host.started
        client = Client(listener.getsockname()[1])
        client.models = application.backend._models
        try:
            yield client
        finally:
            host.should_exit = True
            thread.join(60)


@pytest.fixture(scope="session")
def server(paths, private_cache):
    with hosted(*paths.values(), max_body=2, max_rows=500, max_queue=12) as client:
        yield client


@pytest.fixture(scope="session")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


class Gate:
    """Stops a model's passes until it is opened, and notes the rows of each feed."""

    def __init__(self, run):
        self._run, self.rows = run, []
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self, feeds, outputs=None):
        for feed in feeds:
            self.rows.append(len(next(iter(feed.values()))))
            self.reached.set()
            self.opened.wait(120)
            yield from self._run([feed], outputs)


@pytest.fixture
def gate(server, monkeypatch):
    gates = []

    def gate(name):
        model = server.models[name]
        gates.append(Gate(model.engine.run_batches))
        monkeypatch.setattr(model.engine, "run_batches", gates[-1])
        monkeypatch.setattr("shoal.serve.models.lanes._QUICK_SECONDS", 0)
        model.lanes._quick.clear()
        return gates[-1]

    yield gate
    for each in gates:
        each.opened.set()
