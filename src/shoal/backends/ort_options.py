"""The user's `SessionOptions`, which can be neither copied nor asked what they hold."""

import inspect
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    import onnx

_COPIED = (
    *("graph_optimization_level", "execution_mode", "execution_order", "inter_op_num_threads"),
    *("enable_cpu_mem_arena", "enable_mem_pattern", "enable_mem_reuse", "log_severity_level"),
    "use_deterministic_compute",
)
_FATAL_ONLY = 4
_MARK, _MARKS = -7.25e11, "shoal's marks"
# Without these, fused products of bytes saturate on x86 without VNNI, and a product with quantised
# weights rounds its floats to bytes. They have no name to turn off, so `rewrites` makes one up.
_NO_SHORTCUTS = {"session.x64quantprecision": "1", "session.qdq_matmulnbits_accuracy_level": "1"}


def unpatched_session(model: bytes | str, options: Any, **arguments: Any) -> Any:
    """ONNX Runtime's own, even after `shoal.patch()` or an assignment to the class's usual name."""
    from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

    session = InferenceSession.__new__(InferenceSession)
    initialise = inspect.unwrap(InferenceSession.__init__)
    initialise(session, model, options, ["CPUExecutionProvider"], **arguments)
    return session


def own_options(like: Any = None) -> Any:
    """Fresh options, with whatever can be read from `like`."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY  # Errors are raised, so need no log.
    # Between runs, its spinning threads would fight ours.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    for name in _COPIED if like else ():
        setattr(options, name, getattr(like, name))
    return options


def turn_off(options: Any, rewrites: Collection[str]) -> set[str]:
    """What to pass as `disabled_optimizers`, which overrules the list that the options hold."""
    for key, value in _NO_SHORTCUTS.items() if "IntegerShortcuts" in rewrites else ():
        if not _entry(options, key):
            options.add_session_config_entry(key, value)
    listed = _entry(options, "optimization.disable_specified_optimizers")
    return {*rewrites, *re.findall(r"\w+", listed)}


def _entry(options: Any, key: str) -> str:
    try:
        return str(options.get_session_config_entry(key))
    except RuntimeError:
        return ""


@contextmanager
def changed(options: Any, **settings: Any) -> Iterator[None]:
    before = {name: getattr(options, name) for name in settings}
    try:
        for name, value in settings.items():
            setattr(options, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(options, name, value)


class Probed(NamedTuple):
    """What options do to a model. `shapes` are its inputs', after overrides of free dimensions."""

    replaces_weights: bool
    shapes: dict[str, list[int | str | None]]


def options_probe(model: "onnx.ModelProto") -> bytes:
    """A model with inputs of this one's shapes, and a marked stand-in for each of its weights."""
    from onnx import TensorProto, helper

    from shoal.model.reading.proto import all_graphs, all_nodes

    names = {tensor.name for graph in all_graphs(model) for tensor in graph.initializer}
    # ONNX Runtime makes a weight of each Constant.
    names |= {x for node in all_nodes(model) if node.op_type == "Constant" for x in node.output}
    ordered = sorted((names | {"shoal's mark"}) - {""})
    weights = [helper.make_tensor(name, TensorProto.FLOAT, [1], [_MARK]) for name in ordered]
    node = helper.make_node("Concat", ordered, [_MARKS], axis=0)
    output = helper.make_tensor_value_info(node.output[0], TensorProto.FLOAT, None)
    inputs = [x for x in model.graph.input if x.type.tensor_type.shape.dim and x.name not in names]
    graph = helper.make_graph([node], "probe", inputs, [output], weights)
    for value in graph.input:
        value.type.tensor_type.elem_type = TensorProto.FLOAT
    probe = helper.make_model(graph, ir_version=7, opset_imports=[helper.make_opsetid("", 13)])
    return bytes(probe.SerializeToString())


def try_on_probe(options: Any, probe: bytes) -> Probed:
    import onnxruntime

    with changed(
        options,
        graph_optimization_level=onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL,
        optimized_model_filepath="",
        enable_profiling=False,
        log_severity_level=_FATAL_ONLY,
        intra_op_num_threads=1,
    ):
        try:
            session = unpatched_session(probe, options)
            (marks,) = session._sess.run([_MARKS], {}, None)
        except Exception:  # A replacement of another type or shape does not fit.
            return Probed(True, {})
    shapes = {arg.name: arg.shape for arg in session.get_inputs()}
    return Probed(not (marks == np.float32(_MARK)).all(), shapes)
