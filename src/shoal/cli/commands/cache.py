"""`shoal cache`: find and empty the cache."""

from pathlib import Path
from typing import Annotated

import typer

from shoal.base.plurals import counted
from shoal.cli import options
from shoal.cli.display import say
from shoal.errors import DataError

app = typer.Typer(help="Find or empty the cache of plans, kernels and tuning results.")


@app.command("dir")
def show_folder(cache_dir: options.CacheDir = None) -> None:
    """Print the cache's folder."""
    from shoal.base.cache import Cache

    print(Cache(cache_dir).folder)


@app.command()
def clean(cache_dir: options.CacheDir = None) -> None:
    """Remove every entry. Models are compiled again when next used, and need tuning again."""
    _remove(cache_dir, None)


@app.command()
def prune(
    days: Annotated[float, typer.Option("--days", metavar="N", min=0, help="Keep this many.")] = 30,
    cache_dir: options.CacheDir = None,
) -> None:
    """Remove the entries that have not been used for some days."""
    _remove(cache_dir, days)


def _remove(folder: Path | None, unused_days: float | None) -> None:
    from shoal.base.cache import Cache

    cache = Cache(folder)
    try:
        files, size = cache.prune(unused_days)
    except OSError as error:
        raise DataError(
            f"cannot remove {error.filename}: {error.strerror}", hint="check who owns the folder"
        ) from error
    say(f"removed {counted(files, 'file')} ({size / 1e6:,.1f} MB) from {cache.folder}")
