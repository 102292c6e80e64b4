"""A stand-in for cuDNN's frontend that computes graphs with NumPy, on made-up engines."""

import ctypes
import json
import math
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
from backends.cuda.simulated_cupy import CudaError

from shoal.ir.folding import ELEMENTWISE

NOTES = ("TENSOR_CORE", "DOWN_CONVERT_INPUTS", "REDUCED_PRECISION_REDUCTION", "NONDETERMINISTIC")
NOTES += ("WINOGRAD", "FFT")


@dataclass
class Engine:
    """`fault` is "wrong", "overrun", "scribble", "rounded", "refuses", "crashes" or "eager"."""

    number: int
    seconds: float = 1e-4
    scratch: int = 0
    fault: str = ""
    notes: tuple = ()
    knobs: dict = field(default_factory=lambda: {2: 1})


class Refusal(Exception):
    pass


class Cudnn:
    """`ran` has the engines that have been run, and `built` counts those compiled."""

    __version__ = "simulated"
    cudnnGraphNotSupportedError = Refusal
    data_type = SimpleNamespace(FLOAT="float32", HALF="float16")
    heur_mode = SimpleNamespace(A="A", FALLBACK="FALLBACK")
    numerical_note = SimpleNamespace(**{name: name for name in NOTES})

    def __init__(self, cupy, stored):
        self.cupy, self.stored = cupy, stored
        self.engines, self.ran, self.built = [Engine(1)], [], 0

    def create_handle(self):
        return object()

    def set_stream(self, handle, stream):
        pass

    def destroy_handle(self, handle):
        pass

    def pygraph(self, **settings):
        return Graph(self)


class Tensor(SimpleNamespace):
    def __getattr__(self, name):
        def set_attribute(value):
            setattr(self, name.removeprefix("set_"), value)
            return self

        return set_attribute

    def view(self, addresses):
        size = np.dtype(self.data_type).itemsize
        span = 1 + sum((n - 1) * step for n, step in zip(self.dim, self.stride, strict=True))
        memory = (ctypes.c_char * (span * size)).from_address(addresses[self.uid])
        return np.ndarray(self.dim, self.data_type, memory, 0, [size * x for x in self.stride])


def conv_fprop(x, w, stride, dilation, padding=None, pre_padding=None, post_padding=None):
    pads = zip(pre_padding or padding, post_padding or padding, strict=True)
    x = np.pad(x, [(0, 0), (0, 0), *pads])
    reach = [(taps - 1) * step + 1 for taps, step in zip(w.shape[2:], dilation, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(x, reach, (2, 3))
    windows = windows[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]
    groups = x.shape[1] // w.shape[1]
    pairs = zip(np.split(windows, groups, 1), np.split(w, groups), strict=True)
    return np.concatenate([np.einsum("nchwrs,kcrs->nkhw", *pair) for pair in pairs], 1)


def sdpa(q, k, v, bias=0.0, *, attn_scale):
    scores = q @ k.swapaxes(-1, -2) * attn_scale + bias
    p = np.exp(scores - scores.max(-1, keepdims=True))
    # A query with no key gets zeros, which no check of finiteness would notice.
    return p / p.sum(-1, keepdims=True) @ v * (scores.max(-1, keepdims=True) > -1e30)


METHODS = ELEMENTWISE | {
    "conv_fprop": conv_fprop,
    "matmul": np.matmul,
    "relu": lambda x: np.maximum(x, 0),
    "gelu_approx_tanh": ELEMENTWISE["gelu_tanh"],
}


class Graph:
    def __init__(self, cudnn):
        self._cudnn, self._engines, self._barred = cudnn, list(cudnn.engines), set()

    def __getattr__(self, method):
        if method in (
            "validate",
            "build_operation_graph",
            "create_execution_plans",
            "check_support",
        ):
            return lambda *arguments: None
        return lambda *inputs, **options: self._node(METHODS[method], inputs, options)

    def tensor(self, **description):
        tensor = Tensor(**description)
        tensor.value = lambda addresses: tensor.view(addresses).astype(np.float64)
        self._first = vars(self).get("_first", tensor)
        return tensor

    def sdpa(self, generate_stats, attn_scale, **inputs):
        return self._node(sdpa, inputs.values(), {"attn_scale": attn_scale}), None

    def _node(self, function, inputs, options):
        self._out = Tensor(value=lambda at: function(*(x.value(at) for x in inputs), **options))
        return self._out

    def deselect_numeric_notes(self, notes):
        self._barred |= set(notes)

    def get_execution_plan_count(self):
        return len(self._engines)

    def get_engine_and_knobs_at_index(self, i):
        return self._engines[i].number, self._engines[i].knobs

    def build_plan_at_index(self, i):
        if self._engines[i].fault == "refuses" or self._barred & set(self._engines[i].notes):
            raise Refusal("the plan has been deselected")
        self._selected = i
        self._cudnn.built += 1

    def get_workspace_size_plan_at_index(self, i):
        return self._engines[i].scratch

    def serialize(self, as_bytes):
        self._cudnn.stored.append((self, self._selected))
        return json.dumps(len(self._cudnn.stored) - 1).encode()

    def deserialize(self, handle, content, run_warmup):
        graph, i = self._cudnn.stored[json.loads(content)]
        self.get_workspace_size = lambda: graph.get_workspace_size_plan_at_index(i)
        self.execute = lambda at, scratch, handle: graph.execute_plan_at_index(
            at, scratch, i, handle
        )

    def execute_plan_at_index(self, addresses, scratch, i, handle):
        engine, stream = self._engines[i], self._cudnn.cupy.stream
        if engine.fault == "eager" and stream.captured is not None:
            stream.is_spoilt = True
            raise RuntimeError("CUDNN_STATUS_EXECUTION_FAILED")

        def work():
            if engine.fault == "crashes":
                raise CudaError(700)
            self._cudnn.ran.append(engine.number)
            value, out = self._out.value(addresses), self._out.view(addresses)
            assert value.shape == out.shape
            with np.errstate(over="ignore"):
                value = value.astype(np.float16) if engine.fault == "rounded" else value
                out[...] = value * (1.01 if engine.fault == "wrong" else 1)
            ctypes.memset(scratch, 0, engine.scratch)
            if engine.fault == "overrun":
                ctypes.memset(addresses[self._out.uid] + math.prod(out.shape) * out.itemsize, 0, 1)
            if engine.fault == "scribble":
                self._first.view(addresses)[...] = 0

        self._cudnn.cupy.queue(work, engine.seconds)
