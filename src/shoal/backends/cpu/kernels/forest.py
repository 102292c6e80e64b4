"""Forests. The trees are data (see `ir.forest_tables`), so the code does not grow with them.

Both ways through a forest add the votes in the trees' order, so they agree to the bit.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from shoal.backends.cpu.kernels.kernel import LINE, Kernel
from shoal.backends.cpu.kernels.sums import may_be_long
from shoal.backends.cpu.language import Cpu, Operand, Pointer, Value
from shoal.ir import steps
from shoal.ir.attributes import SCALE_WORDS

_NO_VOTE = {"sum": 0.0, "min": float("inf"), "max": float("-inf")}
_MOST_KEY_WORDS = 1 << 18
# Rough cycles: a row's step down a tree, a move for a vector of rows, and a row's rank.
_STEP, _MOVE, _RANK = 2.5, 1.3, 6


@dataclass(frozen=True)
class Traversal:
    """From `sweep_from` rows on, `vectors` of them sweep at a time; with 0 they never do.

    Otherwise `ways` rows, or trees if the rows are few, walk side by side, and a tree is read
    from memory once for each `block` of rows.
    """

    sweep_from: int
    vectors: int = 6
    ways: int = 8
    block: int = 8192


def traversals(op: steps.Forest, cpu: Cpu) -> Iterator[Traversal]:
    layout = op.layout
    walking = _STEP * layout.trees * layout.depth - _RANK * layout.scales
    sweeping = Traversal.vectors * _MOVE * layout.moves * (1 + layout.width / 3)
    break_even = int(sweeping / max(walking, 1)) + 1
    if layout.scales and break_even <= Traversal.vectors * 4 * cpu.lanes:
        yield Traversal(break_even)
    yield Traversal(0)
    if layout.scales:
        yield from (Traversal(1, vectors) for vectors in (4, 8, 6))
    yield from (Traversal(0, ways=12), Traversal(0, block=2048))


def forest(k: Kernel, op: steps.Forest, traversal: Traversal) -> None:
    """A task is a block of rows."""
    rows, ways = k.value(k.size(op.shape[0])), traversal.ways
    most = (
        max(
            1,
            min(traversal.block, _MOST_KEY_WORDS // max(op.layout.columns, k.size(op.shape[1])))
            // ways,
        )
        * ways
    )
    blocks = k.ceil_divide(rows, k.threads * most) * k.threads
    block = k.ceil_divide(rows, blocks * ways) * ways
    sweeps = rows >= traversal.sweep_from
    if traversal.sweep_from:
        block = k.where(sweeps, traversal.vectors * 4 * k.lanes, block)
    first = k.task(k.ceil_divide(rows, block)) * block
    rows_here = _Block(k, op, first, k.min(rows - first, block))
    if traversal.sweep_from:
        with k.when(sweeps):
            _sweep(k, rows_here, traversal.vectors)
            k.leave(0)
    _walk(k, rows_here, ways, most)


class _Block:
    """`count` rows of the input and the output, and the parts of the forest's tables."""

    def __init__(self, k: Kernel, op: steps.Forest, first: Value, count: Value) -> None:
        self._k, self._op, self._first = k, op, first
        self.count, self.layout, self.targets = count, op.layout, k.size(op.shape[1])
        self.dtype, self.bits = op.layout.dtype, 64 if op.layout.dtype == "float64" else 32
        self.word = f"int{self.bits}"
        parts = (k.pointer(op.tables, (), self.word) + start for start in op.layout.starts)
        self.columns, self.trees, self.nodes, self.values, self.scales, self.program = parts

    def key(self, row: Value, feature: Value) -> tuple[Value, Value]:
        """A feature as an integer in the same order, and whether it is NaN."""
        x = self._k.pointer(self._op.x, [self._first + row, feature.cast("int64")], self.dtype)[0]
        bits = x.reinterpret(self.word)
        return self._k.where(bits < 0, -(2 ** (self.bits - 1)) - bits, bits), x.is_nan()

    def combine(self, total: Value, vote: Value) -> Value:
        combine: Callable[[Value, Value], Value] = Value.__add__
        return {"min": self._k.min, "max": self._k.max}.get(self.layout.combine, combine)(
            total, vote.cast(total.dtype)
        )

    def totals(self, count: int) -> Pointer:
        if self.bits == 64 or may_be_long(self.layout.trees):
            return self._k.scratch(2 * count).view("float64")
        return self._k.scratch(count)

    def clear(self, totals: Pointer, count: Operand) -> None:
        with self._k.loop(count, step=self._k.lanes) as i:
            (totals + i).store(self._k.constant(_NO_VOTE[self.layout.combine], "float32"))

    def write(self, total: Callable[[Value, Value], Value]) -> None:
        with self._k.loop(self.count) as row, self._k.loop(self.targets) as target:
            out = self._k.pointer(self._op.out, [self._first + row, target], self.dtype)
            out[0] = total(row, target)


