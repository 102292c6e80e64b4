"""Loops over Python's strings and dicts, without the interpreter's cost for each element.

They call only Python's stable interface, and hold the GIL. ctypes raises any error that they leave.
"""

import ctypes
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from shoal.backends.cpu.language import Cpu, Function, Pointer, Value, host
from shoal.backends.cpu.loading.objects import load_functions
from shoal.base.cache import Cache
from shoal.base.memory import ARRAY_DATA

_OBJECT, _COUNT = ctypes.py_object, ctypes.c_int64
# An entry of a memo has a string's head, tail and length, and its code.
_ENTRY_WORDS, _MOST_ENTRIES = 4, 1 << 12
_MIXER = -0x61C8864680B583EB  # 2**64 over the golden ratio.


class ObjectLoops:
    """The functions below, ready to call. Their arrays must be contiguous."""

    def __init__(self, cache: Cache) -> None:
        found = load_functions(
            ["look_up", "dicts"], lambda cpu: [_look_up(cpu), _dicts(cpu)], host(), cache
        )
        self.look_up = ctypes.PYFUNCTYPE(None, _OBJECT)(found["look_up"])
        self.dicts = ctypes.PYFUNCTYPE(_OBJECT, _OBJECT, _COUNT, _OBJECT, _OBJECT)(found["dicts"])


def vocabulary(words: Sequence[str]) -> tuple[dict[str, int], NDArray[np.int64]]:
    """Each word's code, and an empty memo of short strings with its number of entries in front."""
    entries = min(8 << len(words).bit_length(), _MOST_ENTRIES)
    memo = np.full(_ENTRY_WORDS * (1 + entries), -1, np.int64)
    memo[0] = entries
    return {word: code for code, word in enumerate(words)}, memo


def _look_up(cpu: Cpu) -> Function:
    """Takes a list with (objects, as many int64 to fill, their number, *vocabulary) repeated."""
    k = Function("look_up", 1, cpu)
    (jobs,) = k.arguments
    length = Pointer(k, k.reserve("i64"), "int64")
    with k.loop(k.call("PyList_Size", [jobs]), step=5) as first:
        strings, codes, count, table, memo = (
            k.call("PyList_GetItem", [jobs, first + i]) for i in range(5)
        )
        items, out = _data_of(strings, "int64"), _data_of(codes, "int64")
        with k.loop(k.call("PyLong_AsLongLong", [count])) as i:
            text = k.call("PyUnicode_AsUTF8AndSize", [items[i], length])
            with k.when(text.equals(0)):  # It is no string, or has half of a surrogate pair.
                k.leave(0)
            out[i] = _code_of(k, items[i], text, length[0], table, _data_of(memo, "int64"))
    return k


def _code_of(
    k: Function, string: Value, text: Value, length: Value, table: Value, memo: Pointer
) -> Value:
    """Its code, or −1. Up to 16 bytes, a string's length and two ends say all about it."""
    head, tail, start = k.variable(0), k.variable(0), text.as_pointer("uint8")
    with k.when(length < 4):  # Even an empty one has its final zero.
        head.value = start[0].cast("int64") << 8 | start[length >> 1].cast("int64")
        tail.value = start[k.max(length - 1, 0)].cast("int64")
    for size, is_due in ((4, (length >= 4) & (length < 8)), (8, length >= 8)):
        with k.when(is_due):
            head.value, tail.value = (
                (start + at).load(lanes=size).reinterpret(f"int{8 * size}").cast("int64")
                for at in (0, length - size)
            )
    key = [head.value, tail.value, length]
    mixed = ((key[0] + length) * _MIXER ^ key[1]) * _MIXER
    entry = memo + (((mixed >> 48) & (memo[0] - 1)) + 1) * _ENTRY_WORDS
    differences = (entry[0] ^ key[0]) | (entry[1] ^ key[1]) | (entry[2] ^ key[2])
    with k.when(~differences.equals(0) | (length > 16)):
        for i, word in enumerate([*key, k.value(-1)]):
            entry[i] = word
        found = k.call("PyDict_GetItem", [table, string])
        with k.when(~found.equals(0)):
            entry[3] = k.call("PyLong_AsLongLong", [found])
    return entry[3]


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
