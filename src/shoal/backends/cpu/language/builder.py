"""Builds one function's LLVM IR. Context managers own the basic blocks."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from shoal.backends.cpu.language.compiler import Cpu
from shoal.backends.cpu.language.listing import Listing
from shoal.backends.cpu.language.values import Operand, Value, literal, type_name, type_suffix


@dataclass(frozen=True)
class Lanes:
    """One vector's worth of a loop: where it starts, and at the tail which lanes exist."""

    start: Value
    mask: Value | None = None

    def keep(self, value: Value, otherwise: float) -> Value:
        """`value`, with `otherwise` in the lanes past the end."""
        return value.vector() if self.mask is None else value.k.where(self.mask, value, otherwise)


class Variable:
    """A value that loops and branches may change. LLVM keeps it in a register."""

    def __init__(self, k: Function, initial: Value) -> None:
        self._k, self._initial = k, initial
        self._slot = k.reserve(initial.type)
        self.value = initial

    @property
    def value(self) -> Value:
        like = self._initial
        return self._k.emit(f"load {like.type}, ptr {self._slot}", like.dtype, like.lanes)

    @value.setter
    def value(self, value: Operand) -> None:
        self._k.statement(f"store {self._k.alike(self._initial, value)[1]}, ptr {self._slot}")


