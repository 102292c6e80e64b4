"""ONNX Runtime's interface to shoal's engine."""

import copy
import math
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from shoal.engine import Engine, Feed
from shoal.errors import InputError, UnsupportedError
from shoal.model.signature import ModelMetadata, NodeArg

_CPU = "CPUExecutionProvider"
# ONNX Runtime's own session answers these, and so runs the whole model for them.
_DELEGATED = (
    *("io_binding", "run_with_iobinding", "run_with_ort_values", "run_async", "end_profiling"),
    *("get_profiling_start_time_ns", "get_session_options", "disable_fallback", "enable_fallback"),
)
_ORT_KEYWORDS = {"disabled_optimizers", "enable_fallback", "read_config_from_model"}


def get_available_providers() -> list[str]:
    return [_CPU]


def get_device() -> str:
    return "CPU"


class InferenceSession:
    """Runs a model given as a path, bytes, an `onnx.ModelProto` or hf://OWNER/REPO/PATH.

    The positional arguments are ONNX Runtime's. Where a keyword says otherwise, the keyword wins.
    """

    def __init__(
        self,
        model: Any = None,
        sess_options: Any = None,
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        threads: int | None = None,
        device: str | None = None,
        tolerance: float | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        group: Any = None,
        **ort_arguments: Any,
    ) -> None:
        model = ort_arguments.pop("path_or_bytes", model)
        for name in ort_arguments.keys() - _ORT_KEYWORDS:
            raise InputError(
                f"InferenceSession has no argument {name!r}",
                hint="its keywords are threads, device, tolerance, cache_dir and group",
            )
        _check_supported(group)
        if device is None:
            _check_providers(providers)
        if sess_options is not None and not hasattr(sess_options, "intra_op_num_threads"):
            raise InputError(
                f"sess_options is a {type(sess_options).__name__}",
                hint="give a SessionOptions, and pass providers by name",
            )
        if threads is not None and (not isinstance(threads, Integral) or not 1 <= threads <= 1024):
            raise InputError(f"threads is {threads!r}", hint="give a whole number from 1 to 1024")
        if not isinstance(cache_dir, str | os.PathLike | None):
            raise InputError(f"cache_dir is {cache_dir!r}", hint="give the path of a folder")
        self._engine = Engine(
            model,
            threads=int(
                threads or (sess_options and max(0, sess_options.intra_op_num_threads)) or 0
            ),
            cache_dir=cache_dir,
            tolerance=tolerance,
            device="cpu" if device is None else device,
            ort_options=sess_options,
            ort_arguments=ort_arguments,
        )

    def run(
        self, output_names: Sequence[str] | None, input_feed: Feed, run_options: Any = None
    ) -> list[Any]:
        """The named outputs, or all of them. Any number of threads may call this at once."""
        if run_options is not None and not hasattr(run_options, "terminate"):
            raise InputError(f"run_options is a {type(run_options).__name__}", "give a RunOptions")
        return self._engine.run(input_feed, output_names, run_options)

    def tune(self, feeds: Sequence[Feed], budget: float = 30) -> None:
        """Choose the fastest kernels for feeds like these, within `budget` seconds in all.

        The choices are kept in the cache, for every later session on this kind of machine.
        """
        if not isinstance(budget, Real) or not 0 <= budget < math.inf:
            raise InputError(f"the budget is {budget!r}", hint="give a number of seconds")
        samples = (
            list(feeds)
            if isinstance(feeds, Iterable) and not isinstance(feeds, Mapping)
            else [feeds]
        )
        if not samples:
            raise InputError("there are no feeds to tune for", hint="give at least one sample feed")
        self._engine.tune(samples, float(budget))

    def explain(self) -> str:
        """Which back end and kernel runs which nodes. The wording is for people, and may change."""
        return self._engine.explain()

    def get_inputs(self) -> list[NodeArg]:
        return copy.deepcopy(self._engine.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return copy.deepcopy(self._engine.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return copy.deepcopy(self._engine.signature.overridable)

    def get_modelmeta(self) -> ModelMetadata:
        return copy.deepcopy(self._engine.signature.metadata)

    def get_providers(self) -> list[str]:
        return [_CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {_CPU: {}}

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        _check_providers(providers)

    def __getattr__(self, name: str) -> Any:
        if name not in _DELEGATED:
            raise AttributeError(f"'InferenceSession' object has no attribute {name!r}")
        return getattr(self._engine.unchanged.plain(), name)


def _check_supported(group: Any) -> None:
    if group is not None:
        raise UnsupportedError(
            "`group` is not supported yet: shoal cannot split a model over processes",
            hint="leave out `group` to run the whole model here",
        )


def _check_providers(providers: Any) -> None:
    """As in ONNX Runtime, a list that includes the CPU may fall back to it, with a warning."""
    entries = [providers] if isinstance(providers, str) else providers or [_CPU]
    names = [entry if isinstance(entry, str) else entry[0] for entry in entries]
    # ONNX Runtime's plain build lists Azure's provider, which runs no ordinary operator.
    missing = ", ".join(name for name in names if name not in (_CPU, "AzureExecutionProvider"))
    if missing and _CPU not in names:
        raise UnsupportedError(
            f"cannot use {missing}: this version of shoal runs only on the CPU, and has no CUDA",
            hint=f"leave out `providers`, or add {_CPU!r} to them",
        )
    if missing:
        warnings.warn(f"shoal has no {missing}, and will run on the CPU", stacklevel=3)
