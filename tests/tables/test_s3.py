"""Uses a real S3 server, SeaweedFS, and a proxy before it. Both listen on loopback only."""

import gc
import gzip
import http.client
import json
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from job.workers.conftest import said
from job.workers.models import check, table, write_network
from pyarrow import csv, fs
from tables.reading import read, save

import shoal
from shoal.errors import DataError
from shoal.tables.formats import open_source
from shoal.tables.storage import s3

__all__ = ["said"]

HOST = "127.0.0.1"
SERVICES = ("master", "volume", "filer", "s3")


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


def start_server(weed, folder):
    flags = [f"-{service}.port{kind}" for service in SERVICES for kind in ("", ".grpc")]
    ports = dict(zip(flags, free_ports(len(flags)), strict=True))
    user = {
        "name": "test",
        "credentials": [{"accessKey": "dummy", "secretKey": "dummy-secret"}],
        "actions": ["Admin", "Read", "List", "Write"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    command = [
        *(weed, f"-logdir={folder}", "server", f"-dir={folder}", f"-ip={HOST}", f"-ip.bind={HOST}"),
        *("-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=8"),
        *("-volume.minFreeSpace=0", f"-filer.localSocket={folder}/filer.sock"),
        *("-s3", f"-s3.config={folder}/s3.json", f"-s3.ip.bind={HOST}", "-s3.port.iceberg=0"),
        f"-s3.localSocket={folder}/s3.sock",
        *(f"{flag}={port}" for flag, port in ports.items()),
    ]
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, env={})
    return server, ports


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


@pytest.fixture(scope="module")
def store():
    weed = shutil.which("weed")
    if not weed:
        stop = pytest.fail if os.environ.get("SHOAL_TESTS_REQUIRE_PROGRAMS") else pytest.skip
        stop("needs SeaweedFS's `weed` on the PATH (conda-forge's seaweedfs)")
    # Not under pytest's folder, whose name is too long for a Unix socket.
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        server, ports = start_server(weed, Path(name))
        port = ports["-s3.port"]
        try:
            # With all of these given, the client has no reason to ask anyone else.
            for variable in [v for v in os.environ if "AWS_" in v or v.lower().endswith("_proxy")]:
                patch.delenv(variable)
            patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
            patch.setenv("AWS_CONFIG_FILE", os.devnull)
            patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
            patch.setenv("AWS_ACCESS_KEY_ID", "dummy")
            patch.setenv("AWS_SECRET_ACCESS_KEY", "dummy-secret")
            patch.setenv("AWS_REGION", "us-east-1")
            patch.setenv("AWS_ENDPOINT_URL", endpoint := f"http://{HOST}:{port}")
            deadline = time.monotonic() + 90
            while not is_listening(port):
                is_starting = server.poll() is None and time.monotonic() < deadline
                assert is_starting, Path(name, "log").read_text()
                time.sleep(0.1)
            client = fs.S3FileSystem(
                access_key="dummy",
                secret_key="dummy-secret",
                region="us-east-1",
                endpoint_override=endpoint,
                allow_bucket_creation=True,
            )
            client.create_dir("tables")
            yield client
        finally:
            server.kill()
            server.wait()
            for service in SERVICES:  # No option moves these.
                grpc = ports[f"-{service}.port.grpc"]
                Path(f"/tmp/seaweedfs-{service}-grpc-{grpc}.sock").unlink(missing_ok=True)


class Relay(BaseHTTPRequestHandler):
    """Counts requests, and passes on those for which the server's `refuses` has no status."""

    def relay(self):
        is_chunked = "Transfer-Encoding" in self.headers
        body = bytearray(self.rfile.read(int(self.headers.get("Content-Length", 0))))
        while is_chunked:
            line = self.rfile.readline()
            body += line + self.rfile.read(int(line, 16) + 2)
            is_chunked = int(line, 16) > 0
        self.server.requests.append(f"{self.command} {self.path}")
        if status := self.server.refuses(self):
            headers, body = [("x-amz-bucket-region", "eu-west-1"), ("Content-Length", "0")], b""
        else:
            behind = http.client.HTTPConnection(self.server.behind)
            behind.request(self.command, self.path, body, dict(self.headers))
            reply = behind.getresponse()
            status, headers, body = reply.status, reply.getheaders(), reply.read()
            behind.close()
        self.send_response_only(status)
        for name, value in headers:
            if name != "Transfer-Encoding":
                self.send_header(name, value)
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay
    protocol_version = "HTTP/1.1"


@pytest.fixture
def proxy(store, monkeypatch):
    with ThreadingHTTPServer((HOST, 0), Relay) as server:
        server.behind = os.environ["AWS_ENDPOINT_URL"].removeprefix("http://")
        server.requests, server.refuses = [], lambda request: None
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{HOST}:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def requests_of(proxy, work):
    proxy.requests.clear()
    work()
    return len(proxy.requests)


def get(store, key):
    with store.open_input_file(f"tables/{key}") as file:
        return file.read()


def put(store, key, content):
    with store.open_output_stream(f"tables/{key}", compression=None) as stream:
        stream.write(content)
    return f"s3://tables/{key}"


def test_objects_are_read_like_files(store):
    columns = {"zip": ["007", "NA"], "x": [1.5, None]}
    pq.write_table(pa.table(columns), "tables/t.parquet", filesystem=store)
    text = put(store, "a b.csv.gz", gzip.compress(b"zip;x\r\n007;1,5\r\nNA;\r\n"))
    for address in ("s3://tables/t.parquet", Path("s3://tables/t.parquet"), text):
        source = open_source(address)
        assert read(source, x=pa.float64()) == columns
        assert source.files == [Path(address)]
    assert source.place(2) == f"line 3 of {text}"


def test_prefixes_and_patterns_are_parts(store):
    for key in ("part-10.csv", "part-2.csv", "more/part-1.csv", "_SUCCESS"):
        put(store, f"parts/{key}", f"key\n{key}\n".encode())
    everything = {"key": ["more/part-1.csv", "part-2.csv", "part-10.csv"]}
    for address in ("s3://tables/parts", "s3://tables/parts/", "s3://tables/parts/**/*.csv"):
        assert read(address) == everything
    assert read("s3://tables/parts/part-*.csv") == {"key": everything["key"][1:]}


def test_workers_read_their_own_row_groups(store, said, tmp_path):
    pq.write_table(table(300), "tables/rows.parquet", filesystem=store, row_group_size=50)
    model = write_network(tmp_path / "net.onnx")
    check(shoal.run(model, "s3://tables/rows.parquet", keep="id", workers=2), 300)
    assert any(not part["batches"] for part in said("part"))


def test_a_replaced_object_has_another_fingerprint(store):
    before = open_source(address := put(store, "t.csv", b"a\n1\n")).fingerprint()
    assert open_source(address).fingerprint() == before
    assert open_source(put(store, "t.csv", b"a\n2\n")).fingerprint() != before


def test_failures_name_the_address_and_the_settings(store, monkeypatch):
    for address in ("s3://tables/absent.csv", "s3://absent/t.csv"):
        with pytest.raises(DataError, match=address):
            open_source(address)
    address = put(store, "secret.csv", b"a\n1\n")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(DataError, match=r"(?s)cannot read s3://tables/secret.*AWS_ACCESS_KEY_ID"):
        open_source(address)


@pytest.mark.parametrize(("parts", "rows"), [(50, 20), (1, 400_000)])
def test_parquet_takes_about_as_few_requests_as_pyarrow_makes(store, proxy, tmp_path, parts, rows):
    whole, folder = table(parts * rows), f"tables/{parts}-parts"
    for at in range(parts):
        part, path = whole.slice(at * rows, rows), f"{folder}/{at}.parquet"
        pq.write_table(part, path, filesystem=store, row_group_size=20_000)
    client = fs.S3FileSystem(region="us-east-1", endpoint_override=os.environ["AWS_ENDPOINT_URL"])
    theirs = requests_of(proxy, lambda: pq.read_table(folder, filesystem=client))
    model, output = write_network(tmp_path / "net.onnx"), tmp_path / "out.parquet"
    ours = requests_of(proxy, lambda: shoal.run(model, f"s3://{folder}", output, keep="id"))
    check(output, parts * rows)
    assert ours <= 3 * theirs
    assert bool(open_source(f"s3://{folder}").landmarks()) == (parts == 1)


def test_compressed_text_takes_a_few_large_requests(store, proxy, tmp_path, monkeypatch):
    # As 17 MB, at a sixteenth of the size.
    monkeypatch.setattr(s3, "_BLOCK_BYTES", s3._BLOCK_BYTES // 16)
    monkeypatch.setattr(s3, "_MOST_AHEAD_BYTES", s3._MOST_AHEAD_BYTES // 16)
    csv.write_csv(table(50_000), tmp_path / "t.csv")
    address = put(store, "long.csv.gz", gzip.compress((tmp_path / "t.csv").read_bytes(), 1))
    model, output = write_network(tmp_path / "net.onnx"), tmp_path / "out.parquet"
    # The least that any reader needs is two: one for the size, and one for the content.
    assert requests_of(proxy, lambda: shoal.run(model, address, output, keep="id")) <= 3 * 2
    assert pq.read_table(output)["id"].to_pylist() == list(map(str, range(1, 50_001)))


def test_reads_of_any_place_and_size_give_the_objects_bytes(store, monkeypatch):
    monkeypatch.setattr(s3, "_BLOCK_BYTES", 16)
    monkeypatch.setattr(s3, "_HELD_BLOCKS", 3)
    dice = np.random.default_rng(0)
    address = put(store, "bytes", content := dice.bytes(200))
    [file] = s3.find(address, address)
    with file.open() as raw:
        for start, size in dice.integers(0, 200, (40, 2)).tolist():
            assert raw.read_at(size, start) == content[start : start + size]


def test_an_object_that_is_replaced_while_open_is_noticed(store):
    source = open_source(put(store, "open.csv", b"a\n1\n"))
    put(store, "open.csv", b"a\n2\n")
    assert source.fingerprint() != source.fingerprint()


def test_the_server_names_the_buckets_region(store, proxy, tmp_path):
    address = put(store, "far.csv", b"a\n1\n")
    proxy.refuses = lambda request: 301 * ("/eu-west-1/" not in request.headers["Authorization"])
    assert read(address) == {"a": ["1"]}
    s3.upload(save(tmp_path / "t.csv", "a\n2\n"), address)
    assert get(store, "far.csv") == b"a\n2\n"


def test_amazon_is_asked_for_the_region_whatever_the_users_own(store, monkeypatch):
    address, regions = put(store, "far.csv", b"a\n1\n"), []
    monkeypatch.setattr(fs, "resolve_s3_region", {"tables": "eu-west-1"}.get)
    monkeypatch.setattr(fs, "S3FileSystem", lambda region, **_: regions.append(region) or store)
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert read(address) == {"a": ["1"]}
    assert regions == ["eu-west-1"]


def test_the_check_before_writing_leaves_everything_as_it_was(store, proxy):
    address = put(store, "checked/out.csv", b"old")
    s3.check_writable(address)
    assert [info.base_name for info in store.get_file_info(fs.FileSelector("tables/checked"))] == [
        "out.csv"
    ]
    for wrong, reason in [("s3://absent/out.csv", "no such bucket"), ("s3://tables", "no object")]:
        with pytest.raises(DataError, match=reason):
            s3.check_writable(wrong)
    proxy.refuses = lambda request: 403 * (request.command == "PUT")
    with pytest.raises(DataError, match=f"cannot write {address}"):
        s3.check_writable(address)
    assert get(store, "checked/out.csv") == b"old"


def test_an_upload_is_whole_or_leaves_the_earlier_object(store, proxy, tmp_path, monkeypatch):
    address = put(store, "whole.csv.gz", b"old")
    local = save(tmp_path / "new", content := b"a" * (21 << 20))
    proxy.refuses = lambda request: 403 * ("partNumber=2" in request.path)
    with pytest.raises(DataError, match=f"cannot write {address}"):
        s3.upload(local, address)
    proxy.refuses = lambda request: None

    def interrupted(file, stream, size):
        stream.write(b"half")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "copyfileobj", interrupted)
        s3.upload(local, address)
    gc.collect()
    assert get(store, "whole.csv.gz") == b"old"
    s3.upload(local, address)
    assert get(store, "whole.csv.gz") == content


@pytest.fixture
def state(tmp_path, monkeypatch):
    """The user's folder for state, in a working directory that must stay otherwise empty."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    yield tmp_path / "state"
    assert not os.listdir()


def files_in(folder):
    return [path.suffix for path in folder.rglob("*") if path.is_file()]


@pytest.mark.parametrize("workers", [None, 1])
def test_a_job_writes_its_output_and_rejects_there(store, state, tmp_path, workers):
    model, folder = write_network(tmp_path / "net.onnx"), f"s3://tables/by-{workers}"
    output, rejects = f"{folder}/out.parquet", f"{folder}/rejects.csv"
    assert shoal.run(model, table(30), output, keep="id", rejects=rejects, workers=workers) == 30
    check(pq.read_table(output.removeprefix("s3://"), filesystem=store), 30)
    assert get(store, f"by-{workers}/rejects.csv").startswith(b"row,")
    assert files_in(state) == []


def test_a_failed_upload_loses_no_rows(store, proxy, state, tmp_path, caplog):
    model, output = write_network(tmp_path / "net.onnx"), put(store, "later.parquet", b"old")
    proxy.refuses = lambda request: 403 * ("later.parquet" in request.path)
    with pytest.raises(DataError, match=f"cannot write {output}"):
        shoal.run(model, table(30), output, keep="id")
    assert (get(store, "later.parquet"), files_in(state)) == (b"old", [".checkpoint"])
    proxy.refuses = lambda request: None
    with caplog.at_level("INFO", "shoal"):
        shoal.run(model, table(30), output, keep="id")
    assert "resuming with 30 rows done" in caplog.messages
    check(pq.read_table("tables/later.parquet", filesystem=store), 30)


@pytest.mark.parametrize("data", ["s3://tables/own/0.parquet", "s3://tables/own"])
def test_a_job_does_not_write_over_an_object_that_it_reads(store, state, tmp_path, data):
    pq.write_table(table(3), "tables/own/0.parquet", filesystem=store)
    model = write_network(tmp_path / "net.onnx")
    with pytest.raises(DataError, match="also an input"):
        shoal.run(model, data, "s3://tables/own/0.parquet", keep="id")
    assert pq.read_table("tables/own/0.parquet", filesystem=store) == table(3)
