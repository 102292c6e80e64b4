import weakref

import numpy as np

from shoal.base.memory import Recycler, address_of


def test_an_address_is_the_one_that_numpy_gives():
    whole = np.zeros((3, 5), np.float32)
    for array in (whole, whole[1:, 2], whole[:0], np.array(1), np.frombuffer(b"fixed", np.uint8)):
        assert address_of(array) == array.ctypes.data


def test_memory_is_recycled_only_when_its_last_view_is_gone():
    recycler, dtype = Recycler(), np.dtype("float32")
    first = recycler.empty((100, 1000), dtype)
    first[:] = 1
    address, view = address_of(first), memoryview(first[3:].T[5].view(np.int32))
    del first
    second = recycler.empty((100, 1000), dtype)
    second[:] = 2
    assert (np.asarray(view).view(dtype) == 1).all()
    del view
    assert address_of(recycler.empty((101, 1000), dtype)) == address


def test_recycled_memory_is_bounded_and_goes_with_its_owner():
    recycler = Recycler()
    arrays = [recycler.empty((4 << 20,), np.dtype("uint8")) for _ in range(40)]
    blocks = [weakref.ref(each.base.base.obj) for each in arrays]
    kept = arrays.pop()
    del arrays
    assert 1 < sum(block() is not None for block in blocks) <= 17
    del recycler
    assert [block() is not None for block in blocks].count(True) == 1 and kept.flags.writeable
