"""Tells which of a model's inputs hold token ids, masks and the like, as text or a table gives."""

from collections.abc import Iterable, Sequence

from shoal.errors import InputError
from shoal.model.signature import NodeArg, numpy_dtype

ID_NAMES = ("input_ids", "input_word_ids", "token_ids")
_ROLES = {
    **dict.fromkeys(ID_NAMES, "ids"),
    "attention_mask": "mask",
    "input_mask": "mask",
    "token_type_ids": "types",
    "input_type_ids": "types",
    "segment_ids": "types",
    "position_ids": "positions",
    "use_cache_branch": "has cache",
}
_INDICES = ("tensor(int32)", "tensor(int64)")


def takes_tokens(inputs: Sequence[NodeArg]) -> bool:
    return names_token_ids(arg.name for arg in inputs)


def takes_only_tokens(inputs: Sequence[NodeArg]) -> bool:
    return all(map(_role, inputs))


def names_token_ids(names: Iterable[str]) -> bool:
    return any(name.removesuffix(":0") in ID_NAMES for name in names)


def is_cache(name: str) -> bool:
    """Whether an input or output holds a decoder's keys or values for earlier tokens."""
    return name.startswith(("past_key_values.", "present."))


def token_roles(inputs: Sequence[NodeArg]) -> dict[str, str]:
    """What each input holds. A lone matrix of integers holds ids, whatever its name."""
    refuse_texts_with_images(inputs)
    roles = {}
    for arg in inputs:
        role = _role(arg) or ("ids" if len(inputs) == 1 else None)
        if not role or not _can_hold(arg, role):
            raise InputError(
                f"the model's input {arg.name!r}, {arg.type} {arg.shape}, cannot be made from text",
                hint="--text makes input_ids, attention_mask, token_type_ids and position_ids, "
                "as [batch, length]; without it, each input is read from the column of its name",
            )
        roles[arg.name] = role
    if "ids" not in roles.values():
        raise InputError("the model takes no token ids", hint="leave out --text")
    return roles


def refuse_texts_with_images(inputs: Sequence[NodeArg]) -> None:
    """optimum exports CLIP and SigLIP as one graph, of which each task needs half."""
    if takes_tokens(inputs) and any(arg.name == "pixel_values" for arg in inputs):
        tokens = [arg.name for arg in inputs if _role(arg)]
        raise InputError(
            "the model takes texts and images at once, and a job has one or the other",
            hint="name a part, as publishers ship text_model.onnx and vision_model.onnx; "
            "to cut one out, call onnx.utils.extract_model(MODEL, PART, INPUTS, OUTPUTS) with "
            f"{tokens} and ['text_embeds'], or with ['pixel_values'] and ['image_embeds']",
        )


def _can_hold(arg: NodeArg, role: str) -> bool:
    dtype = numpy_dtype(arg)
    if dtype is None or role == "has cache":
        return dtype is not None
    if role == "cache":  # It is left empty along its one open axis.
        return sum(not isinstance(size, int) for size in arg.shape[1:]) == 1
    return dtype.kind in ("iufb" if role == "mask" else "iu") and len(arg.shape) in (0, 2)


def mask_input(inputs: Sequence[NodeArg]) -> str | None:
    """The name of the one mask of a model that takes nothing but matrices of tokens."""
    masks = [arg.name for arg in inputs if _role(arg) == "mask"]
    only_tokens = takes_only_tokens(inputs) and all(len(arg.shape) == 2 for arg in inputs)
    integers = all(arg.name in masks or arg.type in _INDICES for arg in inputs)
    return masks[0] if only_tokens and integers and len(masks) == 1 else None


def fixed_length(inputs: Sequence[NodeArg]) -> int | None:
    lengths = (size for arg in inputs if not is_cache(arg.name) for size in arg.shape[1:2])
    return next((size for size in lengths if isinstance(size, int) and size > 0), None)


def _role(arg: NodeArg) -> str | None:
    # TensorFlow's exporter appends ":0".
    return "cache" if is_cache(arg.name) else _ROLES.get(arg.name.removesuffix(":0"))
