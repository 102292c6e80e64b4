"""The flags for images, which `run`, `tune` and `bench` all take."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Annotated, Any

import typer

from shoal.errors import InputError

# By the name of the argument of `image_options`: the value's name and the help.
_FLAGS = {
    "image": ("COLUMN", "The column of images or their paths. Default: the only such column."),
    "preprocessor": (
        "FILE|none",
        "A preprocessor_config.json. Default: the one beside the model, else the model's "
        "metadata. The next flags override either.",
    ),
    "resize": ("N|HxW", "Resize each image's shorter side to N, or stretch it to H by W."),
    "crop": ("N|HxW", "Then keep this much of its centre."),
    "resample": ("FILTER", "nearest, bilinear, bicubic, lanczos, box or hamming."),
    "channels": ("ORDER", "rgb, bgr, grey, rgba or bgra."),
    "layout": ("nchw|nhwc", "Where the channels are, if the input's shape does not show it."),
    "pixel_range": ("BLACK,WHITE", "The values of black and white, such as 0,1 or 0,255."),
    "mean": ("R,G,B", "Then subtract this from each channel, in the model's order."),
    "std": ("R,G,B", "Then divide each channel by this."),
}


def with_image_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Put the flags in place of the command's parameter `images`, which gets their values."""

    @functools.wraps(command)
    def wrapped(**arguments: Any) -> None:
        given = {name: value for name in _FLAGS if (value := arguments.pop(name)) is not None}
        if given and not arguments["data"]:
            raise typer.BadParameter("it needs DATA", param_hint=_flag(next(iter(given))))
        # What Pillow warns of either does not touch the pixels, or rejects the row with a reason.
        warnings.filterwarnings("ignore", module=r"PIL\.")
        command(**arguments, images=_checked(given) if given else None)

    signature = inspect.signature(command)
    parameters = list(signature.parameters.values())
    at = list(signature.parameters).index("images")
    parameters[at : at + 1] = [
        parameters[at].replace(
            name=name,
            annotation=Annotated[str | None, typer.Option(_flag(name), metavar=value, help=text)],
        )
        for name, (value, text) in _FLAGS.items()
    ]
    wrapped.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    wrapped.__annotations__ = {each.name: each.annotation for each in parameters}
    return wrapped


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _checked(given: dict[str, Any]) -> Any:
    from shoal.job.image_options import image_options

    try:
        return image_options(**given)
    except InputError as error:
        raise typer.BadParameter(f"{error.message}; {error.hint}") from None
