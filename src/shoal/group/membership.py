"""Who is in the group, and which operations count. No socket, clock or thread is touched here.

The group passes through numbered *views*, and numbers its operations from 1 within each. There is
no leader: every member runs the same rules, over ordered links to all the others.

An operation. A member *holds* an operation once it has its whole result, to which everyone has
contributed. Unless it has halted it then says so, and it returns on hearing that from everyone.
That much is `epoch.py`'s; this machine is idle while nobody is lost.

A loss. A member loses a peer only on its own evidence, and for good. The peer is *dead* if its link
closes, and *severed* if it is silent for `timeout`. Severing is announced on the link, and makes
the peer sever in return. The member that lost a peer

1. halts, which freezes the number of operations that it holds;
2. quits, unless those it has left are a *quorum*: more than half of the members that it does not
   know to be dead, or half of them with the most senior;
3. reports whom it has lost and what it holds, and again whenever it loses more;
4. once everyone it has left reports the same losses, installs the next view. Its *cut* is the least
   that any of them holds: operations up to the cut return, and the one after it raises.

Whoever installs a view sends it on before anything else, and whoever receives it installs it too.

Why there is one verdict. If any member, even one that is now dead, returned from an operation by
hearing from everyone, then everyone held it before halting, so every cut includes it. And a member
has the result of each operation within the cut, because the cut is no more than it reported.

Why survivors install the same view. Let p decide on the members M. Each of M has reported exactly
those losses, so from then on it listens only to M, and it had installed nothing. Any other decision
within M therefore rests on further losses, and its maker q has lost p, since p reports no more.
Either p is dead, or they are on two sides, of which only one carries on.

Why two sides never both carry on. Take p and q from disjoint sides P and Q. Every member of Q has
severed p, and the notice precedes any close of that link, so p counts none of Q as dead: its quorum
makes P outweigh Q. Likewise Q outweighs P, which is absurd. This holds even if one side is a view
ahead, since the other lies within that view. Two cases need care:

- A reset can overtake a notice that a cut link held up. But that link was silent for about
  `timeout`, so a close after such a silence, or before a first word, severs and proves no death.
- Newcomers could outvote members that never learnt of them. So until all the old members have sent
  the view that admits them, a side must also be a quorum of the old members alone.

Why it ends. Losses only grow. Reports can differ for good only where two members have severed each
other and a third hears both. The third then dismisses one, and quitting is always safe.

It is assumed that links fail in both directions, and that only a member's end closes a live link.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

from shoal.group.messages import (
    Application,
    Dial,
    Dismissal,
    Effect,
    Halt,
    HangUp,
    Install,
    Message,
    Mute,
    Quit,
    Report,
    Send,
    Sever,
    SeverAck,
    View,
)

BEATS_PER_TIMEOUT = 10


def is_quorum(members: Sequence[str], dead: set[str], severed: set[str]) -> bool:
    voters = [member for member in members if member not in dead]
    margin = sum(-1 if voter in severed else 1 for voter in voters)
    return not voters or margin > 0 or (margin == 0 and voters[0] not in severed)


class Membership:
    """One member's state. Call a method for each event, then carry out `effects()` in order."""

    def __init__(self, me: str, timeout: float, *, founder: bool = False) -> None:
        self.me, self.timeout = me, timeout
        self.view: View | None = None
        self.dead: set[str] = set()
        self.severed: set[str] = set()
        self._effects: list[Effect] = []
        self._quit = False
        self._silence: dict[str, float] = {}  # of every peer that ought to be beating
        self._greeted: set[str] = set()
        self._announced: dict[str, View] = {}
        self._reports: dict[str, Report] = {}
        self._applications: dict[str, tuple[Application, float]] = {}  # with its age
        self._last_admission = 0
        self._newest: View | None = None  # as seen from outside
        self._dialled: set[str] = set()
        self._applied: Application | None = None
        self._forget_repair()
        if founder:
            self._install(View(1, (me,)))

    def _forget_repair(self) -> None:
        self._lost: frozenset[str] = frozenset()
        self._held: int | None = None
        self._stuck = 0
        self._needed = False
        self._report: Report | None = None
        self._awaited: set[str] = set()
        self._stalled = 0.0
        self._suspect: str | None = None

    @property
    def applicants(self) -> list[str]:
        """Outsiders that are linked to every member, in the order in which they applied."""
        view = self.view
        return [
            peer
            for peer, (application, _) in self._applications.items()
            if view
            and self._last_admission <= application.view <= view.number
            and application.unreachable.isdisjoint(view.members)
        ]

    def effects(self) -> list[Effect]:
        """Take the steps that the events so far allow. Several events may share one report."""
        if not self._quit and self.view is None:
            self._seek_admission()
        if not self._quit and self._lost:
            self._repair()
        effects, self._effects = self._effects, []
        return effects

    # Events from the network and the clock

    def linked(self, peer: str) -> None:
        if peer in self.severed:
            self._announce_severing(peer)
        elif peer not in self.dead:
            self._silence[peer] = 0.0
            self._effects += [Send([peer], news) for news in (self.view, self._report) if news]

    def heard(self, peer: str) -> None:
        if peer in self._silence:
            self._silence[peer] = 0.0
            self._greeted.add(peer)

    def closed(self, peer: str, silence: float = 0.0) -> None:
        """`silence` is the quiet that came before the close, if known better than by `tick`."""
        silence = max(silence, self._silence.get(peer, 0.0))
        fresh = silence < self.timeout * (1 - 2 / BEATS_PER_TIMEOUT)
        self._lose(peer, self.dead if fresh and peer in self._greeted else self.severed)

    def receive(self, peer: str, message: Message) -> None:
        match message:
            case Sever(to_senior):
                self._lose(peer, self.severed)
                self._effects.append(Send([peer], SeverAck(to_senior)))
            case SeverAck():  # It has read the notice, so it cannot mistake a close for death.
                self._effects.append(HangUp(peer))
            case _ if peer not in self._silence or self._quit:
                pass
            case View():
                self._learn(peer, message)
            case Report():
                self._reports[peer] = message
                self._stalled = 0.0
                self._weigh(peer)
            case Application() if not (self.view and peer in self.view.members):
                self._applications[peer] = (message, 0.0)
            case Dismissal(unreachable):
                self._give_up(f"it cannot reach {_names(unreachable)}, but others can")
        self.heard(peer)

    def tick(self, elapsed: float) -> None:
        """`elapsed` leaves out any time in which this member was not listening."""
        for peer in list(self._silence):
            self._silence[peer] += elapsed
            if self._silence[peer] > self.timeout:
                self.sever(peer)
        for peer, (application, age) in self._applications.items():
            self._applications[peer] = (application, age + elapsed)
            if age > 2 * self.timeout and (alive := application.unreachable & {*self._silence}):
                self._effects.append(Send([peer], Dismissal(alive)))
        if self._reports or self._suspect:
            self._stalled += elapsed
        if self._reports and self._stalled > self.timeout / 4:
            self._stalled = 0.0
            self._arbitrate()
        elif self._suspect and not self._lost and self._stalled > self.timeout:
            self.sever(self._suspect)

    def sever(self, peer: str) -> None:
        if peer not in self.dead and peer not in self.severed:
            self._announce_severing(peer)
            self._lose(peer, self.severed)

    # Events from the operations

    def halted(self, held: int) -> None:
        self._held = held
        for peer in self._reports:
            self._weigh(peer)

    def stuck(self, view: int, operation: int, suspect: str | None = None) -> None:
        """The operation awaits a verdict. `suspect` is the peer whose data link failed, if any."""
        if self.view and self.view.number == view:
            self._stuck, self._suspect, self._needed = operation, suspect, True

    def admit(self, view: int, operation: int, newcomers: Sequence[str]) -> None:
        """Everyone holds this operation, which chose the newcomers. A report forfeits the right."""
        self.stuck(view, operation)
        if self.view and self.view.number == view and not self._report and not self._quit:
            members = (*self.view.members, *newcomers)
            self._install(View(view + 1, members, operation, len(newcomers)))

    # Losing peers

    def _announce_severing(self, peer: str) -> None:
        members = self.view.members if self.view else (peer, self.me)
        self._effects += [
            Mute(peer),
            Send([peer], Sever(peer in members[: members.index(self.me)])),
        ]

    def _lose(self, peer: str, how: set[str]) -> None:
        if peer in self.dead or peer in self.severed:
            return
        how.add(peer)
        self._effects.append(Mute(peer))
        self._greeted.discard(peer)
        for table in (self._silence, self._reports, self._applications):
            table.pop(peer, None)
        if self.view and peer in self.view.members:
            self._note_losses([peer])

    def _note_losses(self, peers: Sequence[str]) -> None:
        if peers and not self._lost:
            self._effects.append(Halt())
        self._lost = self._lost.union(peers)

    def _give_up(self, reason: str) -> None:
        self._quit = True
        self._effects.append(Quit(reason))

    # Repair

    def _weigh(self, peer: str) -> None:
        report = self._reports[peer]
        if self.view and report.view == self.view.number:
            # Reporting waits until some operation depends on it, so that losses between two
            # operations make one change.
            self._needed |= 0 < report.stuck <= (self._held or 0)
            if self._report and report.lost == self._report.lost:
                self._awaited.discard(peer)

    def _repair(self) -> None:
        assert self.view
        if self._held is None:
            return
        report = Report(self.view.number, self._lost, self._held, self._stuck)
        if report != self._report:
            if not self._has_quorum(self.view):
                silent = _names(self._lost & self.severed)
                self._give_up(f"it lost touch with {silent}, and is on the smaller side")
                return
            if not self._needed:
                return
            self._report, self._stalled = report, 0.0
            self._awaited = set(self.view.members) - self._lost - {self.me}
            self._effects.append(Send(sorted(self._awaited), report))
            for peer in self._reports:
                self._weigh(peer)
        if not self._awaited:
            left = tuple(member for member in self.view.members if member not in self._lost)
            cut = min((report if peer == self.me else self._reports[peer]).held for peer in left)
            self._install(View(self.view.number + 1, left, cut))

    def _has_quorum(self, view: View) -> bool:
        known = all(self._has_sent(elder, view) for elder in view.elders)
        electorates = [view.members] if known else [view.members, view.elders]
        return all(is_quorum(members, self.dead, self.severed) for members in electorates)

    def _has_sent(self, peer: str, view: View) -> bool:
        sent = self._announced.get(peer)
        return peer == self.me or (sent is not None and sent.number == view.number)

    def _arbitrate(self) -> None:
        """Of members that have severed each other, dismiss the worst linked, then the junior."""
        if self.view is None:
            return
        lost = {p: r.lost for p, r in self._reports.items() if r.view == self.view.number}
        quarrels = Counter(p for p in lost for other in lost[p] if p in lost.get(other, ()))
        if quarrels:
            loser = max(reversed(self.view.members), key=quarrels.__getitem__)
            self._effects.append(Send([loser], Dismissal(lost[loser] - self._lost)))

    # Views

    def _learn(self, peer: str, view: View) -> None:
        self._announced[peer] = view
        if self.view:
            if view.number == self.view.number + 1 and peer in self.view.members:
                self._install(view)
        # Where an admission and a repair compete for one number, the repair is what survives.
        elif not self._newest or (view.number, not view.newcomers) > (
            self._newest.number,
            not self._newest.newcomers,
        ):
            self._newest = view

    def _install(self, view: View) -> None:
        assert self.me in view.members, "a view is made of members that agreed to it"
        self.view = view
        self._forget_repair()
        if view.newcomers:
            self._last_admission = view.number
            self._applications = {
                p: a for p, a in self._applications.items() if p not in view.members
            }
        self._reports = {p: r for p, r in self._reports.items() if r.view >= view.number}
        self._announced = {p: v for p, v in self._announced.items() if v.number >= view.number}
        self._effects += [Send(list(self._silence), view), Install(view)]
        lost = self._lost_among(view.members)
        for peer in view.members:
            if peer != self.me and peer not in lost and peer not in self._silence:
                self._silence[peer] = 0.0
                self._effects.append(Dial(peer))
        self._note_losses(sorted(lost))

    def _lost_among(self, peers: Iterable[str]) -> frozenset[str]:
        return frozenset(peer for peer in peers if peer in self.dead or peer in self.severed)

    def _seek_admission(self) -> None:
        if (view := self._newest) is None:
            if not self._silence and (self.dead or self.severed):
                self._give_up("the member that it asked went away")
            return
        lost = self._lost_among(view.members)
        if self.me in view.members:
            # One elder's word is not enough: it may have died with the news.
            if all(elder in lost or self._has_sent(elder, view) for elder in view.elders):
                self._install(view)
            return
        strangers = [p for p in view.members if p not in lost and p not in self._silence]
        self._effects += [Dial(peer) for peer in strangers if peer not in self._dialled]
        self._dialled.update(strangers)
        if len(lost) == len(view.members):
            self._give_up("every member went away before it was admitted")
        elif not strangers and (application := Application(view.number, lost)) != self._applied:
            self._applied = application
            self._effects.append(Send(view.members, application))


def _names(peers: Iterable[str]) -> str:
    return ", ".join(sorted(peers))
