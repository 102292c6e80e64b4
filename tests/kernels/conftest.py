from dataclasses import replace

import pytest

from shoal.backends.cpu.language import host


@pytest.fixture(params=[(4, 32), (8, 16), (16, 32)], ids=["neon", "avx2", "avx512"])
def cpu(request):
    """This CPU with each family's vector width and tiles. LLVM splits what is too wide."""
    lanes, registers = request.param
    return replace(host(), lanes=lanes, vector_registers=registers)
