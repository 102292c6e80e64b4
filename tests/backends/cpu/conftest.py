from dataclasses import replace

import pytest

from shoal.backends.cpu.language import host

# Vector lanes and registers. `make test` covers this machine's own family, `test-long` the rest.
FAMILIES = {"neon": (4, 32), "avx2": (8, 16), "avx512": (16, 32)}


@pytest.fixture(
    params=[
        pytest.param(each, id=name, marks=[] if each[0] == host().lanes else pytest.mark.long)
        for name, each in FAMILIES.items()
    ]
)
def cpu(request):
    """This CPU with each family's vector width and tiles. LLVM splits what is too wide."""
    lanes, registers = request.param
    return replace(host(), lanes=lanes, vector_registers=registers)
