"""A stand-in for CuPy, whose GPU is the host's memory and whose compiler is g++.

It runs the real kernels and all of shoal's logic. It says nothing about CuPy itself.
"""

import ctypes
import re
import subprocess
import threading
import weakref
from collections import deque
from contextlib import nullcontext
from functools import partial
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
        view = Array(self._values[index])
        view.base = self
        return view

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


class CudaError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA error {status}")
        self.status = status


class _Memory:
    def __init__(self, content):
        self.ptr = content.ctypes.data


class Stream:
    """It does nothing until it is waited for. An error in its work stays for good."""

    ptr = 7

    def __init__(self, cupy):
        self._cupy, self.pending, self._error = cupy, deque(), None
        self.captured, self.is_spoilt = None, False

    def synchronize(self):
        assert self.captured is None, "a capturing stream cannot be waited for"
        while self.pending and not self._error:
            work, seconds = self.pending.popleft()
            self._cupy.now += seconds
            try:
                work()
            except CudaError as error:
                self._error = error.status
        if self._error:
            raise CudaError(self._error)

    def begin_capture(self):
        self.captured, self.is_spoilt = [], False

    def end_capture(self):
        works, self.captured = self.captured, None
        if self.is_spoilt:
            raise CudaError(901)

        def launch(stream):
            self._cupy.graph_launches += 1
            stream.pending.extend(works)

        return SimpleNamespace(launch=launch)


class Cupy:
    """`room` is the GPU's memory, of which CuPy's own pool has `idle` bytes to give back.

    Time passes only as work is done. `contexts` are the devices that have been made current.
    """

    def __init__(self, kernels):
        self.room, self.used, self.idle, self.now, self.graph_launches = 1 << 40, 0, 0, 0.0, 0
        self.stream, self.contexts = Stream(self), set()
        self._kernels, self._blocks, self._thread = kernels, {}, threading.local()
        # Waiting for any other stream says nothing about shoal's, which is non-blocking.
        other = SimpleNamespace(synchronize=lambda: None)

        def new_stream(non_blocking):
            return self.stream

        new_stream.ptds = nullcontext(other)
        self.cuda = SimpleNamespace(
            Stream=new_stream,
            get_current_stream=lambda: other,
            MemoryPool=lambda: SimpleNamespace(malloc=self._malloc, free_all_blocks=lambda: None),
            Module=self._module,
            Event=self._event,
            get_elapsed_time=lambda start, end: (end.at - start.at) * 1e3,
            driver=SimpleNamespace(CUDADriverError=CudaError),
            runtime=SimpleNamespace(
                CUDARuntimeError=CudaError,
                getDevice=lambda: getattr(self._thread, "device", 0),
                setDevice=self._set_device,
                memcpyDefault=4,
                memcpyAsync=self._copy,
                memsetAsync=lambda to, byte, n, _: self.queue(partial(ctypes.memset, to, byte, n)),
            ),
        )

    def empty(self, shape, dtype):
        values = np.zeros(shape, dtype)
        return self._owning(Array(values), values)

    def asarray(self, values):
        values = np.array(values)
        return self._owning(Array(values), values)

    def from_dlpack(self, array):
        return array

    def get_default_memory_pool(self):
        return SimpleNamespace(free_all_blocks=lambda: setattr(self, "idle", 0))

    def queue(self, work, seconds=0.0):
        stream = self.stream
        (stream.pending if stream.captured is None else stream.captured).append((work, seconds))

    def _set_device(self, number):
        self._thread.device = number
        self.contexts.add(number)

    def _copy(self, to, source, size, kind, stream):
        """The host's memory is read at once, as CUDA does with pageable memory."""
        if not any(start <= source < start + n for start, n in self._blocks.copy().items()):
            source = ctypes.string_at(source, size)
        self.queue(partial(ctypes.memmove, to, source, size))

    def _malloc(self, size):
        if self.used + self.idle + size > self.room:
            raise MemoryError
        content, self.used = np.full(size, 0xFF, np.uint8), self.used + size
        memory = self._owning(_Memory(content), content)
        weakref.finalize(memory, lambda: setattr(self, "used", self.used - size))
        return memory

    def _owning(self, owner, content):
        """As in a pool, work that is already queued may still use what has been freed."""
        self._blocks[content.ctypes.data] = content.nbytes

        def free():
            del self._blocks[content.ctypes.data]
            self.stream.pending.append((lambda: content, 0.0))

        weakref.finalize(owner, free)
        return owner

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
        event = SimpleNamespace(done=False)
        event.record = lambda _: self.queue(lambda: vars(event).update(at=self.now, done=True))
        return event
