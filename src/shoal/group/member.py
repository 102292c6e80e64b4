"""Gives each operation its one verdict. `membership.py` has the argument."""

import contextvars
import os
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any, NoReturn, TypeVar

import numpy as np

from shoal.errors import InputError, ShoalError
from shoal.group import algorithms, arrays
from shoal.group.agent import Agent
from shoal.group.algorithms import Disagreement, meet
from shoal.group.epoch import Epoch
from shoal.group.errors import DifferentCalls, Interrupted, MembershipChanged
from shoal.group.transport.frames import Kind, Label

T = TypeVar("T")

_HELD: Label = (Kind.TopologySetup, "held")
_members: weakref.WeakSet["Member"] = weakref.WeakSet()


def _disown() -> None:
    for member in _members:
        member.disown()


os.register_at_fork(after_in_child=_disown)


class _Newcomers(list[str]):
    """The result of an update."""


class Member:
    def __init__(self, agent: Agent) -> None:
        """Returns once admitted."""
        self.agent = agent
        self._leave = weakref.finalize(self, agent.close)
        self._busy = threading.Lock()
        self._question = (0, 0)
        # An overflow must not raise on just the member that happened to fold it.
        self._quiet = contextvars.Context()
        self._quiet.run(np.seterr, all="ignore")
        try:
            self._wait(lambda: agent.first)
            assert agent.first
            self.epoch, agent.first = agent.first, None
            self._connect_neighbours()
        except BaseException:
            self._leave()
            raise
        _members.add(self)

    def run(self, label: Label, work: Callable[..., T], *arguments: Any) -> T:
        """Do one operation: `work(epoch, label, *arguments)`, which must begin with `meet`."""
        if not self._busy.acquire(False):
            raise InputError(
                "another call on this group is under way", "use one thread, or a group for each"
            )
        try:
            epoch, agent = self.epoch, self.agent
            wiring = epoch.wiring
            wiring.operation += 1
            result: Any = None
            try:
                if epoch.halted:
                    raise Interrupted
                if not epoch.connected:
                    epoch.connect(agent.neighbours(epoch))
                try:
                    result = self._quiet.run(work, epoch, label, *arguments)
                except Disagreement:
                    result = Disagreement(algorithms.calls_made(epoch, label))
                epoch.held = wiring.operation
                if epoch.halted and not epoch.draining:
                    raise Interrupted
                # If either of a pair is lost, the other has nobody to differ from. But an
                # admission ends a view with both alive, and a member that was frozen may be out.
                if epoch.size > 2 or type(result) is _Newcomers:
                    meet(epoch, _HELD)
                elif monotonic() > agent.lease:
                    self._wait(lambda: monotonic() < agent.lease)
                if wiring.backlog:
                    wiring.flush()
            except Interrupted as interruption:
                agent.stuck(epoch, interruption.peer)
                if self._await_successor().view.cut < wiring.operation:
                    self._move_on()
        except MembershipChanged:
            raise
        except BaseException:
            # Half an operation cannot be resumed, and the others must not wait for the rest.
            self._leave()
            raise
        finally:
            self._busy.release()
            if self.agent.ending:
                self._release()
        if type(result) is Disagreement:
            raise _disagreement(epoch, result.args[0])
        return result  # type: ignore[no-any-return]

    def refuse(self, kind: Kind, error: InputError) -> NoReturn:
        """Take part with a bad call, so that the others get an error and not a wait."""
        text = error.message.encode(errors="replace")[:400].decode(errors="ignore")
        with suppress(InputError):
            self.run((kind, f"a call that failed because {text}"), meet)
        raise error

    def update(self, min_size: int) -> None:
        label = (Kind.UpdateTopology, f"update(min_size={min_size})")
        if newcomers := self.run(label, self._choose, min_size):
            try:
                self.agent.admit(self.epoch, newcomers)
                self._await_successor()
            except BaseException:
                self.close()
                raise
            self._move_on()
            self._connect_neighbours()

    def _choose(self, epoch: Epoch, label: Label, min_size: int) -> _Newcomers:
        meet(epoch, label)
        agent, ids = self.agent, []
        if epoch.rank == 0:
            epoch.wiring.flush()
            with agent.changed:
                self._wait(lambda: epoch.halted or epoch.size + len(agent.applicants) >= min_size)
                if epoch.halted:
                    raise Interrupted
                ids = agent.applicants
                epoch.reconsider()
        chosen = algorithms.broadcast(epoch, label, arrays.to_json(ids), 0)
        return _Newcomers(arrays.from_json(chosen))

    def changes_pending(self) -> bool:
        epoch, agent = self.epoch, self.agent
        operation, count = max(self._question, (epoch.wiring.operation, 0))
        self._question = (operation, count + 1)
        epoch.answer = None
        if epoch.rank == 0:
            epoch.answer = epoch.rule(self._question, bool(agent.applicants))
        else:
            agent.ask(epoch, self._question)
        self._wait(lambda: epoch.halted or epoch.answer is not None)
        return epoch.halted or bool(epoch.answer)

    def close(self) -> None:
        self._leave()
        if not self._busy.locked():  # Otherwise that call ends now, and does this.
            self._release()

    def _release(self) -> None:
        epoch: Epoch | None = self.epoch
        while epoch:
            epoch.close()
            epoch = epoch.successor

    def disown(self) -> None:
        """In a forked child, which has neither the threads nor the right to speak."""
        self._leave.detach()
        self._busy, self.epoch.halted = threading.Lock(), True
        self.agent.disown()
        self.epoch.changed = self.agent.changed

    def _wait(self, condition: Callable[[], object]) -> None:
        agent = self.agent
        with agent.changed:
            agent.changed.wait_for(lambda: agent.ending or condition())
        if ending := agent.ending:
            raise type(ending)(ending.message, ending.hint) from ending.__cause__

    def _connect_neighbours(self) -> None:
        """A member that went off to compute, holding the GIL, would leave handshakes hanging."""
        with suppress(Interrupted):
            self.epoch.connect(self.agent.neighbours(self.epoch))

    def _await_successor(self) -> Epoch:
        self._wait(lambda: self.epoch.successor)
        assert self.epoch.successor
        return self.epoch.successor

    def _move_on(self) -> None:
        old, self.epoch, self._question = self.epoch, self._await_successor(), (0, 0)
        old.close()
        if lost := [member for member in old.view.members if member not in self.epoch.view.members]:
            causes = ", ".join(
                f"{member} (rank {old.view.members.index(member)}, "
                f"{'fell silent' if member in old.silent else 'left or died'})"
                for member in lost
            )
            hint = "repeat the call, with `root` and `parts` chosen for the new ranks"
            raise MembershipChanged(f"the group lost {causes}", hint, lost) from None


def _disagreement(epoch: Epoch, calls: list[str]) -> ShoalError:
    callers: dict[str, list[str]] = {}
    for rank, (member, call) in enumerate(zip(epoch.view.members, calls, strict=True)):
        callers.setdefault(call, []).append(f"{member} (rank {rank})")
    sides = "; ".join(f"{', '.join(members)} made {call}" for call, members in callers.items())
    return DifferentCalls(
        f"the members disagree: {sides}", "make the same calls, in the same order, on every member"
    )
