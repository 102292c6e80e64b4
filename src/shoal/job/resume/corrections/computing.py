"""Tests of whether a correction reaches a job's model."""

from collections import defaultdict
from dataclasses import replace
from functools import cached_property

import onnx

from shoal.analysis.workarounds import rewrites, summing
from shoal.backends.cpu.kernels.products import winograd
from shoal.ir import steps
from shoal.ir.parts import parts_of
from shoal.ir.regions import Plan, UncompiledRegion
from shoal.job.options import Job
from shoal.job.setup import Setup
from shoal.model.graph.view import OnnxGraph, OnnxNode
from shoal.model.reading.source import ModelSource
from shoal.operators.classical.encoders import value_for_nan
from shoal.runtime.engine import Engine
from shoal.runtime.loading.fallback import normalised
from shoal.tasks.images.image_task import ImageTask
from shoal.tasks.text.kinds import TokenTask
from shoal.tasks.text.options import TextOptions

_ENCODERS = ("OneHotEncoder", "LabelEncoder", "CategoryMapper", "DictVectorizer")
_STEPS = ("Floor", "Ceil", "Round", "Cast", "Equal", "Less", "Greater")
_ANY_LENGTH = 1 << 30


class ModelTests:
    def __init__(self, job: Job, setup: Setup) -> None:
        self._job, self._task, self._engine = job, setup.task, setup.engine

    @cached_property
    def _model(self) -> onnx.ModelProto:
        source = ModelSource(self._job.model)
        return onnx.ModelProto() if source.is_in_orts_format() else normalised(source)

    @cached_property
    def _nodes(self) -> list[OnnxNode]:
        return list(OnnxGraph(self._model).all_nodes())

    @cached_property
    def _plan(self) -> Plan:
        """Shards run the same kernels as the whole model would."""
        job = self._job
        return self._engine.batching.plan or Engine(job.model, cache_dir=job.cache_dir).plan

    @property
    def _uses_ort(self) -> bool:
        regions = self._plan.regions
        return not regions or any(isinstance(each, UncompiledRegion) for each in regions)

    def is_narrowed(self) -> bool:
        job = self._job
        products = parts_of(self._plan, steps.Product)
        return bool(job.tolerance) and not job.shards and any(not op.is_integer for op in products)

    def misleads_ort(self) -> bool:
        """Tuning could move any model to ONNX Runtime, if that gave another answer."""
        found = list(rewrites.hazards(self._model))
        # That rewrite only ever made a run fail.
        may_differ = any(each.rewrites != ("ReshapeFusion",) for each in found)
        has_nan_key = any(value_for_nan(node.proto) is not None for node in self._nodes)
        return any(each.cause for each in found) or (self._uses_ort and may_differ) or has_nan_key

    def resizes_by_sizes(self) -> bool:
        return any(node.op_type == "Resize" and node.has(3) for node in self._nodes)

    def has_spectra(self) -> bool:
        return {"STFT", "Atan"} <= {node.op_type for node in self._nodes}

    def shows_rounding(self) -> bool:
        """The pixels of an image span too small a range to spoil their neighbours."""
        for op in parts_of(self._plan, steps.Conv):
            had_shortcut = any(winograd.sizes(replace(op, rounding_shows=False)))
            may_span = had_shortcut and not isinstance(self._task, ImageTask)
            if not op.is_integer and (op.rounding_shows or may_span):
                return True
        quotients = (node.input(0).maker("Div") for node in self._nodes if node.op_type in _STEPS)
        return any(each and each.input(0).maker("MatMul", "Gemm") for each in quotients)

    def has_long_sums(self) -> bool:
        task, size = self._task, _ANY_LENGTH
        if isinstance(task, TokenTask):
            size = task.most_tokens
        elif not any(
            isinstance(n, str | None) for x in self._engine.signature.inputs for n in x.shape[1:]
        ):
            size = 1  # Only the batch is open, and a job sums over no batch.
        elif isinstance(task, ImageTask):
            size = max(max(each.shape) for each in task.feeder.example().values())
        pooled = size if self._job.options[TextOptions].pooling else 0
        longest = steps.longest_sum(self._plan, defaultdict(lambda: size))
        on_ort = self._uses_ort and summing.inexact_sums(self._model)
        return bool(on_ort) or max(longest, pooled) > steps.DRIFTING_SUM

    def categories(self) -> list[list[str]]:
        """For each list that an encoder has, the texts in it. A key `city=rome` gives `rome`."""
        return [
            [text.decode(errors="replace").rpartition("=")[2] for text in attribute.strings]
            for node in self._nodes
            if node.op_type in _ENCODERS
            for attribute in node.proto.attribute
        ]
