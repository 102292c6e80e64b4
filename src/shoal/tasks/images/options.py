"""Where the images are, and how they are preprocessed.

The checks import the recipe only when they run, since it needs NumPy.
"""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from shoal.base.options import Option, OptionGroup, flag_of
from shoal.errors import InputError

if TYPE_CHECKING:
    from shoal.tasks.images.recipe import ImageRecipe


def _filter(name: str, value: Any) -> str:
    from shoal.tasks.images.recipe import FILTERS

    return _choice(name, value, FILTERS)


def _channels(name: str, value: Any) -> str:
    from shoal.tasks.images.recipe import CHANNELS

    return _choice(name, "grey" if value == "gray" else value, CHANNELS)


def _layout(name: str, value: Any) -> str:
    from shoal.tasks.images.image_input import LAYOUTS

    return _choice(name, value, LAYOUTS)


def _range(name: str, value: Any) -> tuple[float, ...]:
    black, white = _numbers(name, value, (2,), "black's value and white's, such as 0,1")
    if black == white:
        raise _bad(name, value, "two different numbers, such as 0,1")
    return black, white


def _by_channel(name: str, value: Any) -> tuple[float, ...]:
    return _numbers(name, value, (1, 3, 4), "one number, or one for each channel")


def _divisors(name: str, value: Any) -> tuple[float, ...]:
    if not all(numbers := _by_channel(name, value)):
        raise _bad(name, value, "numbers other than 0")
    return numbers


def _sides(name: str, value: Any) -> tuple[int, ...]:
    from shoal.tasks.images.recipe import LONGEST_SIDE

    wanted = f"a number or HEIGHTxWIDTH, up to {LONGEST_SIDE}, such as 256 or 224x224"
    sides = _numbers(name, value, (1, 2), wanted)
    if not all(side.is_integer() and 1 <= side <= LONGEST_SIDE for side in sides):
        raise _bad(name, value, wanted)
    return tuple(map(int, sides))


def _numbers(name: str, value: Any, counts: Collection[int], wanted: str) -> tuple[float, ...]:
    parts = re.split("[,x×]", value) if isinstance(value, str) else value
    try:
        numbers = tuple(map(float, [parts] if isinstance(parts, int | float) else parts))
    except (TypeError, ValueError, OverflowError):
        numbers = ()
    if len(numbers) not in counts or not all(map(math.isfinite, numbers)):
        raise _bad(name, value, wanted)
    return numbers


def _choice(name: str, value: Any, choices: Collection[str]) -> str:
    if str(value).lower() not in choices:
        raise _bad(name, value, f"one of {', '.join(choices)}")
    return str(value).lower()


def _bad(name: str, value: Any, wanted: str) -> InputError:
    return InputError(f"{flag_of(name)} is {value!r}", hint=f"give {wanted}")


@dataclass(frozen=True)
class ImageOptions(OptionGroup):
    """An empty option is left to the model. The last three fields hold what a set-up has found."""

    image: Annotated[
        str | None,
        Option(
            "COLUMN",
            "The column of images or their paths. Default: the only such column.",
            read=lambda _, column: str(column),
        ),
    ] = None
    preprocessor: Annotated[
        str | None,
        Option(
            "FILE|none",
            "A preprocessor_config.json. Default: the one beside the model, else the model's "
            "metadata. The next flags override either.",
            "file or word",
        ),
    ] = None
    resize: Annotated[
        tuple[int, ...],
        Option(
            "N|HxW", "Resize each image's shorter side to N, or stretch it to H by W.", read=_sides
        ),
    ] = ()
    crop: Annotated[
        tuple[int, ...], Option("N|HxW", "Then keep this much of its centre.", read=_sides)
    ] = ()
    resample: Annotated[
        str | None,
        Option("FILTER", "nearest, bilinear, bicubic, lanczos, box or hamming.", read=_filter),
    ] = None
    channels: Annotated[
        str | None, Option("ORDER", "rgb, bgr, grey, rgba or bgra.", read=_channels)
    ] = None
    layout: Annotated[
        str | None,
        Option(
            "nchw|nhwc",
            "Where the channels are, if the input's shape does not show it.",
            read=_layout,
        ),
    ] = None
    pixel_range: Annotated[
        tuple[float, ...],
        Option("BLACK,WHITE", "The values of black and white, such as 0,1 or 0,255.", read=_range),
    ] = ()
    mean: Annotated[
        tuple[float, ...],
        Option(
            "R,G,B", "Then subtract this from each channel, in the model's order.", read=_by_channel
        ),
    ] = ()
    std: Annotated[
        tuple[float, ...], Option("R,G,B", "Then divide each channel by this.", read=_divisors)
    ] = ()
    recipe: "ImageRecipe | None" = None
    root: str | None = None
    renamed: tuple[tuple[str, str], ...] = ()


OPTIONS = ImageOptions
