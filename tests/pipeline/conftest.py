import pytest
from cli.conftest import folder
from job.workers.models import write_network

__all__ = ["folder"]


@pytest.fixture
def net(folder):
    return write_network()
