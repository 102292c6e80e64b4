"""`shoal serve`: models behind HTTP."""

import importlib.util
from typing import Annotated

import typer

from shoal.base.options import NO_OPTIONS, Options
from shoal.cli import options
from shoal.cli.data_flags import with_data_flags
from shoal.cli.display import note, say
from shoal.errors import UnsupportedError
from shoal.tables.table_options import AS_SAVED, TableOptions
from shoal.tasks.outputs.label_options import LabelOptions
from shoal.tasks.outputs.output_options import OutputOptions

_EXTRA = (
    "httptools",
    "msgspec",
    "prometheus_client",
    "python_multipart",
    "starlette",
    "uvicorn",
    "uvloop",
)


def _limit(flag: str, metavar: str, help: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(flag, metavar=metavar, min=1, help=help)
    return option


@with_data_flags(OutputOptions, LabelOptions)
def serve(
    models: Annotated[
        list[str],
        typer.Argument(
            metavar="[NAME=]MODEL...",
            help="An .onnx file or its folder, or hf://OWNER/REPO[/PATH]. "
            "Its name is that of its repository, folder or file, unless NAME is given.",
        ),
    ],
    host: Annotated[
        str,
        typer.Option("--host", metavar="ADDRESS", help="Beyond loopback, give --api-key too."),
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option("--port", metavar="N", min=0, max=65535, help="0 takes any free one.")
    ] = 8000,
    api_key: Annotated[
        str | None,
        typer.Option(
            "--api-key", metavar="KEY", envvar="SHOAL_API_KEY", help="What clients must send."
        ),
    ] = None,
    no_auth: Annotated[
        bool, typer.Option("--no-auth", help="Answer anybody who can reach --host.")
    ] = False,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(
            "--allow-host", metavar="NAME", help="Answer to this name too, as behind a proxy."
        ),
    ] = None,
    workers: Annotated[
        int | None,
        _limit(
            "--workers", "N", "Run the models in N processes, so that a crash costs no request."
        ),
    ] = None,
    max_body: Annotated[int, _limit("--max-body", "MIB", "The largest request.")] = 32,
    max_rows: Annotated[int, _limit("--max-rows", "N", "The most rows in a request.")] = 10_000,
    max_queue: Annotated[
        int, _limit("--max-queue", "N", "The most requests that a model holds.")
    ] = 256,
    keep: options.Keep = None,
    task_options: Options = NO_OPTIONS,
    table: TableOptions = AS_SAVED,
    tolerance: options.Tolerance = None,
    threads: options.Threads = None,
    device: options.Device = "cpu",
    shards: options.Shards = None,
    cache_dir: options.CacheDir = None,
) -> None:
    """Serve models to the clients of OpenAI, Cohere, Jina, Triton and KServe, and to curl.

    A request gets the answer that `shoal run` would write. SIGTERM finishes what was accepted.
    """
    options.check_arithmetic(device, tolerance)
    if missing := next((name for name in _EXTRA if not importlib.util.find_spec(name)), None):
        raise UnsupportedError(
            f"serving needs {missing}, which is not installed",
            hint="install shoal's extra `serve` (pip install '.[serve]' in its folder)",
        )
    from shoal.job.options import Job
    from shoal.serve.http import listening
    from shoal.serve.http.access import AccessControl, is_loopback
    from shoal.serve.http.application import AsgiApplication
    from shoal.serve.settings import Limits, ServerSettings, named_models

    if not (is_loopback(host) or api_key or no_auth):
        raise typer.BadParameter(
            f"anybody who can reach {host or 'this machine'} could use the models; "
            "add --api-key KEY or set SHOAL_API_KEY, or add --no-auth",
            param_hint="--host",
        )
    job = Job(
        None,
        None,
        None,
        tuple(keep or ()),
        task_options,
        threads,
        cache_dir,
        tolerance=tolerance,
        device=device,
        workers=workers,
        shards=shards,
        table=table,
    )
    settings = ServerSettings(
        named_models(models), job, Limits(max_body << 20, max_rows, max_queue)
    )
    access = AccessControl(api_key, allow_host or (), is_local=is_loopback(host))
    application = AsgiApplication(settings, access, note)
    with listening.listen(host, port) as listener:
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        say(f"listening on {url}")
        names = ", ".join(name for name, _ in settings.models)
        listening.serve(application, listener, lambda: say(f"ready: {names}"))
