"""Servers on loopback, in this process or in their own, and a plain way to ask them."""

import http.client
import json
import re
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families


class Answer(NamedTuple):
    status: int
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class Client:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"

    def send(self, path, body=None, **headers):
        """The connection, on which the reply has yet to be read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        body = json.dumps(body) if isinstance(body, dict | list) else body
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request("GET" if body is None else "POST", path, body, headers)
        return connection

    def ask(self, path, body=None, **headers):
        return answer_on(self.send(path, body, **headers))

    def raw(self, content):
        link = socket.create_connection(("127.0.0.1", self.port), timeout=120)
        link.sendall(content)
        return link

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.ask("/metrics").body.decode())
        samples = (sample for family in families for sample in family.samples)
        return sum(
            x.value for x in samples if x.name == name and labels.items() <= x.labels.items()
        )

    def wait_for_queue(self, model, depth):
        until(lambda: self.metric("shoal_queue_depth", model=model) == depth)


def answer_on(connection):
    with closing(connection):
        reply = connection.getresponse()
        return Answer(reply.status, dict(reply.getheaders()), reply.read())


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def command(*arguments, env=None):
    """`shoal serve` once it is ready. The client has its `process`."""
    line = [sys.executable, "-m", "shoal", "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True, env=env) as process:
        try:
            told = ""
            while "ready: " not in told:
                told += (said := process.stderr.readline())
                assert said, told
            client = Client(int(re.search(r"listening on http://127.0.0.1:(\d+)", told)[1]))
            client.process = process
            yield client
        finally:
            process.kill()
