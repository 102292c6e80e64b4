"""Turns the graph into steps, each one kernel.

Views, elementwise work and gathers are not run; they grow a formula. A product, norm or softmax
waits too, so that the formula which grows on its result becomes its epilogue. A value is stored
only when something needs it in memory, or when several steps would otherwise repeat its work.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.base.sizes import Dim, Shape, at_most, product
from shoal.ir import steps
from shoal.ir.folding import ELEMENTWISE
from shoal.ir.graph import VIEWS, Node, has_weights, source_of, static
from shoal.ir.parts import parts_of
from shoal.ir.quantising import arithmetic_for
from shoal.ir.steps import Access, Buffer, Operation, Term, with_accesses
from shoal.ir.walks import in_order, users_of
from shoal.plan.scheduling import formulas
from shoal.plan.scheduling.formulas import RESULT, SUMS, contiguous, load, plain
from shoal.plan.scheduling.lazy import Lazy, LazyValues, Pending
from shoal.plan.scheduling.pairing import pairing_table
from shoal.plan.scheduling.saturation import room_for_spills
from shoal.plan.scheduling.sharing import shared_nodes

# Longer formulas spill registers and slow the compiler down.
MAX_TERMS = 40
# One time of a recurrent layer with fewer weights is over before threads could agree on it.
_LEAST_SHARED_WEIGHTS = 1 << 17
_UNPLACED = Access(None, 0, ())


def fused(
    outputs: Mapping[str, Node], store: Callable[[NDArray[Any]], str], most_terms: int
) -> Fusion:
    """A formula that is no epilogue is stored once it has over `most_terms`.

    That a product would be computed twice, like z's in z·h + (1 − z)·g, shows only on trying. It
    must not be, since its weights are laid out for one step.
    """
    early: set[Node] = set()
    while (fusion := Fusion(outputs, store, most_terms, early)).repeated:
        early |= fusion.repeated
    return fusion


class Fusion(LazyValues):
    """The `early` nodes are stored at once. `repeated` are those that several steps compute."""

    def __init__(
        self,
        outputs: Mapping[str, Node],
        store: Callable[[NDArray[Any]], str],
        most_terms: int,
        early: set[Node],
    ) -> None:
        super().__init__()
        self._store_constant = store
        nodes = in_order(outputs.values())
        self._users = users_of(nodes)
        self._outputs = set(outputs.values())
        shared = shared_nodes(nodes, self._users, self._outputs) | early
        starts: dict[int, tuple[Node, Pending]] = {}
        for node in nodes:
            value = self._visit(node)
            if value.pending:
                starts.setdefault(id(value.pending), (node, value.pending))
            value = replace(value, origins=value.origins | node.origins)
            too_long = len(value.formula) > (MAX_TERMS if value.pending else most_terms)
            self._values[node] = self._cheap(value) if node in shared or too_long else value
        for name, node in outputs.items():
            self._output(name, self._values[node])
        self.repeated = {node for key, (node, _) in starts.items() if self._times_stored[key] > 1}

    def _visit(self, node: Node) -> Lazy:
        if node.op in ELEMENTWISE:
            return self._elementwise(node)
        if node.op in VIEWS:
            return self._view(node)
        visit: Callable[[Node], Lazy] = getattr(self, f"_{node.op}")
        return visit(node)

    def _input(self, node: Node) -> Lazy:
        return self._whole(Buffer("input", node.attributes["name"], node.dtype, node.shape))

    def _const(self, node: Node) -> Lazy:
        assert node.array is not None
        if node.array.dtype != object:
            if node.array.size <= 1:
                value = node.scalar() if node.array.size else np.zeros((), node.dtype).item()
                return Lazy(node.shape, (Term("literal", node.dtype, value=str(value)),))
            name = self._store_constant(node.array)
            return self._whole(Buffer("constant", name, node.dtype, node.shape))
        position = formulas.index(0, contiguous(None, node.shape).strides)
        formula, *others = (formulas.index(size, (0,) * node.rank) for size in node.array.flat)
        for i, size in enumerate(others, 1):
            here = formulas.apply(
                Term("eq", "bool"), [position, formulas.index(i, (0,) * node.rank)]
            )
            formula = formulas.apply(Term("where", "int64"), [here, size, formula])
        if node.dtype != "int64":
            formula = formulas.apply(Term("cast", node.dtype), [formula])
        return Lazy(node.shape, formula)

    def _iota(self, node: Node) -> Lazy:
        return Lazy(node.shape, formulas.index(0, contiguous(None, node.shape).strides))

    def _random(self, node: Node) -> Lazy:
        result = self._whole(Buffer("temporary", "", node.dtype, node.shape))
        self.calls.append((steps.Random(node.shape, self._access(result)), frozenset(node.origins)))
        return result

    def _elementwise(self, node: Node) -> Lazy:
        waiting = [x for x in node.inputs if self._values[x].pending]
        for x in waiting:
            if (
                self._values[x].pending is not self._values[waiting[-1]].pending
                or self._values[x].scores
            ):
                self._stored(x)
        values = [self._values[x] for x in node.inputs]
        operands = [value.formula for value in values]
        formula = formulas.affine(node.op, operands, node.rank)
        return Lazy(
            node.shape,
            formula or formulas.apply(Term(node.op, node.dtype), operands),
            next((value.pending for value in values if value.pending), None),
            origins=frozenset().union(*(value.origins for value in values)),
        )

    def _view(self, node: Node) -> Lazy:
        (x,) = node.inputs
        value = self._values[x]
        if node.op == "reshape":
            keeps_rows = value.pending is None or node.shape[-1:] == x.shape[-1:]
            if keeps_rows and (moved := self._try_reshape(value, node.shape)):
                return moved
            return self._reshaped(self._stored(x), node.shape)
        if value.pending or node.op == "expand":
            value = self._values[x] = self._cheap(value)
        formula = with_accesses(value.formula, formulas.through(node))
        return replace(value, shape=node.shape, formula=formula)

    def _concat(self, node: Node) -> Lazy:
        whole = self._whole(Buffer("temporary", "", node.dtype, node.shape))
        out, axis = self._access(whole), node.attributes["axis"]
        for x in node.inputs:
            part = self._settled(x)
            strides = tuple(
                0 if dim == 1 else s for dim, s in zip(x.shape, out.strides, strict=True)
            )
            operation = steps.Map(x.shape, replace(out, strides=strides), part.formula)
            self.calls.append((operation, part.origins | node.origins))
            out = replace(out, offset=out.offset + x.shape[axis] * out.strides[axis])
        return whole

    def _copy(self, node: Node) -> Lazy:
        return self._store(self._values[node.inputs[0]])

    def _append(self, node: Node) -> Lazy:
        (state, x), axis = node.inputs, node.attributes["axis"]
        whole, part = self._access(self._values[state]), self._settled(x)
        strides = tuple(0 if dim == 1 else s for dim, s in zip(x.shape, whole.strides, strict=True))
        end = (node.shape[axis] - x.shape[axis]) * whole.strides[axis]
        operation = steps.Map(x.shape, Access(whole.buffer, end, strides), part.formula)
        self.calls.append((operation, part.origins | node.origins))
        return Lazy(node.shape, load(whole, node.dtype))

    def _take(self, node: Node) -> Lazy:
        data, *rest = node.inputs
        table = self._access(self._stored(data))
        indices = (self._settled(x) for x in rest)
        offset, strides = table.offset, list[Dim]([0] * node.rank)
        checked, gathers, origins = [], [], frozenset[int]()
        for axis, size, stride in zip(
            node.attributes["axes"], data.shape, table.strides, strict=True
        ):
            if axis is not None:
                strides[axis] += 0 if node.shape[axis] == 1 else stride
                continue
            index = next(indices)
            origins |= index.origins
            form = plain(index.formula, "index")
            if form and _stays_within(form, node.shape, size):
                offset += form.offset * stride
                strides = [s + t * stride for s, t in zip(strides, form.strides, strict=True)]
            else:
                checked.append(index.formula)
                gathers.append((stride, size))
        access = Access(table.buffer, offset, tuple(strides))
        term = Term("load", node.dtype, access=access, gathers=tuple(gathers))
        return Lazy(node.shape, formulas.apply(term, checked), origins=origins)

    def _scatter(self, node: Node) -> Lazy:
        data, *rest = node.inputs
        updates, *indices = (self._settled(x) for x in rest)
        result = self._values[data]
        # A concat is stored already, and is written over if nothing else will read it.
        is_spent = self._users[data] == [node] and data not in (*rest, *self._outputs)
        if data.op != "concat" or not is_spent:
            result = self._store(result)
        whole, strides, gathers = self._access(result), list[Dim]([0] * len(updates.shape)), []
        for axis, size, stride in zip(
            node.attributes["axes"], data.shape, whole.strides, strict=True
        ):
            if axis is None:
                gathers.append((stride, size))
            elif updates.shape[axis] != 1:
                strides[axis] = stride
        origin = Access(None, 0, (0,) * len(strides))
        term = Term("index", "int64", access=origin, gathers=tuple(gathers))
        shift = formulas.apply(term, [x.formula for x in indices])
        out, combine = replace(whole, strides=tuple(strides)), node.attributes["combine"]
        operation = steps.Scatter(updates.shape, out, updates.formula, shift, combine)
        self.calls.append(
            (operation, frozenset(node.origins).union(*(x.origins for x in (updates, *indices))))
        )
        return replace(result, origins=frozenset())

    def _reduce(self, node: Node) -> Lazy:
        x, axis = self._settled(node.inputs[0]), node.attributes["axis"]
        result = self._whole(Buffer("temporary", "", node.dtype, node.shape))
        kind = steps.Reduce if axis == node.rank - 1 else steps.ReduceColumns
        order = [i for i in range(node.rank) if i != axis]
        order.insert(node.rank - kind.core, axis)
        operation = kind(x.shape, self._access(result), x.formula, node.attributes["kind"])
        self.calls.append((steps.with_axes(operation, order), x.origins | node.origins))
        return result

    def _extremes(self, node: Node) -> Lazy:
        """The step that writes the tensor finds them on the way, or else a copy does."""
        (x,) = node.inputs
        buffer = self._access(self._stored(x)).buffer
        writers = [i for i, (call, _) in enumerate(self.calls) if call.out.buffer == buffer]
        is_whole = len(writers) == 1 and x.op not in (*VIEWS, "take")
        if not (is_whole and _can_find_extremes(self.calls[writers[0]][0])):
            self._values[x], writers = self._store(self._values[x]), [len(self.calls) - 1]
        result = self._whole(Buffer("temporary", "", node.dtype, node.shape))
        (i,), out = writers, self._access(result)
        call, origins = self.calls[i]
        self.calls[i : i + 1] = [
            (steps.Map(node.shape, out, (Term("literal", node.dtype, value="-0.0"),)), frozenset()),
            (replace(call, extremes=replace(out, strides=(0,) * len(call.shape))), origins),
        ]
        return result

    def _cumsum(self, node: Node) -> Lazy:
        """Where the terms lie along another axis, so do the sums, and vectors can follow it."""
        x, order = self._settled(node.inputs[0]), list(range(node.rank))
        strides = next((access.strides for access in parts_of(x.formula, Access)), ())
        if 1 in strides[:-1]:
            order.append(order.pop(strides.index(1)))
        whole = self._access(self._whole(Buffer("temporary", "", node.dtype, node.shape)))
        out = formulas.laid_out(whole.buffer, node.shape, order)
        self.calls.append((steps.CumSum(node.shape, out, x.formula), x.origins | node.origins))
        return Lazy(node.shape, load(out, node.dtype))

    def _top(self, node: Node) -> Lazy:
        x, largest = self._settled(node.inputs[0]), node.attributes["largest"]
        result = self._whole(Buffer("temporary", "", node.dtype, node.shape))
        operation = steps.Top(x.shape, self._access(result), x.formula, node.shape[-1], largest)
        self.calls.append((operation, x.origins | node.origins))
        return result

    def _forest(self, node: Node) -> Lazy:
        x, tables = (self._access(self._stored(each)) for each in node.inputs)
        result = self._whole(Buffer("temporary", "", node.dtype, node.shape))
        tables, layout = replace(tables, strides=(0, 0)), node.attributes["layout"]
        operation = steps.Forest(node.shape, self._access(result), x, tables, layout)
        self.calls.append((operation, frozenset(node.origins)))
        return result

    def _recurrent(self, node: Node) -> Lazy:
        inputs, table, *rest = node.inputs
        given = [self._settled(x) for x in rest]
        lengths = given.pop().formula if rest[-1].dtype != "float32" else ()
        progress = None
        # A plain GRU's gates need each other across all units, so its time cannot be shared.
        if (
            at_most(_LEAST_SHARED_WEIGHTS, product(table.shape[1:]))
            and node.attributes["cell"] != "gru"
        ):
            zero = self._store(Lazy((1,), (Term("literal", "int64", value="0"),)))
            progress = replace(self._access(zero), strides=(0,) * node.rank)
        operands = self._channels_together(inputs), self._weights(table, node.rank)
        result = self._whole(Buffer("temporary", "", node.dtype, node.shape))
        initial = tuple(state.formula for state in given)
        operation = steps.Recurrent(
            node.shape,
            self._access(result),
            *operands,
            initial,
            lengths,
            progress,
            **node.attributes,
        )
        self.calls.append((operation, frozenset(node.origins)))
        return result

    def _norm(self, node: Node) -> Lazy:
        x = self._settled(node.inputs[0])
        norm = steps.Norm(node.shape, _UNPLACED, x.formula, RESULT, **node.attributes)
        return Lazy(node.shape, RESULT, norm, origins=x.origins)

    def _softmax(self, node: Node) -> Lazy:
        x = self._values[node.inputs[0]]
        scores = x.pending if isinstance(x.pending, steps.MatMul) else None
        x = self._reshaped(x, scores.shape) if scores else self._settled(node.inputs[0])
        softmax = steps.Softmax(x.shape, _UNPLACED, x.formula, RESULT, **node.attributes)
        return Lazy(node.shape, RESULT, softmax, scores, x.origins)

    def _matmul(self, node: Node) -> Lazy:
        left = node.inputs[0]
        if has_weights(node):
            return self._linear(node)
        p = self._values[left]
        if p.scores and p.scores.shape == left.shape:
            return self._attention(node, p)
        a_access, b_access = (self._access(self._stored(x)) for x in node.inputs)
        matmul = steps.MatMul(node.shape, _UNPLACED, left.shape[-1], a_access, b_access, RESULT)
        return Lazy(node.shape, RESULT, matmul)

    def _linear(self, node: Node) -> Lazy:
        left, right = node.inputs[:2]
        (depth, _), weights = static(right.shape), self._weights(right, node.rank)
        if node.dtype == "int32":
            # Its rows are copied anyway, so that is where they are quantised.
            source, nowhere = self._settled(left), Access(None, 0, (0,) * node.rank)
            linear = steps.Linear(node.shape, _UNPLACED, depth, nowhere, weights, SUMS)
            return _on_integers(linear, right, source)
        a = self._stored(left)
        *rows, last = zip(left.shape, self._access(a).strides, strict=True)
        if len(formulas.merged(rows)) > 1 or 1 not in last:
            a = self._store(a)
        linear = steps.Linear(node.shape, _UNPLACED, depth, self._access(a), weights, RESULT)
        linear = replace(linear, skips_zeros=_skips_zeros(node))
        if table := pairing_table(node):
            linear = replace(linear, pairing=self._weights(table, node.rank))
        return Lazy(node.shape, RESULT, linear)

    def _packed(self, node: Node) -> Lazy:
        x, table = self._settled(node.inputs[0]), self._weights(node.inputs[1], node.rank)
        (depth,), given = static(x.shape[-1:]), node.attributes
        linear = steps.PackedLinear(
            node.shape, _UNPLACED, depth, x.formula, table, epilogue=RESULT, **given
        )
        return Lazy(node.shape, RESULT, linear, origins=x.origins)

    def _conv(self, node: Node) -> Lazy:
        x, filters, *padding = node.inputs
        spans, groups = node.attributes["spans"], node.attributes["groups"]
        is_pointwise = all((s.taps, s.stride, s.pad) == (1, 1, 0) for s in spans)
        if is_pointwise and groups == 1 and x.shape[:-1] == node.shape[:-1]:
            return self._linear(node)
        (depth, _), (channels,) = static(filters.shape), static(x.shape[-1:])
        a = self._access(self._stored(x))
        if padding or not steps.reads_planes(a, spans[1], channels // groups):
            a = self._channels_together(x)
        weights = self._weights(filters, node.rank)
        conv = steps.Conv(node.shape, _UNPLACED, depth, a, weights, RESULT, spans, groups=groups)
        conv = replace(conv, rounding_shows="rounding_shows" in node.attributes)
        if padding:
            zero = self._reshaped(self._settled(padding[0]), (1,) * node.rank)
            return _on_integers(conv, filters, zero)
        return Lazy(node.shape, RESULT, replace(conv, skips_zeros=_skips_zeros(node)))

    def _sliding(self, node: Node) -> Lazy:
        (x, *filters), kind, spans = node.inputs, node.attributes["kind"], node.attributes["spans"]
        a = self._channels_together(x)
        weights = self._weights(filters[0], node.rank) if filters else None
        group = node.attributes.get("group", 1)
        sliding = steps.Sliding(node.shape, _UNPLACED, kind, spans, a, weights, RESULT, group)
        return Lazy(node.shape, RESULT, sliding)

    def _channels_together(self, x: Node) -> Access:
        """The node in memory with its last axis contiguous. Later users find it so too."""
        if 1 not in (self._access(self._stored(x)).strides[-1], x.shape[-1]):
            self._values[x] = self._store(self._values[x])
        return self._access(self._values[x])

    def _weights(self, node: Node, rank: int) -> Access:
        assert node.array is not None
        name = self._store_constant(node.array)
        self.buffers.append(Buffer("constant", name, node.dtype, node.shape))
        return Access(len(self.buffers) - 1, 0, (0,) * rank)

    def _attention(self, node: Node, p: Lazy) -> Lazy:
        assert p.scores and isinstance(p.pending, steps.Softmax)
        v = self._access(self._stored(node.inputs[1]))
        out = self._as_next_read(node)
        qk, softmax = p.scores, p.pending
        operation = steps.Attention(
            qk.shape, out, qk.depth, node.shape[-1], qk.a, qk.b, v, softmax.formula, softmax.zeros
        )
        self.calls.append((operation, p.origins | node.origins))
        return Lazy(node.shape, load(out, node.dtype))

    def _as_next_read(self, node: Node) -> Access:
        """New memory in the order of a transpose that follows, so heads join without a copy."""
        buffer = self._access(self._whole(Buffer("temporary", "", node.dtype, node.shape))).buffer
        for x in (node, *(user for user in self._users[node] if user.op == "reshape")):
            for order in (y.attributes["perm"] for y in self._users[x] if y.op == "transpose"):
                out = formulas.laid_out(buffer, x.shape, order)
                found = formulas.reshaped(out, x.shape, node.shape)
                if found and found.strides[-1] == 1:
                    return found
        return contiguous(buffer, node.shape)


def _on_integers(op: steps.Product, weights: Node, source: Lazy) -> Lazy:
    assert weights.array is not None
    arithmetic = arithmetic_for(weights.array)
    spills = room_for_spills(weights.array, arithmetic) if op.groups == 1 else 0
    op = replace(op, arithmetic=arithmetic, source=source.formula, spills=spills)
    return Lazy(op.shape, SUMS, op, origins=source.origins)


def _skips_zeros(product: Node) -> bool:
    rows, weights = source_of(product.inputs[0]), np.asarray(product.inputs[1].array)
    is_relu = rows.op == "max" and any(x.scalar() == 0 for x in rows.inputs)
    is_one_hot = rows.op == "cast" and source_of(rows.inputs[0]).op == "eq"
    return (is_relu or is_one_hot) and bool(np.isfinite(weights).all())


def _can_find_extremes(op: Operation) -> bool:
    """Candidates are checked on the same extremes, which Winograd's rounding would move."""
    if isinstance(op, steps.Conv):
        return op.is_integer
    kinds = steps.Map | steps.Norm | steps.Softmax | steps.Linear | steps.Sliding | steps.Attention
    return isinstance(op, kinds) and op.extremes is None


def _stays_within(form: Access, shape: Shape, size: Dim) -> bool:
    last = form.offset + sum(s * (dim - 1) for s, dim in zip(form.strides, shape, strict=True))
    return all(at_most(0, x) for x in (form.offset, *form.strides)) and at_most(last + 1, size)
