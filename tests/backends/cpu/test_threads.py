import ctypes
import os
import sys

import pytest

from shoal.backends.cpu.language import Function, compile_module, host, link
from shoal.backends.cpu.threads.runtime import leave_core


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a thread its core")
@pytest.mark.parametrize("count", [1, 2])
def test_a_thread_leaves_its_core_if_it_may_and_keeps_its_affinity(count):
    k = Function("move", 0, host())
    before = k.call("sched_getcpu", [], "int32").cast("int64")
    leave_core(k, before)
    k.leave((~k.call("sched_getcpu", [], "int32").cast("int64").equals(before)).cast("int64"))
    move = ctypes.CFUNCTYPE(ctypes.c_int64)(link(compile_module([k], host()), ["move"])["move"])
    original = os.sched_getaffinity(0)
    allowed = set(sorted(original)[:count])
    os.sched_setaffinity(0, allowed)
    try:
        # Linux is free to move it back at once.
        assert any(move() for _ in range(20)) == (len(allowed) > 1)
        assert os.sched_getaffinity(0) == allowed
    finally:
        os.sched_setaffinity(0, original)
