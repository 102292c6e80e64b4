"""Which of a model's axes hold an image's channels, height and width."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.errors import InputError, UnsupportedError
from shoal.model.signature import NodeArg, numpy_dtype
from shoal.tasks.images.recipe import Size
from shoal.tasks.token_inputs import refuse_texts_with_images

LAYOUTS = ("nchw", "nhwc")
_CHANNEL_COUNTS = (1, 3, 4)
_TYPES = ("float", "float16", "double", "uint8", "int32", "int64")


@dataclass(frozen=True)
class ImageInput:
    """`layout` has a letter for each axis. Without a "c" among them, the image is grey."""

    arg: NodeArg
    layout: str

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(numpy_dtype(self.arg))

    @property
    def batch(self) -> int | None:
        return self._fixed("n")

    @property
    def channels(self) -> int | None:
        return self._fixed("c") if "c" in self.layout else 1

    @property
    def size(self) -> tuple[int | None, int | None]:
        return self._fixed("h"), self._fixed("w")

    def takes(self, size: Size) -> bool:
        return all(fixed in (None, side) for fixed, side in zip(self.size, size, strict=True))

    def allocate(
        self, rows: int, height: int, width: int, channels: int
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        """A tensor for this input, and a view of it as [row, channel, height, width]."""
        sizes = {"n": rows, "c": channels, "h": height, "w": width}
        tensor = np.empty([sizes[axis] for axis in self.layout], self.dtype)
        if "c" not in self.layout:
            return tensor, tensor[:, None]
        return tensor, np.moveaxis(tensor, self.layout.index("c"), 1)

    def _fixed(self, axis: str) -> int | None:
        return _fixed(self.arg.shape[self.layout.index(axis)])


def could_be_image(arg: NodeArg) -> bool:
    return len(arg.shape) in (3, 4) and arg.type in [f"tensor({each})" for each in _TYPES]


def image_input(
    inputs: Sequence[NodeArg],
    asked: str | None,
    denotations: Callable[[str], Sequence[str]],
    usual: str | None,
) -> ImageInput:
    """The layout is the one `asked` for, or shows in the model, or else is the `usual` one."""
    refuse_texts_with_images(inputs)
    arg = inputs[0]
    spelled = "; ".join(f"{each.name!r}, {each.type} {each.shape}" for each in inputs[:4])
    if len(inputs) > 1 or not could_be_image(arg):
        raise UnsupportedError(
            f"a job on images needs a model with one input, a batch of images, not {spelled}",
            hint="export the part of the model that takes the images, or call it from Python",
        )
    sizes = list(map(_fixed, arg.shape))
    if len(sizes) == 3:
        if 3 in (sizes[0], sizes[2]) or asked:
            raise UnsupportedError(
                f"the model's input {spelled} lacks an axis for the batch or for the channels",
                hint="export the model with an input such as [batch, 3, height, width]",
            )
        return ImageInput(arg, "nhw")
    axes = {layout: layout.index("c") for layout in LAYOUTS}
    possible = [each for each in LAYOUTS if sizes[axes[each]] in (None, *_CHANNEL_COUNTS)]
    if not possible or (asked and asked not in possible):
        raise InputError(
            f"the model's input {spelled} has no axis of 1, 3 or 4 channels"
            + (f" where {asked} puts it" if asked else ""),
            hint="check that the model takes images" + (", and --layout" if asked else ""),
        )
    if asked or len(possible) == 1:
        return ImageInput(arg, asked or possible[0])
    denoted = dict(enumerate(denotations(arg.name)))
    for found in (
        [each for each in possible if denoted.get(axes[each]) == "DATA_CHANNEL"],
        [each for each in possible if sizes[axes[each]]],
        [each for each in possible if "channel" in str(arg.shape[axes[each]]).lower()],
        [usual] if usual else [],
    ):
        if len(found) == 1:
            return ImageInput(arg, found[0])
    raise InputError(
        f"the model's input {spelled} does not show which axis has the channels",
        hint="say so with --layout nchw or --layout nhwc",
    )


def _fixed(size: int | str | None) -> int | None:
    return size if isinstance(size, int) and size > 0 else None
