"""Compiles LLVM IR to object code for a CPU, and loads it into this process."""

import ctypes
import functools
import itertools
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
from llvmlite.binding import ffi
from llvmlite.utils import get_library_name

from shoal.base.memory import allocate

# Compilations side by side. Each takes some tens of megabytes.
MOST_AT_ONCE = 8

_lock = threading.RLock()
_library_numbers = itertools.count()
_linked: dict[bytes, dict[str, int]] = {}
# A compilation holds one of these, and uses the target machines that go by its number.
_slots = [threading.Lock() for _ in range(MOST_AT_ONCE)]
# A child must not inherit LLVM in the middle of another thread's call.
for _held in list[Any]([_lock, *_slots]):
    os.register_at_fork(
        before=_held.acquire, after_in_parent=_held.release, after_in_child=_held.release
    )


@dataclass(frozen=True)
class Cpu:
    """What kernels are compiled for. LLVM splits vectors that are wider than the hardware's."""

    triple: str
    name: str
    features: str
    lanes: int
    vector_registers: int

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def has_idle_adders(self) -> bool:
        """Whether two more vector units stand beside the two that multiply, as since Zen 3."""
        return self.name.startswith("znver") and self.name not in ("znver1", "znver2")

    @property
    def byte_shuffle(self) -> tuple[str, int]:
        """The instruction that looks bytes up in a table of sixteen, and how many at a time."""
        if not self.triple.startswith("x86"):
            return "llvm.aarch64.neon.tbl1.v16i8", 16
        if "+avx512bw" in self.features and self.lanes >= 16:
            return "llvm.x86.avx512.pshuf.b.512", 64
        if "+avx2" in self.features:
            return "llvm.x86.avx2.pshuf.b", 32
        return "llvm.x86.ssse3.pshuf.b.128", 16

    def __str__(self) -> str:
        return f"{self.name} with {32 * self.lanes}-bit vectors"


@functools.cache
def host() -> Cpu:
    triple = llvm.get_process_triple()
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:  # Some systems tell only the CPU's name, which implies the features.
        features = llvm.FeatureMap()
    if triple.startswith("aarch64") and "linux" in triple:
        features.update(_arm_dot_products())
    if features.get("avx512f"):
        lanes, registers = 16, 32
    elif features.get("avx"):
        lanes, registers = 8, 16
    else:
        lanes, registers = 4, 16 if triple.startswith("x86") else 32
    return Cpu(triple, llvm.get_host_cpu_name(), features.flatten(), lanes, registers)


def _arm_dot_products() -> dict[str, bool]:
    """LLVM leaves these out of the host's features, so they are read from Linux's bits."""
    getauxval = ctypes.CDLL(None).getauxval
    getauxval.restype = ctypes.c_ulong
    hwcap, hwcap2 = getauxval(16), getauxval(26)
    return {"dotprod": bool(hwcap >> 20 & 1), "i8mm": bool(hwcap2 >> 13 & 1)}


def compiler_version() -> str:
    return f"llvmlite {llvmlite.__version__}, LLVM {'.'.join(map(str, llvm.llvm_version_info))}"


def compile_module(functions: Sequence[object], cpu: Cpu, *, assembly: bool = False) -> bytes:
    """Object code, or its assembly listing, for functions that print as LLVM IR."""
    lines = [line for function in functions for line in str(function).splitlines()]
    declarations = {line for line in lines if line.startswith("declare")}
    source = "\n".join(
        [*(line for line in lines if line not in declarations), *sorted(declarations)]
    )
    slot = next((i for i, lock in enumerate(_slots) if not lock.locked()), 0)
    with _slots[slot]:
        _require_room((32 << 20) + 100 * len(source))
        return _compile(source, cpu, _target_machine(cpu, slot), assembly)


def _require_room(size: int) -> None:
    """LLVM aborts the process when it runs out. Asking first makes that a `MemoryError`."""
    allocate(size, dense=False)


def _compile(source: str, cpu: Cpu, machine: Any, assembly: bool) -> bytes:
    """A function of its own, so that LLVM's objects are also freed under the lock."""
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.triple, module.data_layout = cpu.triple, str(machine.target_data)
        module.verify()
        builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options())
        # Kernels choose their own vectors and unrolling, and `Listing` has tidied their loops.
        with llvm.create_new_module_pass_manager() as passes:
            passes.add_sroa_pass()
            passes.add_instruction_combine_pass()
            passes.add_simplify_cfg_pass()
            _unlocked("RunNewModulePassManager")(passes, module, builder)
        with ffi.OutputString() as error:
            code = _unlocked("TargetMachineEmitToMemory")(machine, module, not assembly, error)
            if not code:
                raise RuntimeError(str(error))
    try:
        start, size = ffi.lib.LLVMPY_GetBufferStart(code), ffi.lib.LLVMPY_GetBufferSize(code)
        return ctypes.string_at(start, size)
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(code)


@functools.cache
def _unlocked(name: str) -> Any:
    """A function of llvmlite's library, without the lock that it puts around every call.

    LLVM needs none where each thread has a context and a target machine of its own.
    """
    library = ctypes.CDLL(str(Path(llvm.__file__).with_name(get_library_name())))
    locked, function = (getattr(each, f"LLVMPY_{name}") for each in (ffi.lib, library))
    function.argtypes, function.restype = locked.argtypes, locked.restype
    return function


def link(code: bytes, names: Sequence[str]) -> dict[str, int]:
    """Load object code for good, once however many sessions use it, and give its addresses."""
    with _lock:
        if code not in _linked:
            _require_room(8 << 20)
            builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
            for name in names:
                builder.export_symbol(name)
            tracker = builder.link(_linker(), f"shoal{next(_library_numbers)}")
            tracker._owned = True
            _linked[code] = {name: int(tracker[name]) for name in names}
        return _linked[code]


@functools.cache
def _target_machine(cpu: Cpu, slot: int) -> Any:
    if cpu.triple != llvm.get_process_triple():
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    target = llvm.Target.from_triple(cpu.triple)
    features = cpu.features
    if cpu.has("avx512vnni") or cpu.has("avxvnni"):
        # LLVM would split vpdpwssd in two to shorten its latency, which a tile's many sums hide.
        features += ",+fast-dpwssd"
    return target.create_target_machine(cpu.name, features, opt=3, reloc="pic", codemodel="small")


@functools.cache
def _linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    linker = llvm.create_lljit_compiler(use_jit_link=True)
    # Never freed: threads may still be inside generated code while Python shuts down.
    linker._owned = True
    return linker
