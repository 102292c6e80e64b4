"""A Hugging Face Hub on loopback, for repositories that tests make or complete."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from huggingface_hub import constants, file_download

COMMIT = "c0ffee" + "0" * 34


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server
        hub.requests.append(self.path)
        is_listing = self.path.startswith("/api/models/")
        _, owner, name, *rest = self.path.removeprefix("/api/models").split("/", 5)
        _, revision, path = [*rest, *("revision", "main", "")[len(rest) :]]
        files = hub.repositories.get(f"{owner}/{name}")
        if failures := hub.failures.get((self.command, path)):
            self._send(failures.pop())
        elif files is None:
            self._send(404, problem="RepoNotFound")
        elif revision not in ("main", "v1", COMMIT):
            self._send(404, problem="RevisionNotFound")
        elif is_listing:
            listed = [{"rfilename": each} for each in files]
            self._send(200, json.dumps({"id": name, "sha": COMMIT, "siblings": listed}).encode())
        elif path not in files:
            self._send(404, problem="EntryNotFound")
        else:
            self._send(200, x.read_bytes() if isinstance(x := files[path], Path) else x)

    do_GET = do_HEAD

    def _send(self, status, body=b"", problem=None):
        self.send_response(status)
        if problem and self.server.names_errors:
            self.send_header("X-Error-Code", problem)
        if problem or status == 200:
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


def point_at(monkeypatch, port):
    endpoint = f"http://127.0.0.1:{port}"
    template = f"{endpoint}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    # Before 1.0 the downloader has a copy of its own.
    monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setenv("HF_ENDPOINT", endpoint)


@contextmanager
def serving(repositories, monkeypatch, cache):
    """Each repository maps paths to bytes or files. This process and its children use the Hub.

    The server notes its `requests`, and first gives any `failures` for a method and a path.
    """
    hub = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    hub.repositories, hub.requests, hub.failures, hub.names_errors = repositories, [], {}, True
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    point_at(monkeypatch, hub.server_port)
    monkeypatch.setenv("HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    try:
        yield hub
    finally:
        hub.shutdown()
        hub.server_close()


def published(settings, graph):
    """A repository with the small files of the folder `settings`, and an export under onnx/."""
    small = (x for x in Path(settings).rglob("*") if x.suffix in (".json", ".jinja"))
    files = {x.relative_to(settings).as_posix(): x for x in small}
    return files | {"onnx/model.onnx": Path(graph)}
