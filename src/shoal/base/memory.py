"""Memory for kernels."""

import contextlib
import ctypes
import mmap
from collections.abc import Iterator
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
        try:
            pages = mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError as error:
            raise MemoryError(f"cannot allocate {size:,} bytes") from error
        block, alignment = np.frombuffer(pages, np.uint8), _HUGE_PAGE
        if dense and hasattr(mmap, "MADV_HUGEPAGE"):
            with contextlib.suppress(OSError):
                pages.madvise(mmap.MADV_HUGEPAGE, -address_of(block) % alignment, size)
    start = -address_of(block) % alignment
    return block[start : start + size]


def reserve(size: int) -> NDArray[np.uint8]:
    """Bytes of which only the small pages that are touched take memory."""
    try:
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot allocate {size:,} bytes") from error
    if hasattr(mmap, "MADV_NOHUGEPAGE"):
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(pages, np.uint8)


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
