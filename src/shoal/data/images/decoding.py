"""Decodes one image as a Hugging Face pipeline does, and brings it to the recipe's size."""

import importlib.util
import io
import os
import stat
import struct
import threading
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from shoal.data.images.recipe import CHANNELS, FILTERS, Recipe

# Where Pillow starts to suspect a bomb. It holds a pixel in four bytes.
MOST_PIXELS = 89_478_485
MOST_BYTES = 512 << 20
# Pillow knows many more, one of which starts Ghostscript.
_FORMATS = ["JPEG", "PNG", "GIF", "BMP", "PPM", "WEBP", "TIFF", "JPEG2000"]
_FORMATS += ["AVIF"] if importlib.util.find_spec("PIL.AvifImagePlugin") else []
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
# What sets an image upright, by its EXIF orientation.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Images above this are decoded one at a time, however many threads there are.
_LARGE_PIXELS = 1 << 25
_one_large = threading.Lock()


class Unusable(Exception):
    """The reason for which an image's row is rejected."""


@dataclass(frozen=True)
class Decoded:
    """`pixels` is height × width × channels. `is_clipped` says that levels did not fit bytes."""

    pixels: NDArray[np.uint8]
    is_clipped: bool


def decode(image: str | bytes, recipe: Recipe) -> Decoded:
    """From a file's path or its content."""
    with io.BytesIO(image) if isinstance(image, bytes) else _open(image) as file:
        size = file.seek(0, os.SEEK_END)
        if not size:
            raise Unusable("an empty file")
        if size > MOST_BYTES:
            raise Unusable(f"too large: {size:,} bytes, where the limit is {MOST_BYTES:,}")
        try:
            with Image.open(file, formats=_FORMATS) as opened:
                is_large = _checked_pixels(opened, recipe) > _LARGE_PIXELS
                with _one_large if is_large else nullcontext():
                    return _decoded(opened, recipe)
        except (Unusable, MemoryError):
            raise
        except UnidentifiedImageError:
            raise Unusable("not an image in a format that shoal reads") from None
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            raise Unusable(f"too large: more than the limit of {MOST_PIXELS:,} pixels") from None
        except Exception as error:  # Pillow's readers raise whatever damaged data leads to.
            raise Unusable(f"a broken image ({error or type(error).__name__})") from None


def _open(path: str) -> BinaryIO:
    def without_waiting(name: str, flags: int) -> int:
        return os.open(name, flags | os.O_NONBLOCK)

    try:
        # Merely opening a device can do things, and a pipe would never end.
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise Unusable("a folder, device or pipe, not a file")
        return open(path, "rb", opener=without_waiting)
    except OSError as error:
        raise Unusable(f"cannot be read ({error.strerror})") from None
    except ValueError:
        raise Unusable("not a possible name for a file") from None


def _checked_pixels(image: Image.Image, recipe: Recipe) -> int:
    """The most pixels that it will have, from its header alone. Enlarging a strip adds many."""
    width, height = image.size
    resized = recipe.resized(height, width)
    pixels = max(width * height, resized[0] * resized[1])
    if pixels > MOST_PIXELS:
        once = "" if pixels == width * height else " once resized"
        raise Unusable(
            f"too large: {width:,} × {height:,} pixels, "
            f"which{once} is more than the limit of {MOST_PIXELS:,}"
        )
    return pixels


def _upright(image: Image.Image) -> Image.Image:
    """Not Pillow's exif_transpose, which writes the other tags back and fails on a mistyped one."""
    image.load()  # This turns a TIFF, and removes its tag.
    try:
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, struct.error):  # Viewers pass over unreadable EXIF too.
        return image
    return image if turn is None else image.transpose(turn)


def _fits_bytes(levels: NDArray[Any]) -> bool:
    """Floats from 0 to 1 do not: they would all become black."""
    low, high = levels.min(), levels.max()
    return bool(low >= 0 and high <= 255 and not (levels.dtype.kind == "f" and 0 < high <= 1))


def _decoded(image: Image.Image, recipe: Recipe) -> Decoded:
    image = _upright(image)
    is_clipped = image.mode[0] in "IF" and not _fits_bytes(np.asarray(image))
    mode = _MODES[len(CHANNELS[recipe.channels])]
    if mode != "RGBA":  # Alpha is dropped, not blended. Pillow would warn of that for a palette.
        image.info.pop("transparency", None)
    if image.mode != mode:
        image = image.convert(mode)
    height, width = recipe.resized(image.height, image.width)
    if (width, height) != image.size:
        image = image.resize((width, height), FILTERS.index(recipe.resample))
    if recipe.crop:  # Where the image is the smaller, this pads it with black.
        top, left = (height - recipe.crop[0]) // 2, (width - recipe.crop[1]) // 2
        image = image.crop((left, top, left + recipe.crop[1], top + recipe.crop[0]))
    return Decoded(np.asarray(image).reshape(image.height, image.width, -1), is_clipped)
