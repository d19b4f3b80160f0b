"""Host arrays, laid out as a graph's tensors are."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forklab import dtypes
from forklab.backends.device import ALIGNMENT, Bytes
from forklab.errors import DeviceError, DTypeError, GraphError, ShapeError
from forklab.graph import Tensor, layout
from forklab.graph.data import array_shape, numpy_dtype


def is_torch(array: object) -> bool:
    return "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)


def aligned_bytes(size: int) -> Bytes:
    try:
        spare = np.empty(size + ALIGNMENT, np.uint8)
    except MemoryError as error:
        raise DeviceError(f"the host has no room for {size} more bytes") from error
    start = -spare.ctypes.data % ALIGNMENT
    return spare[start : start + size]


@dataclass(frozen=True)
class Layout:
    """The array that holds a tensor. Four-bit elements come as bytes, two to each."""

    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: dtypes.DType
    alignment: int
    bytes: int

    @staticmethod
    def of(tensor: Tensor) -> Layout:
        dtype, strides = tensor.dtype, tensor.strides
        if dtype == dtypes.u4:
            dtype, strides = dtypes.u8, (*(stride // 2 for stride in strides[:-1]), 1)
        size = tensor.dtype.bytes_for(tensor.span)
        return Layout(tensor.name, array_shape(tensor), strides, dtype, tensor.alignment, size)

    @property
    def overlaps(self) -> bool:
        """Whether elements share memory, as a broadcast tensor's do."""
        return math.prod(self.shape) > layout.span(self.shape, self.strides)

    def check(self, array: Any) -> None:
        """Raise unless the array, of NumPy or PyTorch, has this shape and dtype."""
        if not isinstance(array, np.ndarray | np.generic):
            if not is_torch(array):
                raise GraphError(
                    f"{self.name} must be a NumPy array or a torch tensor, not {type(array).__name__}"
                )
            if array.layout != sys.modules["torch"].strided:
                raise GraphError(f"{self.name} must be a dense tensor, not {array.layout}")
        if str(array.dtype).removeprefix("torch.") != self.dtype.long_name:
            raise DTypeError(f"{self.name} must be {self.dtype.long_name}, not {array.dtype}")
        if tuple(array.shape) != self.shape:
            raise ShapeError(f"{self.name} must have shape {self.shape}, not {tuple(array.shape)}")

    def view(self, storage: Bytes) -> NDArray[Any]:
        element = numpy_dtype(self.dtype)
        strides = tuple(stride * element.itemsize for stride in self.strides)
        return np.ndarray(self.shape, element, storage, strides=strides)

    def empty(self) -> NDArray[Any]:
        return self.view(aligned_bytes(self.bytes))

    def storage(self, array: NDArray[Any]) -> Bytes:
        """The bytes, gaps included, of an array that has this layout."""
        flat = np.lib.stride_tricks.as_strided(
            array.view(f"u{array.itemsize}"), (self.bytes // array.itemsize,), (array.itemsize,)
        )
        return flat.view(np.uint8)

    def conform(self, given: Any) -> NDArray[Any]:
        """A host array with this layout and the given values: the same memory, if that already fits."""
        self.check(given)
        array = _from_torch_tensor(given) if is_torch(given) else np.asarray(given)
        wanted = [stride * array.itemsize for stride in self.strides]
        if layout.same_layout(self.shape, array.strides, wanted) and array.ctypes.data % self.alignment == 0:
            return array
        copy = self.empty()
        copy[...] = array
        if self.overlaps and copy.tobytes() != array.tobytes():
            raise ShapeError(
                f"{self.name} has strides {self.strides}: elements that share memory must be equal"
            )
        return copy


def _from_torch_tensor(tensor: Any) -> NDArray[Any]:
    """A torch tensor's values. They pass as integers, because torch cannot hand bf16 or fp8 to NumPy."""
    integer = getattr(sys.modules["torch"], f"int{8 * tensor.element_size()}")
    array: NDArray[Any] = tensor.detach().resolve_neg().cpu().view(integer).numpy()
    return array.view(numpy_dtype(dtypes.dtype(tensor.dtype)))


def to_torch_tensor(array: NDArray[Any]) -> Any:
    """The same memory as a torch tensor."""
    import torch

    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
