"""What a job and its shards say to each other, beyond what any parent and child do.

    Job to shard                                  Shard to job
    fetch          find the model's files         want     those files
    create, form   found a group, and join it     done     the results, and who is in the group
    load           divide the model               failed   the error, which every shard has
    run, is_tuned, tune                           evicted  the group went on without it

An order has a `number`, which its answer repeats.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.cluster.messages import Message
from shoal.group import arrays


def with_arrays(kind: str, values: Sequence[NDArray[Any]], **head: Any) -> Message:
    """They are copied, since the message is sent later, and may be sent again."""
    described = [
        {"shape": x.shape, "texts": x.ravel().tolist()}
        if x.dtype.kind == "O"
        else arrays.from_json(arrays.describe(x))
        for x in values
    ]
    bodies = [x.tobytes() for x in values if x.dtype.kind != "O"]
    return Message(kind, bodies, arrays=described, **head)


def arrays_in(message: Message) -> list[NDArray[Any]]:
    values, bodies = [], iter(message.bodies)
    for each in message["arrays"]:
        if isinstance(each, dict):
            values.append(np.array(each["texts"], object).reshape(each["shape"]))
        else:
            values.append(x := arrays.empty_as(arrays.to_json(each)))
            x.reshape(-1).view(np.uint8)[:] = np.frombuffer(next(bodies), np.uint8)
    return values
