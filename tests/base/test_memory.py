import numpy as np

from shoal.base.memory import address_of


def test_an_address_is_the_one_that_numpy_gives():
    whole = np.zeros((3, 5), np.float32)
    for array in (whole, whole[1:, 2], whole[:0], np.array(1), np.frombuffer(b"fixed", np.uint8)):
        assert address_of(array) == array.ctypes.data
