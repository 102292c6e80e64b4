"""ONNX Runtime's `InferenceSession`, on a `Model`."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from numbers import Integral
from typing import Any

from shoal.base.settings import check_device, check_tolerance
from shoal.base.threads import available_threads
from shoal.errors import InputError, ShoalError, UnsupportedError, needs_whole_model
from shoal.model.reading.source import ModelSource
from shoal.model.signature import ModelMetadata, NodeArg
from shoal.runtime.boundary.feeds import Feed
from shoal.runtime.devices import (
    CPU_PROVIDER,
    CUDA_PROVIDER,
    devices_of,
    load_engine,
    on_first_usable,
)
from shoal.runtime.model import Model
from shoal.runtime.pickling import EngineRecipe
from shoal.session import journal
from shoal.session.binding import BoundTensor, IOBinding, has_only_numbers, ort_value, run_bound
from shoal.session.ort_errors import catchable

ORT_KEYWORDS = {"disabled_optimizers", "enable_fallback", "read_config_from_model"}
# Only ONNX Runtime's own session has these, so the first use of one loads the model there too.
_DELEGATED = frozenset((
    "_sess", "_captured_graph_bindings", "_fallback_providers", "_from_model_package",
    "_input_epdevices", "_input_meminfos", "_output_meminfos", "_profiling_start_time_ns",
    "_read_config_from_model", "create_ortvalue_from_shape_and_type", "get_input_epdevices",
    "get_input_memory_infos", "get_output_memory_infos", "get_profiling_start_time_ns",
    "get_provider_graph_assignment_info", "get_tuning_results", "release_captured_graph",
    "run_with_ortvaluevector", "set_ep_dynamic_options", "set_tuning_results",
))  # fmt: skip
# Its attributes that programs read in place of calling the method.
_GETTERS = {
    "_inputs_meta": "get_inputs",
    "_outputs_meta": "get_outputs",
    "_overridable_initializers": "get_overridable_initializers",
    "_model_meta": "get_modelmeta",
    "_providers": "get_providers",
    "_provider_options": "get_provider_options",
    "_sess_options": "get_session_options",
    "_sess_options_initial": "get_session_options",
}


class InferenceSession:
    """Runs a model given as a path, bytes, an `onnx.ModelProto` or hf://OWNER/REPO/PATH.

    The positional arguments are ONNX Runtime's. Where a keyword says otherwise, the keyword wins.
    With a `group` the model is split over its members, all of whom make the same calls.
    """

    _is_sharded = False
    _insists_on_right_answers = _enable_fallback = True
    _model_path: str | None = None
    _model_bytes: bytes | None = None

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

        def settings() -> tuple[int, list[str]]:
            _check_arguments(sess_options, threads, cache_dir, ort_arguments)
            check_tolerance(tolerance)
            devices = devices_of(providers, provider_options) if device is None else [device]
            return int(threads or _threads_in(sess_options)), devices

        if group is not None:
            self.__split(group, model, settings, cache_dir, sess_options)
            return
        try:
            count, devices = settings()
            if len(devices) == 1:
                check_device(devices[0])  # Before a model is downloaded.
            self._open_on_shoal(
                model, sess_options, devices, ort_arguments, count, cache_dir, tolerance
            )
        except ShoalError as error:
            raise catchable(error) from error.__cause__

    def _open_on_shoal(
        self,
        model: Any,
        options: Any,
        devices: list[str],
        ort_arguments: Mapping[str, Any],
        threads: int = 0,
        cache_dir: str | os.PathLike[str] | None = None,
        tolerance: float | None = None,
    ) -> None:
        source = ModelSource(model)
        keywords = {
            "threads": threads or _threads_in(options),
            "cache_dir": cache_dir,
            "tolerance": tolerance,
            "ort_arguments": ort_arguments,
        }
        self._recipe = EngineRecipe(source, options, keywords)
        if source.path is None:
            self._model_path, self._model_bytes = None, bytes(source.read())
        else:
            self._model_path = os.fspath(model if os.path.isfile(model) else source.path)
        self.__load(devices)

    def __split(
        self,
        group: Any,
        model: Any,
        settings: Callable[[], tuple[int, list[str]]],
        cache_dir: Any,
        ort_options: Any,
    ) -> None:
        from shoal.group import Group
        from shoal.sharding.engine import ShardedEngine, ShardSettings

        if not isinstance(group, Group):
            raise InputError(
                f"`group` is of type {type(group).__name__}",
                hint="give what `shoal.group.create` or `shoal.group.join` returned",
            )
        self._devices = devices = list[str]()

        def load(segment: Any, threads: int) -> Model:
            engine = partial(load_engine, segment, threads=threads, cache_dir=cache_dir)
            return on_first_usable(devices, lambda device: engine(device=device))

        def checked() -> ShardSettings:
            threads, devices[:] = settings()
            return ShardSettings(load, threads, cache_dir, ort_options)

        self._engine, self._is_sharded = ShardedEngine(group, model, checked), True

    def __load(self, devices: list[str]) -> None:
        def load(device: str) -> None:
            recipe = replace(self._recipe, device=device)
            self._engine, self._recipe = recipe.load(), recipe

        on_first_usable(devices, load)
        journal.note(self._model_path, self._model_bytes, self._engine.report.calls)

    @cached_property
    def _engine(self) -> Model:
        """An unpickled session loads on first use, since an error in unpickling hangs a pool."""
        return self._recipe.take_over()

    def __getstate__(self) -> dict[str, Any]:
        if self._is_sharded:
            raise UnsupportedError(
                "a session with a `group` cannot be pickled or copied: it is one member's part",
                hint="join the group in the other process, and make its own session there",
            )
        # A subclass may have attributes of its own.
        return {name: value for name, value in vars(self).items() if name != "_engine"}

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Feed,
        run_options: Any = None,
        *,
        keep_on_device: bool = False,
    ) -> list[Any]:
        """The named outputs, or all of them. Any number of threads may call this at once.

        With `keep_on_device`, a CUDA session gives CuPy arrays instead of NumPy's.
        """
        try:
            if keep_on_device:
                return self._engine.run_on_device(input_feed, output_names, run_options)
            return self._engine.run(input_feed, output_names, run_options)
        except Exception as error:
            return self._after_refusal(error, output_names, input_feed, run_options)

    # The other ways to run pass over a subclass's `run`, as ONNX Runtime's do.
    __run = run

    def _after_refusal(self, error: Exception, outputs: Any, feed: Feed, options: Any) -> list[Any]:
        if isinstance(error, ShoalError):
            raise catchable(error) from error.__cause__
        raise error

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Feed,
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Later, `callback` gets the outputs, `user_data`, and the text of any error."""
        if self._is_sharded:
            raise needs_whole_model("`run_async`")
        run = partial(self.__run, output_names, dict(input_feed), run_options)
        _background(os.getpid()).submit(_call_back, run, callback, user_data)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Feed,
        run_options: Any = None,
    ) -> list[Any]:
        model, values = self._engine, input_dict_ort_values
        if not has_only_numbers(model.signature):
            session = self.__instead("Python cannot read or make OrtValues of the model's types")
            return list(session.run_with_ort_values(output_names, values, run_options))
        try:
            feed = {name: BoundTensor.of(value).read(model) for name, value in values.items()}
        except ShoalError as error:
            raise catchable(error) from None
        return list(map(ort_value, self.__run(output_names, feed, run_options)))

    def io_binding(self) -> Any:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> None:
        if not isinstance(iobinding, IOBinding):
            session = self.__instead("the IOBinding is ONNX Runtime's own")
            session.run_with_iobinding(iobinding, run_options)
            return
        try:
            run_bound(iobinding, self._engine, partial(self.__run, run_options=run_options))
        except ShoalError as error:
            # ONNX Runtime gives every fault of a bound run this class.
            raise catchable(error, RuntimeError) from error.__cause__

    def __instead(self, reason: str) -> Any:
        """ONNX Runtime's own session, for one call."""
        session = self._ort_session()
        self._engine.report.calls.left_plan(reason)
        if CUDA_PROVIDER in self.get_providers():
            warnings.warn(f"this call runs on the CPU, since {reason}", stacklevel=3)
        return session

    def _ort_session(self) -> Any:
        return self._engine.ort_session(must_be_right=self._insists_on_right_answers)

    def tune(self, feeds: Sequence[Feed], budget: float = 30) -> None:
        """Choose the fastest kernels for feeds like these, within `budget` seconds in all.

        The choices are kept in the cache, for every later session on this kind of machine.
        """
        self._engine.tune(feeds, budget)

    def explain(self) -> str:
        """Which back end and kernel runs which nodes. The wording is for people, and may change."""
        return self._engine.explain()

    def get_inputs(self) -> list[NodeArg]:
        return _copies(self._engine.signature.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return _copies(self._engine.signature.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return _copies(self._engine.signature.overridable)

    def get_modelmeta(self) -> ModelMetadata:
        metadata = self._engine.signature.metadata
        return replace(metadata, custom_metadata_map=dict(metadata.custom_metadata_map))

    def get_session_options(self) -> Any:
        import onnxruntime

        options = None if self._is_sharded else self._recipe.ort_options()
        return options or onnxruntime.SessionOptions()

    def end_profiling(self) -> str:
        is_profiled = self.get_session_options().enable_profiling
        return str(self._ort_session().end_profiling()) if is_profiled else ""

    def enable_fallback(self) -> None:
        """In ONNX Runtime, a provider that fails in a run gives way. Here it changes nothing."""
        self._enable_fallback = True

    def disable_fallback(self) -> None:
        self._enable_fallback = False

    def get_providers(self) -> list[str]:
        return list(self.get_provider_options())

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        device = self._devices[0] if self._is_sharded else self._recipe.device
        if device == "cpu":
            return {CPU_PROVIDER: {}}
        return {CUDA_PROVIDER: {"device_id": device.partition(":")[2] or "0"}, CPU_PROVIDER: {}}

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        devices = devices_of(providers, provider_options)
        if self._is_sharded:
            if self._devices[0] not in devices:
                raise needs_whole_model("moving to another device")
        elif devices[0] != self._recipe.device:
            self.__load(devices)

    def __getattr__(self, name: str) -> Any:
        if name in _GETTERS:
            return getattr(self, _GETTERS[name])()
        if name in _DELEGATED:
            return getattr(self._ort_session(), name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


def _copies(arguments: list[NodeArg]) -> list[NodeArg]:
    """Programs change the shapes that they are given, and many ask again before every run."""
    return [NodeArg(arg.name, arg.type, list(arg.shape)) for arg in arguments]


def _threads_in(options: Any) -> int:
    return max(0, options.intra_op_num_threads) if options else 0


@cache
def _background(process: int) -> Any:
    """A forked child has none of its parent's threads, so each process has its own."""
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(available_threads(), "shoal-run-async")


def _call_back(run: Callable[[], list[Any]], callback: Callable[..., None], user_data: Any) -> None:
    try:
        results, problem = run(), ""
    except Exception as error:
        results, problem = [], str(error)
    try:
        callback(results, user_data, problem)
    except Exception:  # Nobody waits for it, so nobody else would hear of this.
        sys.excepthook(*sys.exc_info())


def _check_arguments(options: Any, threads: Any, cache_dir: Any, others: Mapping[str, Any]) -> None:
    for name in others.keys() - ORT_KEYWORDS:
        raise InputError(
            f"InferenceSession has no argument {name!r}",
            hint="its keywords are threads, device, tolerance, cache_dir and group",
        )
    if options is not None and not hasattr(options, "intra_op_num_threads"):
        raise InputError(
            f"sess_options is a {type(options).__name__}",
            hint="give a SessionOptions, and pass providers by name",
        )
    if threads is not None and (not isinstance(threads, Integral) or not 1 <= int(threads) <= 1024):
        raise InputError(f"threads is {threads!r}", hint="give a whole number from 1 to 1024")
    if not isinstance(cache_dir, str | os.PathLike | None):
        raise InputError(f"cache_dir is {cache_dir!r}", hint="give the path of a folder")
