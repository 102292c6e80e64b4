"""Compiled kernels, from the cache or from LLVM."""

import json
from dataclasses import dataclass

from shoal.backends.cpu import kernels
from shoal.backends.cpu.language import Cpu, compile_module, compiler_version, link
from shoal.base.cache import Cache, key_of
from shoal.base.sizes import Dim
from shoal.ir import codec
from shoal.ir.steps import Operation


@dataclass(frozen=True)
class CompiledKernel:
    address: int
    scratch_bytes: Dim  # for each thread


def cache_key(cpu: Cpu, *what: object) -> str:
    return key_of(vars(cpu), compiler_version(), *what)


def load_kernel(
    operation: Operation, config: kernels.Config, cpu: Cpu, cache: Cache
) -> CompiledKernel:
    """An entry is a line of JSON for the scratch size, then the object code."""

    def build() -> bytes:
        k = kernels.build(operation, config, cpu)
        scratch = json.dumps(codec.encode(k.scratch_floats * 4)).encode()
        return scratch + b"\n" + compile_module([k], cpu)

    entry = cache.remember("kernels", cache_key(cpu, operation, config), build)
    scratch, code = entry.split(b"\n", 1)
    return CompiledKernel(link(code, ["kernel"])["kernel"], codec.decode(json.loads(scratch)))
