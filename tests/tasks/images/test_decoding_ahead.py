"""Decoding runs ahead of the model, but not far, and within the threads that were given."""

import threading

import pyarrow as pa
import pytest
from tasks.images.pictures import encoded, picture

from shoal.errors import DataError
from shoal.model.signature import NodeArg
from shoal.tables.media import IMAGES
from shoal.tasks.images import feeder as module
from shoal.tasks.images.image_input import ImageInput
from shoal.tasks.images.recipe import ImageRecipe
from shoal.tasks.images.throttle import CpuThrottle
from shoal.tasks.media.cells import MediaColumn

CELL = encoded(picture())


@pytest.fixture
def ahead():
    target = ImageInput(NodeArg("x", "tensor(float)", ["n", 3, 224, 224]), "nchw")
    column = MediaColumn(IMAGES, pa.field("image", pa.binary()))
    feeder = module.ImageFeeder(target, ImageRecipe(resize=(224, 224)), column, 2, None)
    return lambda batches: feeder.prepare_ahead(batches, 1, trim=False)


def test_the_next_rows_are_decoded_unasked_and_no_more_are_read(ahead, monkeypatch):
    decode, decoded, read = module.decode, threading.Semaphore(0), []

    def counting(*arguments):
        decoded.release()
        return decode(*arguments)

    def batches():
        while True:
            read.append(10)
            yield [pa.array([CELL] * 10)]

    monkeypatch.setattr(module, "decode", counting)
    runs = ahead(batches())
    _, prepared = next(runs)
    assert len(prepared.kind) == 16
    assert all(decoded.acquire(timeout=60) for _ in range(32))
    assert sum(read) == 40
    runs.close()


def test_rows_before_an_unreadable_record_come_first(ahead):
    def batches():
        yield [pa.array([CELL] * 19)]
        raise DataError("torn")

    runs = ahead(batches())
    assert [len(next(runs)[0][0]) for _ in range(2)] == [16, 3]
    with pytest.raises(DataError, match="torn"):
        next(runs)


class Machine:
    """Time passes only in `sleep`, during which `busy` CPUs work."""

    now = used = busy = 0.0

    def sleep(self, seconds):
        self.now += seconds
        self.used += seconds * self.busy

    def throttle(self, threads):
        return CpuThrottle(threads, lambda: self.now, lambda: self.used, self.sleep)


def test_time_beyond_the_allowance_is_waited_out_and_little_can_be_saved():
    machine = Machine()
    throttle = machine.throttle(2)
    machine.sleep(100)
    throttle.wait()
    assert machine.now == 100
    machine.used += 2
    throttle.wait()
    assert machine.now == pytest.approx(100.9, abs=0.01)


def test_a_process_that_is_busy_with_other_things_is_waited_for_only_once():
    machine = Machine()
    throttle, machine.busy, machine.used = machine.throttle(1), 4, 1
    for _ in range(100):
        throttle.wait()
    assert machine.now < 4
