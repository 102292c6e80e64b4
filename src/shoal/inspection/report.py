"""All that shoal knows of a model, as plain data. Its fields are the keys of `--json`."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx.inliner

from shoal.analysis.check import faults_in
from shoal.analysis.inference import analyse
from shoal.analysis.rows import prove
from shoal.errors import ShoalError
from shoal.inspection.counting import WorkPerRow, count_arithmetic
from shoal.inspection.parameters import ParameterCount, count_parameters
from shoal.model.faults import Fault
from shoal.model.graph import opsets
from shoal.model.graph.nodes import fed_inputs
from shoal.model.inference.values import InferredValue
from shoal.model.reading import proto
from shoal.model.reading.source import ModelSource
from shoal.runtime.placement import Placement, placement

JSON_VERSION = 1

_DEFAULT_DOMAIN = "ai.onnx"


@dataclass(frozen=True)
class Port:
    """An input or an output. `denotation` is the whole value's, and `denotations` its axes'."""

    name: str
    type: str
    shape: tuple[int | str | None, ...] | None
    denotation: str
    denotations: tuple[str, ...]


@dataclass(frozen=True)
class Output(Port):
    """Each reason is None where shoal has proved that the output is independent."""

    mixes_rows: str | None
    reads_padding: str | None


@dataclass(frozen=True)
class About:
    """What a model says of itself."""

    producer: str
    ir_version: int
    domain: str
    version: int
    description: str
    metadata: dict[str, str]


@dataclass(frozen=True)
class Finding:
    """As `shoal check --json` has it."""

    node: str | None
    operator: str | None
    cause: str
    remedy: str


@dataclass(frozen=True)
class CannotRun:
    cause: str
    remedy: str


@dataclass(frozen=True)
class ModelReport:
    """Exactly one of `plan` and `cannot_run` is None. `operators` counts nodes, by domain."""

    version: int
    model: About
    inputs: list[Port]
    outputs: list[Output]
    opsets: dict[str, int]
    operators: dict[str, dict[str, int]]
    parameters: ParameterCount
    arithmetic: WorkPerRow
    faults: list[Finding]
    warnings: list[Finding]
    plan: Placement | None
    cannot_run: CannotRun | None


def make_report(
    parsed: proto.Parsed, source: ModelSource, threads: int | None, cache_dir: Path | None
) -> ModelReport:
    """Says all that it can of a model that is damaged or cannot run. Uses up `parsed`."""
    model = parsed.model
    # First, because looking for faults moves the smallest external tensors into the model.
    parameters = count_parameters(model)
    faults = faults_in(parsed, source)
    plan = refusal = None
    try:
        plan = placement(source, threads, cache_dir)
    except ShoalError as error:
        refusal = CannotRun(error.message, error.hint)
    values, proofs = analyse(model).values, prove(model)
    outputs = [(_port(value, values), proofs[value.name]) for value in model.graph.output]
    return ModelReport(
        version=JSON_VERSION,
        model=_about(model),
        inputs=[_port(value, values) for value in fed_inputs(model.graph)],
        outputs=[
            Output(**vars(port), mixes_rows=proof.mixes_rows, reads_padding=proof.reads_padding)
            for port, proof in outputs
        ],
        opsets={domain or _DEFAULT_DOMAIN: n for domain, n in opsets.imports(model).items()},
        operators=_operators(model),
        parameters=parameters,
        arithmetic=count_arithmetic(model if parsed.defects else _inlined(model), values),
        faults=[_finding(fault) for fault in faults if not fault.is_warning],
        warnings=[_finding(fault) for fault in faults if fault.is_warning],
        plan=plan,
        cannot_run=refusal,
    )


def _inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """A call that cannot be inlined stays, and is reported as not counted."""
    if model.functions:
        with suppress(onnx.checker.ValidationError, RuntimeError, ValueError):
            return onnx.inliner.inline_local_functions(model)
    return model


def _finding(fault: Fault) -> Finding:
    return Finding(fault.node or None, fault.operator or None, fault.cause, fault.remedy)


def _port(info: onnx.ValueInfoProto, values: Mapping[str, InferredValue]) -> Port:
    value = values.get(info.name, InferredValue("", None, (), None))
    return Port(info.name, value.type, value.written_shape, info.type.denotation, value.denotations)


def _about(model: onnx.ModelProto) -> About:
    return About(
        producer=f"{model.producer_name} {model.producer_version}".strip(),
        ir_version=model.ir_version,
        domain=model.domain,
        version=model.model_version,
        description=model.doc_string or model.graph.doc_string,
        metadata={entry.key: entry.value for entry in model.metadata_props},
    )


def _operators(model: onnx.ModelProto) -> dict[str, dict[str, int]]:
    nodes = Counter((n.domain or _DEFAULT_DOMAIN, n.op_type) for n in proto.all_nodes(model))
    domains: dict[str, dict[str, int]] = {}
    for (domain, operator), count in sorted(nodes.items(), key=lambda x: (-x[1], x[0])):
        domains.setdefault(domain, {})[operator] = count
    return domains
