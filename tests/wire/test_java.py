"""Exchange every form with protobuf-Java, whose classes protoc makes from `java/*.proto`."""

import os
import subprocess
from pathlib import Path

import pytest
from tuning.logs.examples import RECORDS
from wire.examples import EXAMPLES, FORMS
from wire.programs import program, require

from shoal import wire
from shoal.tuning.logs.writer import write_log

SOURCES = Path(__file__).parent / "java"
JARS = {
    "protobuf": "libprotobuf-java",
    "protobuf-util": "libprotobuf-java",
    "gson": "libgoogle-gson-java",
    "guava": "libguava-java",
}


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def exchanged(tmp_path_factory):
    """The folder after Java has run, and Java's verdict on each file of ours."""
    protoc = program("protoc", "protobuf-compiler")
    javac, java = (program(name, "default-jdk-headless") for name in ("javac", "java"))
    folder = tmp_path_factory.mktemp("exchange")
    classes = [folder]
    for name, package in JARS.items():
        classes += require(list(Path("/usr/share/java").glob(f"{name}.jar")), package)
    require(Path("/usr/include/google/protobuf/any.proto").exists(), "libprotobuf-dev")
    path = os.pathsep.join(map(str, classes))
    run(protoc, f"-I{SOURCES}", f"--java_out={folder}", *SOURCES.glob("*.proto"))
    sources = [*folder.rglob("*.java"), SOURCES / "Peer.java"]
    run(javac, "-J-XX:TieredStopAtLevel=1", "-cp", path, "-d", folder, *sources)

    ours = folder / "python"
    ours.mkdir()
    write_log(ours / "tuning.textproto", RECORDS)
    for name, messages in EXAMPLES.items():
        (ours / f"{name}.stream").write_bytes(wire.to_delimited(messages))
        for i, message in enumerate(messages):
            for form, (write, _) in FORMS.items():
                (ours / f"{name}.{i}.{form}").write_bytes(write(message))
    return folder, dict(map(str.split, run(java, "-cp", path, "Peer", folder).splitlines()))


@pytest.mark.parametrize("name", EXAMPLES)
def test_java_reads_what_we_write(exchanged, name):
    folder, verdicts = exchanged
    ours = {file.name: "same" for file in (folder / "python").glob(f"{name}.*")}
    assert len(ours) == 1 + len(FORMS) * len(EXAMPLES[name])
    assert {file: said for file, said in verdicts.items() if file.startswith(f"{name}.")} == ours


@pytest.mark.parametrize("name", EXAMPLES)
def test_we_read_what_java_writes(exchanged, name):
    theirs, messages = exchanged[0] / "java", EXAMPLES[name]
    kind = type(messages[0])
    assert wire.from_delimited(kind, (theirs / f"{name}.stream").read_bytes()) == messages
    for i, message in enumerate(messages):
        for form, (_, read) in FORMS.items():
            assert read(kind, (theirs / f"{name}.{i}.{form}").read_bytes()) == message
        later = (theirs / f"{name}.{i}.later").read_bytes()
        assert later != wire.to_binary(message)
        assert wire.to_binary(wire.from_binary(kind, later)) == later


def test_the_oldest_schema_reads_our_log(exchanged, tmp_path):
    write_log(tmp_path / "tuning.pb", RECORDS)
    assert (exchanged[0] / "java/tuning.pb").read_bytes() == (tmp_path / "tuning.pb").read_bytes()
