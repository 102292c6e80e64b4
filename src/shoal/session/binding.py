"""ONNX Runtime's `IOBinding` and `OrtValue`, as ways to hand tensors of numbers to a `Model`."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.errors import InputError, UnsupportedError
from shoal.model.signature import NodeArg, Signature, numpy_dtype
from shoal.runtime.model import Model


def has_only_numbers(signature: Signature) -> bool:
    """Whether Python can read and make an `OrtValue` for every input and output."""
    types = (numpy_dtype(arg) for arg in (*signature.inputs, *signature.outputs))
    return all(dtype is not None and dtype.kind != "O" for dtype in types)


@dataclass(frozen=True)
class BoundTensor:
    """A tensor in the caller's memory. `value` is the `OrtValue` that holds it, if one does."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_on_gpu: bool
    value: Any = None

    @classmethod
    def at(cls, address: int, shape: Sequence[int], element_type: Any, device: str) -> BoundTensor:
        """`element_type` is NumPy's, or ONNX's number for it."""
        if isinstance(element_type, int):
            import onnx

            element_type = onnx.helper.tensor_dtype_to_np_dtype(element_type)
        sizes = tuple(map(int, shape))
        if min(sizes, default=0) < 0 or (not address and all(sizes)):
            raise InputError(
                f"there is no tensor of shape {sizes} at the address {address}",
                hint="give the address and the shape of a contiguous array",
            )
        return cls(address, sizes, np.dtype(element_type), _is_gpu(device))

    @classmethod
    def of(cls, value: Any) -> BoundTensor:
        dtype = numpy_dtype(NodeArg("", value.data_type(), []))
        if dtype is None or dtype.kind == "O":
            raise InputError(
                f"an OrtValue holds a {value.data_type()}, but the model has tensors of numbers",
                hint="make it with `OrtValue.ortvalue_from_numpy`",
            )
        is_on_gpu = _is_gpu(value.device_name())
        return cls(value.data_ptr(), tuple(value.shape()), dtype, is_on_gpu, value)

    def read(self, model: Model) -> Any:
        """On the host a view, and on a GPU a copy there."""
        if self.is_on_gpu and all(self.shape):
            return model.read_device(self.address, self.shape, self.dtype)
        return self._view()

    def write(self, model: Model, name: str, array: Any) -> None:
        if (tuple(array.shape), array.dtype) != (self.shape, self.dtype):
            raise InputError(
                f"output {name!r} is {array.dtype} of shape {array.shape}, "
                f"but is bound to {self.dtype} of shape {self.shape}",
                hint="bind a buffer that fits it, or give no buffer",
            )
        if self.is_on_gpu:
            model.write_device(self.address, array)
        else:
            self._view()[...] = _on_host(array)

    def _view(self) -> NDArray[Any]:
        if not (size := math.prod(self.shape) * self.dtype.itemsize):
            return np.empty(self.shape, self.dtype)
        memory = (ctypes.c_char * size).from_address(self.address)
        return np.frombuffer(memoryview(memory), self.dtype).reshape(self.shape)


class IOBinding:
    """Inputs are read when the session runs, and outputs are written after it has.

    For a model with more than tensors of numbers, the binding is ONNX Runtime's own.
    """

    def __new__(cls, session: Any) -> Any:
        if has_only_numbers(session._engine.signature):
            return super().__new__(cls)
        return session._ort_session().io_binding()

    def __init__(self, session: Any) -> None:
        self._owner = session
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, BoundTensor | None] = {}
        # The last run's, for outputs that have no buffer.
        self._results: dict[str, Any] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        self._inputs[name] = BoundTensor.at(buffer_ptr, shape, element_type, device_type)

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self._inputs[name] = BoundTensor.of(ortvalue)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        if buffer_ptr is None:
            self._outputs[name] = None
        elif element_type is None or shape is None:
            raise InputError(
                f"the buffer for output {name!r} has no type or no shape",
                hint="give `element_type` and `shape` with `buffer_ptr`",
            )
        else:
            self._outputs[name] = BoundTensor.at(buffer_ptr, shape, element_type, device_type)

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        self._outputs[name] = BoundTensor.of(ortvalue)

    def clear_binding_inputs(self) -> None:
        self._inputs = {}

    def clear_binding_outputs(self) -> None:
        self._outputs, self._results = {}, {}

    def synchronize_inputs(self) -> None:
        """A run waits for its buffers by itself."""

    synchronize_outputs = synchronize_inputs

    def get_outputs(self) -> list[Any]:
        return [
            buffer.value if buffer and buffer.value else ort_value(self._output(name))
            for name, buffer in self._outputs.items()
        ]

    def get_outputs_as_ortvaluevector(self) -> Any:
        from onnxruntime.capi.onnxruntime_pybind11_state import OrtValueVector

        vector = OrtValueVector()
        for value in self.get_outputs():
            vector.push_back(value._get_c_value())
        return vector

    def copy_outputs_to_cpu(self) -> list[NDArray[Any]]:
        return [self._output(name).copy() for name in self._outputs]

    def _output(self, name: str) -> NDArray[Any]:
        if buffer := self._outputs[name]:
            return _on_host(buffer.read(self._owner._engine))
        if name not in self._results:
            raise InputError(f"output {name!r} has no value yet", "call `run_with_iobinding` first")
        return _on_host(self._results[name])


def run_bound(binding: IOBinding, model: Model, run: Callable[..., list[Any]]) -> None:
    """`run` takes the outputs' names, a feed and `keep_on_device`."""
    outputs = binding._outputs
    if not outputs:
        raise InputError("no output is bound", hint="call `bind_output` for each that you need")
    feed = {
        k: x.read(model) if isinstance(x, BoundTensor) else x for k, x in binding._inputs.items()
    }
    to_gpu = any(buffer and buffer.is_on_gpu for buffer in outputs.values())
    results = dict(zip(outputs, run(list(outputs), feed, keep_on_device=to_gpu), strict=True))
    for name, buffer in outputs.items():
        if buffer:
            buffer.write(model, name, results.pop(name))
    binding._results = results


def ort_value(array: NDArray[Any]) -> Any:
    """With `ortvalue_from_numpy`, what `.numpy()` gave would outlive its memory."""
    from onnxruntime import OrtValue

    if array.dtype != bool:
        return OrtValue.from_dlpack(np.require(array, requirements=["C", "W"]))
    # Version 1.30 does not know DLPack's booleans.
    value = OrtValue.ortvalue_from_shape_and_type(array.shape, np.bool_)
    value.update_inplace(array)
    return value


def _on_host(array: Any) -> NDArray[Any]:
    result: NDArray[Any] = array if isinstance(array, np.ndarray) else array.get()
    return result


def _is_gpu(device: str) -> bool:
    if device not in ("cpu", "cuda"):
        raise UnsupportedError(f"there is no device {device!r}", hint='bind "cpu" or "cuda" memory')
    return device == "cuda"
