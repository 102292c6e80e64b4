"""What each kind of work knows.

A task is a folder with two modules, and its name in `TASKS`:

    options.py    `OPTIONS`, its group of options, from which flags and keywords follow
    task.py       `bind(request)`, which gives a `Task`, or None to leave the request to the next;
                  and `MODEL_FILES`, the names of any files that it reads from beside a model
"""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from shoal.base.options import OptionGroup

if TYPE_CHECKING:
    from shoal.tasks.task import Request, Task

# In the order in which they are offered a request. The last takes any.
TASKS = ("images", "text", "tables")


def option_groups() -> list[type[OptionGroup]]:
    """The most general come first."""
    return [import_module(f"{__name__}.{name}.options").OPTIONS for name in reversed(TASKS)]


def task_modules() -> list[ModuleType]:
    return [import_module(f"{__name__}.{name}.task") for name in TASKS]


def model_file_names() -> set[str]:
    return {name for module in task_modules() for name in getattr(module, "MODEL_FILES", ())}


def bind_task(request: "Request") -> "Task":
    task: Task = next(filter(None, (module.bind(request) for module in task_modules())))
    return task
