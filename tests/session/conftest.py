import onnx
import pytest
from session.models import dense

import shoal


@pytest.fixture
def path(tmp_path):
    onnx.save(dense(), tmp_path / "dense.onnx")
    return str(tmp_path / "dense.onnx")


@pytest.fixture
def patched():
    shoal.patch()
    yield
    shoal.unpatch()
