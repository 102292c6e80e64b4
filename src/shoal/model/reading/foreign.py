"""Says what a file really is, from its first bytes, when it is not the model it was taken for."""

import re

from shoal.errors import ModelError

HEAD_BYTES = 512
FETCH_AGAIN = "download or export it again"

_TORCH = "export it with `torch.onnx.export`, or with `optimum-cli export onnx`"
_TENSORFLOW = "convert it with `python -m tf2onnx.convert`"
_TEXT_START = rb"(?:\xef\xbb\xbf)?\s*"
# What a download may leave in place of any file.
_PLACEHOLDERS = (
    (
        _TEXT_START + rb"version https://(?:git-lfs|hawser)\.",
        "a Git LFS pointer",
        "fetch the file itself with `git lfs pull`",
    ),
    (
        _TEXT_START + rb"(?i:(?:<[?!].*)?<(?:!doctype html|html|head|body))",
        "an HTML page (a saved web page)",
        "download the raw file, or name it as hf://OWNER/REPO/PATH",
    ),
)
# The first that matches counts.
_KINDS = (
    (rb"\s*\Z", "empty", f"a failed download leaves an empty file: {FETCH_AGAIN}"),
    *_PLACEHOLDERS,
    (
        rb"PK\x03\x04.*(?:data\.pkl|/data/\d|/byteorder|/\.data/|/archive_format)",
        "a PyTorch checkpoint",
        _TORCH,
    ),
    # The pickled number with which `torch.save` began its files before they were archives.
    (rb"\x80.{1,10}\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19", "a PyTorch checkpoint", _TORCH),
    (
        rb"PK\x03\x04",
        "a zip archive, as a PyTorch checkpoint or a Keras model is",
        "unpack the .onnx file from it, or export the model to ONNX",
    ),
    (
        rb"\x80[\x02-\x05]",
        "a Python pickle, as a PyTorch checkpoint or a scikit-learn model is",
        "export it with `torch.onnx.export` or `skl2onnx.to_onnx`",
    ),
    (rb".{4}\0{4}\{", "a safetensors file, which has weights but no graph", _TORCH),
    (rb"GGUF", "a GGUF file", "export the model that it was made from to ONNX"),
    (rb"\x89HDF\r\n", "an HDF5 file, as a Keras model is", _TENSORFLOW),
    (rb".{4}TFL3", "a TensorFlow Lite model", _TENSORFLOW),
    (rb"\x93NUMPY", "a NumPy array", "name the .onnx file"),
    (
        rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d1AY|.{257}ustar(?:\x0000|  \0)",
        "a compressed file or an archive",
        "unpack it, and name the .onnx file",
    ),
    (_TEXT_START + rb'\{\s*"', "JSON text", "name the .onnx file, or export the model to ONNX"),
    (
        _TEXT_START + rb"<?\s*ir_version\s*:",
        "in ONNX's text form",
        "read it with `onnx.load`, and write it with `onnx.save` to a name that ends in .onnx",
    ),
    (
        rb".{4}ORTM",
        "in ONNX Runtime's own format, which shoal can run but cannot look into",
        "name the .onnx file that it was converted from",
    ),
)


def refuse_foreign(name: str, head: bytes) -> None:
    for pattern, kind, hint in _KINDS:
        if re.match(pattern, head, re.DOTALL):
            raise ModelError(f"{name} is {kind}, not an ONNX model", hint)


def placeholder_kind(head: bytes) -> tuple[str, str] | None:
    """What took the place of a file that was not downloaded properly, and the remedy."""
    found = (kind for kind in _PLACEHOLDERS if re.match(kind[0], head, re.DOTALL))
    return next(((kind, hint) for _, kind, hint in found), None)


def unparsable(name: str, content: bytes) -> ModelError:
    """The error for a file of no known kind in which protobuf finds no graph."""
    # Every exporter writes the IR version first: field 1, a varint.
    if not content.startswith(b"\x08"):
        return ModelError(f"{name} is not an ONNX model", hint="export the model to ONNX first")
    end = _end_of_fields(content)
    if end is None:
        return ModelError(f"{name} is damaged, or is not an ONNX model", FETCH_AGAIN)
    rest = f"of at least {end:,}" if end > len(content) else "and before its graph"
    return ModelError(
        f"{name} is a truncated file: it was cut short after {len(content):,} bytes {rest}",
        FETCH_AGAIN,
    )


def _end_of_fields(content: bytes) -> int | None:
    """Where the outermost fields say that the file ends. None if they cannot explain it."""
    position, has_graph = 0, False
    for _ in range(100_000):
        if position >= len(content):
            return None if has_graph and position == len(content) else position
        tag, position = _varint(content, position)
        number, position = _varint(content, position)
        if tag < 8 or tag & 7 not in (0, 2) or (tag & 7 and number >= 2**31):
            break
        position += number if tag & 7 else 0
        has_graph |= tag >> 3 == 7
    return None


def _varint(content: bytes, start: int) -> tuple[int, int]:
    """The number, and the position after it, which is past the end if it is incomplete."""
    number, piece = 0, content[start : start + 10]
    for i, byte in enumerate(piece):
        number |= (byte & 0x7F) << 7 * i
        if byte < 0x80:
            return number, start + i + 1
    return number, start + len(piece) + 1
