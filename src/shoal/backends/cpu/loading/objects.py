"""Compiled kernels, from the cache or from LLVM."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from shoal.backends.cpu import kernels
from shoal.backends.cpu.language import (
    MOST_AT_ONCE,
    Cpu,
    Function,
    compile_module,
    compiler_version,
    link,
)
from shoal.base.cache import Cache, key_of
from shoal.base.sizes import (
    Dim,
    Polynomial,
    bounds,
    divide,
    of_atom,
    substituted,
    symbol,
    with_atoms,
)
from shoal.ir import codec
from shoal.ir.parts import symbols_in, with_parts
from shoal.ir.steps import Operation

Wanted = tuple[Operation, kernels.Config]


@dataclass(frozen=True)
class CompiledKernel:
    """`sizes` follow the buffers among its operands."""

    address: int
    sizes: tuple[Dim, ...]
    scratch_bytes: Dim  # for each thread


def cache_key(cpu: Cpu, *what: object) -> str:
    return key_of(vars(cpu), compiler_version(), *what)


def load_functions(
    names: Sequence[str], build: Callable[[Cpu], Sequence[Function]], cpu: Cpu, cache: Cache
) -> dict[str, int]:
    """The addresses of functions that are the same for every model. Their names are their key."""
    key = cache_key(cpu, *names)
    return link(cache.remember("kernels", key, lambda: compile_module(build(cpu), cpu)), names)


class KernelLoader:
    """An entry of the cache is a line of JSON for the scratch size, then the object code."""

    def __init__(self, cpu: Cpu, cache: Cache) -> None:
        self._cpu, self._cache = cpu, cache
        self._entries: dict[Wanted, bytes] = {}
        self._loaded: dict[Wanted, CompiledKernel] = {}
        self._generalised: dict[Wanted, tuple[Operation, dict[str, Dim]]] = {}

    def load(self, operation: Operation, config: kernels.Config) -> CompiledKernel:
        if (operation, config) not in self._loaded:
            general, sizes = self._general(operation, config)
            if not self._is_at_hand((general, config)):
                self._compile((general, config))
            scratch, code = self._entries[general, config].split(b"\n", 1)
            self._loaded[operation, config] = CompiledKernel(
                link(code, ["kernel"])["kernel"],
                tuple(sizes[name] for name in symbols_in(general)),
                substituted(codec.decode(json.loads(scratch)), sizes),
            )
        return self._loaded[operation, config]

    @contextmanager
    def compiling(self, wanted: Iterable[Wanted]) -> Iterator[None]:
        """Meanwhile, other threads compile those of these kernels that the cache lacks."""
        general = dict.fromkeys((self._general(op, config)[0], config) for op, config in wanted)
        missing = [each for each in general if not self._is_at_hand(each)]
        if len(missing) < 2:
            yield
            return
        from shoal.base.side_threads import side_threads  # A warm start has no use for it.

        with side_threads(MOST_AT_ONCE) as compilers:
            # Those with a config are the longest, and should not be left to one thread at the end.
            done = compilers.map(self._compile, sorted(missing, key=lambda each: not each[1]))
            yield
            list(done)

    def _general(
        self, operation: Operation, config: kernels.Config
    ) -> tuple[Operation, dict[str, Dim]]:
        wanted = operation, config
        if wanted not in self._generalised:
            self._generalised[wanted] = generalised(*wanted)
        return self._generalised[wanted]

    def _is_at_hand(self, wanted: Wanted) -> bool:
        if wanted not in self._entries:
            entry = self._cache.get("kernels", cache_key(self._cpu, *wanted))
            if entry is not None:
                self._entries[wanted] = bytes(entry)
        return wanted in self._entries

    def _compile(self, wanted: Wanted) -> None:
        k = kernels.build(*wanted, self._cpu)
        scratch = json.dumps(codec.encode(k.scratch_floats * 4)).encode()
        self._entries[wanted] = scratch + b"\n" + compile_module([k], self._cpu)
        self._cache.put("kernels", cache_key(self._cpu, *wanted), self._entries[wanted])


def generalised(operation: Operation, config: kernels.Config) -> tuple[Operation, dict[str, Dim]]:
    """The operation with a numbered symbol for each size that varies, and what they stand for.

    Layers that differ only in such sizes, as a network's do at each scale, then share a kernel.
    So do models that only name their sizes differently.
    """
    symbols: dict[object, Dim] = {}
    sizes: dict[str, Dim] = {}
    axes = [dim for dim in operation.shape if isinstance(dim, Polynomial)]

    def symbol_for(size: Dim, key: object = None) -> Dim:
        if (key := key or size) not in symbols:
            # A kernel may rely on the bound, so it is in the name, and thus in the cache's key.
            low = 0 if isinstance(size, int) else bounds(size)[0]
            low = min(low, 1) if low >= 0 else 0 if size in axes else -math.inf
            sizes[name := f"{len(sizes):03} from {low:.0f}"] = size
            symbols[key] = symbol(name, low)
        return symbols[key]

    def general(size: Dim) -> Dim:
        for axis in axes:
            if isinstance(size, Polynomial) and (rest := divide(size, axis)) is not None:
                return symbol_for(axis) * general(rest)
        result: Dim = with_atoms(size, lambda atom: symbol_for(of_atom(atom)))
        return result

    operation = with_parts(operation, Polynomial, general)
    operation = kernels.opened(operation, config, symbol_for)
    return operation, sizes
