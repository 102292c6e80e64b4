"""Looks an array of Python's strings up in a dict, without the interpreter's cost for each.

It calls only Python's stable interface, and holds the GIL throughout.
"""

import ctypes
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from shoal.backends.cpu.language import Cpu, Function, Value, compile_module, link
from shoal.backends.cpu.objects import cache_key
from shoal.base.cache import Cache
from shoal.base.memory import ARRAY_DATA

# Contiguous objects, as many int64 to fill, their number, and the codes. A string without a code
# gets −1, and anything else raises TypeError.
LookUp = Callable[[NDArray[Any], NDArray[Any], int, dict[str, int]], None]
_OBJECT = ctypes.py_object
_SIGNATURE = ctypes.PYFUNCTYPE(None, _OBJECT, _OBJECT, ctypes.c_int64, _OBJECT)


def load_look_up(cpu: Cpu, cache: Cache) -> LookUp:
    key = cache_key(cpu, "strings")
    code = cache.remember("kernels", key, lambda: compile_module([_look_up(cpu)], cpu))
    return _SIGNATURE(link(code, ["look_up"])["look_up"])


def _look_up(cpu: Cpu) -> Function:
    k = Function("look_up", 4, cpu)
    strings, codes, count, table = k.arguments

    def data_of(array: Value) -> Value:
        return (array + ARRAY_DATA).as_pointer("int64")[0]

    items, out = (data_of(array).as_pointer("int64") for array in (strings, codes))
    with k.loop(count) as i:
        found = k.call("PyDict_GetItemWithError", [table, items[i]])
        with k.when(found.equals(0)):
            # This sets the error for what is no string, and ctypes raises it.
            with k.when(k.call("PyUnicode_GetLength", [items[i]]) < 0):
                k.leave(0)
            out[i] = -1
        with k.when(~found.equals(0)):
            out[i] = k.call("PyLong_AsLongLong", [found])
    return k