class Function:
    """A function of 64-bit integers, which addresses also are, that returns one."""

    # About a tenth of a millisecond of pauses.
    SPINS = 4000

    def __init__(self, name: str, arguments: int, cpu: Cpu) -> None:
        self.name, self.cpu, self.lanes = name, cpu, cpu.lanes
        self.arguments = [Value(self, f"%argument{i}", "int64") for i in range(arguments)]
        self._entry: list[str] = []
        self._body = Listing()
        self._declarations: set[str] = set()

    def __str__(self) -> str:
        # Without the width, LLVM would split 512-bit vectors on CPUs that prefer 256 bits.
        attributes = f'nounwind "min-legal-vector-width"="{self.lanes * 32}"'
        head = f"define i64 @{self.name}({', '.join(map(str, self.arguments))}) {attributes} {{"
        lines = [*self._entry, *self._body.lines, "ret i64 0"]
        return "\n".join([head, *lines, "}", *self._declarations])

    def statement(self, *lines: str) -> None:
        self._body.lines.extend(lines)

    def emit(self, text: str, dtype: str, lanes: int = 1) -> Value:
        """An instruction that stays in its place, as one that touches memory must."""
        return Value(self, self._body.define(text), dtype, lanes)

    def pure(self, text: str, dtype: str, lanes: int = 1, *, may_trap: bool = False) -> Value:
        """An instruction whose result depends on its operands alone."""
        return Value(self, self._body.share(text, may_trap=may_trap), dtype, lanes)

    def reserve(self, of_type: str) -> str:
        name = self._body.name("%slot")
        self._entry.append(f"{name} = alloca {of_type}")
        return name

    def interleaved(self, values: Iterator[Value]) -> list[Value]:
        """Independent values, whose instructions take turns unless they branch."""
        found, parts = [], []
        while True:
            with self._body.scope() as lines:
                value = next(values, None)
            parts.append(lines)
            if value is None:
                break
            found.append(value)
        branches = any(line.endswith(":") for part in parts for line in part)
        order = parts if branches else itertools.zip_longest(*parts)
        self.statement(*filter(None, itertools.chain(*order)))
        return found

    # Values

    def constant(self, number: float, dtype: str) -> Value:
        known = int(number) if dtype in ("int64", "bool") else None
        return Value(self, literal(number, dtype), dtype, known=known)

    def value(self, x: Operand, dtype: str = "int64") -> Value:
        return x if isinstance(x, Value) else self.constant(x, dtype)

    def alike(self, *operands: Operand) -> list[Value]:
        """The operands as values of one type: all vectors if any is one."""
        dtype, lanes = "float32" if isinstance(operands[0], float) else "int64", 1
        for x in reversed(operands):
            if isinstance(x, Value):
                dtype, lanes = x.dtype, max(lanes, x.lanes)
        values = [self.value(x, dtype) for x in operands]
        return [x.vector(lanes) for x in values] if lanes > 1 else values

    def variable(self, initial: Operand) -> Variable:
        return Variable(self, self.alike(initial)[0])

    def accumulator(self, initial: float = 0.0, dtype: str = "float32") -> Variable:
        return Variable(self, self.constant(initial, dtype).vector())

    def lane_numbers(self, dtype: str = "int64") -> Value:
        numbers = ", ".join(f"{type_name(dtype)} {i}" for i in range(self.lanes))
        return Value(self, f"<{numbers}>", dtype, self.lanes)

    def first_lanes(self, count: Operand) -> Value:
        """A mask of the first `count` lanes."""
        count = self.min(count, self.lanes)
        mask = self.lane_numbers("int32") < count.cast("int32")
        return replace(mask, prefix=max(0, count.known or 0))

    def where(self, condition: Value, chosen: Operand, otherwise: Operand) -> Value:
        a, b = self.alike(chosen, otherwise)
        if condition.known is not None:
            return a if condition.known else b
        if condition.lanes > 1:
            a, b = a.vector(condition.lanes), b.vector(condition.lanes)
        return self.pure(f"select {condition}, {a}, {b}", a.dtype, a.lanes)

    def min(self, a: Operand, b: Operand) -> Value:
        """Gives `b` if either is NaN, which takes x86 one instruction."""
        x, y = self.alike(a, b)
        return self.where(x < y, x, y)

    def max(self, a: Operand, b: Operand) -> Value:
        """Gives `b` if either is NaN."""
        x, y = self.alike(a, b)
        return self.where(x > y, x, y)

    def ceil_divide(self, a: Operand, b: Operand) -> Value:
        return (self.value(a) + b - 1) // b

    def fma(self, a: Operand, b: Operand, c: Operand) -> Value:
        """a·b + c, rounded once where the CPU can."""
        return self.math("fmuladd", a, b, c)

    def math(self, intrinsic: str, *operands: Operand) -> Value:
        values = self.alike(*operands)
        dtype, lanes = values[0].dtype, values[0].lanes
        name = f"llvm.{intrinsic}.{type_suffix(dtype, lanes)}"
        return self.call(name, values, dtype, lanes, is_pure=True)

    def across(self, combine: Callable[[Value, Value], Value], x: Value) -> Value:
        """Combine a vector's lanes pairwise into a scalar."""
        while x.lanes > 2:
            half = x.lanes // 2
            x = combine(x.shuffle(x, range(half)), x.shuffle(x, range(half, x.lanes)))
        return combine(x, x.shuffle(x, [1, 0])).first() if x.lanes > 1 else x

    def sum(self, x: Value) -> Value:
        return self.across(Value.__add__, x)

    def transpose(self, rows: Sequence[Value]) -> Sequence[Value]:
        """The columns of a square of vectors."""
        n = self.lanes
        for stage in range(n.bit_length() - 1):
            bit = 1 << stage
            low = [i if not i & bit else n + i - bit for i in range(n)]
            high = [i + bit if not i & bit else n + i for i in range(n)]
            rows = [
                rows[i & ~bit].shuffle(rows[i | bit], high if i & bit else low) for i in range(n)
            ]
        return rows

    def look_up(self, table: Value, index: Value) -> Value:
        """For each byte of `index`, that one of the table's sixteen bytes, or 0 past them."""
        name, width = self.cpu.byte_shuffle
        if index.lanes > width:
            half = index.lanes // 2
            halves = (index.shuffle(index, range(start, start + half)) for start in (0, half))
            low, high = (self.look_up(table, part) for part in halves)
            return low.shuffle(high, range(index.lanes))
        if self.cpu.triple.startswith("x86"):  # Here only an index with its top bit set gives 0.
            index = self.math("uadd.sat", index, 0x70)
        repeated = table.shuffle(table, [i % 16 for i in range(width)])
        padded = index.shuffle(index, [i % index.lanes for i in range(width)])
        found = self.call(name, [repeated, padded], "int8", width, is_pure=True)
        return found.shuffle(found, range(index.lanes))

    # Calls

    def call(
        self,
        name: str,
        arguments: Sequence[object],
        dtype: str = "int64",
        lanes: int = 1,
        *,
        is_pure: bool = False,
    ) -> Value:
        """Call an intrinsic, or a function of the C library."""
        text = self._call_text(type_name(dtype, lanes), name, arguments)
        return (self.pure if is_pure else self.emit)(text, dtype, lanes)

    def call_void(self, name: str, arguments: Sequence[object]) -> None:
        self.statement(self._call_text("void", name, arguments))

    def invoke(self, function: Function | Value, *arguments: Operand) -> Value:
        """Call another generated function, of this module or by its address."""
        target = (
            f"@{function.name}"
            if isinstance(function, Function)
            else function.as_pointer("uint8").name
        )
        return self.emit(
            f"call i64 {target}({', '.join(str(self.value(x)) for x in arguments)})", "int64"
        )

    def pause(self) -> None:
        """Tell the CPU that this is a waiting loop."""
        if self.cpu.triple.startswith("x86"):
            self.call_void("llvm.x86.sse2.pause", [])
        elif self.cpu.triple.startswith(("aarch64", "arm64")):
            self.call_void("llvm.aarch64.isb", [self.constant(15, "int32")])

    def _call_text(self, result: str, name: str, arguments: Sequence[object]) -> str:
        texts = [str(argument) for argument in arguments]
        types = [
            text[: text.index(">") + 1] if text[0] == "<" else text.split()[0] for text in texts
        ]
        self._declarations.add(f"declare {result} @{name}({', '.join(types)})")
        return f"call {result} @{name}({', '.join(texts)})"

    # Control flow

    def leave(self, result: Operand) -> None:
        self.statement(f"ret {self.value(result)}", f"{self._label()}:")

    @contextmanager
    def when(self, condition: Value, *, is_rare: bool = False) -> Iterator[None]:
        """The loops in a branch that `is_rare` take no registers from those outside it."""
        with self._body.scope() as lines:
            yield
        if condition.known is None:
            inside, after = self._label(), self._label()
            odds = ', !prof !{!"branch_weights", i32 1, i32 100000}' if is_rare else ""
            self.statement(f"br {condition}, label %{inside}, label %{after}{odds}", f"{inside}:")
            self.statement(*lines, f"br label %{after}", f"{after}:")
        elif condition.known:
            self.statement(*lines)

    @contextmanager
    def while_(self, condition: Callable[[], Value]) -> Iterator[None]:
        with self._cycle() as top, self.when(condition()):
            yield
            self.statement(f"br label %{top}", f"{self._label()}:")

    @contextmanager
    def _cycle(self) -> Iterator[str]:
        """The scope of a loop, and the label at its top."""
        top = self._label()
        with self._body.scope(is_loop=True) as lines:
            yield top
        self.statement(f"br label %{top}", f"{top}:", *lines)

    def spin_while(self, condition: Callable[[], Value]) -> None:
        spins = self.variable(0)
        with self.while_(condition):
            self.pause()
            spins.value += 1
            with self.when(spins.value > self.SPINS):  # The awaited thread may need this core.
                self.call("sched_yield", [], "int32")

    @contextmanager
    def loop(self, stop: Operand, *, start: Operand = 0, step: Operand = 1) -> Iterator[Value]:
        """Its test is at the bottom, so that each pass takes one branch."""
        start, stop, step = self.value(start), self.value(stop), self.value(step)
        with self.when(start < stop):
            if (start + step >= stop).known:
                yield start
                return
            counter, after = self.variable(start), self._label()
            with self._cycle() as top:
                i = counter.value
                yield i
                counter.value = following = self.emit(f"add nsw {i}, {step.name}", "int64")
                self.statement(f"br {following < stop}, label %{top}, label %{after}", f"{after}:")

    def each(self, stop: Operand, *, start: Operand = 0) -> Iterator[Value]:
        """`loop` as an iterator, for where it stands in for a `range`."""
        with self.loop(stop, start=start) as i:
            yield i

    def repeat(self, count: int, most_unrolled: int = 4) -> Iterable[Operand]:
        """A loop that is unrolled if it is short."""
        return range(count) if count <= most_unrolled else self.each(count)

    def vectors(self, count: Operand, *, tail: int | None = None) -> Iterator[Lanes]:
        """Loop over `count` elements by vectors.

        The body is built twice, masked for the tail. The caller may know that any `tail` has so
        many lanes, or with 0 that there is none.
        """
        stop = count // self.lanes * self.lanes
        if isinstance(stop, Value) or stop:
            with self.loop(stop, step=self.lanes) as start:
                yield Lanes(start)
        if tail != 0 and (isinstance(count, Value) or count != stop):
            with self.when(self.value(stop) < count):
                yield Lanes(self.value(stop), self.first_lanes(tail or count - stop))

    def cases(self, selector: Value, options: Iterable[int]) -> Iterator[int]:
        """Build the body once for each option, and run the one that `selector` equals."""
        labels = {option: self._label() for option in options}
        after = self._label()
        table = " ".join(f"i64 {option}, label %{label}" for option, label in labels.items())
        cases: list[str] = []
        for option, label in labels.items():
            with self._body.scope() as lines:
                yield option
            cases += [f"{label}:", *lines, f"br label %{after}"]
        self.statement(f"switch {selector}, label %{after} [{table}]", *cases, f"{after}:")

    def _label(self) -> str:
        return self._body.name("block")
