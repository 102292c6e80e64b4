"""What a node's subgraphs must agree on."""

from shoal.base.plurals import counted
from shoal.model import types
from shoal.model.inference.facts import Fact, ShapeCall


def require_arity(call: ShapeCall, name: str, inputs: int, outputs: int) -> None:
    graph = call.graphs.proto(name)
    takes, gives = len(graph.input), len(graph.output)
    if not takes - len(graph.initializer) <= inputs <= takes or gives != outputs:
        raise call.invalid(
            f"its {name} has {counted(takes, 'input')} and {counted(gives, 'output')}, "
            f"but the node needs {inputs} and {outputs}"
        )


def one_type(call: ShapeCall, a: Fact, b: Fact, explanation: str) -> str:
    held = {types.inside(fact.type, "optional") or fact.type for fact in (a, b)}
    if len(held - {""}) > 1:
        call.fault(f"the types {a.type} and {b.type} conflict: {explanation}", "insert a Cast")
        return ""
    return max(a.type, b.type, key=len)
