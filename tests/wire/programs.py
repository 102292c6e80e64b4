"""Programs that some tests need and pip cannot install. `.ci/run` installs and requires them."""

import os
import shutil

import pytest


def require(found, package):
    """`found`, unless it is empty: then the test is skipped, or fails where that is not allowed."""
    if not found:
        stop = pytest.fail if os.environ.get("SHOAL_TESTS_REQUIRE_PROGRAMS") else pytest.skip
        stop(f"needs Debian's {package}")
    return found


def program(name, package):
    return require(shutil.which(name), package)
