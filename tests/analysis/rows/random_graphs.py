"""Seeded random graphs that treat the batch and the tokens both well and badly."""

import math
import random
from typing import NamedTuple

import numpy as np
from encoders import Builder
from onnx import TensorProto

FLOAT, INT64, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL
# A fixed batch has the size of other axes, so that nothing can tell it by its size.
FIXED = {"B": 2, "L": 5}


class Value(NamedTuple):
    """Each axis is a tuple of the sizes that were merged into it: numbers, "B" and "L"."""

    name: str
    axes: tuple


class RandomGraph:
    """Takes x [B, L, 2] and a mask. `fixed` holds those of "B" and "L" that are numbers."""

    def __init__(self, seed, fixed="", steps=30):
        self.random, self.fixed = random.Random(seed), fixed
        b = self.b = Builder(18, seed)
        first, second = (FIXED[size] if size in fixed else size for size in "BL")
        x = Value(b.input("x", [first, second, 2]), (("B",), ("L",), (2,)))
        self.mask = b.Cast(b.input("mask", [first, second], INT64), to=FLOAT)
        self.values = [x, Value(self.mask, x.axes[:2])]
        moves = [getattr(self, name) for name in dir(self) if name.startswith("move_")]
        while len(self.values) < steps:
            x = self.random.choice(self.values if self.flip() else self.values[-2:])
            made = self.random.choice(moves)(x, self.random.randrange(len(x.axes)))
            if made and 0 < len(made[1]) < 6 and self.count(made[1]) < 2000:
                self.values.append(Value(made[0], tuple(made[1])))
        self.outputs = {f"y{n}": value for n, value in enumerate(self.values)}
        self.model = b.model(**{name: value.name for name, value in self.outputs.items()})

    def flip(self):
        return self.random.random() < 0.5

    def pick(self, *options):
        return self.random.choice(options)

    def count(self, axes):
        return math.prod(FIXED.get(size, size) for axis in axes for size in axis)

    def is_fixed(self, axis):
        return all(size in self.fixed for size in axis if isinstance(size, str))

    def size(self, axis):
        size = self.b.constant([self.count([[n for n in axis if self.is_fixed([n])]])])
        for symbol in (n for n in axis if not self.is_fixed([n])):
            place = "BL".index(symbol)
            size = self.b.Mul(size, self.b.Shape("x", start=place, end=place + 1))
        return size

    def shape(self, axes):
        return self.b.Concat(*map(self.size, axes), axis=0)

    def arange(self, axis):
        if self.is_fixed(axis) and self.flip():
            return self.b.constant(np.arange(self.count([axis])))
        return self.b.Range(0, self.b.Squeeze(self.size(axis), [0]), 1)

    def along(self, vector, rank, *places):
        others = [place for place in range(rank) if place not in places]
        return self.b.Unsqueeze(vector, others) if others else vector

    def mask_for(self, x, axis):
        """The mask, lined up with an axis of positions."""
        if x.axes[axis] != ("L",) or ("B",) not in x.axes:
            return None
        rows = x.axes.index(("B",))
        mask = self.mask if rows < axis else self.b.Transpose(self.mask)
        return self.along(mask, len(x.axes), rows, axis)

    def hidden(self, x, keep):
        """x, far lower where `keep` is 0, or not lower by enough."""
        b, low = self.b, self.pick(-1e4, -1e9, -3e38, -np.inf, -2.0)
        if low == -np.inf or self.flip():
            flags = b.Cast(keep, to=BOOL)
            return self.pick(b.Where(flags, x, low), b.Add(x, b.Where(flags, 0.0, low)))
        return b.Add(x, b.Mul(b.Sub(1.0, keep), low))

    def move_unary(self, x, axis):
        op = self.pick("Tanh", "Relu", "Neg", "Sigmoid", "Abs", "Log", "Sqrt", "Reciprocal")
        return getattr(self.b, op)(x.name), x.axes

    def move_binary(self, x, axis):
        def fits(y):
            pairs = zip(y.axes[::-1], x.axes[::-1], strict=False)
            return len(y.axes) <= len(x.axes) and all(
                self.agree(*pair) or not pair[0] for pair in pairs
            )

        y = self.pick(*filter(fits, self.values))
        return getattr(self.b, self.pick("Add", "Sub", "Mul", "Max"))(x.name, y.name), x.axes

    def agree(self, one, other):
        sizes = [sorted(map(str, (n for n in a if not self.is_fixed([n])))) for a in (one, other)]
        return sizes[0] == sizes[1] and self.count([one]) == self.count([other])

    def move_weights(self, x, axis):
        if not self.is_fixed(x.axes[axis]):
            return None
        size = self.count([x.axes[axis]])
        weights = self.b.constant(self.pick(self.b.normal(size), np.full(size, 0.5)))
        return self.b.Add(x.name, self.along(weights, len(x.axes), axis)), x.axes

    def move_transpose(self, x, axis):
        order = self.random.sample(range(len(x.axes)), len(x.axes))
        return self.b.Transpose(x.name, perm=order), [x.axes[place] for place in order]

    def move_rows_first(self, x, axis):
        order = sorted(range(len(x.axes)), key=lambda place: x.axes[place] != ("B",))
        return self.b.Transpose(x.name, perm=order), [x.axes[place] for place in order]

    def move_merge(self, x, axis):
        axes = [*x.axes[:axis], sum(x.axes[axis : axis + 2], ()), *x.axes[axis + 2 :]]
        return self.b.Reshape(x.name, self.shape(axes)), axes

    def move_split(self, x, axis):
        axis = max(range(len(x.axes)), key=lambda place: len(x.axes[place]))
        sizes = list(x.axes[axis])
        if self.flip():
            self.random.shuffle(sizes)
        axes = [*x.axes[:axis], tuple(sizes[:1]), tuple(sizes[1:]), *x.axes[axis + 1 :]]
        return self.b.Reshape(x.name, self.shape(axes)), axes

    def move_reinterpret(self, x, axis):
        axes = self.random.sample(x.axes, len(x.axes))
        return self.b.Reshape(x.name, self.shape(axes)), axes

    def move_expand(self, x, axis):
        axes = [*x.axes[:axis], (self.pick("B", "L", 2),), *x.axes[axis:]]
        return self.b.Expand(self.b.Unsqueeze(x.name, [axis]), self.shape(axes)), axes

    def move_fill(self, x, axis):
        return self.b.Add(self.b.ConstantOfShape(self.shape(x.axes)), 1.0), x.axes

    def move_reduce(self, x, axis):
        b, name, keep = self.b, x.name, self.random.randrange(2)
        if (mask := self.mask_for(x, axis)) and self.flip():
            name = self.pick(b.Mul(name, mask), self.hidden(name, mask))
        op = self.pick("ReduceSum", "ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL2")
        axes = [*x.axes[:axis], *[()] * keep, *x.axes[axis + 1 :]]
        return getattr(b, op)(name, [axis], keepdims=keep), axes

    def move_mask(self, x, axis):
        mask = self.mask_for(x, axis)
        return mask and (self.b.Mul(x.name, self.pick(mask, self.b.Sub(1.0, mask))), x.axes)

    def move_softmax(self, x, axis):
        mask = self.mask_for(x, axis)
        name = self.hidden(x.name, mask) if mask and self.flip() else x.name
        return self.b.Softmax(name, axis=axis), x.axes

    def move_attend(self, x, axis):
        if len(x.axes) < 2:
            return None
        b, tokens, rank = self.b, x.axes[-2], len(x.axes)
        turned = b.Transpose(x.name, perm=[*range(rank - 2), rank - 1, rank - 2])
        scores = Value(b.MatMul(x.name, turned), (*x.axes[:-1], tokens))
        name, keep = scores.name, self.mask_for(scores, rank - self.pick(1, 1, 1, 2))
        if self.flip():
            places = self.arange(tokens)
            test = getattr(b, self.pick("LessOrEqual", "LessOrEqual", "Less", "GreaterOrEqual"))
            ones = b.Expand(1.0, self.shape([tokens, tokens]))
            triangle = self.pick(
                b.Cast(test(places, b.Unsqueeze(places, [1])), to=FLOAT),
                b.Trilu(ones, self.pick(-1, 0, 0, 1), upper=self.pick(0, 0, 1)),
            )
            keep = b.Mul(keep, triangle) if keep and self.flip() else triangle
        weights = b.Softmax(self.hidden(name, keep) if keep else name, axis=-1)
        return b.MatMul(weights, x.name), x.axes

    def move_product(self, x, axis):
        if not self.is_fixed(x.axes[-1]):
            return None
        weights = self.b.normal(self.count(x.axes[-1:]), 2)
        return self.b.MatMul(x.name, weights), [*x.axes[:-1], (2,)]

    def move_accumulate(self, x, axis):
        return self.b.CumSum(x.name, axis, reverse=self.pick(0, 0, 1)), x.axes

    def move_position(self, x, axis):
        places = self.b.Cast(self.arange(x.axes[axis]), to=FLOAT)
        return self.b.Add(x.name, self.along(places, len(x.axes), axis)), x.axes

    def move_size(self, x, axis):
        return self.b.Div(x.name, self.b.Cast(self.size(x.axes[axis]), to=FLOAT)), x.axes

    def move_slice(self, x, axis):
        start, end, step, whole = self.pick(
            (0, 1, 1, False), (-1, 2**62, 1, False), (0, 2**62, 1, True), (-1, -(2**62), -1, True)
        )
        axes = x.axes if whole else [*x.axes[:axis], (), *x.axes[axis + 1 :]]
        return self.b.Slice(x.name, [start], [end], [axis], [step]), axes

    def move_pick(self, x, axis):
        axes = [*x.axes[:axis], *x.axes[axis + 1 :]]
        return self.b.Gather(x.name, self.pick(0, -1), axis=axis), axes

    def move_gather(self, x, axis):
        b, places = self.b, self.arange(x.axes[axis])
        places = self.pick(places, places, b.Sub(places, 1), b.Neg(places), b.Mul(places, 0))
        return b.Gather(x.name, places, axis=axis), x.axes

    def move_gather_grid(self, x, axis):
        """x[arange[:, None], arange], as both of PyTorch's exporters spell it, or with a slip."""
        if len(x.axes) < 2:
            return None
        b, (one, other) = self.b, x.axes[:2]
        rows, columns = b.Unsqueeze(self.arange(one), [1]), self.arange(other)
        if self.flip():
            flat = b.Reshape(x.name, self.shape([one + other, *x.axes[2:]]))
            right = b.Add(b.Mul(rows, self.size(other)), columns)
            wrong = b.Add(b.Mul(columns, self.size(one)), rows)
            return b.Gather(flat, self.pick(right, wrong)), x.axes
        grid = self.shape([one, other])
        parts = (self.pick(rows, rows, b.Neg(rows)), columns)
        pairs = b.Concat(*(b.Unsqueeze(b.Expand(part, grid), [2]) for part in parts), axis=2)
        return b.GatherND(x.name, pairs), x.axes

    def move_last_token(self, x, axis):
        if x.axes[:2] != (("B",), ("L",)):
            return None
        b = self.b
        count = b.ReduceSum("mask", [1])
        last = b.Sub(count, self.pick(1, 1, 2))
        return b.GatherND(x.name, last, batch_dims=1), [x.axes[0], *x.axes[2:]]

    def move_double(self, x, axis):
        b, rank = self.b, len(x.axes)
        twice = self.pick(
            b.Concat(x.name, x.name, axis=axis),
            b.Tile(x.name, [1 + (place == axis) for place in range(rank)]),
        )
        return twice, [*x.axes[:axis], (2, *x.axes[axis]), *x.axes[axis + 1 :]]
