"""Reads from a real S3 server, SeaweedFS, which listens on loopback only."""

import gzip
import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data.reading import read
from pyarrow import fs
from workers.conftest import said
from workers.models import check, table, write_network

import shoal
from shoal.data.formats import open_source
from shoal.errors import DataError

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
        assert source.files == []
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
