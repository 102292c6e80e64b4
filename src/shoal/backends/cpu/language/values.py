"""Numbers, vectors and pointers in generated code."""

from __future__ import annotations

import operator
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from shoal.backends.cpu.language import halves

if TYPE_CHECKING:
    from shoal.backends.cpu.language.builder import Function

_TYPES = {"float32": "float", "float64": "double", "int64": "i64", "int32": "i32", "bool": "i1"}
_TYPES |= {"int16": "i16", "bfloat16": "bfloat", "int8": "i8", "uint8": "i8", "float16": "i16"}
_SUFFIXES = _TYPES | {"float32": "f32", "float64": "f64"}
_BYTES = {"float32": 4, "int64": 8, "int32": 4, "int8": 1, "uint8": 1, "bool": 1}
_BYTES |= {"int16": 2, "bfloat16": 2, "float16": 2, "float64": 8}
_FLOATS = ("float32", "float64")
# What is worked out at once where both operands are known.
_FOLDED = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "and": operator.and_}
_FOLDED |= {
    "or": operator.or_,
    "xor": operator.xor,
    "sdiv": operator.floordiv,
    "srem": operator.mod,
}
_FOLDED |= {"icmp slt": operator.lt, "icmp sle": operator.le, "icmp eq": operator.eq}
_FOLDED |= {"icmp sgt": operator.gt, "icmp sge": operator.ge}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "sdiv": 1, "or": 0}


def type_name(dtype: str, lanes: int = 1) -> str:
    return _TYPES[dtype] if lanes == 1 else f"<{lanes} x {_TYPES[dtype]}>"


def type_suffix(dtype: str, lanes: int = 1) -> str:
    """How the names of LLVM's intrinsics spell a type."""
    return _SUFFIXES[dtype] if lanes == 1 else f"v{lanes}{_SUFFIXES[dtype]}"


def literal(number: float, dtype: str) -> str:
    if dtype == "float32":
        (number,) = struct.unpack("f", struct.pack("f", number))
    if dtype in _FLOATS:
        return "0x" + struct.pack(">d", number).hex()
    if dtype == "float16":
        return str(struct.unpack("h", struct.pack("e", number))[0])
    return str(bool(number)).lower() if dtype == "bool" else str(int(number))


