"""A run of a model over a table, which resumes if it is stopped."""

from shoal.job.options import ImageOptions, Job, Reporter, Summary, TextOptions
from shoal.job.run import run_job
from shoal.job.setup import sample_feeds

__all__ = ["ImageOptions", "Job", "Reporter", "Summary", "TextOptions", "run_job", "sample_feeds"]
