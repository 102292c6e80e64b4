"""A run of a model over a table, from file to file."""

from shoal.job.options import Job, Reporter, Summary, TextOptions
from shoal.job.run import run_job, sample_feeds

__all__ = ["Job", "Reporter", "Summary", "TextOptions", "run_job", "sample_feeds"]
