"""What a job and its shards say to each other: a line of JSON, and then the bytes of arrays."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.group import arrays

Head = dict[str, Any]
Arrays = list[NDArray[Any]]


def encode(head: Head, values: Sequence[NDArray[Any]] = ()) -> bytes:
    described = [
        {"shape": x.shape, "texts": x.ravel().tolist()}
        if x.dtype.kind == "O"
        else arrays.from_json(arrays.describe(x))
        for x in values
    ]
    bodies = [x.ravel().view(np.uint8).data for x in values if x.dtype.kind != "O"]
    return b"".join([json.dumps([head, described]).encode(), b"\n", *bodies])


def decode(message: bytes) -> tuple[Head, Arrays]:
    at = message.index(b"\n") + 1
    (head, described), values = json.loads(message[:at]), []
    for each in described:
        if isinstance(each, dict):
            values.append(np.array(each["texts"], object).reshape(each["shape"]))
        else:
            values.append(x := arrays.empty_as(arrays.to_json(each)))
            x.reshape(-1).view(np.uint8)[:] = np.frombuffer(message, np.uint8, x.nbytes, at)
            at += x.nbytes
    return head, values
