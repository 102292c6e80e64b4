"""Memory for kernels."""

import contextlib
import ctypes
import math
import mmap
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.errors import OutOfMemoryError, lacks_memory

_LINE = 64
_HUGE_PAGE = 2 << 20
# NumPy's binary interface fixes the address of the data as an array's first field.
ARRAY_DATA = object.__basicsize__
_word_at = ctypes.c_size_t.from_address


def allocate(size: int, *, dense: bool = True) -> NDArray[np.uint8]:
    """Bytes that start on a cache line.

    Large blocks are mapped directly, so that they return to the system when freed, and if `dense`
    ask for huge pages, which spare a pass over the weights most of its TLB misses.
    """
    if size < _HUGE_PAGE:
        block, alignment = np.empty(size + _LINE, np.uint8), _LINE
    else:
        pages = _mapped(size, spare=_HUGE_PAGE)
        block, alignment = np.frombuffer(pages, np.uint8), _HUGE_PAGE
        if dense and hasattr(mmap, "MADV_HUGEPAGE"):
            with contextlib.suppress(OSError):
                pages.madvise(mmap.MADV_HUGEPAGE, -address_of(block) % alignment, size)
    start = -address_of(block) % alignment
    return block[start : start + size]


def reserve(size: int) -> NDArray[np.uint8]:
    """Bytes of which only the small pages that are touched take memory."""
    pages = _mapped(size)
    if hasattr(mmap, "MADV_NOHUGEPAGE"):
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(pages, np.uint8)


def _mapped(size: int, spare: int = 0) -> mmap.mmap:
    try:
        return mmap.mmap(-1, size + spare, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot allocate {size:,} bytes") from error


class Recycler:
    """Makes arrays in the memory of earlier ones that nothing refers to any more.

    The C library gives large blocks back to the system, whose fresh pages can take longer to touch
    than to fill.
    """

    LEAST_BYTES = 64 << 10
    _MOST_IDLE_BYTES = 64 << 20

    def __init__(self) -> None:
        self._idle: dict[int, list[NDArray[np.uint8]]] = {}

    def empty(self, shape: Sequence[int], dtype: np.dtype[Any]) -> NDArray[Any]:
        count = math.prod(shape)
        if not self.LEAST_BYTES <= (size := count * dtype.itemsize) <= self._MOST_IDLE_BYTES // 2:
            return np.empty(shape, dtype)
        # Rounded up by an eighth at most, so that a cache which grows finds its last block again.
        size += -size % (1 << size.bit_length() - 4)
        try:
            block = self._idle[size].pop()
        except (KeyError, IndexError):
            block = np.empty(size, np.uint8)
        # Every view of the result refers to this array, and so keeps the block in use.
        flat = np.frombuffer(block.data, dtype, count)
        weakref.finalize(flat, self._take_back, weakref.ref(self), block).atexit = False
        return flat.reshape(shape)

    @staticmethod
    def _take_back(recycler: "weakref.ref[Recycler]", block: NDArray[np.uint8]) -> None:
        if own := recycler():
            idle = sum(size * len(blocks) for size, blocks in own._idle.copy().items())
            if idle + len(block) > own._MOST_IDLE_BYTES:
                own._idle = {}
            own._idle.setdefault(len(block), []).append(block)


@contextlib.contextmanager
def tuning_memory_errors() -> Iterator[None]:
    """Gives one clear error for all the ways in which tuning can run out of memory."""
    try:
        yield
    except Exception as error:
        if not lacks_memory(error):
            raise
        raise OutOfMemoryError(
            "there is not enough memory to finish tuning",
            hint="what was finished is kept, and the model runs untuned too; "
            "tune with smaller samples or fewer threads, or allow more memory",
        ) from error


def release_freed() -> None:
    """Give the system back what the C library has kept of large things that were just freed."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def address_of(array: NDArray[Any]) -> int:
    """As `array.ctypes.data`, which takes a microsecond, for each input and output of each call."""
    assert isinstance(array, np.ndarray)
    return _word_at(id(array) + ARRAY_DATA).value
