"""`shoal exec`: run a Python program, with shoal in the place of ONNX Runtime."""

import atexit
import os
import runpy
import sys
import traceback
from importlib.util import find_spec
from typing import Annotated

import typer

from shoal.cli.display import say
from shoal.errors import InputError

# All that follows the program's name is the program's.
CONTEXT = {"allow_interspersed_args": False}


def execute(
    program: Annotated[
        str, typer.Argument(metavar="SCRIPT", help="A Python file, or with -m a module.")
    ],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[ARGS]...", help="The program's arguments.")
    ] = None,
    is_module: Annotated[bool, typer.Option("-m", help="Run a module, as Python does.")] = False,
) -> int:
    """Run a Python program, with every ONNX Runtime session in it on shoal."""
    from shoal.session import journal, patching

    if not is_module and not os.path.exists(program):
        raise InputError(f"there is no script {program!r}", hint="for a module, put -m before it")
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(program))
    # Looking for a submodule would already run its package.
    if is_module and not (program[:1].isidentifier() and find_spec(program.partition(".")[0])):
        raise InputError(f"there is no module {program!r}", hint="install it beside shoal")
    sys.argv = [program, *(arguments or ())]
    patching.patch()
    journal.start()
    # By then the program's threads and its own handlers have ended.
    atexit.register(_tell, os.getpid())
    try:
        if is_module:
            runpy.run_module(program, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(program, run_name="__main__")
    except Exception as error:
        _show_traceback(error)
        return 1
    return 0


def _show_traceback(error: Exception) -> None:
    """As Python would, without the frames that started the program."""
    trace = error.__traceback__
    for frame, _ in traceback.walk_tb(trace):
        if trace and frame.f_globals.get("__name__") in (__name__, "runpy"):
            trace = trace.tb_next
        else:
            break
    sys.excepthook(type(error), error.with_traceback(trace), trace)


def _tell(process: int) -> None:
    from shoal.session import journal

    if os.getpid() == process:
        for line in journal.lines() or ["this process made no ONNX Runtime session"]:
            say(line, "shoal:")