@dataclass(eq=False, slots=True)
class Value:
    """A scalar or a vector. Integer division rounds toward zero.

    `known` is the number in a constant scalar of type int64 or bool. `prefix` is set in a constant
    mask of so many first lanes.
    """

    k: Function
    name: str
    dtype: str
    lanes: int = 1
    known: int | None = None
    prefix: int = 0

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def _binary(self, other: Operand, of_floats: str, of_integers: str, dtype: str = "") -> Value:
        a, b = self.k.alike(self, other)
        instruction = of_floats if a.dtype in _FLOATS else of_integers
        may_trap = instruction in ("sdiv", "srem") and (b.known or 0) < 1
        if _is_small(a) and _is_small(b) and instruction in _FOLDED and not may_trap:
            return self.k.constant(_FOLDED[instruction](a.known, b.known), dtype or a.dtype)
        if instruction in ("add", "mul") and a.known is not None:
            a, b = b, a
        if b.known is not None and b.known == _NEUTRAL.get(instruction):
            return a
        text = f"{instruction} {a}, {b.name}"
        return self.k.pure(text, dtype or a.dtype, a.lanes, may_trap=may_trap)

    def __add__(self, other: Operand) -> Value:
        return self._binary(other, "fadd", "add")

    def __sub__(self, other: Operand) -> Value:
        return self._binary(other, "fsub", "sub")

    def __rsub__(self, other: float) -> Value:
        return self.k.constant(other, self.dtype) - self

    def __mul__(self, other: Operand) -> Value:
        return self._binary(other, "fmul", "mul")

    def __truediv__(self, other: Operand) -> Value:
        return self._binary(other, "fdiv", "sdiv")

    def __rtruediv__(self, other: float) -> Value:
        return self.k.constant(other, self.dtype) / self

    def __mod__(self, other: Operand) -> Value:
        return self._binary(other, "frem", "srem")

    def __and__(self, other: Operand) -> Value:
        return self._binary(other, "", "and")

    def __or__(self, other: Operand) -> Value:
        return self._binary(other, "", "or")

    def __xor__(self, other: Operand) -> Value:
        return self._binary(other, "", "xor")

    def __lshift__(self, other: Operand) -> Value:
        return self._binary(other, "", "shl")

    def __rshift__(self, other: Operand) -> Value:
        return self._binary(other, "", "ashr")

    def __lt__(self, other: Operand) -> Value:
        return self._binary(other, "fcmp olt", "icmp slt", "bool")

    def __le__(self, other: Operand) -> Value:
        return self._binary(other, "fcmp ole", "icmp sle", "bool")

    def __gt__(self, other: Operand) -> Value:
        return self._binary(other, "fcmp ogt", "icmp sgt", "bool")

    def __ge__(self, other: Operand) -> Value:
        return self._binary(other, "fcmp oge", "icmp sge", "bool")

    def equals(self, other: Operand) -> Value:
        return self._binary(other, "fcmp oeq", "icmp eq", "bool")

    def is_nan(self) -> Value:
        return ~self.equals(self)

    def __invert__(self) -> Value:
        return self ^ True

    def __neg__(self) -> Value:
        return (
            self.k.pure(f"fneg {self}", self.dtype, self.lanes)
            if self.dtype in _FLOATS
            else 0 - self
        )

    def __abs__(self) -> Value:
        return self.k.math("fabs", self) if self.dtype in _FLOATS else self.k.max(self, -self)

    def __bool__(self) -> bool:
        raise TypeError("the value exists only in generated code; use `k.when` or `k.where`")

    __radd__ = __add__
    __rmul__ = __mul__
    __floordiv__ = __truediv__

    def cast(self, dtype: str) -> Value:
        if dtype == self.dtype:
            return self
        if self.dtype == "float16":
            return halves.widen(self).cast(dtype)
        if dtype == "float16":
            return halves.narrow(self.cast("float32"))
        if dtype == "bool":
            return ~self.equals(0)
        if self.dtype in _FLOATS and dtype in _FLOATS:
            text = f"{'fpext' if dtype == 'float64' else 'fptrunc'} {self}"
            return self.k.pure(f"{text} to {type_name(dtype, self.lanes)}", dtype, self.lanes)
        if self.dtype in _FLOATS:  # The plain instruction is undefined out of range.
            types = f"{type_suffix(dtype, self.lanes)}.{type_suffix(self.dtype, self.lanes)}"
            return self.k.call(f"llvm.fptosi.sat.{types}", [self], dtype, self.lanes, is_pure=True)
        unsigned = self.dtype in ("bool", "uint8")
        if dtype not in _FLOATS and self.type == type_name(dtype, self.lanes):
            return self.reinterpret(dtype)
        if dtype in _FLOATS:
            instruction = "uitofp" if unsigned else "sitofp"
        else:
            widen = "zext" if unsigned else "sext"
            instruction = "trunc" if _BYTES[dtype] < _BYTES[self.dtype] else widen
        return self.k.pure(
            f"{instruction} {self} to {type_name(dtype, self.lanes)}", dtype, self.lanes
        )

    def reinterpret(self, dtype: str) -> Value:
        """The same bits as another type, in as many lanes as they fill."""
        lanes = self.lanes * _BYTES[self.dtype] // _BYTES[dtype]
        return self.k.pure(f"bitcast {self} to {type_name(dtype, lanes)}", dtype, lanes)

    def count(self) -> Value:
        """How many lanes are true."""
        return self.k.math("ctpop", self.bits())

    def bits(self) -> Value:
        """An integer with a bit for each lane that is true."""
        bits = self.k.pure(f"bitcast {self} to i{self.lanes}", "int64")
        if self.lanes == 64:
            return bits
        return self.k.pure(f"zext i{self.lanes} {bits.name} to i64", "int64")

    def trailing_zeros(self) -> Value:
        """Of an int64 that is not 0."""
        return self.k.call("llvm.cttz.i64", [self, self.k.constant(True, "bool")])

    def vector(self, lanes: int = 0) -> Value:
        """The scalar in every lane; a vector as it is."""
        if self.lanes > 1:
            return self
        lanes = lanes or self.k.lanes
        if not self.name.startswith("%"):
            return Value(self.k, f"splat ({self})", self.dtype, lanes)
        empty = f"{type_name(self.dtype, lanes)} poison"
        first = self.k.pure(f"insertelement {empty}, {self}, i32 0", self.dtype, lanes)
        return first.shuffle(first, [0] * lanes)

    def shuffle(self, other: Value, picks: Sequence[int]) -> Value:
        """Lanes chosen from this vector followed by the other."""
        mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
        return self.k.pure(f"shufflevector {self}, {other}, {mask}", self.dtype, len(picks))

    def first(self) -> Value:
        return self.k.pure(f"extractelement {self}, i32 0", self.dtype) if self.lanes > 1 else self

    def as_pointer(self, dtype: str) -> Pointer:
        return Pointer(self.k, self.k.pure(f"inttoptr {self} to ptr", "int64").name, dtype)


Operand: TypeAlias = Value | float


def _is_small(x: Value) -> bool:
    """Whether it is known, and in the range where Python's integers act as the processor's do."""
    return x.known is not None and 0 <= x.known < 2**31