def _walk(k: Kernel, block: _Block, ways: int, most_rows: int) -> None:
    """
    for each tree:
        for each group of rows:
            until all stand on leaves: node = key[node.column] > node.threshold ? right : left
    for each row left over: the same, with groups of trees
    """
    columns, trees, targets = block.layout.columns, block.layout.trees, block.targets
    keys, totals = (
        k.scratch(most_rows * columns * block.bits // 32).view(block.word),
        block.totals(most_rows * targets + k.lanes),
    )
    with k.loop(block.count) as row, k.loop(columns) as column:
        key, is_nan = block.key(row, block.columns[2 * column])
        keys[row * columns + column] = k.where(is_nan, block.columns[2 * column + 1], key)
    block.clear(totals, block.count * targets)

    def vote(row: Value, tree: Value, leaf: Value) -> None:
        total = totals + (row * targets + block.trees[2 * tree + 1].cast("int64"))
        values = (block.values + block.nodes[leaf].cast("int64")).view(block.dtype)
        for j in k.repeat(block.layout.width):
            total[j] = block.combine(total[j], values[j])

    whole = block.count // ways * ways
    with k.when(whole > 0), k.loop(trees) as tree:
        _prefetch_tree(k, block, tree)
        with k.loop(whole, step=ways) as row:
            roots, lines = (
                [block.trees[2 * tree]] * ways,
                [keys + (row + i) * columns for i in range(ways)],
            )
            for i, leaf in enumerate(_descend(k, block.nodes, roots, lines)):
                vote(row + i, tree, leaf)
    with k.loop(block.count, start=whole) as row, k.loop(trees, step=ways) as tree:
        roots = [block.trees[2 * k.min(tree + i, trees - 1)] for i in range(ways)]
        for i, leaf in enumerate(_descend(k, block.nodes, roots, [keys + row * columns] * ways)):
            with k.when(tree + i < trees):
                vote(row, tree + i, leaf)
    block.write(lambda row, target: totals[row * targets + target])


def _prefetch_tree(k: Kernel, block: _Block, tree: Value) -> None:
    """Many rows will touch most of a tree, and reading it in order is far cheaper than by chance.

    Exporters keep a tree's nodes together, root first. Any other order only wastes the effort.
    """
    _, _, nodes, values, end, _ = block.layout.starts
    node_words, last = values - nodes, block.layout.trees - 1
    start = block.trees[2 * tree].cast("int64")
    stop = k.where(tree < last, block.trees[2 * k.min(tree + 1, last)].cast("int64"), node_words)
    with k.when(stop - start < block.count * block.layout.depth * LINE):
        for table, words in ((block.nodes, node_words), (block.values, end - values)):
            with k.loop(
                stop * words // node_words, start=start * words // node_words, step=LINE
            ) as i:
                (table + i).prefetch(level=2)


def _descend(
    k: Kernel, nodes: Pointer, roots: Sequence[Value], keys: Sequence[Pointer]
) -> list[Value]:
    """Walks without a branch, so the processor overlaps all of them."""
    places = [k.variable(root.cast("int64")) for root in roots]
    # A sum would not do, as one walk may move back as far as another moves on.
    moved = k.variable(1)
    with k.while_(lambda: ~moved.value.equals(0)):
        moved.value = 0
        for place, line in zip(places, keys, strict=True):
            before = place.value
            node = nodes + before
            goes_right = line[node[1].cast("int64")] > node[0]
            place.value = node[goes_right.cast("int64") + 2].cast("int64")
            moved.value |= place.value ^ before
    return [place.value for place in places]


def _sweep(k: Kernel, block: _Block, vectors: int) -> None:
    """
    rank each row's features
    for each tree:
        state = 0                       # a byte for each row, in registers
        for each move: state = to, where state == from and rank[column] > threshold
        totals += values[state]         # looked up a byte at a time
    """
    lanes, rows = k.lanes, vectors * 4 * k.lanes
    ranks = k.scratch((2 * block.layout.scales + 1) * rows // 4).view("int32")
    totals, finals = block.totals(block.targets * rows), k.scratch(rows // 4).view("int32")
    _rank(k, block, ranks, rows)
    block.clear(totals, block.targets * rows)
    position = k.variable(0)
    with k.loop(block.layout.trees):
        header = block.program + position.value
        moves, tables, target = (header[i].cast("int64") for i in range(3))
        states = [k.variable(_bytes(k.constant(0, "int32"))) for _ in range(vectors)]
        with k.loop(moves) as number:
            move = header + (4 + 4 * number)
            column = ranks + move[0].cast("int64") * (rows // 4)
            threshold, source, destination = (_bytes(move[i].cast("int32")) for i in (1, 2, 3))
            for v, state in enumerate(states):
                exceeds = _bytes((column + v * lanes).load()) > threshold
                state.value = k.where(
                    exceeds & state.value.equals(source), destination, state.value
                )
        for v, state in enumerate(states):
            (finals + v * lanes).store(state.value.reinterpret("int32"))
        with k.loop(block.layout.width) as j:
            table = header + (4 + 4 * moves + 16 * tables * j)
            _vote(k, block, table, tables, finals, totals + (target + j) * rows, vectors)
        position.value += 4 + 4 * moves + 16 * tables * block.layout.width

    def total_of(row: Value, target: Value) -> Value:
        within = row % (4 * lanes)
        place = within % 16 // 4 * lanes + within // 16 * 4 + within % 4
        return totals[target * rows + (row if block.bits == 64 else row - within + place)]

    block.write(total_of)


def _vote(
    k: Kernel,
    block: _Block,
    table: Pointer,
    tables: Value,
    states: Pointer,
    totals: Pointer,
    vectors: int,
) -> None:
    """totals += table[states]. Eight planes of a double's bytes would cost more than a load."""
    if block.bits == 64:
        with k.loop(vectors * 4 * k.lanes) as row:
            vote = table.view("float64")[states.view("uint8")[row].cast("int64")]
            totals[row] = block.combine(totals[row], vote)
        return
    with k.loop(vectors) as part:
        votes = _look_up(k, table, tables, _bytes((states + part * k.lanes).load()))
        for quarter, vote in enumerate(votes):
            total = totals + (4 * part + quarter) * k.lanes
            total.store(block.combine(total.load(), vote))


def _rank(k: Kernel, block: _Block, ranks: Pointer, rows: int) -> None:
    """Two comparisons with sixteen thresholds each find a rank. Ranks are stored less 128."""
    with k.loop(rows // 4) as i:
        ranks[i] = 0x7F7F7F7F
    with k.loop(block.layout.scales) as number:
        scale = block.scales + number * SCALE_WORDS
        feature, pivots = scale[0], (scale + 16).load(lanes=16)
        nan_first = ranks.view("int8") + (1 + 2 * number) * rows
        with k.loop(block.count) as row:
            key, is_nan = block.key(row, feature)
            coarse = 16 * (pivots < key).count()
            rank = (coarse + ((scale + (32 + coarse)).load(lanes=16) < key).count() - 128).cast(
                "int8"
            )
            nan_first[row] = k.where(is_nan, -128, rank)
            nan_first[row + rows] = k.where(is_nan, 127, rank)


def _look_up(k: Kernel, table: Pointer, tables: Value, state: Value) -> list[Value]:
    """The rows' values. Vector q has rows 4q to 4q + 3 of every sixteen, as shuffles leave them."""
    planes = [k.variable(_bytes(k.constant(0, "int32"))) for _ in range(4)]
    index = k.variable(state)
    with k.loop(tables) as t:
        for p, plane in enumerate(planes):
            entries = (table + (16 * t + 4 * p)).load(lanes=4).reinterpret("int8")
            plane.value |= k.look_up(entries, index.value)
        index.value -= 16
    low, high = (_interleaved(planes[p].value, planes[p + 1].value, 1) for p in (0, 2))
    quarters = (x for pair in zip(low, high, strict=True) for x in _interleaved(*pair, 2))
    return [quarter.reinterpret("float32") for quarter in quarters]


def _interleaved(a: Value, b: Value, size: int) -> list[Value]:
    """Runs of `size` bytes from each in turn: of the low half of every sixteen, and the high."""
    return [
        a.shuffle(
            b,
            [
                source + group + half + run + i
                for group in range(0, a.lanes, 16)
                for run in range(0, 8, size)
                for source in (0, a.lanes)
                for i in range(size)
            ],
        )
        for half in (0, 8)
    ]


def _bytes(words: Value) -> Value:
    return words.vector().reinterpret("int8")
