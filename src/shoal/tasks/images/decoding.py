"""Decodes one image as a Hugging Face pipeline does, and brings it to the recipe's size."""

import importlib.util
import io
import struct
import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.ImageFile import ImageFile

from shoal.tasks.images import depth, png_text
from shoal.tasks.images.recipe import CHANNELS, FILTERS, ImageRecipe, Pixels
from shoal.tasks.media.opening import Unusable, checked_size, open_file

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
# Images above this are decoded one at a time, and so are deep ones above a quarter of it.
_LARGE_PIXELS = 1 << 25
_one_large = threading.Lock()


@dataclass(frozen=True)
class Decoded:
    """`has_more` says that the file has further frames or pages."""

    pixels: Pixels
    has_more: bool


def decode(image: str | bytes, recipe: ImageRecipe) -> Decoded:
    """From a file's path or its content."""
    with open_file(image) as file:
        checked_size(file, MOST_BYTES)
        try:
            try:
                return _decoded(file, recipe)
            except ValueError:  # Which is how Pillow refuses a PNG with much text.
                file.seek(0)
                if file.read(8) != png_text.SIGNATURE:
                    raise
            file.seek(0)
            return _decoded(io.BytesIO(png_text.without_text(file.read())), recipe)
        except (Unusable, MemoryError):
            raise
        except depth.UnknownLevels as reason:
            raise Unusable(str(reason)) from None
        except UnidentifiedImageError:
            raise Unusable("not an image in a format that shoal reads") from None
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            raise Unusable(f"too large: more than the limit of {MOST_PIXELS:,} pixels") from None
        except Exception as error:  # Pillow's readers raise whatever damaged data leads to.
            raise Unusable(f"a broken image ({error or type(error).__name__})") from None


def _checked_pixels(image: Image.Image, recipe: ImageRecipe) -> int:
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


def _decoded(file: BinaryIO, recipe: ImageRecipe) -> Decoded:
    reopen = partial(Image.open, file, formats=_FORMATS)
    with reopen() as image:
        is_deep = depth.is_deep(image)
        is_large = _checked_pixels(image, recipe) * (4 if is_deep else 1) > _LARGE_PIXELS
        with _one_large if is_large else nullcontext():
            if image.format == "JPEG2000" and not is_deep:
                depth.check_jpeg_2000(image, file, len(CHANNELS[recipe.channels]) == 4)
            pixels = _deep_pixels(reopen, recipe) if is_deep else _pixels(image, recipe)
            return Decoded(pixels, _has_more(image))


def _has_more(image: Image.Image) -> bool:
    with suppress(Exception):  # Damage after the first frame does that frame no harm.
        # A camera's JPEG may carry previews and maps of depth or brightness.
        return image.format != "MPO" and getattr(image, "is_animated", False)
    return True


def _pixels(opened: ImageFile, recipe: ImageRecipe) -> Pixels:
    mode = _MODES[len(CHANNELS[recipe.channels])]
    level = opened.info.get("transparency")
    if opened.format == "PNG" and opened.mode == "L" and isinstance(level, int):
        # Pillow stretches 2 or 4 bits of grey to 8, but not the level that is transparent.
        white = {"L;2": 3, "L;4": 15}.get(str(opened.tile[0].args), 255)
        opened.info["transparency"] = (level & white) * (255 // white)
    image = _upright(opened)
    if mode != "RGBA":  # Alpha is dropped, not blended. Pillow would warn of that for a palette.
        image.info.pop("transparency", None)
    image = _fitted(image if image.mode == mode else image.convert(mode), recipe)
    return np.asarray(image).reshape(image.height, image.width, -1)


def _deep_pixels(reopen: Callable[[], ImageFile], recipe: ImageRecipe) -> Pixels:
    def fitted(plane: depth.Plane) -> depth.Plane:
        return np.asarray(_fitted(Image.fromarray(plane), recipe))

    count = len(CHANNELS[recipe.channels])
    colours = depth.deep_planes(reopen, _upright, count)
    alpha = [colours.pop()] if count == 4 else []
    size = colours[0].shape
    if alpha and recipe.resample != "nearest" and recipe.resized(*size) != size:
        # As Pillow resizes bytes, so that invisible colours do not bleed into their neighbours.
        colours = [fitted(each * alpha[0] / 255) for each in colours]
        alpha = [fitted(alpha[0])]
        colours = depth.unmultiplied(colours, alpha[0])
    else:
        colours, alpha = list(map(fitted, colours)), list(map(fitted, alpha))
    planes = colours * (min(count, 3) // len(colours)) + alpha
    return np.stack(planes, axis=-1).clip(0, 255)  # Sharp filters overshoot.


def _fitted(image: Image.Image, recipe: ImageRecipe) -> Image.Image:
    height, width = recipe.resized(image.height, image.width)
    if (width, height) != image.size:
        image = image.resize((width, height), FILTERS.index(recipe.resample))
    if recipe.crop:  # Where the image is the smaller, this pads it with black.
        top, left = (height - recipe.crop[0]) // 2, (width - recipe.crop[1]) // 2
        image = image.crop((left, top, left + recipe.crop[1], top + recipe.crop[0]))
    return image
