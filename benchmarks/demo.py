"""One round of the embedding job, with whatever the user's cache holds."""

import tempfile
from pathlib import Path

from benchmarks.common import heading
from benchmarks.job import check_vectors, compare

if __name__ == "__main__":
    heading("The same job again, beside ONNX Runtime")
    with tempfile.TemporaryDirectory() as folder:
        compare(Path(folder), cache=None, rounds=1)
        check_vectors(Path(folder))
