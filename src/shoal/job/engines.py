"""The engine that a job's options ask for."""

from typing import TYPE_CHECKING, Any

from shoal.job.options import Job

if TYPE_CHECKING:
    from shoal.engine import Engine


def open_engine(job: Job, model: Any) -> "Engine":
    # Imported late, so that the tokenizer loads meanwhile.
    from shoal.engine import Engine

    return Engine(
        model,
        threads=job.threads,
        cache_dir=job.cache_dir,
        tolerance=job.tolerance,
        device=job.device,
    )
