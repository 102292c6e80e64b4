"""If."""

from shoal.model.inference.denotations import no_axes
from shoal.model.inference.facts import Fact, ShapeCall
from shoal.model.inference.shapes import common_shape
from shoal.model.rows.flow import Flow
from shoal.model.rows.graph import NoRule
from shoal.model.rows.rules import OutputSite
from shoal.operators.control.subgraphs import one_type, require_arity
from shoal.operators.registry import Trait, define, follows_rows, infers_shapes


@infers_shapes("If")
def _if_shapes(call: ShapeCall) -> list[Fact]:
    contents = call.input(0).contents
    taken = contents.item() if contents is not None and contents.size == 1 else None
    branches = []
    for name, condition in (("then_branch", True), ("else_branch", False)):
        require_arity(call, name, 0, len(call.proto.output))
        branches.append(call.graphs.run(name, [], is_live=taken in (None, condition)))
    outputs = []
    for name, a, b in zip(call.proto.output, *branches, strict=True):
        kind = one_type(call, a, b, f"both branches must give {name!r} the same type")
        live = a if taken else b
        is_open = taken is None
        shape = common_shape([a.shape, b.shape]) if is_open else live.shape
        output = Fact(shape, kind, None if is_open or kind != live.type else live.contents)
        if not is_open or [x.denotation for x in a.axes] == [x.denotation for x in b.axes]:
            output.axes = live.axes
        outputs.append(output)
    return outputs


@follows_rows("If")
def _if_rows(site: OutputSite) -> Flow:
    node = site.node
    names = [node.body(branch).outputs[site.place] for branch in ("then_branch", "else_branch")]
    if (taken := node.graph.truth(node.inputs[0])) is not None:
        names = names[:1] if taken else names[1:]
    if any(node.shape(name) != node.shape(site.output) for name in names):
        raise NoRule("has branches that give different shapes")
    operands = [site.all_but(name, []) for name in names]
    return site.flow(operands, sizes=() if taken is None else node.inputs, copies=len(names))


define("If", denotations=no_axes, traits=Trait.MAGNIFIES_ROUNDING)
