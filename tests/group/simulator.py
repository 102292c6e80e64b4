"""A seeded world for the membership machine: `python tests/group/simulator.py FAULTS [SEED]`.

Each step does one thing at random: delivers a frame, lets a member act on what it has read or take
a step of its program, advances the clock, or injects a fault. Links are ordered, like TCP's. A cut
holds frames up in both directions. A death loses any suffix of what was not yet delivered.

The program is an endless series of operations, modelled on `member.py`: hear from everyone, hold,
hear that everyone holds. Every third is an update.
"""

import random
import sys
from collections import Counter, defaultdict, deque

from shoal.group import messages as m
from shoal.group.membership import BEATS_PER_TIMEOUT, Membership

TIMEOUT = float(BEATS_PER_TIMEOUT)  # so that a tick is a beat
LINKED, BEAT, CLOSED = "linked", "beat", "closed"
FAULTS = ("kill", "freeze", "partition", "cut", "delay", "join")


class Node:
    def __init__(self, name, machine):
        self.name, self.machine = name, machine
        self.running, self.frozen_until, self.quit = True, 0, None
        self.peers, self.muted, self.arrived = set(), set(), {}
        self.views = []  # installed; the program is in `views[self.at]`
        self.at, self.operation, self.phase = 0, 0, "idle"
        self.held, self.halted = defaultdict(int), set()
        self.verdicts = {}


