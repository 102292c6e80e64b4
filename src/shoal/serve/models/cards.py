"""Describes a model to clients, with a request that tries it."""

import base64
import io
import math
import wave
from typing import Any

import numpy as np

from shoal.model.signature import NodeArg, numpy_dtype
from shoal.serve.exchange import Card
from shoal.serve.models.served import ServedModel
from shoal.tasks.generate.options import GenerateOptions
from shoal.tasks.text.options import TextOptions

_TEXTS = ("A reef shelters fish.", "Ships keep to the deep channel at night.")
_LONGEST_EXAMPLE = 4096


def datatype_of(dtype: np.dtype[Any]) -> str:
    """As the Open Inference Protocol names it."""
    kinds = {"f": "FP", "i": "INT", "u": "UINT"}
    if dtype.kind in kinds:
        return f"{kinds[dtype.kind]}{8 * dtype.itemsize}"
    return "BOOL" if dtype.kind == "b" else "BYTES"


def card_of(model: ServedModel) -> Card:
    signature, edges = model.engine.signature, model.engine.info.edges.outputs
    keys = {name: edge.keys for name, edge in edges.items() if edge.kind == "ZipMap"}
    endpoint, body = _example(model)
    return {
        "name": model.name,
        "task": model.task,
        "inputs": list(map(_described, signature.inputs)),
        "outputs": [_described(arg, keys.get(arg.name)) for arg in signature.outputs],
        "example": {"endpoint": endpoint, "body": body},
    }


def _described(arg: NodeArg, keys: list[Any] | None = None) -> dict[str, Any]:
    """Maps with the same `keys` in each row are a matrix. Other types have no datatype."""
    if keys is not None:
        shape, parameters = [-1, len(keys)], {"keys": ",".join(map(str, keys))}
        return {"name": arg.name, "datatype": "FP32", "shape": shape, "parameters": parameters}
    dtype = numpy_dtype(arg)
    shape = [size if isinstance(size, int) else -1 for size in arg.shape]
    return {
        "name": arg.name,
        "datatype": "" if dtype is None else datatype_of(dtype),
        "shape": shape,
    }


def _example(model: ServedModel) -> tuple[str, Any]:
    name, usual = model.name, model.usual
    match model.task:
        case "embed" if not model.options[TextOptions].chunk:
            return "embeddings", {"model": name, "input": _TEXTS[0]}
        case "rerank":
            return "rerank", {"model": name, "query": "Where do fish hide?", "documents": _TEXTS}
        case "generate" if model.options[GenerateOptions].template is None:
            assert usual
            if usual.setup.feeder.rules.chat:  # type: ignore[attr-defined]
                messages = [{"role": "user", "content": "What is a shoal?"}]
                return "chat", {"model": name, "messages": messages, "max_tokens": 32}
            return "completions", {"model": name, "prompt": "A shoal is", "max_tokens": 32}
        case "transcribe":
            return "predict", [{model.media_column: _as_url("audio/wav", _silence())}]
        case "images":
            return "predict", [{model.media_column: _as_url("image/png", _grey_square())}]
    if usual:
        return "predict", [{field.name: _TEXTS[0] for field in usual.setup.feeder.reads}]
    return "predict", [{arg.name: _cell(arg) for arg in model.engine.signature.inputs}]


def _cell(arg: NodeArg) -> Any:
    dtype, shape = numpy_dtype(arg), [n if isinstance(n, int) else 1 for n in arg.shape[1:]]
    if dtype is None or math.prod(shape) > _LONGEST_EXAMPLE:
        return None
    cell = np.full(shape, "a" if dtype.kind == "O" else 0, dtype)
    return cell.item() if cell.size == 1 else cell.tolist()


def _as_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _grey_square() -> bytes:
    from PIL import Image

    Image.new("L", (8, 8), 128).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _silence() -> bytes:
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(480))
    return file.getvalue()
