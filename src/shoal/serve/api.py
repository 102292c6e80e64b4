"""The server as an ASGI application, for a host such as Ray Serve."""

import os
from collections.abc import Sequence
from typing import Any

from shoal.base.options import as_names
from shoal.base.settings import check_device, check_tolerance
from shoal.job.keywords import (
    Columns,
    File,
    Logged,
    as_path,
    check_counts,
    lists_options,
    task_options,
)
from shoal.job.options import Job
from shoal.serve.http.access import AccessControl
from shoal.serve.http.application import AsgiApplication
from shoal.serve.settings import Limits, ServerSettings, named_models
from shoal.tables.table_options import TableOptions


@lists_options(TableOptions)
def application(
    *models: File,
    api_key: str | None = None,
    no_auth: bool = False,
    allow_host: Sequence[str] = (),
    max_body: int = Limits.body >> 20,
    max_rows: int = Limits.rows,
    max_queue: int = Limits.queue,
    keep: Columns = (),
    threads: int | None = None,
    cache_dir: File | None = None,
    tolerance: float | None = None,
    device: str = "cpu",
    **options: Any,
) -> AsgiApplication:
    """Serves each `[NAME=]MODEL`, which it loads as its lifespan starts.

    The keywords are the flags of `shoal serve`. Without a key or `no_auth`, it answers only
    requests that come from this machine and are addressed to it.
    """
    check_counts(threads=threads, max_body=max_body, max_rows=max_rows, max_queue=max_queue)
    check_device(device)
    check_tolerance(tolerance)
    job = Job(
        None,
        None,
        None,
        as_names(keep),
        task_options("application", options, TableOptions),
        threads=threads,
        cache_dir=as_path(cache_dir),
        tolerance=tolerance,
        device=device,
        table=TableOptions.from_keywords(options),
    )
    limits = Limits(max_body << 20, max_rows, max_queue)
    settings = ServerSettings(named_models([os.fspath(each) for each in models]), job, limits)
    key = api_key or os.environ.get("SHOAL_API_KEY") or None
    access = AccessControl(key, as_names(allow_host), is_local=not (key or no_auth))
    return AsgiApplication(settings, access, Logged().note)
