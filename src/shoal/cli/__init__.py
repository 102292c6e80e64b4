"""The `shoal` command. Each subcommand imports what it needs only when it runs."""

import gc
import logging
import os
import signal
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Annotated

import typer

from shoal.base.settings import check_platform, configure_process
from shoal.cli.commands import cache
from shoal.cli.commands.bench import bench
from shoal.cli.commands.check import check
from shoal.cli.commands.edit import edit
from shoal.cli.commands.exec import CONTEXT, execute
from shoal.cli.commands.inspect import inspect
from shoal.cli.commands.log import log
from shoal.cli.commands.run import run
from shoal.cli.commands.serve import serve
from shoal.cli.commands.tune import tune
from shoal.cli.data_flags import SectionedCommand
from shoal.cli.display import WARNINGS, say, show_error
from shoal.errors import ShoalError, lacks_memory

# Some versions of typer use click's class and others their own copy, and none exports it.
_UsageError: type[Exception] = typer.BadParameter.__mro__[1]

# Plain help: rich is slow to import, and would read brackets as markup.
app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"max_content_width": 100},
)
app.command(cls=SectionedCommand)(run)
app.command(cls=SectionedCommand)(serve)
app.command("exec", context_settings=CONTEXT)(execute)
app.command(cls=SectionedCommand)(tune)
app.command(cls=SectionedCommand)(bench)
app.command()(inspect)
app.command()(check)
app.command()(edit)
app.command()(log)
app.add_typer(cache.app, name="cache")


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"shoal {version('shoal')}")
        raise typer.Exit


@app.callback()
def _shoal(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    """Run ONNX models over your data, on kernels compiled and tuned for your machine."""
    check_platform()


class _Stopped(BaseException):
    """Unwinds the command, so that it cleans up, when a signal asks it to stop."""

    def __init__(self, number: int) -> None:
        self.number = number


def invoke(args: Sequence[str]) -> int:
    """Run one command line in this process, and return its exit status."""
    try:
        status = app(list(args), prog_name="shoal", standalone_mode=False)
    except ShoalError as error:
        show_error(error.message, error.hint)
        return 1
    except _UsageError as error:
        context = getattr(error, "ctx", None)
        command = context.command_path if context else "shoal"
        message = error.format_message()  # type: ignore[attr-defined]
        show_error(message[:1].lower() + message[1:], f"see `{command} --help`")
        return 2
    except Exception as error:
        if not lacks_memory(error):
            raise
        show_error("out of memory", "use fewer --threads or a smaller --max-length")
        return 1
    return status if isinstance(status, int) else 0


def main() -> int:
    """The process's entry point: `invoke`, with the settings that belong to a whole process."""
    if sys.argv[1:2] == ["exec"]:  # Then the process is the user's program's.
        return invoke(sys.argv[1:])
    configure_process()
    logging.getLogger("shoal").addHandler(WARNINGS)
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)
        # A signal that the parent ignores, as under nohup, stays ignored.
        if number and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _stop)
    try:
        status = invoke(sys.argv[1:])
    except _Stopped as stop:
        say("interrupted")
        status = 128 + stop.number
    # Spares the exit from tracing every object of every library.
    gc.freeze()
    return status if _flush_streams() else status or 1


def _stop(number: int, frame: FrameType | None) -> None:
    raise _Stopped(number)


def _flush_streams() -> bool:
    """Whether the results were delivered. A reader that has gone away is not worth a message."""
    delivered = True
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            delivered &= stream is sys.stderr
            # Python flushes again as it exits, and would report the same failure.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    return delivered
