"""How an image becomes numbers, as data that can be printed and compared."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Height, then width.
Size = tuple[int, int]
# Height × width × channels, from 0 to 255: bytes, or floats if the image has more than 8 bits.
Pixels = NDArray[np.uint8] | NDArray[np.float32]
# In the order in which Pillow numbers them.
FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
# Where each of the model's channels lies in a decoded pixel.
CHANNELS = {
    "rgb": (0, 1, 2),
    "bgr": (2, 1, 0),
    "grey": (0,),
    "rgba": (0, 1, 2, 3),
    "bgra": (2, 1, 0, 3),
}
LONGEST_SIDE = 8192


@dataclass(frozen=True)
class ImageRecipe:
    """The steps, in their order. A `resize` of one number is the shorter side's new length.

    Black and white become `pixel_range`, and then each channel (x − mean) / std. With `linear`,
    sRGB's curve is undone first.
    """

    channels: str = "rgb"
    resize: int | Size | None = None
    resample: str = "bilinear"
    crop: Size | None = None
    linear: bool = False
    pixel_range: tuple[float, float] = (0.0, 255.0)
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    @property
    def size(self) -> Size | None:
        """The result's size, unless that depends on the image."""
        return self.crop or (self.resize if isinstance(self.resize, tuple) else None)

    @property
    def normalises(self) -> bool:
        return any(self.mean) or set(self.std) != {1}

    def resized(self, height: int, width: int) -> Size:
        if not isinstance(self.resize, int):
            return self.resize or (height, width)
        longer = int(self.resize * max(height, width) / min(height, width))
        return (longer, self.resize) if width <= height else (self.resize, longer)

    def values(self, dtype: np.dtype[Any], given: NDArray[Any] | None = None) -> NDArray[Any]:
        """What the given levels become, or else all 256 bytes, as a row for each channel."""
        count = len(CHANNELS[self.channels])
        levels = np.array([np.arange(256)] * count if given is None else given, np.float64)
        if self.linear:  # Alpha has no curve.
            x = levels[:3] / 255
            levels[:3] = 255 * np.where(x <= 0.04045, x / 12.92, ((x + 0.055) / 1.055) ** 2.4)
        black, white = self.pixel_range
        scaled = levels * ((white - black) / 255) + black
        if dtype.kind != "f":
            return scaled.round().astype(dtype)
        # In float32, as in transformers, whose numbers these then are to the last bit.
        mean, std = (np.array(each, np.float32)[:, None] for each in (self.mean, self.std))
        return ((scaled.astype(np.float32) - mean) / std).astype(dtype)

    def describe(self) -> str:
        steps = ["grey" if self.channels == "grey" else self.channels.upper()]
        if isinstance(self.resize, int):
            steps.append(f"shorter side resized to {self.resize} ({self.resample})")
        elif self.resize:
            steps.append(f"resized to {spell_size(self.resize)} ({self.resample})")
        else:
            steps.append("not resized")
        steps += [f"centre cropped to {spell_size(self.crop)}"] if self.crop else []
        steps += ["sRGB made linear"] if self.linear else []
        steps.append("values from {:g} to {:g}".format(*self.pixel_range))
        if self.normalises:
            mean, std = (",".join(f"{x:g}" for x in each) for each in (self.mean, self.std))
            steps.append(f"normalised with mean {mean} and std {std}")
        return "; ".join(steps)


def spell_size(size: tuple[int | None, int | None]) -> str:
    return "x".join(str(side or "?") for side in size)
