"""Builds and runs the graphs of `graphs`. Only this module touches cuDNN's frontend."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import cudnn

from shoal.backends.cuda.graphs import CudnnGraph
from shoal.base.cache import Cache, key_of
from shoal.base.gpus import Gpu

# The frontend numbers engines of its own from here, which would compile for minutes in Python.
_FIRST_FOREIGN_ENGINE = 10_000
# The error of the last two follows a patch's largest value, which no trial can foresee.
_ROUNDING = ("TENSOR_CORE", "DOWN_CONVERT_INPUTS", "WINOGRAD", "FFT")


class CudnnError(RuntimeError):
    pass


@contextmanager
def _asking() -> Iterator[None]:
    """The frontend plans partly in Python, and lets errors of any class through."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise CudnnError(str(error).strip().partition("\n")[0] or type(error).__name__) from None


@dataclass(frozen=True)
class CudnnPlan:
    """An engine with its knobs. `build` gives the bytes of scratch, and a way to run it.

    That takes the addresses of the operands and then of the result, and that of the scratch.
    Both raise `RuntimeError` where cuDNN refuses.
    """

    engine: int
    knobs: dict[str, int]
    build: Callable[[], tuple[int, Callable[[Sequence[int], int], None]]]


class Cudnn:
    def __init__(self, gpu: Gpu, stream: int, cache: Cache) -> None:
        self._gpu, self._cache = gpu, cache
        with _asking():
            self._handle = cudnn.create_handle()
            cudnn.set_stream(handle=self._handle, stream=stream)
        # At exit CUDA may have gone first.
        weakref.finalize(self, cudnn.destroy_handle, self._handle).atexit = False

    def plans(self, graph: CudnnGraph, deterministic: bool) -> list[CudnnPlan]:
        """The most promising first. Raises `RuntimeError` if cuDNN has none."""
        barred = ("REDUCED_PRECISION_REDUCTION", *(_ROUNDING if graph.is_exact else ()))
        barred += ("NONDETERMINISTIC",) if deterministic else ()
        plans = []
        with _asking():
            g = frontend_graph(graph, self._handle)
            g.build_operation_graph()
            g.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
            g.deselect_numeric_notes([getattr(cudnn.numerical_note, name) for name in barred])
            g.check_support()
            for i in range(g.get_execution_plan_count()):
                with suppress(NotImplementedError):  # An entry that stands for no one engine.
                    engine, given = g.get_engine_and_knobs_at_index(i)
                    knobs = {str(int(k)): int(given[k]) for k in sorted(given, key=int)}
                    key = key_of(self._gpu.kind, cudnn.__version__, graph, barred, engine, knobs)
                    if engine < _FIRST_FOREIGN_ENGINE:
                        plans.append(CudnnPlan(engine, knobs, partial(self._build, g, i, key)))
        return plans

    def _build(self, g: Any, i: int, key: str) -> tuple[int, Callable[[Sequence[int], int], None]]:
        """Some engines compile for seconds, so a built plan is kept in the cache."""
        if (stored := self._cache.get("kernels", key)) is not None:
            with suppress(CudnnError), _asking():
                loaded = cudnn.pygraph(handle=self._handle)
                # Its warm-up would allocate and capture, and the plan is about to be tried anyway.
                loaded.deserialize(self._handle, bytes(stored), run_warmup=False)
                return loaded.get_workspace_size(), partial(self._run, loaded.execute, ())
        with _asking():
            g.build_plan_at_index(i)
            scratch = g.get_workspace_size_plan_at_index(i)
        with suppress(CudnnError), _asking():  # Not every engine can be stored.
            self._cache.put("kernels", key, g.serialize(as_bytes=True))
        return scratch, partial(self._run, g.execute_plan_at_index, (i,))

    def _run(
        self, execute: Any, index: tuple[int, ...], addresses: Sequence[int], scratch: int
    ) -> None:
        with _asking():
            execute(dict(enumerate(addresses, 1)), scratch, *index, handle=self._handle)


def frontend_graph(graph: CudnnGraph, handle: Any) -> Any:
    """Validated, which needs no GPU. The operands and then the result are numbered from 1."""
    types = {"float32": cudnn.data_type.FLOAT, "float16": cudnn.data_type.HALF}
    g = cudnn.pygraph(
        io_data_type=types[graph.operands[0].dtype],
        intermediate_data_type=types["float32"],
        compute_data_type=types["float32"],
        handle=handle,
    )
    values = [
        g.tensor(dim=list(x.dims), stride=list(x.strides), data_type=types[x.dtype], uid=uid)
        for uid, x in enumerate(graph.operands, 1)
    ]
    for node in graph.nodes:
        inputs = [values[i] for i in node.inputs]
        options = {name: list(x) if isinstance(x, tuple) else x for name, x in node.options}
        if node.method == "sdpa":
            named = dict(zip(("q", "k", "v", "bias"), inputs, strict=False))
            values.append(g.sdpa(**named, **options, generate_stats=False)[0])
        else:
            values.append(getattr(g, node.method)(*inputs, **options))
    out = values[-1].set_output(True).set_data_type(types[graph.out.dtype])
    out.set_dim(list(graph.out.dims)).set_stride(list(graph.out.strides))
    out.set_uid(len(graph.operands) + 1)
    g.validate()
    return g
