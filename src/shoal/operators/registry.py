"""What shoal knows of each operator. The modules of this package register it on import."""

import enum
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node
from shoal.model.costs import Operands, Products
from shoal.model.graph.typed import TypedNode
from shoal.model.graph.view import OnnxNode
from shoal.model.inference.denotations import OutputAxes
from shoal.model.inference.facts import Fact, ShapeCall
from shoal.model.reading.nesting import domain_of
from shoal.model.rows.flow import Flow
from shoal.model.rows.rules import BoundsRule, OutputSite
from shoal.model.shards.cuts import Cut
from shoal.model.shards.site import ShardSite, Takes
from shoal.model.spelling import Occurrence, Summed
from shoal.model.strings import Words

ML, MICROSOFT = "ai.onnx.ml", "com.microsoft"
# The versions of an operator that a lowering implements, unless it says otherwise. A later one may
# mean something new.
CHECKED = range(1, 29)

Lowering = Callable[[Graph, Call], Node | list[Node]]
ContentsRule = Callable[[ShapeCall, Fact], object]
_Rule = TypeVar("_Rule", bound=Callable[..., object])


class Trait(enum.Flag):
    NONE = 0
    # It is worth a compiled region beside ONNX Runtime's, as a matrix product is.
    HEAVY = enum.auto()
    # It may do much arithmetic, and has no rule that counts it.
    UNCOUNTED = enum.auto()
    # It computes nothing, so a Cast to float16 and back still rounds with it in between.
    MOVES = enum.auto()
    # Besides what it moves, it writes zeros.
    FILLS = enum.auto()
    # It reads its input's sizes, and not its elements.
    MEASURES = enum.auto()
    # It may give another result each time.
    RANDOM = enum.auto()
    # It makes NaN or infinity of some ordinary numbers.
    PARTIAL = enum.auto()
    # It can turn a difference in the last digit into a large one.
    MAGNIFIES_ROUNDING = enum.auto()
    # It buries such a difference under rounding of its own, or never sees it.
    HIDES_ROUNDING = enum.auto()
    # It sees the very number that float16 holds, an infinity included.
    SEES_HALVES = enum.auto()
    # ONNX Runtime adds its float32 terms one by one. It needs a rule for what is `summed`.
    LONG_SUM = enum.auto()
    # Deep networks have it in every layer, where a test of its sum's length would undo fusions.
    IN_EVERY_LAYER = enum.auto()
    # ONNX Runtime takes its int64 operands through doubles.
    INTEGERS_AS_DOUBLES = enum.auto()
    # Its `departure` costs only digits, which are not worth moving a whole branch or loop for.
    DEPARTS_IN_DIGITS = enum.auto()
    # Its rule for sharding covers all its outputs, and not only the first.
    CUTS_EVERY_OUTPUT = enum.auto()


@dataclass(slots=True)
class Operator:
    """Every rule is optional. docs/internals/adding-an-operator.md says what each is for."""

    lowering: Lowering | None = None
    versions: Container[int] = CHECKED
    shapes: Callable[[ShapeCall], Fact | list[Fact]] | None = None
    contents: ContentsRule | None = None
    denotations: Callable[[ShapeCall, Fact, int], OutputAxes] | None = None
    rows: Callable[[OutputSite], Flow] | None = None
    bounds: BoundsRule | None = None
    cost: Callable[[Operands], Products] | None = None
    work: str = ""
    sharding: Callable[[ShardSite, Cut], Takes] | None = None
    departure: Callable[[TypedNode], str | None] | None = None
    summed: Callable[[Occurrence], Summed] | None = None
    strings: Callable[[OnnxNode], Iterable[Words]] | None = None
    traits: Trait = Trait.NONE


class Named(Protocol):
    """A node, in ONNX's own form or in a view of it."""

    @property
    def domain(self) -> str: ...

    @property
    def op_type(self) -> str: ...


# By domain, which is "" for ONNX's own, and name.
OPERATORS: dict[tuple[str, str], Operator] = {}
_UNKNOWN = Operator()


def of(node: Named) -> Operator:
    """The record of a node's operator. That of an unknown one has no rule and no trait."""
    return OPERATORS.get((domain_of(node.domain), node.op_type), _UNKNOWN)


def has(node: Named, traits: Trait) -> bool:
    """Whether its operator has any of these."""
    return bool(of(node).traits & traits)


def define(*names: str, domain: str = "", traits: Trait = Trait.NONE, **fields: Any) -> None:
    """Adds traits to operators, and gives them some of `Operator`'s other fields."""
    for name in names:
        operator = OPERATORS.setdefault((domain, name), Operator())
        operator.traits |= traits
        for field, value in fields.items():
            assert getattr(operator, field) == getattr(_UNKNOWN, field), f"{name} has its {field}"
            setattr(operator, field, value)


class _Decorator:
    """`define`, with the decorated function as one field."""

    def __init__(self, field: str) -> None:
        self._field = field

    def __call__(self, *names: str, **others: Any) -> Callable[[_Rule], _Rule]:
        def register(rule: _Rule) -> _Rule:
            others[self._field] = rule
            define(*names, **others)
            return rule

        return register


lowers = _Decorator("lowering")
infers_shapes = _Decorator("shapes")
infers_contents = _Decorator("contents")
infers_denotations = _Decorator("denotations")
follows_rows = _Decorator("rows")
counts = _Decorator("cost")
shards = _Decorator("sharding")
departs = _Decorator("departure")