class World:
    def __init__(self, seed, size, machine=Membership):
        self.random, self.now, self.machine = random.Random(seed), 0, machine
        self.nodes, self.queues, self.cuts = {}, defaultdict(deque), {}
        self.busy = []  # links that may have something to deliver
        self.unsettled = {}  # nodes with events that they have not acted on
        self.entered, self.holding = defaultdict(set), defaultdict(set)
        self.chosen, self.returned, self.progress = {}, set(), {}
        self.faults, self.sent = Counter(), Counter()
        first = m.View(1, tuple(f"m{i}" for i in range(size)))
        for name in first.members:
            node = self.nodes[name] = Node(name, machine(name, TIMEOUT))
            node.peers = set(first.members) - {name}
            for peer in sorted(node.peers):
                node.machine.linked(peer)
                node.machine.receive(peer, first)
            if size == 1:
                node.machine = machine(name, TIMEOUT, founder=True)
            for effect in node.machine.effects():
                if isinstance(effect, m.Install):
                    node.views.append(effect.view)

    # The network

    def put(self, source, target, item):
        queue = self.queues[source, target]
        if not queue:
            self.busy.append((source, target))
        queue.append(item)

    def is_cut(self, a, b):
        return self.cuts.get((a, b), 0) > self.now

    def cut(self, a, b, ticks):
        self.cuts[a, b] = self.cuts[b, a] = max(self.cuts.get((a, b), 0), self.now + ticks)

    def awake(self, node):
        return node.running and node.frozen_until <= self.now

    def deliver(self):
        index = self.random.randrange(len(self.busy))
        source, target = self.busy[index]
        queue, node = self.queues[source, target], self.nodes[target]
        if queue and self.awake(node) and not self.is_cut(source, target):
            item = queue.popleft()
            self.unsettled[target] = node
            if item is CLOSED:
                node.peers.discard(source)
                node.machine.closed(source, self.now - node.arrived.get(source, self.now))
            elif item is LINKED:
                node.peers.add(source)
                if source not in node.muted:
                    self.put(target, source, BEAT)
                node.machine.linked(source)
                self.settle(node)
            elif item is BEAT:
                node.machine.heard(source)
            else:
                node.machine.receive(source, item)
            if queue:
                return
        self.busy[index] = self.busy[-1]  # `tick` puts it back if it is only held up.
        self.busy.pop()

    def tick(self):
        self.now += 1
        self.busy = [link for link, queue in self.queues.items() if queue]
        awake = [node for node in self.nodes.values() if self.awake(node)]
        for node in awake:
            for peer in node.peers - node.muted:
                if not (self.cuts and self.is_cut(node.name, peer)):
                    other = self.nodes[peer]
                    other.arrived[node.name] = self.now
                    if self.awake(other) and not self.queues.get((node.name, peer)):
                        other.machine.heard(node.name)
        for node in awake:
            node.machine.tick(1.0)
            self.unsettled[node.name] = node

    def stop(self, node):
        node.running = False
        for peer in self.nodes:
            queue = self.queues.get((node.name, peer), ())
            if peer in node.peers or queue or self.queues.get((peer, node.name)):
                # Frames that a frozen peer's kernel already has are not lost, nor are notices,
                # which take less time to cross an uncut link than a close takes to be noticed.
                keep = 0 if self.is_cut(node.name, peer) else self.random.randint(0, len(queue))
                while len(queue) > keep and (
                    self.is_cut(node.name, peer) or not isinstance(queue[-1], m.Sever)
                ):
                    queue.pop()
                self.put(node.name, peer, CLOSED)

    def dial(self, node, peer):
        if peer in node.peers or LINKED in self.queues[peer, node.name]:
            return
        if self.nodes[peer].running and not self.is_cut(node.name, peer):
            self.put(node.name, peer, LINKED)
            self.put(peer, node.name, LINKED)
        else:
            self.put(peer, node.name, CLOSED)

    def settle(self, node):
        while node.running and (effects := node.machine.effects()):
            for effect in effects:
                match effect:
                    case m.Send(peers, message):
                        self.sent[type(message).__name__] += 1
                        for peer in sorted(node.peers.intersection(peers)):
                            self.put(node.name, peer, message)
                    case m.Dial(peer):
                        self.dial(node, peer)
                    case m.Mute(peer):
                        node.muted.add(peer)
                    case m.HangUp(peer) if peer in node.peers:
                        node.peers.remove(peer)
                        self.put(node.name, peer, CLOSED)
                    case m.Halt():
                        number = node.views[-1].number
                        node.halted.add(number)
                        node.machine.halted(node.held[number])
                    case m.Install(view):
                        node.halted.update(old.number for old in node.views[-1:])
                        node.views.append(view)
                    case m.Quit(reason):
                        node.quit = reason
                        self.stop(node)
                        return

    # The program

    def work(self, node):
        if not node.views or not self.awake(node):
            return
        view = node.views[node.at]
        if node.phase == "idle":
            node.operation, node.phase = node.operation + 1, "enter"
        key, updating = (view, node.operation), node.operation % 3 == 0
        if node.phase in ("stuck", "admitting"):
            if node.at + 1 < len(node.views):
                self.conclude(node, view, node.views[node.at + 1])
        elif view.number in node.halted and not (node.phase == "held" and self.coin()):
            node.phase = "stuck"
            node.machine.stuck(view.number, node.operation)
        elif node.phase == "enter":
            node.phase = "entered"
            self.entered[key].add(node.name)
            if updating and node.name == view.members[0]:
                self.chosen[key] = node.machine.applicants
        elif node.phase == "entered" and self.hears_all(node, self.entered[key], view):
            node.phase, node.held[view.number] = "held", node.operation
            self.holding[key].add(node.name)
        elif node.phase == "held" and self.hears_all(node, self.holding[key], view):
            self.record(node, key, "returned")
            node.phase = "idle"
            if self.chosen.get(key):
                node.phase = "admitting"
                node.machine.admit(view.number, node.operation, self.chosen[key])
        self.unsettled[node.name] = node

    def hears_all(self, node, speakers, view):
        return len(speakers) == len(view.members) and not (
            self.cuts and any(self.is_cut(node.name, peer) for peer in view.members)
        )

    def conclude(self, node, view, successor):
        key = (view, node.operation)
        if node.operation <= successor.cut:
            assert node.held[view.number] >= node.operation, "returned without the result"
            self.record(node, key, "returned")
            if not self.chosen.get(key):
                node.phase = "idle"
                return
        else:
            assert not successor.newcomers, "admitted by an update that failed"
            self.record(node, key, successor)
        node.at, node.operation, node.phase = node.at + 1, 0, "idle"

    def record(self, node, key, verdict):
        node.verdicts[key] = verdict
        if verdict == "returned" and key not in self.returned:
            self.returned.add(key)
            view = key[0]
            assert self.progress.setdefault(view.number, view) == view, "two sides carried on"

    # Faults

    def coin(self):
        return self.random.random() < 0.5

    def fault(self, kind):
        pick = self.random
        running = [node for node in self.nodes.values() if node.running]
        members = [node for node in running if node.views]
        # Around the timeout is where members come to different conclusions.
        ticks = pick.choice([pick.randint(1, 7), pick.randint(8, 14), pick.randint(15, 40)])
        if not members:
            return
        self.faults[kind] += 1
        victim = members[0] if pick.random() < 0.3 else pick.choice(running)
        if kind == "kill":
            self.stop(victim)
        elif kind == "freeze":
            victim.frozen_until = max(victim.frozen_until, self.now + ticks)
        elif kind == "partition":
            side = pick.sample(running, pick.randint(1, max(1, len(running) // 2)))
            for other in set(self.nodes) - {node.name for node in side}:
                for node in side:
                    self.cut(node.name, other, ticks)
        elif kind in ("cut", "delay"):
            self.cut(victim.name, pick.choice(running).name, ticks if kind == "cut" else 2)
        else:
            for _ in range(pick.choice([1, 1, 2, 4])):
                name = f"n{len(self.nodes)}"
                node = self.nodes[name] = Node(name, self.machine(name, TIMEOUT))
                self.dial(node, pick.choice(members).name)

    # Running

    def step(self, haste):
        """The clock moves only once the links are quiet, since delays are faults of their own."""
        dice = self.random.random()
        if self.busy and dice > haste:
            self.deliver()
        elif self.unsettled and (self.coin() or not self.busy):
            names = list(self.unsettled)
            self.settle(self.unsettled.pop(self.random.choice(names)))
        elif self.busy or self.random.random() > 1 / (3 * len(self.nodes)):
            self.work(self.nodes[self.random.choice(list(self.nodes))])
        else:
            self.tick()

    def run(self, faults, kinds=FAULTS):
        size = len(self.nodes)
        haste = self.random.choice([0.1, 0.5, 0.9]) if size < 20 else 1 / size
        for _ in range(faults):
            # From the very next step, through the middle of a repair, to long after one.
            if self.random.random() < 0.25:
                until = self.now + self.random.randint(1, 14)
                while self.now < until:
                    self.step(haste)
            for _ in range(self.random.randint(0, self.random.choice([4, 12 * size, 3 * size**2]))):
                self.step(haste)
            self.fault(self.random.choice(kinds))
        calm = max([self.now, *self.cuts.values(), *(n.frozen_until for n in self.nodes.values())])
        while self.now < calm:
            self.step(haste)
        self.cuts.clear()
        before = set(self.returned)
        while not self.is_working(before):
            assert self.now < calm + 30 * TIMEOUT, "the group hangs"
            now = self.now
            while self.now == now:
                self.step(haste)
        self.check()

    def survivors(self):
        return [node for node in self.nodes.values() if node.running]

    def is_working(self, before):
        """Whether everyone left has returned from a fresh operation with exactly those left."""
        left = self.survivors()
        if not left or not all(node.views for node in left):
            return not left
        view = left[0].views[-1]
        return set(view.members) == {node.name for node in left} and all(
            any(key[0] == view and key not in before for key in node.verdicts) for node in left
        )

    def check(self):
        verdicts, views = {}, {}
        for node in self.survivors():
            for view in node.views:
                assert views.setdefault(view.number, view) == view, "survivors' views differ"
            for key, verdict in node.verdicts.items():
                assert verdicts.setdefault(key, verdict) == verdict, "survivors' verdicts differ"
                assert verdict == "returned" or key not in self.returned, "a dead member returned"


def campaign(faults, first_seed=0):
    """Mostly small groups, where orders of events are explored best, and a few large ones."""
    total, seed, survived = Counter(), first_seed, 0
    while total.total() < faults:
        size = 256 if seed % 500 == 499 else 48 if seed % 100 == 99 else 1 + seed % 7
        world = World(seed, size)
        try:
            world.run(1 + seed % 6 if size < 256 else 6)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}, {size} members: {error}") from error
        total, seed, survived = total + world.faults, seed + 1, survived + bool(world.survivors())
    return total, seed - first_seed, survived


if __name__ == "__main__":
    total, runs, survived = campaign(*map(int, sys.argv[1:]))
    print(f"{total.total():,} faults in {runs:,} groups, no disagreement and no hang:")
    print(", ".join(f"{count:,} {kind}" for kind, count in total.most_common()))
    print(f"{survived:,} groups carried on; the rest had no member or no majority left")
