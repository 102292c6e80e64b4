"""The arithmetic that one row needs, as a formula in the model's other dimensions."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction

import onnx

from shoal import operators
from shoal.analysis.inference import analyse
from shoal.base.sizes import terms_of
from shoal.model import costs
from shoal.model.graph.view import OnnxGraph, OnnxNode
from shoal.model.inference.dimensions import size_text
from shoal.model.inference.values import InferredValue
from shoal.operators.registry import ML, Trait

# As it is declared.
Batch = int | str | None


@dataclass(frozen=True)
class WorkTerm:
    """`factor` times each of `sizes`, which are dimensions' names or expressions over them."""

    factor: int
    sizes: tuple[str, ...]


@dataclass(frozen=True)
class Uncounted:
    operator: str
    nodes: int
    reason: str


@dataclass(frozen=True)
class WorkPerRow:
    """`counts` is a sum for each kind of work: comparisons for trees, and else multiply-adds."""

    batch: Batch
    counts: dict[str, list[WorkTerm]]
    uncounted: list[Uncounted]


def count_arithmetic(model: onnx.ModelProto, values: Mapping[str, InferredValue]) -> WorkPerRow:
    """For a batch of one, or one row's share of a fixed batch. Changes the inputs of `model`."""
    graph = OnnxGraph(model)
    batch = _pin_batch(graph.inputs, values)
    values, rows = analyse(model).values, batch if isinstance(batch, int) and batch else 1
    sums: dict[str, dict[tuple[str, ...], Fraction]] = defaultdict(lambda: defaultdict(Fraction))
    uncounted: Counter[tuple[str, str]] = Counter()
    for node in _varying(graph):
        try:
            for kind, product in _work(node, values):
                factor, sizes = _split(product, batch)
                sums[kind][sizes] += Fraction(factor, rows)
        except _Unknown as unknown:
            uncounted[node.op_type, str(unknown)] += 1
    counts = {
        kind: [WorkTerm(round(n), sizes) for sizes, n in sorted(terms.items()) if round(n)]
        for kind, terms in sums.items()
    }
    return WorkPerRow(
        batch,
        {kind: terms for kind, terms in counts.items() if terms},
        [Uncounted(operator, nodes, why) for (operator, why), nodes in uncounted.most_common()],
    )


class _Unknown(Exception):
    """Says why a node's work cannot be counted."""


def _pin_batch(inputs: list[onnx.ValueInfoProto], values: Mapping[str, InferredValue]) -> Batch:
    """Set a free batch to 1 and name the other unknown sizes. Returns the batch."""
    batches: list[Batch] = []
    for value in inputs:
        dims = value.type.tensor_type.shape.dim
        meanings = values[value.name].denotations if value.name in values else ()
        axis = meanings.index("DATA_BATCH") if "DATA_BATCH" in meanings else 0
        for i, dim in enumerate(dims):
            fixed = dim.HasField("dim_value") and dim.dim_value >= 0
            if i == axis:
                batches.append(dim.dim_value if fixed else dim.dim_param or None)
            if fixed or dim.dim_param:
                continue
            if i == axis:
                dim.dim_value = 1
            else:
                dim.dim_param = f"{value.name}[{i}]"
    batch = batches[0] if batches else None
    for dim in (dim for value in inputs for dim in value.type.tensor_type.shape.dim):
        if batch and dim.dim_param == batch:
            dim.dim_value = 1
    return batch


def _varying(graph: OnnxGraph) -> Iterator[OnnxNode]:
    """The nodes that the inputs reach. What follows from weights alone is computed only once."""
    reached = {value.name for value in graph.inputs}
    for node in graph.nodes:
        if not reached.isdisjoint(node.reads):
            reached.update(node.outputs)
            yield node


def _work(node: OnnxNode, values: Mapping[str, InferredValue]) -> list[tuple[str, costs.Factors]]:
    operator = operators.of(node)
    if operator.cost is None:
        if _may_be_heavy(node):
            raise _Unknown("shoal has no count for it")
        if any(map(_may_be_heavy, node.with_nested())):
            raise _Unknown("how often its subgraphs run depends on the data")
        return []
    try:
        products = list(operator.cost(costs.Operands(node.proto, values)))
        if any(None in product for product in products):
            raise LookupError
    except costs.NoCount:
        raise _Unknown("shoal has no count for this form of it") from None
    except (LookupError, ValueError):
        raise _Unknown("its sizes are not known") from None
    return [(operator.work, product) for product in products]


def _may_be_heavy(node: OnnxNode) -> bool:
    """Whether leaving it out of the count could hide much work."""
    is_standard = node.domain in ("", ML)
    return not is_standard or operators.has(node, Trait.UNCOUNTED) or bool(operators.of(node).cost)


def _split(product: costs.Factors, batch: Batch) -> tuple[int, tuple[str, ...]]:
    """The numbers in a product, multiplied, and its other sizes. `12*length` is some of each."""
    factor, sizes = 1, list[str]()
    for size in product:
        (atoms, number), *others = terms_of(size)
        is_plain = all(atom.kind == "symbol" and str(atom).isidentifier() for atom in atoms)
        if is_plain and not others and isinstance(number, int) and number >= 0:
            factor *= number
            sizes += map(str, atoms)
        else:
            sizes.append(size_text(size))
    return factor, tuple(sorted(size for size in sizes if size != batch))
