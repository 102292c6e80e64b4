from contextlib import ExitStack
from functools import cache

import pytest
from group.teams import team


@pytest.fixture(scope="module")
def teams():
    """A group of threads by its size, for tests in which no member is lost."""
    with ExitStack() as stack:
        yield cache(lambda size: stack.enter_context(team(*["auto"] * size)))
