"""Shares a command's options among its models."""

from dataclasses import replace

from shoal.base.options import NO_OPTIONS, OptionGroup, Options
from shoal.job.options import Job
from shoal.job.setup import wanted_by
from shoal.serve.settings import ServerSettings
from shoal.tasks.generate.options import GenerateOptions
from shoal.tasks.generate.task import generating_graphs
from shoal.tasks.images.options import ImageOptions
from shoal.tasks.tables.options import ColumnOptions
from shoal.tasks.text.options import TextOptions
from shoal.tasks.transcribe.options import AudioOptions


def jobs_of(settings: ServerSettings) -> dict[str, Job]:
    """Options for one kind of model go to those of that kind. Any others go to all."""
    jobs = {name: replace(settings.job, model=model) for name, model in settings.models}
    groups = settings.job.options.groups
    if len(jobs) == 1 or not groups:
        return jobs
    kinds = {name: _own_options(job) for name, job in jobs.items()}
    general = [group for group in groups if type(group) not in kinds.values()]
    return {
        name: replace(job, options=Options.of(*general, job.options[kinds[name]]))
        for name, job in jobs.items()
    }


def _own_options(job: Job) -> type[OptionGroup]:
    wanted = wanted_by(replace(job, options=NO_OPTIONS))
    if wanted.audio:
        return AudioOptions
    if generating_graphs(job.model, NO_OPTIONS, job.cache_dir):
        return GenerateOptions
    return TextOptions if wanted.text() else ImageOptions if wanted.images() else ColumnOptions
