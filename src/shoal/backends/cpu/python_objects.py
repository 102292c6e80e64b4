"""Loops over Python's strings and dicts, without the interpreter's cost for each element.

They call only Python's stable interface, and hold the GIL. ctypes raises any error that they leave.
"""

import ctypes

from shoal.backends.cpu.language import Cpu, Function, Pointer, Value, compile_module, host, link
from shoal.backends.cpu.objects import cache_key
from shoal.base.cache import Cache
from shoal.base.memory import ARRAY_DATA

_OBJECT, _COUNT = ctypes.py_object, ctypes.c_int64


class ObjectLoops:
    """The functions below, ready to call. Their arrays must be contiguous."""

    def __init__(self, cache: Cache) -> None:
        cpu = host()
        code = cache.remember(
            "kernels",
            cache_key(cpu, "python objects"),
            lambda: compile_module([_look_up(cpu), _dicts(cpu)], cpu),
        )
        found = link(code, ["look_up", "dicts"])
        self.look_up = ctypes.PYFUNCTYPE(None, _OBJECT, _OBJECT, _COUNT, _OBJECT)(found["look_up"])
        self.dicts = ctypes.PYFUNCTYPE(_OBJECT, _OBJECT, _COUNT, _OBJECT, _OBJECT)(found["dicts"])


def _look_up(cpu: Cpu) -> Function:
    """(objects, int64 to fill, their number, a dict of codes). A string without a code gets −1."""
    k = Function("look_up", 4, cpu)
    strings, codes, count, table = k.arguments
    items, out = _data_of(strings, "int64"), _data_of(codes, "int64")
    with k.loop(count) as i:
        found = k.call("PyDict_GetItemWithError", [table, items[i]])
        with k.when(found.equals(0)):
            with k.when(k.call("PyUnicode_GetLength", [items[i]]) < 0):  # It is a TypeError.
                k.leave(0)
            out[i] = -1
        with k.when(~found.equals(0)):
            out[i] = k.call("PyLong_AsLongLong", [found])
    return k


def _dicts(cpu: Cpu) -> Function:
    """(float32 rows, their number, a tuple of keys, a dict that has them) gives a list of dicts.

    Copying a dict is quicker than growing one.
    """
    k = Function("dicts", 4, cpu)
    table, count, keys, blank = k.arguments
    values, width = _data_of(table, "float32"), k.call("PyTuple_Size", [keys])
    rows = k.value(0)

    def made(function: str, argument: Value) -> Value:
        result = k.call(function, [argument])
        with k.when(result.equals(0)):  # There is no memory.
            k.call_void("Py_DecRef", [rows])
            k.leave(0)
        return result

    rows = made("PyList_New", count)
    with k.loop(count) as i:
        row = made("PyDict_Copy", blank)
        k.call("PyList_SetItem", [rows, i, row], "int32")
        with k.loop(width) as j:
            number = made("PyFloat_FromDouble", values[i * width + j].cast("float64"))
            k.call("PyDict_SetItem", [row, k.call("PyTuple_GetItem", [keys, j]), number], "int32")
            k.call_void("Py_DecRef", [number])
    k.leave(rows)
    return k


def _data_of(array: Value, dtype: str) -> Pointer:
    return (array + ARRAY_DATA).as_pointer("int64")[0].as_pointer(dtype)