@dataclass(eq=False, slots=True)
class Pointer:
    """An address that moves in whole elements. A bool takes a byte."""

    k: Function
    name: str
    dtype: str

    def __str__(self) -> str:
        return f"ptr {self.name}"

    @property
    def _stored(self) -> str:
        return "uint8" if self.dtype == "bool" else self.dtype

    def __add__(self, offset: Operand) -> Pointer:
        step = self.k.value(offset)
        if step.known == 0:
            return self
        text = f"getelementptr {type_name(self._stored)}, {self}, {step}"
        return Pointer(self.k, self.k.pure(text, "int64").name, self.dtype)

    def __getitem__(self, offset: Operand) -> Value:
        text = f"load {type_name(self._stored)}, {self + offset}"
        return self.k.emit(text, self._stored).cast(self.dtype)

    def __setitem__(self, offset: Operand, value: Operand) -> None:
        self.k.statement(
            f"store {self.k.value(value, self.dtype).cast(self._stored)}, {self + offset}"
        )

    def address(self) -> Value:
        return self.k.pure(f"ptrtoint {self} to i64", "int64")

    def opaque(self) -> Pointer:
        """The same address, whose terms LLVM cannot see.

        For a loop with many accesses it would try every way to split them, which is slow.
        """
        text = f'call ptr asm "", "=r,0"({self}) memory(none) nounwind willreturn'
        return Pointer(self.k, self.k.pure(text, "int64").name, self.dtype)

    def view(self, dtype: str) -> Pointer:
        return Pointer(self.k, self.name, dtype)

    def load(self, mask: Value | None = None, *, lanes: int = 0) -> Value:
        """A vector of neighbours. Lanes outside the mask are not read, and come out as zero."""
        if mask is not None:
            return self._masked_read("load", str(self), "p0", mask)
        lanes = lanes or self.k.lanes
        text = f"load {type_name(self._stored, lanes)}, {self}, align {_BYTES[self.dtype]}"
        return self.k.emit(text, self._stored, lanes).cast(self.dtype)

    def store(self, value: Value, mask: Value | None = None) -> None:
        if mask is None:
            vector = value.vector().cast(self._stored)
            self.k.statement(f"store {vector}, {self}, align {_BYTES[self.dtype]}")
        elif mask.prefix and not self.k.cpu.has("avx512f"):
            # LLVM makes a few plain stores of this. A masked one takes AMD's cores 20 cycles.
            vector = value.vector().cast(self._stored)
            first = (
                vector.shuffle(vector, range(mask.prefix)) if mask.prefix > 1 else vector.first()
            )
            self.k.statement(f"store {first}, {self}, align {_BYTES[self.dtype]}")
        else:
            self._masked_write("store", value, str(self), "p0", mask)

    def gather(self, offsets: Value, mask: Value | None = None) -> Value:
        return self._masked_read("gather", *self._each(offsets), mask)

    def scatter(self, offsets: Value, value: Value, mask: Value | None = None) -> None:
        self._masked_write("scatter", value, *self._each(offsets), mask)

    def prefetch(self, *, level: int = 1) -> None:
        """Ask for this line in the given level of cache. Any address will do."""
        flags = [self.k.constant(flag, "int32") for flag in (0, 4 - level, 1)]
        self.k.call_void("llvm.prefetch.p0", [self, *flags])

    def atomic_load(self) -> Value:
        return self.k.emit(f"load atomic i64, {self} seq_cst, align 8", "int64")

    def atomic(self, operation: str, value: Operand) -> Value:
        """Do an "add", "xchg", "max" or "umax", and return what was there before."""
        return self.k.emit(f"atomicrmw {operation} {self}, {self.k.value(value)} seq_cst", "int64")

    def _each(self, offsets: Value) -> tuple[str, str]:
        return f"<{offsets.lanes} x ptr> {(self + offsets).name}", f"v{offsets.lanes}p0"

    def _masked_read(self, kind: str, where: str, suffix: str, mask: Value | None) -> Value:
        zeros = self.k.constant(0, self._stored).vector()
        name = f"llvm.masked.{kind}.{type_suffix(self._stored, zeros.lanes)}.{suffix}"
        loaded = self.k.call(name, [where, self._or_all(mask), zeros], self._stored, zeros.lanes)
        return loaded.cast(self.dtype)

    def _masked_write(
        self, kind: str, value: Value, where: str, suffix: str, mask: Value | None
    ) -> None:
        vector = value.vector().cast(self._stored)
        name = f"llvm.masked.{kind}.{type_suffix(self._stored, vector.lanes)}.{suffix}"
        self.k.call_void(name, [vector, where, self._or_all(mask)])

    def _or_all(self, mask: Value | None) -> Value:
        return self.k.constant(True, "bool").vector() if mask is None else mask
