"""The corrections that shoal's results have had, so that a job never mixes old rows with new.

A checkpoint records the revision of the results in it. A change that alters any job's results, by
more than rounding, raises `REVISION` and lists here a test of the jobs that it could reach. The
tests run only for an older checkpoint, so they may read the whole table. In doubt they say yes.
"""

from shoal.job.options import Job
from shoal.job.setup import Setup

REVISION = 2


def corrected_since(revision: int, job: Job, setup: Setup) -> str | None:
    """What this job now does otherwise than at that revision, if anything."""
    from shoal.job.resume.corrections import computing, reading

    model, table = computing.ModelTests(job, setup), reading.TableTests(job, setup)
    corrections = (
        (1, "the rare rows that a tolerance missed", model.is_narrowed),
        (1, "answers that ONNX Runtime got wrong", model.misleads_ort),
        (1, "the positions of Resize", model.resizes_by_sizes),
        (1, "the rounding of convolutions and quotients", model.shows_rounding),
        (1, "the drift of long sums", model.has_long_sums),
        (1, "how quotes are read", table.has_odd_quotes),
        (1, "how the decimal mark is found", table.has_guessed_mark),
        (1, "the digits of JSON numbers", table.has_respelled_numbers),
        (1, "how kept times and texts are written", table.has_odd_kept_values),
        (1, "how kept infinities are written", table.has_kept_infinities),
        (1, "empty and respelled categories", lambda: table.has_odd_categories(model.categories())),
        (1, "how images are decoded", table.has_odd_images),
        (1, "the check for damaged pages", table.is_damaged),
        (2, "the angles that follow from STFT", model.has_spectra),
        (2, "absent members in JSON parts", table.has_unnoticed_members),
    )
    return next((what for at, what, reaches in corrections if at > revision and reaches()), None)
