"""What each kind of work knows.

A task is a folder with two modules, and its name in `TASKS`:

    options.py    `OPTIONS`, its group of options, from which flags and keywords follow
    task.py       `bind(request)`, which gives a `Task`, or None to leave the request to the next,
                  and `suggest(model, inputs, outputs)`, a `Suggestion` for a model that it takes

Every start imports these two, so they import the task itself only once it is chosen. Each kind of
work has a name among the choices of `--task`, and the files that it reads are in
`model_files.NAMES`. A task for several graphs goes early in `TASKS`, and looks at the model's files
without asking for `request.engine`, since such a folder has no one file to load.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING

from shoal.base.options import OptionGroup
from shoal.errors import InputError
from shoal.tasks.options import TaskOptions

if TYPE_CHECKING:
    from shoal.model.signature import NodeArg
    from shoal.tasks.task import Request, Task

# In the order in which they are offered a request. The last takes any.
TASKS = ("transcribe", "generate", "text", "images", "tables")


@dataclass(frozen=True)
class Suggestion:
    """What follows `shoal run MODEL` in a command that suits the model, and a word on why."""

    arguments: str
    remark: str = ""


def option_groups() -> list[type[OptionGroup]]:
    """The most general come first."""
    own = [import_module(f"{__name__}.{name}.options").OPTIONS for name in TASKS]
    return [TaskOptions, own[-1], *own[:-1]]


def task_modules() -> list[ModuleType]:
    return [import_module(f"{__name__}.{name}.task") for name in TASKS]


def import_option_classes() -> None:
    """Those that `Task.portable_options` can hold, among them each task's `recipe`."""
    task_modules()
    for name in filter(find_spec, (f"{__name__}.{name}.recipe" for name in TASKS)):
        import_module(name)


def bind_task(request: "Request") -> "Task":
    task: Task = next(filter(None, (module.bind(request) for module in task_modules())))
    if (asked := request.options[TaskOptions].task) not in (None, task.name):
        raise InputError(
            f"--task {asked} does not go with this model and data", hint="leave out --task"
        )
    return task


def suggest_run(
    model: str, inputs: "Sequence[NodeArg]", outputs: "Sequence[NodeArg]"
) -> Suggestion | None:
    """None for a model that no job suits."""
    offers = (module.suggest(model, inputs, outputs) for module in task_modules())
    return next(filter(None, offers), None)
