"""Builds models, and compares their plans with ONNX Runtime."""

import numpy as np
import onnxruntime
from encoders import Builder
from onnx import TensorProto, ValueInfoProto, helper

from shoal.ir.regions import CompiledRegion
from shoal.plan.planner import make_plan
from shoal.runtime.engine import Engine

END = 2**63 - 1
_REGIONS = {"CompiledRegion": "own", "OrtRegion": "ort", "Branch": "if", "Loop": "loop"}
_REGIONS |= {"Knowns": "known", "Reading": "read", "Selection": "select", "Renaming": "rename"}
MS = {"domain": "com.microsoft"}


class Case(Builder):
    """A builder whose inputs come with their values."""

    def __init__(self, opset=20, seed=0):
        super().__init__(opset, seed)
        self._makers = {}

    def given(self, *shape, dtype="float32", values=None):
        """An input. Strings in `shape` are symbols; `values` are drawn from, if given."""
        name = f"x{len(self.inputs)}"
        self._makers[name] = shape, dtype, values
        return self.input(name, shape, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def feed(self, **sizes):
        random, feed = np.random.default_rng(0), {}
        for name, (dims, dtype, values) in self._makers.items():
            shape = [sizes.get(dim, dim) for dim in dims]
            if values is not None:
                feed[name] = np.asarray(random.choice(np.array(values, dtype), shape))
            elif dtype == "float32":
                feed[name] = np.asarray(random.standard_normal(shape), dtype)
            else:
                low, high = (0, 2) if dtype == "bool" else (-9, 10)
                feed[name] = np.asarray(random.integers(low, high, shape), dtype)
        return feed

    def several(self, op_type, count, *arguments, **attributes):
        """A node with `count` outputs."""
        first = getattr(self, op_type)(*arguments, **attributes)
        self.nodes[-1].output.extend(f"{first}.{i}" for i in range(1, count))
        return list(self.nodes[-1].output)

    def model(self, **outputs):
        model = super().model(**outputs)
        if any(node.domain == MS["domain"] for node in self.nodes):
            model.opset_import.add(domain=MS["domain"], version=1)
        return model

    def subgraph(self, build, *inputs):
        """The nodes that `build` adds, as a graph. `inputs` are pairs of a name and a type."""
        count = len(self.nodes)
        outputs = build(*(name for name, _ in inputs))
        own = {name for node in self.nodes[count:] for name in node.output} | dict(inputs).keys()
        # ONNX Runtime refuses an output that is an outer value.
        outputs = [x if x in own and outputs.count(x) == 1 else self.Identity(x) for x in outputs]
        nodes, self.nodes[count:] = self.nodes[count:], []
        given = [ValueInfoProto(name=name, type=kind) for name, kind in inputs]
        return helper.make_graph(nodes, "inner", given, [ValueInfoProto(name=x) for x in outputs])

    def branch(self, test, then, otherwise):
        graphs = {"then_branch": self.subgraph(then), "else_branch": self.subgraph(otherwise)}
        return self.several("If", len(graphs["then_branch"].output), test, **graphs)

    def loop(self, count, condition, initial, body):
        kinds = [
            helper.make_tensor_type_proto(x, []) for x in (TensorProto.INT64, TensorProto.BOOL)
        ]
        graph = self.subgraph(body, *self.parameters([*kinds, *[None] * len(initial)]))
        return self.several("Loop", len(graph.output) - 1, count, condition, *initial, body=graph)

    def scan(self, initial, sliced, body, **attributes):
        graph = self.subgraph(body, *self.parameters([None] * len([*initial, *sliced])))
        attributes |= {"body": graph, "num_scan_inputs": len(sliced)}
        return self.several("Scan", len(graph.output), *initial, *sliced, **attributes)

    def parameters(self, kinds):
        return [(f"p{next(self._numbers)}", kind) for kind in kinds]

    def giving(self, *outputs):
        return self.model(**{f"y{i}": name for i, name in enumerate(outputs)})

    def check(self, *outputs, at=({},)):
        """Assert that kernels compute all of the model, as ONNX Runtime does at each of `at`."""
        model = self.giving(*outputs)
        engine, reference = Engine(model, threads=1), unoptimised(model)
        assert not engine.plan.notes
        for sizes in at:
            feed = self.feed(**sizes)
            assert_same(on_plan(engine, feed), reference.run(None, feed))
        return engine


def unoptimised(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def on_plan(engine, feed):
    """Unlike `Engine.run`, this never falls back to ONNX Runtime."""
    assert engine.plan.regions, engine.plan.notes
    values = engine.runner.execution(None).run(engine.info.boundary.feed(feed))
    return [values[output.name] for output in engine.signature.outputs]


def check_plan(model, feeds, regions=None):
    """Assert that the plan answers each feed as ONNX Runtime does, and has these regions."""
    engine, reference = Engine(model, threads=1), unoptimised(model)
    if regions:
        assert layout(engine.plan) == regions, engine.plan.notes
    else:
        assert not engine.plan.notes
    for feed in feeds:
        assert_same(on_plan(engine, feed), reference.run(None, feed), str(feed)[:200])
    return engine


def layout(plan):
    return " ".join(_REGIONS[type(region).__name__] for region in plan.regions)


def plan_of(model):
    """The plan alone, which costs no compilation."""
    return make_plan(model, lambda content: str(hash(bytes(content))))


def kinds(plan):
    """The class of each compiled step's operation, by name."""
    regions = (region for region in plan.regions if isinstance(region, CompiledRegion))
    return [type(r.operations[step.operation]).__name__ for r in regions for step in r.steps]


def assert_same(actual, expected, label=""):
    for number, (a, b) in enumerate(zip(actual, expected, strict=True)):
        message = f"{label} output {number}"
        if b.dtype.kind == "f":
            # The error of a sum follows the size of its terms, which may cancel.
            scale = np.median(np.abs(b[np.isfinite(b)]).tolist() or [0])
            atol = 2e-5 * max(1, float(scale))
            rtol = 2e-3 if b.dtype == np.float16 else 1e-4
            np.testing.assert_allclose(a, b, rtol=rtol, atol=atol, strict=True, err_msg=message)
        else:
            np.testing.assert_array_equal(a, b, strict=True, err_msg=message)
