"""Makes real workers go wrong at chosen rows, through a `sitecustomize` on their path."""

import json
import os
import signal
import time
from pathlib import Path

SITE = """
import os, sys
if "SHOAL_TEST_FAULTS" in os.environ and "shoal.job.workers.worker:Worker" in sys.orig_argv:
    from job.workers.faults import install
    install()
elif "SHOAL_TEST_FAULTS" in os.environ and "--raylet-name" in " ".join(sys.orig_argv):
    # Most of Ray's processes never run shoal, and should not pay for importing it.
    def on_import(event, arguments):
        if event == "import" and arguments[0] == "shoal.tasks.tables.feeder":
            from job.workers.faults import install
            install()
    sys.addaudithook(on_import)
"""


def environment(folder):
    """The variables that make workers heed the `plan` in this folder."""
    (folder / "sitecustomize.py").write_text(SITE)
    path = [folder, Path(__file__).parents[2], os.environ.get("PYTHONPATH")]
    return {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, path))),
        "SHOAL_TEST_FAULTS": str(folder),
    }


def plan(folder, **rows):
    """Each fault befalls the first worker that meets its row, except that all `wait` there.

    That worker writes its process id to a file of the fault's name. The wait ends with the plan.
    """
    (folder / "next").write_text(json.dumps(rows))
    (folder / "next").replace(folder / "plan")


def install():
    from shoal.runtime.engine import Engine

    original, folder = Engine.run_batches, Path(os.environ["SHOAL_TEST_FAULTS"])

    def run_batches(engine, feeds, outputs=None):
        for feed in feeds:
            for name, row in json.loads((folder / "plan").read_text()).items():
                if row in feed["x"][:, 0] and (_is_first(folder / name) or name == "wait"):
                    _suffer(name, folder / "plan")
            yield from original(engine, [feed], outputs)

    Engine.run_batches = run_batches


def _is_first(path):
    own = path.with_name(str(os.getpid()))
    own.write_text(own.name)
    try:
        os.link(own, path)
    except FileExistsError:
        return False
    finally:
        own.unlink()
    return True


def _suffer(name, path):
    if name == "exit":
        os._exit(0)
    while name == "wait" and "wait" in path.read_text():
        time.sleep(0.02)
    if name != "wait":
        os.kill(os.getpid(), signal.SIGSTOP if name == "freeze" else signal.SIGKILL)
