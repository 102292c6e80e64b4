"""A member in a process of its own. It reads `[command, arguments]` and answers, in JSON lines."""

import ctypes
import json
import os
import resource
import signal
import sys
import threading

import numpy as np

from shoal import ShoalError, group


class Puppet:
    def create(self, **options):
        self.g = group.create(secret=os.environ["GROUP_SECRET"], **options)
        return self.g.address

    def join(self, **options):
        self.g = group.join(secret=os.environ["GROUP_SECRET"], **options)

    def update(self, min_size):
        self.g.update(min_size)

    def members(self):
        return self.g.members

    def links(self):
        return sorted(type(link).__name__ for link in self.g._member.epoch.links.values())

    def sums(self, steps, length=4, fuse=None, until_size=1 << 30):
        """The steps that lost members. With a `fuse`, this one is killed so many seconds in."""
        if fuse is not None:
            threading.Timer(fuse, os.kill, (os.getpid(), signal.SIGKILL)).start()
        history, step = [], 0
        while step < steps or fuse is not None or self.g.size > until_size:
            x = np.full(length, int(self.g.id, 16) + step)
            try:
                total = self.g.all_reduce(x)
                assert (total == sum(int(member, 16) + step for member in self.g.members)).all()
                step += 1
            except group.MembershipChanged as change:
                assert (x == int(self.g.id, 16) + step).all()
                history.append([step, change.lost])
        return history

    def sum_then_die(self):
        self.sums(1)
        os.kill(os.getpid(), signal.SIGKILL)

    def hog(self, seconds, victim=None):
        libc = ctypes.PyDLL(None)  # keeps the GIL, as a long C call may
        if victim:
            libc.kill(victim, int(signal.SIGKILL))
        libc.sleep(seconds)

    def fork(self):
        """The child tries the group, and then lives on until the test closes its input."""
        reading, writing = os.pipe()
        if not os.fork():
            os.write(writing, type(self.try_barrier()).__name__.encode())
            os.read(0, 1)
            os._exit(0)
        return os.read(reading, 100).decode()

    def try_barrier(self):
        try:
            return self.g.barrier()
        except ShoalError as error:
            return error

    def huge(self):
        """Sums over 2 GiB from a strided input that takes no memory. Returns the MiB beyond."""
        x = np.broadcast_to(np.int64(self.g.rank + 1), ((1 << 28) + 1001,))
        # Fresh memory is slow to come by, so only one member keeps all of the result.
        out = np.ones(1 if self.g.rank else x.shape, x.dtype)
        out = np.lib.stride_tricks.as_strided(out, x.shape, [0]) if self.g.rank else out
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        self.g.all_reduce(x, out=out)
        assert out.min() == out.max() == 3
        return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024

    def loaded(self):
        return [name for name in sys.modules if name.startswith("onnx")]


if __name__ == "__main__":
    puppet = Puppet()
    for line in sys.stdin:
        command, arguments = json.loads(line)
        try:
            answer = getattr(puppet, command)(**arguments)
        except ShoalError as error:
            answer = {type(error).__name__: error.message}
        print(json.dumps(answer), flush=True)
