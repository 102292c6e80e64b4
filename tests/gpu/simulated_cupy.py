"""A stand-in for CuPy, whose GPU is the host's memory and whose compiler is g++.

It runs the real kernels and all of shoal's logic. It says nothing about CuPy itself.
"""

import ctypes
import re
import subprocess
import weakref
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from shoal.backends.cuda.expressions import HELPERS


class Kernels:
    """Whatever has been loaded is compiled at once, at the next launch."""

    def __init__(self, folder, compiler):
        self._folder, self._compiler, self._built = folder, compiler, {}

    def load(self, source):
        self._built.setdefault(source, None)

    def launch(self, source, blocks, words):
        if self._built[source] is None:
            self._compile(
                [s for s, built in self._built.items() if not built and "clock64" not in s]
            )
        self._built[source]((ctypes.c_int64 * len(words))(*words), blocks)

    def _compile(self, sources):
        text = (Path(__file__).parent / "threads.hpp").read_text() + HELPERS
        for n, source in enumerate(sources):
            types = re.findall(r"([^,]+?)\w+(?:,|$)", re.search(r"step\((.*?)\)", source)[1])
            words = ", ".join(f"({kind})words[{i}]" for i, kind in enumerate(types))
            cooperates = int("ACROSS" in source or "__syncthreads" in source)
            text += source.replace(" step(", f" step{n}(")
            text += f'extern "C" void run{n}(i64 *given, int blocks) {{'
            text += f"launch([] {{ step{n}({words}); }}, given, blocks, {cooperates}); }}\n"
        path = self._folder / f"{len(self._built)}.so"
        flags = ["-std=c++17", "-shared", "-fPIC", "-w", "-ffp-contract=off", "-xc++", "-"]
        subprocess.run([self._compiler, *flags, "-o", path], input=text, text=True, check=True)
        library = ctypes.CDLL(str(path))
        self._built |= {source: library[f"run{n}"] for n, source in enumerate(sources)}


class Array:
    """Unlike NumPy's arrays, it cannot be read by accident."""

    def __init__(self, values, device=0):
        self._values, self._device = values, device
        self.data = SimpleNamespace(ptr=values.ctypes.data)
        for name in ("shape", "dtype", "ndim", "size", "nbytes", "flags"):
            setattr(self, name, getattr(values, name))

    def __getitem__(self, index):
        return Array(self._values[index])

    def __array__(self, *arguments, **settings):
        raise TypeError("implicit conversion to a NumPy array is not allowed")

    def __dlpack__(self):
        raise NotImplementedError

    def __dlpack_device__(self):
        return 2, self._device

    def copy(self, order):
        return Array(self._values.copy(order))

    def get(self, stream=None):
        return self._values.copy()


class _Memory:
    def __init__(self, size):
        self.content = np.full(size, 0xFF, np.uint8)
        self.ptr = self.content.ctypes.data


class Cupy:
    """`room` is the GPU's memory. Time passes only as work is queued."""

    def __init__(self, kernels):
        self.room, self.used, self.now, self.graph_launches = 1 << 40, 0, 0.0, 0
        self._kernels, self._captured = kernels, None
        idle = {"ptr": 1, "synchronize": lambda: None}
        stream = SimpleNamespace(**idle, begin_capture=self._begin, end_capture=self._end)

        def new_stream(non_blocking):
            return stream

        new_stream.ptds = nullcontext(stream)
        error = type("CudaError", (RuntimeError,), {})
        self.cuda = SimpleNamespace(
            Device=lambda number: nullcontext(),
            Stream=new_stream,
            get_current_stream=lambda: stream,
            MemoryPool=lambda: SimpleNamespace(malloc=self._malloc, free_all_blocks=lambda: None),
            Module=self._module,
            Event=self._event,
            get_elapsed_time=lambda start, end: (end.at - start.at) * 1e3,
            driver=SimpleNamespace(CUDADriverError=error),
            runtime=SimpleNamespace(
                CUDARuntimeError=error,
                memcpyDefault=4,
                memcpyAsync=lambda to, source, size, kind, stream: ctypes.memmove(to, source, size),
                memsetAsync=lambda to, byte, size, stream: ctypes.memset(to, byte, size),
            ),
        )

    def empty(self, shape, dtype):
        return Array(np.empty(shape, dtype))

    def asarray(self, values):
        return Array(np.array(values, order="C"))

    def from_dlpack(self, array):
        return array

    def queue(self, work, seconds):
        if self._captured is None:
            self.now += seconds
            work()
        else:
            self._captured.append((work, seconds))

    def _malloc(self, size):
        if self.used + size > self.room:
            raise MemoryError
        memory, self.used = _Memory(size), self.used + size
        weakref.finalize(memory, lambda: setattr(self, "used", self.used - size))
        return memory

    def _module(self):
        sources = []

        def load(code):
            sources.append(code.decode())
            self._kernels.load(sources[0])

        def function(grid, block, words, stream):
            if "clock64" not in sources[0]:
                self.queue(lambda: self._kernels.launch(sources[0], grid[0], words), 1e-3)

        return SimpleNamespace(load=load, get_function=lambda name: function)

    def _event(self):
        event = SimpleNamespace()
        event.record = lambda stream: setattr(event, "at", self.now)
        return event

    def _begin(self):
        self._captured = []

    def _end(self):
        works, self._captured = self._captured, None

        def launch(stream):
            self.graph_launches += 1
            for work, seconds in works:
                self.queue(work, seconds)

        return SimpleNamespace(launch=launch)
