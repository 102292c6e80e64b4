"""The kernel language, and the only part of shoal that touches llvmlite.

Python's `for` and `if` run while a kernel is built; `k.loop` and `k.when` run in the generated
code. A value is a scalar or a vector of `cpu.lanes` elements, and scalars broadcast as needed.
"""

from shoal.backends.cpu.language import dots
from shoal.backends.cpu.language.builder import Function, Lanes, Variable
from shoal.backends.cpu.language.compiler import (
    MOST_AT_ONCE,
    Cpu,
    compile_module,
    compiler_version,
    host,
    link,
)
from shoal.backends.cpu.language.values import Operand, Pointer, Value

__all__ = [
    "MOST_AT_ONCE",
    "Cpu",
    "Function",
    "Lanes",
    "Operand",
    "Pointer",
    "Value",
    "Variable",
    "compile_module",
    "compiler_version",
    "dots",
    "host",
    "link",
]
