"""A model's constants in memory, with weights in the order in which their kernels read them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from shoal.backends.cpu.kernels import Config
from shoal.backends.cpu.kernels.products import toom_cook
from shoal.backends.cpu.kernels.products.blocking import Blocking
from shoal.backends.cpu.kernels.products.integers import arithmetic_of
from shoal.backends.cpu.kernels.products.number_formats import Arithmetic
from shoal.backends.cpu.kernels.products.panels import arranged, storage_of
from shoal.backends.cpu.kernels.products.winograd import Winograd, matrices, transformed_filter
from shoal.backends.cpu.language import Cpu
from shoal.base.memory import allocate
from shoal.ir import steps
from shoal.ir.graph import static
from shoal.ir.regions import CompiledRegion
from shoal.ir.storage import float16_table, widened
from shoal.plan.narrowed import NarrowedRegion, is_narrowed

Reader = Callable[[str], NDArray[np.uint8]]

# A constant's name, and the shifts of its channels.
_Source = tuple[str, bytes]

# Weights are converted this many at a time, so that they stay in the cache meanwhile.
_PIECE = 1 << 15


@dataclass(frozen=True)
class _Layout:
    """Groups × panels × Winograd's points × words × width, each group's last panel padded."""

    depth: int
    columns: int
    groups: int
    width: int
    dtype: str  # of the plan's matrix
    arithmetic: Arithmetic
    winograd: int
    scheme: toom_cook.Scheme | None
    planes: int  # channels, where they lead the depth instead of ending it
    storage: str  # of the plan's matrix, if it has 16 bits
    panel_storage: str  # likewise

    @classmethod
    def of(cls, op: steps.Product, blocking: Blocking, cpu: Cpu) -> _Layout:
        scheme = None
        if isinstance(op, steps.Conv) and isinstance(blocking, toom_cook.ToomCook):
            scheme = toom_cook.Scheme.of(op, blocking.points)
        return cls(
            op.depth,
            op.columns,
            op.groups,
            blocking.vectors * cpu.lanes,
            steps.INTEGER_WEIGHTS[op.arithmetic].dtype if op.is_integer else "float32",
            arithmetic_of(op, cpu, winograd=isinstance(blocking, Winograd)),
            blocking.winograd if isinstance(blocking, Winograd) else 0,
            scheme,
            op.channels if isinstance(op, steps.Conv) and op.is_planar else 0,
            op.weights.storage,
            "" if scheme or isinstance(blocking, Winograd) else storage_of(op, blocking.pairs),
        )

    @property
    def shape(self) -> tuple[int, ...]:
        arithmetic, panels = self.arithmetic, -(-self.columns // self.width)
        points = matrices(self.winograd, arithmetic) if self.winograd else 1
        words = arithmetic.words(self.depth // (9 if self.winograd else 1)) + arithmetic.notes
        return self.groups, panels, points, self.scheme.words if self.scheme else words, self.width

    def scales(self, shifts: bytes) -> NDArray[np.float32]:
        """Groups × depth, in the order of the packed depth."""
        powers = np.frombuffer(shifts or bytes(self.groups), np.int8).reshape(self.groups, -1)
        taps = self.depth // powers.shape[1]
        powers = powers.repeat(taps, 1) if self.planes else np.tile(powers, taps)
        return np.ldexp(np.float32(1), powers)

    def pack(
        self, content: NDArray[np.uint8], shifts: bytes, packed: NDArray[Any], cpu: Cpu
    ) -> None:
        matrix: NDArray[Any] = content.view(np.uint16 if self.storage else self.dtype)
        matrix = matrix.reshape(self.depth, -1)
        if self.planes:
            matrix = matrix.reshape(-1, self.planes, matrix.shape[1]).swapaxes(0, 1)
        matrix = matrix.reshape(self.depth, self.groups, self.columns)
        converted = None if self.panel_storage in ("", self.storage) else float16_table(matrix)
        divisors = self.scales(shifts)[..., None]
        count = max(1, _PIECE // (self.depth * self.width))
        for group, first in np.ndindex(self.groups, -(-packed.shape[1] // count)):
            panels = packed[group, first * count : (first + 1) * count]
            piece = matrix[:, group, first * count * self.width :][:, : len(panels) * self.width]
            if not self.panel_storage:
                piece = widened(piece, self.storage)
            elif converted is not None:
                piece = converted.take(piece)
            if shifts:
                piece = piece / divisors[group]
            if missing := len(panels) * self.width - piece.shape[1]:
                piece = np.pad(piece, ((0, 0), (0, missing)))
            points = arranged(piece, self.panel_storage, cpu.lanes)[None]
            if self.winograd:
                points = transformed_filter(piece, self.winograd, self.arithmetic)
            elif self.scheme:
                points = self.scheme.transformed(piece)[None]
            words = self.arithmetic.columns(points, cpu)
            panels[:] = np.moveaxis(words.reshape(*words.shape[:2], -1, self.width), 2, 0)


@dataclass(frozen=True)
class _Table:
    """Weights of a few bits, which the plan has laid out already."""

    shape: tuple[int, ...]
    panel_storage = ""

    def pack(
        self, content: NDArray[np.uint8], shifts: bytes, packed: NDArray[Any], cpu: Cpu
    ) -> None:
        packed.reshape(-1).view(np.uint8)[:] = content


def channel_scales(
    region: CompiledRegion, configs: Sequence[Config], number: int, cpu: Cpu
) -> NDArray[np.float32]:
    """What a narrowed step multiplies each group's rows by. Winograd's end after one tap."""
    i = region.steps[number].operation
    op, config = region.operations[i], configs[i]
    assert isinstance(op, steps.Product) and isinstance(config, Blocking)
    return _Layout.of(op, config, cpu).scales(_shifts(region, number))


def _shifts(region: CompiledRegion, number: int) -> bytes:
    op = region.operations[region.steps[number].operation]
    shifts = region.shifts if isinstance(region, NarrowedRegion) and is_narrowed(op) else {}
    return shifts.get(number, b"")


class Weights:
    """Gives a model's programs their constants, and shares those that any of them still holds.

    `read` gives a constant's bytes by name, whenever another layout of it is needed.
    """

    def __init__(self, read: Reader) -> None:
        self.read = read
        self._held = WeakValueDictionary[tuple[_Source, _Layout | _Table | None], NDArray[Any]]()

    def of(
        self, region: CompiledRegion, configs: Sequence[Config], cpu: Cpu
    ) -> dict[int, NDArray[Any]]:
        """Arrays by buffer."""
        wanted: dict[_Layout | _Table | None, dict[int, _Source]] = {}
        for number, step in enumerate(region.steps):
            op, config = region.operations[step.operation], configs[step.operation]
            for position, i in enumerate(step.operands):
                layout: _Layout | _Table | None = None
                shifts = b""
                if isinstance(op, steps.PackedLinear) and position == op.table.buffer:
                    layout = _Table(static(region.buffers[i].shape))
                if isinstance(op, steps.Product) and position == op.weights.buffer:
                    assert isinstance(config, Blocking)
                    layout, shifts = _Layout.of(op, config, cpu), _shifts(region, number)
                if region.buffers[i].kind == "constant":
                    wanted.setdefault(layout, {})[i] = region.buffers[i].name, shifts
        arrays: dict[int, NDArray[Any]] = {}
        # A matrix is held twice while it is packed, so the largest go while there is most room.
        for layout in sorted(wanted, key=lambda x: -math.prod(x.shape) if x else -math.inf):
            names = wanted[layout]
            by_name = self._laid_out(list(dict.fromkeys(names.values())), layout, cpu)
            arrays |= {i: by_name[name] for i, name in names.items()}
        return arrays

    def _laid_out(
        self, names: Sequence[_Source], layout: _Layout | _Table | None, cpu: Cpu
    ) -> dict[_Source, NDArray[Any]]:
        found = {name: x for name in names if (x := self._held.get((name, layout))) is not None}
        missing = [name for name in names if name not in found]
        if layout is None:
            found |= {name: self.read(name[0]) for name in missing}
        elif missing:
            # Matrices of one layout lie in one block, so that they can share huge pages.
            shape = (len(missing), *layout.shape)
            dtype = np.dtype(np.uint16 if layout.panel_storage else np.float32)
            block = allocate(dtype.itemsize * math.prod(shape)).view(dtype).reshape(shape)
            for name, packed in zip(missing, block, strict=True):
                layout.pack(self.read(name[0]), name[1], packed, cpu)
                found[name] = packed
        self._held.update({(name, layout): found[name] for name in missing})
        return found
