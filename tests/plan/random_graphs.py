"""Seeded random models.

Each move proposes nodes loosely, and ONNX Runtime runs them on two feeds of different sizes.
What it rejects is dropped, and what it returns tells later moves the shapes.
"""

import random

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from plan.decoder_moves import DECODER_MOVES
from plan.support import END, MS, Case, unoptimised

from shoal.model.reading.proto import names_read

SIZES = ({"n": 3, "m": 5}, {"n": 4, "m": 18})
_DIMS = ("n", "m", "m", 1, 2, 3, 4, 4, 6, 17)
# Rounding differs between runtimes, so only what these compute may be compared or rounded.
_EXACT = {
    *("Transpose", "Reshape", "Flatten", "Slice", "Gather", "GatherElements", "GatherND", "Tile"),
    *("Concat", "Expand", "Squeeze", "Unsqueeze", "Split", "Neg", "Abs", "Relu", "Where", "Trilu"),
    *("Cast", "Floor", "Min", "Max", "ReduceMax", "ReduceMin", "Identity", "Add", "Sub", "Mul"),
}


class Unfit(Exception):
    """The move does not apply."""


class RandomGraph(Case):
    """With `mixed`, some nodes have no kernel. With `rowwise`, moves tend to spare axis 0.

    With `control`, some moves are made inside an If, a Loop or a Scan, or take sizes from the data.
    """

    def __init__(self, seed, mixed=False, rowwise=False, control=False):
        super().__init__(20, seed)
        self.r, self.rowwise = random.Random(seed), rowwise
        self.arrays, self.inexact, self.pool, self.notes = {}, set(), [], []
        dims = _DIMS[rowwise:] if seed % 4 else _DIMS[3:]
        shape = ["n"] * rowwise + self.r.choices(dims, k=self.r.randint(1, 3))
        self.pool.append(self.source(shape))
        moves = _MOVES + DECODER_MOVES + [_foreign, _branch, _linear] * 3 * mixed
        self.moves = moves + [_either, _repeated, _sized_by_data, _sized_by_data] * 3 * control
        self.wander(self.r.randint(3, 16 - 8 * control))
        self.result = self.giving(self.pool[-1], *self.r.choices(self.pool, k=self.r.randint(0, 3)))
        self.result.graph.value_info.extend(self.notes)

    def wander(self, count):
        for _ in range(count):
            marks = len(self.nodes), len(self.weights), len(self.pool)
            try:
                self.pool.append(self.r.choice(self.moves)(self, self.recent()))
            except Unfit:
                del self.nodes[marks[0] :], self.weights[marks[1] :], self.pool[marks[2] :]

    def inside(self, *sources):
        """What a few moves make of these, in a graph whose values later moves cannot see."""
        outer, self.pool = self.pool, [*self.pool, *sources]
        self.wander(self.r.randint(0, 3))
        made, self.pool = self.pool[len(outer) :], outer
        return made

    def source(self, shape, dtype="float32"):
        name = self.given(*shape, dtype=dtype)
        self.arrays[name] = [self.feed(**sizes)[name] for sizes in SIZES]
        return name

    def recent(self):
        return self.r.choice(self.pool if self.r.random() < 0.3 else self.pool[-1:])

    def constant(self, value):
        name = super().constant(value)
        self.arrays[name] = [numpy_helper.to_array(self.weights[-1])] * len(SIZES)
        return name

    def op(self, op_type, *arguments, outputs=1, bounded=True, **attributes):
        names = self.several(op_type, outputs, *arguments, **attributes)
        node = self.nodes[-1]
        read = [name for name in names_read(node) if name]
        inputs = [helper.make_tensor_value_info(x, self.element(x), None) for x in read]
        infos = [onnx.ValueInfoProto(name=name) for name in names]
        graph = helper.make_graph([node], "move", inputs, infos)
        opsets = [helper.make_opsetid("", 20), helper.make_opsetid(MS["domain"], 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        try:
            session = unoptimised(model)
            runs = [session.run(None, {x: self.arrays[x][i] for x in read}) for i in (0, 1)]
        except Exception as error:  # ONNX Runtime's exceptions share no narrower base.
            raise Unfit from error
        for name, arrays in zip(names, zip(*runs, strict=True), strict=True):
            tame = all(0 < a.size < 30000 and a.ndim < 6 for a in arrays)
            tame &= not bounded or all((abs(a) < 300).all() for a in arrays)
            self.need(tame and arrays[0].ndim == arrays[1].ndim)
            self.arrays[name] = arrays
            if "float" in self.dtype(name) and (op_type not in _EXACT or self.inexact & {*read}):
                self.inexact.add(name)
        return self.r.choice(names)

    def need(self, condition):
        if not condition:
            raise Unfit

    def dtype(self, x):
        return self.arrays[x][0].dtype.name

    def element(self, x):
        return helper.np_dtype_to_tensor_dtype(self.arrays[x][0].dtype)

    def shape(self, x):
        """None for each size that varies."""
        small, large = self.arrays[x]
        return [a if a == b else None for a, b in zip(small.shape, large.shape, strict=True)]

    def axis(self, x):
        rank = len(self.shape(x))
        self.need(rank)
        axis = self.r.randrange(int(self.rowwise and rank > 1 and self.r.random() < 0.8), rank)
        return self.r.choice([axis, axis - rank])

    def size(self, x, axis):
        return self.op("Gather", self.op("Shape", x), [axis])

    def numbers(self, shape, dtype):
        values = self.random.integers(-8, 9, shape)
        return np.asarray(values / 4 if dtype == "float32" else values * (values > -3), dtype)

    def partner(self, x, dtype=None):
        """Something that broadcasts with x."""
        dtype = dtype or self.dtype(x)
        fitting = [y for y in self.pool if self.dtype(y) == dtype and self._broadcast(x, y)]
        if fitting and self.r.random() < 0.6:
            return self.r.choice(fitting)
        shape = [d if d and self.r.random() < 0.7 else 1 for d in self.shape(x)]
        return self.constant(self.numbers(shape[self.r.randint(0, len(shape)) :], dtype))

    def as_float(self, x):
        return x if self.dtype(x) == "float32" else self.op("Cast", x, to=TensorProto.FLOAT)

    def _broadcast(self, x, y):
        pairs = zip(self.arrays[x][1].shape[::-1], self.arrays[y][1].shape[::-1], strict=False)
        return all(a == b or 1 in (a, b) for a, b in pairs)


def _unary(g, x):
    if g.dtype(x) != "float32":
        return g.op("Not" if g.dtype(x) == "bool" else g.r.choice(["Neg", "Abs"]), x)
    return g.op(g.r.choice(["Neg", "Abs", "Relu", "Tanh", "Sigmoid", "Erf", "Gelu", "Identity"]), x)


def _function(g, x):
    if g.dtype(x) not in ("float32", "bool"):
        return g.op("Mod", x, np.array(g.r.randint(1, 5), g.dtype(x)), fmod=g.r.randrange(2))
    names = ["Softplus", "Elu", "Selu", "Mish", "Atan", "Sin", "Cos", "Softsign", "Celu"]
    return g.op(g.r.choice(names + ["Round"] * (x not in g.inexact)), g.as_float(x))


def _signal(g, x):
    """Something done to batch × channels × time, or to images or volumes."""
    x, shape = g.as_float(x), g.shape(x)
    g.need(len(shape) in (3, 4, 5) and shape[1])
    channels, rank = shape[1], len(shape) - 2

    def each_axis(low, high):
        return [g.r.randint(low, high) for _ in range(rank)]

    match g.r.randrange(11):
        case 0:
            groups = g.r.choice([1, channels])
            filters = g.numbers([channels, g.r.randint(1, 3), *each_axis(1, 5)], "float32") / 4
            how = {"strides": each_axis(1, 3), "dilations": each_axis(1, 2), "group": groups}
            return g.op("ConvTranspose", x, filters, pads=each_axis(0, 1) * 2, **how)
        case 1:
            scales = [1, 1, *(g.r.choice([0.5, 0.75, 1.5, 2.5]) for _ in range(rank))]
            y = g.op("Resize", x, "", np.float32(scales), mode=g.r.choice(["nearest", "linear"]))
            g.need(not any(map(np.array_equal, *([a.shape for a in g.arrays[z]] for z in (x, y)))))
            return y
        case 2:
            raw = g.constant(g.numbers([3, channels, *each_axis(1, 3)], "float32") + 0.125)
            filters = g.op("Div", raw, g.op("ReduceL2", raw, list(range(1, rank + 2))))
            return g.op("Conv", x, filters, pads=[1] * 2 * rank)
        case 3:
            y = g.op("Conv", x, g.numbers([4, channels, *[1] * rank], "float32"))
            return g.op("InstanceNormalization", y, *g.numbers([2, 4], "float32"), epsilon=0.5)
        case 4:
            y = g.op("Conv", x, g.numbers([4, channels, *[1] * rank], "float32"))
            grouped, parameters = g.op("Reshape", y, [0, 2, -1]), g.numbers([2, 2], "float32")
            grouped = g.op("InstanceNormalization", grouped, *parameters, epsilon=0.5)
            return g.op("Reshape", grouped, g.op("Shape", y))
        case 5:
            how = {"kernel_shape": each_axis(2, 3), "strides": each_axis(1, 2)}
            return g.op(g.r.choice(["MaxPool", "AveragePool"]), x, pads=[1] * 2 * rank, **how)
        case 6:
            grid = g.op("Expand", g.normal(*each_axis(1, 4), rank), _one_per_row(g, x))
            padding = g.r.choice(["zeros", "border", "reflection"])
            return g.op("GridSample", x, grid, padding_mode=padding)
        case 7:
            y = g.op("Conv", x, g.numbers([8, channels, *[1] * rank], "float32") / 4)
            return g.op(g.r.choice(["DepthToSpace", "SpaceToDepth"]), y, blocksize=2)
        case 8:
            return g.op("LRN", x, size=3, alpha=0.5)
        case 9:
            y, groups = g.op("Conv", x, g.normal(24, channels, *[1] * rank)), g.r.choice([1, 6, 12])
            filters = g.numbers(
                [24 if groups > 1 else 2, 24 // groups, *each_axis(1, 3)], "float32"
            )
            return g.op("Conv", y, filters / 16, group=groups, pads=each_axis(0, 2) * 2)
    frame = g.r.choice([2, 4])
    g.need(g.arrays[x][0][0].size >= frame)
    return g.op("STFT", g.op("Flatten", x), g.r.randint(1, 3), g.numbers([frame], "float32"))


def _one_per_row(g, x):
    return g.op("Concat", g.size(x, 0), [1] * (len(g.shape(x)) - 1), axis=0)


def _image(g, x):
    """A convolution's result, whose channels lie last for the moves that follow."""
    shape = g.shape(x)
    g.need(0 < len(shape) < 4)
    x = g.op("Unsqueeze", g.as_float(x), [1])
    x = g.op("Unsqueeze", x, [1]) if g.r.random() < 0.5 else x
    return g.op("Conv", x, g.numbers([g.r.choice([2, 6]), *[1] * (len(g.shape(x)) - 1)], "float32"))


def _binary(g, x):
    ops = ["And", "Or", "Xor"] if g.dtype(x) == "bool" else ["Add", "Sub", "Mul", "Min", "Max"]
    return g.op(g.r.choice(ops), *g.r.sample([x, g.partner(x)], 2))


def _scale(g, x):
    divisor = abs(g.numbers([d or 1 for d in g.shape(x)[-1:]][: g.r.randint(0, 1)], g.dtype(x)))
    return g.op(g.r.choice(["Div", "Mul"]), x, np.asarray(divisor + 1, g.dtype(x)))


def _select(g, x):
    y = g.partner(x)
    g.need(not g.inexact & {x, y})
    test = g.op(g.r.choice(["Less", "GreaterOrEqual", "Equal", "LessOrEqual"]), x, y)
    other = g.recent()
    return test if g.r.random() < 0.3 else g.op("Where", test, other, g.partner(other))


def _cast(g, x):
    g.need(x not in g.inexact)
    types = [TensorProto.FLOAT, TensorProto.INT64, TensorProto.INT32, TensorProto.BOOL]
    return g.op("Cast", x, to=g.r.choice(types))


def _transpose(g, x):
    axes = range(len(g.shape(x)))
    kept = int(g.rowwise and g.r.random() < 0.7)
    g.need(axes)
    return g.op("Transpose", x, perm=[*axes[:kept], *g.r.sample(axes[kept:], len(axes[kept:]))])


def _reshape(g, x):
    shape, axis = g.shape(x), g.axis(x)
    axis %= len(shape)
    dims = [g.size(x, i) if d is None else [d] for i, d in enumerate(shape)]
    match g.r.randrange(6):
        case 0:
            return g.op("Flatten", x, axis=axis)
        case 1:
            return g.op("Squeeze" if shape[axis] == 1 else "Unsqueeze", x, [axis])
        case 2:
            dims[axis : axis + 2] = [[-1]]
        case 3:
            dims[axis : axis + 1] = g.r.sample([[-1], [g.r.choice([2, 3])]], 2)
        case 4:
            g.r.shuffle(dims)
        case 5:
            dims = [g.op("Shape", g.r.choice(g.pool))]
    return g.op("Reshape", x, g.op("Concat", *dims, axis=0))


def _slice(g, x):
    axis, other = g.axis(x), g.r.choice(g.pool)
    start, end = g.r.choice([0, 0, 1, 2, -1, -2]), g.r.choice([END, END, 1, 2, 3, -1, -END, None])
    step = g.r.choice([1, 1, 1, 2, 3, -1, -2])
    g.need(step > 0 or end != END)  # ONNX Runtime runs to the start, and the specification not.
    end = g.size(other, g.axis(other)) if end is None else [end]
    return g.op("Slice", x, [start], end, [axis], [step])


def _split(g, x):
    return g.op("Split", x, outputs=2, axis=g.axis(x), num_outputs=2)


def _concat(g, x):
    like = [y for y in g.pool if (g.dtype(y), g.shape(y)) == (g.dtype(x), g.shape(x))]
    parts = [x, *g.r.choices([*like, g.partner(x)], k=g.r.randint(1, 2))]
    return g.op("Concat", *g.r.sample(parts, len(parts)), axis=g.axis(x))


def _repeat(g, x):
    if g.r.random() < 0.5:
        return g.op("Expand", x, g.op("Shape", g.r.choice(g.pool)))
    return g.op("Tile", x, np.array([g.r.choice([1, 1, 2]) for _ in g.shape(x)], "int64"))


def _count(g, x, axis):
    return g.op("Range", g.r.choice([0, 0, 1]), g.op("Squeeze", g.size(x, axis)), 1)


def _gather(g, x):
    axis = g.axis(x)
    length = g.arrays[x][0].shape[axis]
    match g.r.randrange(6):
        case 0 | 1:
            indices = g.random.integers(-length, length, g.r.choice([(), (), (1,), (3,), (2, 2)]))
        case 2:
            indices = _count(g, x, axis)
        case 3:
            shape = [d or 2 for d in g.shape(x)]
            return g.op("GatherElements", x, g.random.integers(-length, length, shape), axis=axis)
        case 4:
            return g.op("GatherND", x, g.random.integers(-1, 1, (3, g.r.randint(1, 2))))
        case _:
            y = g.recent()
            g.need(y not in g.inexact)
            indices = g.op("Clip", g.op("Cast", y, to=TensorProto.INT64), -length, length - 1)
    return g.op("Gather", x, indices, axis=axis)


def _sizes(g, x):
    other = g.r.choice(g.pool)
    axis = g.axis(x)
    if g.r.random() < 0.5:
        value = _count(g, x, axis)
        for _ in range(len(g.shape(x)) - 1 - axis % len(g.shape(x))):
            value = g.op("Unsqueeze", value, [-1])
    else:
        value = g.op("Shape", x) if g.r.random() < 0.3 else g.size(x, axis)
    op = g.r.choice(["Add", "Sub", "Mul", "Min", "Max"])
    value = g.op(op, value, g.r.choice([[2], [-1], g.size(other, g.axis(other))]))
    return value if g.r.random() < 0.4 else g.op("Add", x, g.op("CastLike", value, x))


def _reduce(g, x):
    op = g.r.choice(["ReduceSum", "ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL2"])
    axes = sorted({g.axis(x) % len(g.shape(x)) for _ in range(g.r.randint(1, 2))})
    if g.r.random() < 0.2:
        g.need(x not in g.inexact)
        op, is_last = g.r.choice(["ArgMax", "ArgMin"]), g.r.randint(0, 1)
        return g.op(op, g.as_float(x), axis=axes[0], select_last_index=is_last)
    x = x if op == "ReduceSum" else g.as_float(x)
    return g.op(op, x, axes, keepdims=g.r.randint(0, 1))


def _along(g, x):
    axis = g.axis(x)
    match g.r.randrange(5):
        case 0:
            return g.op("CumSum", x, axis)
        case 1:
            return g.op("Trilu", x, g.r.randint(-1, 1), upper=g.r.randint(0, 1))
        case 2:
            gain = g.numbers([d or 1 for d in g.shape(x)[axis:]], "float32")
            return g.op("LayerNormalization", g.as_float(x), gain, gain, axis=axis, epsilon=0.1)
    return g.op("Softmax", g.as_float(x), axis=axis)


def _spelled_out(g, x):
    """A norm, softmax or GELU in parts, any of which later moves may use too."""
    x, axes = g.as_float(x), [g.r.choice([-1, g.axis(x)])]

    def op(*arguments):
        y = g.op(*arguments)
        g.pool += [y] * (g.r.random() < 0.2)
        return y

    match g.r.randrange(3):
        case 0:
            x = op("Sub", x, op("ReduceMean", x, axes)) if g.r.random() < 0.5 else x
            return op("Div", x, op("Sqrt", op("Add", op("ReduceMean", op("Mul", x, x), axes), 0.1)))
        case 1:
            power = op("Exp", op("Sub", x, op("ReduceMax", x, axes)))
            return op("Div", power, op("ReduceSum", power, axes))
    return op("Mul", op("Mul", x, 0.5), op("Add", op("Erf", op("Div", x, 2**0.5)), 1.0))


def _linear(g, x):
    g.need(g.shape(x) and g.shape(x)[-1])
    depth, x, results = g.shape(x)[-1], g.as_float(x), []
    for _ in range(g.r.choice([1, 1, 2, 3])):
        columns = g.r.choice([depth, depth, 1, 6, 20, 70])
        y = g.op("MatMul", x, g.normal(depth, columns))
        results.append(g.op("Add", y, g.normal(columns)) if g.r.random() < 0.5 else y)
    g.pool += results[1:]
    return results[0]


def _product(g, x):
    x, rank = g.as_float(x), len(g.shape(x))
    like = [x, *(y for y in g.pool if (g.dtype(y), g.shape(y)) == ("float32", g.shape(x)))]
    keys = g.r.choice(like)
    if rank > 1:
        keys = g.op("Transpose", keys, perm=[*range(rank - 2), rank - 1, rank - 2])
    y = g.op("MatMul", x, keys)
    if g.r.random() < 0.4:
        return y
    y = g.op("Softmax", g.r.choice([_binary, _scale, _unary])(g, y))
    if g.r.random() < 0.3:
        g.pool.append(y)
    return g.op("MatMul", y, g.r.choice(like))


def _foreign(g, x):
    x = g.as_float(x)
    match g.r.randrange(4):
        case 0:
            pads = [g.r.randint(0, 1) for _ in range(2 * len(g.shape(x)))]
            y = g.op("Pad", x, np.array(pads, "int64"))
        case 1:
            y = g.op(g.r.choice(["Tanh", "Neg", "Sigmoid"]), g.op("Cast", x, to=TensorProto.DOUBLE))
            y = g.op("Cast", y, to=TensorProto.FLOAT)
        case 2:
            g.need(x not in g.inexact)
            y = g.op("Compress", x, g.numbers([3], "bool"), axis=g.axis(x))
        case _:
            y = g.op(g.r.choice(["Asinh", "Shrink"]) if x not in g.inexact else "Asinh", x)
    return _linear(g, y) if g.shape(y)[-1:] not in ([], [None]) else y


def _branch(g, x):
    """An If or a Loop that reads x from outside, with a note on its shape that may be wrong."""
    x = g.as_float(x)
    other, tag = g.partner(x), f"s{len(g.nodes)}"

    def body(op, inputs=(), extra=()):
        node = helper.make_node(op, [inputs[-1].name if inputs else other, x], [tag + op])
        output = helper.make_tensor_value_info(tag + op, TensorProto.FLOAT, None)
        return helper.make_graph([node], op, inputs, [*extra, output])

    if g.r.random() < 0.5:
        test = g.op("Less", g.op("Size", x), g.arrays[x][1].size)
        y = g.op("If", test, then_branch=body("Add"), else_branch=body("Mul"))
    else:
        kinds = {"i": TensorProto.INT64, "go": TensorProto.BOOL, "sum": TensorProto.FLOAT}
        state = [helper.make_tensor_value_info(tag + n, kind, None) for n, kind in kinds.items()]
        y = g.op("Loop", 2, True, other, body=body("Add", state, state[1:2]))
    noted = [d or g.r.choice(["n", "m", None, 3]) for d in g.shape(y)]
    g.notes.append(helper.make_tensor_value_info(y, TensorProto.FLOAT, noted))
    return y


def _number(g):
    """An integer from the data, of shape [1], that is no larger than any small size."""
    x = g.r.choice(g.pool)
    g.need(x not in g.inexact)
    total = g.op("ReduceSum", g.op("Cast", x, to=TensorProto.INT64), keepdims=0)
    return g.op("Reshape", g.op("Clip", total, g.r.choice([-2, 0, 1]), 3), [1])


def _sized_by_data(g, x):
    number, axis = _number(g), g.axis(x)
    match g.r.randrange(8):
        case 0:
            bounds = g.r.sample([number, g.r.choice([[0], [-1], [END], _number(g)])], 2)
            return g.op("Slice", x, *bounds, [axis], [g.r.choice([1, 1, 2, -1])])
        case 1:
            return g.op("Pad", x, g.op("Concat", number, [1], axis=0), "", [axis])
        case 2:
            ends = g.r.sample([g.op("Squeeze", number), g.r.choice([0, 0, 5])], 2)
            return g.op("Gather", x, g.op("Range", *ends, g.r.choice([1, 2, -1])), axis=axis)
        case 3:
            shape = g.op("Concat", number, g.op("Shape", x), axis=0)
            if g.r.random() < 0.5:
                return g.op("Expand", x, shape)
            return g.op("Add", g.as_float(x), g.op("ConstantOfShape", shape))
        case 4:
            tiled = g.op("Tile", g.op("Reshape", x, [-1]), number)
            return g.op("Reshape", tiled, g.op("Concat", number, [-1], axis=0))
    g.need(x not in g.inexact)
    mask = g.op("Cast", x, to=TensorProto.BOOL)
    match g.r.randrange(3):
        case 0:
            return g.op("Compress", x, g.op("Reshape", mask, [-1]), axis=g.r.choice([None, axis]))
        case 1:
            return g.op("TopK", x, number, axis=axis, largest=g.r.randint(0, 1), outputs=2)
    return g.op("GatherND", x, g.op("Transpose", g.op("NonZero", mask)))


def _either(g, x):
    """An If on a constant, on a size or on the data."""
    number = g.r.choice([lambda: [1], lambda: g.size(x, g.axis(x)), lambda: _number(g)])()
    test = g.op(g.r.choice(["Less", "Equal", "GreaterOrEqual"]), number, g.r.choice([1, 3, 4]))
    then, other = (g.subgraph(lambda: g.inside(x)[-1:]) for _ in range(2))
    return g.op("If", test, then_branch=then, else_branch=other)


def _repeated(g, x):
    """A Loop or a Scan that carries one value and stacks another."""
    is_scan, x = g.r.random() < 0.5, g.as_float(x)
    axis = g.axis(x) if is_scan else 0
    first = g.op("Gather", x, 0, axis=axis) if is_scan else x
    kinds = [(g.element(x), None)] * 2
    if not is_scan:
        kinds[:1] = [(TensorProto.INT64, []), (TensorProto.BOOL, [])]
    inputs = g.parameters([helper.make_tensor_type_proto(*kind) for kind in kinds])
    for (name, _), like in zip(inputs, [first] * 2 if is_scan else [0, True, first], strict=True):
        g.arrays[name] = g.arrays[like if isinstance(like, str) else g.constant(like)]
    g.inexact.add(inputs[-1][0])

    def body(*names):
        made = g.inside(g.op("Add", *names) if is_scan else names[-1])
        shapes = {y: [(a.dtype, a.shape) for a in g.arrays[y]] for y in made}
        *_, carried = (y for y in made if shapes[y] == shapes[made[0]])
        results = [g.op("Tanh", carried), g.op("Identity", made[-1])]
        return results if is_scan else [g.op("Less", names[0], g.r.choice([1, 9])), *results]

    graph = g.subgraph(body, *inputs)
    if not is_scan:
        count = g.r.choice([lambda: 3, lambda: g.op("Max", g.op("Squeeze", _number(g)), 1)])()
        return g.op("Loop", count, True, first, body=graph, outputs=2)
    ways = {f"scan_{side}_directions": [g.r.randint(0, 1)] for side in ("input", "output")}
    ways |= {"scan_input_axes": [axis], "scan_output_axes": [g.r.choice([0, -1])]}
    return g.op("Scan", first, x, body=graph, num_scan_inputs=1, outputs=2, **ways)


_MOVES = [
    *(_function, _image, _image, _signal, _signal, _signal),
    *(_unary, _binary, _binary, _binary, _scale, _select, _cast, _transpose, _transpose),
    *(_reshape, _reshape, _reshape, _slice, _slice, _split, _concat, _repeat, _gather, _gather),
    *(_sizes, _reduce, _along, _along, _spelled_out, _linear, _linear, _product, _product),
]
