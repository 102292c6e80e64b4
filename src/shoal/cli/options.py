"""The arguments and options that the commands share."""

import re
from pathlib import Path
from typing import Annotated

import typer

from shoal.base.settings import check_device, check_tolerance
from shoal.errors import InputError

Model = Annotated[
    str,
    typer.Argument(metavar="MODEL", help="An .onnx file or its folder, or hf://OWNER/REPO[/PATH]."),
]
_DATA = typer.Argument(
    metavar="DATA",
    help="A table: a file, a folder or glob of parts, s3://BUCKET/KEY, or - for standard input. "
    "Or a folder or glob of images, recordings or documents (.txt, .md).",
)
Data = Annotated[str, _DATA]
OptionalData = Annotated[str | None, _DATA]
Shape = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="INPUT:N,N", help="Without DATA, an input's shape. Repeats."),
]
Tolerance = Annotated[
    float | None,
    typer.Option(
        "--tolerance",
        metavar="E",
        help="Use cheaper arithmetic, within this relative error in the outputs, such as 1e-2.",
    ),
]
Threads = Annotated[
    int | None,
    typer.Option(
        "--threads", metavar="N", min=1, help="Default: one for each CPU that shoal may use."
    ),
]
Keep = Annotated[
    list[str] | None,
    typer.Option("--keep", metavar="COL,COL", help="Columns to copy to the output."),
]
Shards = Annotated[
    int | None,
    typer.Option("--shards", metavar="N", min=1, help="Split the model over N processes."),
]
Device = Annotated[
    str, typer.Option("--device", metavar="D", help="Where to run: cpu, cuda or cuda:N.")
]
# `readable=False` leaves files to shoal's own checks, which give a hint and exit with 1.
CacheDir = Annotated[
    Path | None,
    typer.Option(
        "--cache-dir",
        metavar="DIR",
        readable=False,
        help="Where compiled and tuned kernels are kept. "
        "Default: SHOAL_CACHE_DIR, else the user's cache.",
    ),
]


def check_arithmetic(device: str, tolerance: float | None) -> None:
    """A bad value of either flag is wrong usage."""
    for flag, check, value in (
        ("--device", check_device, device),
        ("--tolerance", check_tolerance, tolerance),
    ):
        try:
            check(value)
        except InputError as error:
            raise typer.BadParameter(f"{error.message}; {error.hint}", param_hint=flag) from None


def parse_shapes(entries: list[str] | None, data: str | None) -> list[dict[str, list[int]]]:
    """Each feed's shapes by input. An input that is named again starts another feed."""
    if entries and data:
        raise typer.BadParameter("DATA sets the shapes, so give only one", param_hint="--shape")
    feeds: list[dict[str, list[int]]] = []
    for entry in entries or ():
        name, _, sizes = entry.rpartition(":")
        if not name or not re.fullmatch(r"[1-9]\d{0,9}(,[1-9]\d{0,9})*", sizes):
            raise typer.BadParameter(f"{entry!r} is not like x:1,3,224,224", param_hint="--shape")
        if not feeds or name in feeds[-1]:
            feeds.append({})
        feeds[-1][name] = [int(size) for size in sizes.split(",")]
    return feeds
