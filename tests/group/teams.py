"""Groups for tests: of threads, for what members compute, and of processes, for how they fail."""

import json
import os
import secrets
import select
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from shoal import group

SECRET = secrets.token_hex()
PATIENCE = 60  # before a hang counts as one


class Team(list):
    """Members of one group, by rank."""

    def __init__(self):
        self.pool = ThreadPoolExecutor(16)

    def each(self, work, members=None):
        """`work(g)` on all at once. An error is returned like a result."""
        futures = [self.pool.submit(work, g) for g in (self if members is None else members)]
        return [future.exception(PATIENCE) or future.result() for future in futures]

    def knock(self, via=0, **options):
        return self.pool.submit(group.join, self[via].address, secret=SECRET, **options)

    def admit(self, *joining):
        size = len(self) + len(joining)
        assert self.each(lambda g: g.update(min_size=size)) == [None] * len(self)
        self += [future.result(PATIENCE) for future in joining]
        self.sort(key=lambda g: g.rank)


@contextmanager
def team(*transports, timeout=PATIENCE):
    members = Team()
    try:
        members.append(group.create(secret=SECRET, transport=transports[0], timeout=timeout))
        members.admit(*(members.knock(transport=transport) for transport in transports[1:]))
        yield members
    finally:
        for g in members:
            g.close()
        members.pool.shutdown()


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


class Process:
    """A member that takes its orders from `puppet.py`'s list, a line of JSON each."""

    def __init__(self, prefix=()):
        self.child = subprocess.Popen(
            [*prefix, sys.executable, Path(__file__).with_name("puppet.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env=os.environ | {"GROUP_SECRET": SECRET, "OPENBLAS_NUM_THREADS": "1"},
        )

    def order(self, command, **arguments):
        self.child.stdin.write(json.dumps([command, arguments]).encode() + b"\n")
        return self

    def answer(self):
        assert select.select([self.child.stdout], [], [], PATIENCE)[0], "the member hangs"
        return json.loads(self.child.stdout.readline())

    def end(self):
        self.child.kill()
        self.child.wait()
        self.child.stdin.close()
        self.child.stdout.close()


def ask(members, command, **arguments):
    return [member.answer() for member in [m.order(command, **arguments) for m in members]]


def form(members, host="127.0.0.1", **options):
    """Make the processes one group, with ranks in their order. Returns their ids."""
    address = members[0].order("create", host=host, **options).answer()
    for size, member in enumerate(members[1:], 2):
        member.order("join", address=address, **options)
        ask(members[: size - 1], "update", min_size=size)
        member.answer()
    return members[0].order("members").answer()
