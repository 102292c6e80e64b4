import pytest
from google.protobuf import descriptor_pool, text_format
from google.protobuf.message import DecodeError

from shoal.wire import binary, text
from shoal.wire.autotuning import (
    AlgorithmProto,
    AutotuneResult,
    AutotuningLog,
    ComputeCapability,
    ConvolutionProto,
    CudnnVersion,
)


def read(message_class, source):
    message = message_class()
    text.fill(message, text.parse(source))
    return message


@pytest.mark.parametrize(
    ("message", "encoded"),
    [
        (CudnnVersion(major=8, minor=9, patch=7), "0808 1009 1807"),
        (CudnnVersion(major_version=9, minor_version=19, patch_version=1), "2009 2813 3001"),
        (ComputeCapability(major_version=9, minor_version=1), "1809 2001"),
        (AutotuneResult(failure={}, gemm={"algorithm": 2}), "32020802 3a00"),
        (AutotuneResult(other={"name": "x"}), "9a01 03 0a0178"),
        (AlgorithmProto(tuning_knobs={2: 5}, workspace_size={}), "2204 08021005 3200"),
    ],
)
def test_field_numbers(message, encoded):
    assert message.SerializeToString() == bytes.fromhex(encoded)


def test_the_default_pool_stays_free_for_tensorflow_and_jax():
    for name in ("xla.AutotuningLog", "tensorflow.ConvolutionProto"):
        with pytest.raises(KeyError):
            descriptor_pool.Default().FindMessageTypeByName(name)


def test_binary_keeps_unknown_fields():
    data = bytes.fromhex("0808 f80701")
    assert CudnnVersion.FromString(data).SerializeToString() == data


def test_streams_round_trip_across_varint_lengths():
    logs = [AutotuningLog(blas_version="v" * size) for size in (0, 125, 126, 20_000)]
    stream = binary.join_delimited(logs)
    assert stream[:3] == b"\x00\x7f\x32"
    assert [AutotuningLog.FromString(body) for body in binary.split_delimited(stream)] == logs


@pytest.mark.parametrize("stream", [b"\x05abc", b"\x80", b"\xff" * 9 + b"\x01", b"\xff" * 11])
def test_a_cut_stream_is_an_error(stream):
    with pytest.raises(DecodeError):
        list(binary.split_delimited(stream))


@pytest.mark.parametrize(
    ("message_class", "source"),
    [
        (
            AutotuneResult,
            "failure: < kind: 2, msg: 'a\\'' \"\\303\\251\\x41\\u00d7\\\\x\\n#é\" >; # end",
        ),
        (AutotuneResult, "scratch_bytes: -0x10 conv { tensor_ops_enabled: t algorithm: 017 }"),
        (AlgorithmProto, "tuning_knobs [{ key: 1 value: 2 }, { key: 3 }] workspace_size {}"),
        (ConvolutionProto, "conv_scale: 1.5e-3f input { dimensions: [1, 2] dimensions: 3 }"),
        (ConvolutionProto, "kind: FORWARD side_value_scale: -inf input { data_layout: 0 }"),
        (AutotuningLog, "instr { [type.googleapis.com/tensorflow.MatmulProto] { m: 3 } }"),
    ],
)
def test_text_agrees_with_protobufs_parser(message_class, source):
    pool = message_class.DESCRIPTOR.file.pool
    expected = text_format.Parse(source, message_class(), descriptor_pool=pool)
    assert read(message_class, source) == expected


def test_a_payload_of_unknown_type_is_kept_as_text():
    log = read(AutotuningLog, 'instr { [example.org/a.B] { x { y: "}" }\n z: [1, 2] } }')
    payload = text.SpelledPayload()
    assert log.instr.Unpack(payload)
    assert (payload.type_url, payload.text) == ("example.org/a.B", 'x { y: "}" } z: 1 z: 2')


def test_newer_names_are_reported_and_never_read_as_zero():
    conv = ConvolutionProto()
    assert text.fill(conv, text.parse("input { data_type: kF2 novel { a: 1 } }")) == {"novel"}
    assert conv.input.data_type == text.UNKNOWN_ENUM


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("gemm { algorithm: 1", "truncated"),
        ('failure { msg: "cut', "closing quote"),
        ("gemm {} conv {}", "`key` is given twice"),
        ("gemm: 3", "must be a message"),
        ("scratch_bytes: 9223372036854775808", "cannot hold"),
        ("failure { msg: bare }", "cannot hold"),
        ('failure { msg: "\\377" }', "cannot hold"),
        ('failure { msg: "\\q" }', "cannot hold"),
        ('failure { msg: "\\UFFFFFFFF" }', "cannot hold"),
        ("gemm {} stray words", "expected `:`"),
        ("gemm {} }", "expected a field's name"),
        ("a {" * 100_000, "limit of 64"),
    ],
    ids=lambda value: value[:24],
)
def test_malformed_text(source, reason):
    with pytest.raises(text.TextError, match=reason):
        read(AutotuneResult, source)
