"""`shoal edit`: change a model's dimensions, denotations, operator set or outputs."""

import re
from pathlib import Path
from typing import Annotated

import typer

from shoal.cli import options
from shoal.cli.display import say
from shoal.errors import InputError


def edit(
    model: options.Model,
    output: Annotated[
        Path,
        typer.Option("-o", metavar="OUT", readable=False, help="The model to write."),
    ],
    dims: Annotated[
        list[str] | None,
        typer.Option(
            "--dim",
            metavar="DIM=SIZE|NAME",
            help="Fix, free or rename a dimension, given by its name or as INPUT:AXIS. "
            "batch=8 fixes, x:0=batch frees, and batch=N renames. Repeats.",
        ),
    ] = None,
    denotations: Annotated[
        list[str] | None,
        typer.Option(
            "--denote",
            metavar="TARGET=DENOTATION",
            help="Say what a dimension means, as in x:1=DATA_CHANNEL, or an input or output, as "
            "in x=IMAGE. Repeats.",
        ),
    ] = None,
    opset: Annotated[
        int | None,
        typer.Option("--opset", metavar="N", min=1, help="Convert to this operator set."),
    ] = None,
    replace_zipmap: Annotated[
        bool,
        typer.Option("--replace-zipmap", help="Return a classifier's scores as a plain tensor."),
    ] = False,
) -> None:
    """Edit a model, and verify each edit by running it before and after."""
    if not (dims or denotations or opset or replace_zipmap):
        raise typer.BadParameter("give at least one of --dim, --denote, --opset, --replace-zipmap")
    for request in dims or ():
        _check_dim(request)
    from shoal import editing
    from shoal.editing.denotations import parse

    for request in denotations or ():
        try:
            parse(request)
        except InputError as error:
            raise typer.BadParameter(error.message, param_hint="--denote") from error
    edits = editing.Edits(dims or (), denotations or (), opset, replace_zipmap)
    files = editing.edit(model, output, edits, lambda label, text: say(text, label))
    say(f"wrote {' and '.join(map(str, files))}")


def _check_dim(request: str) -> None:
    target, _, new = request.rpartition("=")
    if not target or not new.strip():
        problem = "is not like batch=8 or x:0=batch"
    elif re.fullmatch(r"[-+.,\d\s?]+", new) and not re.fullmatch("[1-9][0-9]{0,9}", new):
        problem = "gives neither a size from 1 up nor a name; to free a dimension, name it"
    else:
        return
    raise typer.BadParameter(f"{request!r} {problem}", param_hint="--dim")
