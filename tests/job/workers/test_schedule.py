"""The decisions, without processes or a clock."""

import random

import pytest

from shoal.errors import ShoalError
from shoal.job.workers import liveness
from shoal.job.workers.liveness import Liveness
from shoal.job.workers.schedule import RowRange, Schedule
from shoal.job.workers.shared_tuning import SharedTuning

STEP = 0.05


class Rows:
    def __init__(self, total):
        self.total, self.at = total, 0

    def left(self, near):
        return self.total - self.at

    def cut(self, rows, most, worker):
        start, self.at = self.at, min(self.total, self.at + rows)
        return RowRange(start, self.at)


class Simulation:
    """Workers run rows at their own rates, and one that meets a poisoned row is replaced."""

    def __init__(self, total, rates, poisoned=()):
        self.schedule = Schedule(Rows(total), usual=2048, most=100_000)
        self.now, self.poisoned, self.started = 0.0, set(poisoned), 0
        self.rates, self.queues, self.progress = {}, {}, {}
        self.written, self.blamed, self.repeats, self.most_open = [], [], 0, 0
        self.coming = 0
        for rate in rates:
            self.add(rate)

    def add(self, rate):
        worker = self.started = self.started + 1
        self.rates[worker], self.queues[worker], self.progress[worker] = rate, [], 0.0
        self.schedule.join(worker, self.now)

    def kill(self, worker):
        self.blamed += [lost.span.start for lost in self.schedule.lose(worker) if lost.is_at_fault]
        del self.queues[worker]
        return self.rates.pop(worker)

    def step(self):
        for worker, span, is_repeat in self.schedule.hand_out(
            self.now, self.rates, len(self.rates) + self.coming
        ):
            self.queues[worker].append(span)
            self.repeats += is_repeat * span.size
        self.most_open = max(self.most_open, len(self.schedule._parts))
        self.now += STEP
        for worker in [worker for worker, rate in self.rates.items() if rate]:
            self.schedule.hear(worker, self.now)
            self.work(worker)
        self.written += self.schedule.take_done()

    def work(self, worker):
        if not (queue := self.queues[worker]):
            return
        self.progress[worker] += self.rates[worker] * STEP
        if not self.schedule.is_wanted(queue[0]):
            self.schedule.drop(worker, queue.pop(0), self.now)
        elif any(queue[0].start <= row < queue[0].stop for row in self.poisoned):
            self.add(self.kill(worker))
        elif self.progress[worker] >= queue[0].size:
            self.schedule.finish(worker, queue.pop(0), self.now)
        else:
            return
        self.progress[worker] = 0.0

    def run(self, total, until=3000, each_step=lambda: None):
        while not self.schedule.is_over:
            assert self.now < until
            each_step()
            self.step()
        edges = [0, *(span.stop for span in self.written)]
        assert [span.start for span in self.written] == edges[:-1]
        assert edges[-1] == total
        return self.now


@pytest.mark.parametrize("rates", [[100, 100], [100, 100, 100, 100], [150, 50]])
def test_workers_finish_together_and_redo_nothing(rates):
    simulation = Simulation(16_000, rates)
    assert simulation.run(16_000) < 1.03 * 16_000 / sum(rates)
    assert simulation.repeats == 0


def test_rows_are_left_for_a_worker_that_starts_a_moment_later():
    simulation = Simulation(60_000, [40_000])
    simulation.coming = 1
    for _ in range(4):
        simulation.step()
    simulation.coming = 0
    simulation.add(40_000)
    assert simulation.run(60_000) < 1.05


def test_workers_that_never_come_cost_little():
    simulation = Simulation(60_000, [1000])
    simulation.coming = 100
    assert simulation.run(60_000) < 62


def test_a_slow_workers_part_goes_to_an_idle_one():
    simulation = Simulation(20_000, [1000, 1000, 1])
    assert simulation.run(20_000) < 16
    assert simulation.repeats > 0


def test_two_frozen_workers_neither_stop_the_job_nor_let_parts_pile_up():
    simulation = Simulation(500_000, [20_000] * 3)
    for _ in range(20):
        simulation.step()
    simulation.rates[1] = simulation.rates[2] = 0
    assert simulation.run(500_000) < 35
    assert simulation.most_open <= 14


def test_a_row_that_crashes_every_worker_is_found_with_few_losses():
    simulation = Simulation(10_000, [5000], poisoned=[4321])
    simulation.run(10_000)
    assert simulation.blamed == [4321]
    assert simulation.started <= 10


@pytest.mark.parametrize("seed", range(30))
def test_every_row_comes_once_and_in_order_whatever_befalls_the_workers(seed):
    dice = random.Random(seed)
    total = dice.choice([1, 7, 3000, 60_000])
    poisoned = dice.sample(range(total), min(total, dice.randrange(4)))
    simulation = Simulation(total, [dice.choice([500, 4000]) for _ in range(3)], poisoned)

    def strike():
        if dice.random() < 0.03:
            worker, fate = dice.choice(list(simulation.rates)), dice.random()
            if fate < 0.3 and simulation.rates[worker]:
                simulation.rates[worker] = 0
            else:
                simulation.kill(worker)
                for _ in range(1 + (fate > 0.9)):
                    simulation.add(dice.choice([50, 4000]))

    simulation.run(total, each_step=strike)
    assert sorted(simulation.blamed) == sorted(poisoned)


def test_silence_is_borne_for_longer_each_time_that_it_meets_a_start(monkeypatch):
    monkeypatch.setattr(liveness, "SILENCE_SECONDS", 15)
    members = Liveness()
    members.add(1, now=0)
    assert (members.silent(14), members.silent(16)) == ([], [1])
    members.lose(1, "stopped answering")
    members.add(2, now=16)
    assert (members.silent(45), members.silent(47)) == ([], [2])


@pytest.mark.parametrize(
    ("starts", "words"), [(False, "as they started"), (True, "no row finished")]
)
def test_retries_are_capped(starts, words):
    members = Liveness()
    with pytest.raises(ShoalError, match=f"{words}; the last one fell over"):
        for worker in range(50):
            members.add(worker, now=0)
            if starts:
                members.admit(worker)
            members.lose(worker, "fell over")


def test_a_job_does_without_a_worker_that_never_starts():
    members = Liveness()
    members.add(0, now=0)
    members.admit(0)
    for worker in range(1, 20):
        members.add(worker, now=0)
        members.lose(worker, "ran out of memory")
    assert members.given_up == 1


def test_losses_are_borne_while_rows_are_finished():
    members = Liveness()
    for worker in range(500):
        members.add(worker, now=0)
        members.admit(worker)
        members.note_progress()
        members.lose(worker, "fell over")
    assert members.losses == 500


def test_a_cluster_without_room_is_mentioned_once_and_then_given_up():
    members = Liveness()
    members.add(1, now=0)
    assert [bool(members.complaint(now)) for now in (5, 30, 60)] == [False, True, False]
    with pytest.raises(ShoalError, match="no worker could be started"):
        members.complaint(601)


def test_like_machines_come_to_the_same_choices():
    shared_tuning = SharedTuning("zen", {"k": "the driver's"}, one_first=False)
    for worker, machine, brought in [
        (1, "zen", {}),
        (2, "arm", {"a": "2's"}),
        (3, "arm", {"a": "3's"}),
    ]:
        assert shared_tuning.tell_everything(worker)["k"] == "the driver's"
        shared_tuning.join(worker, machine, brought)
    assert list(shared_tuning.updates()) == [(3, {"a": "2's"})]
    shared_tuning.learn(3, {"a": "tuned"})
    assert list(shared_tuning.updates()) == [(2, {"a": "tuned"})]
    assert list(shared_tuning.updates()) == []


def test_with_a_tolerance_one_worker_of_each_kind_goes_first():
    shared_tuning = SharedTuning("zen", {}, one_first=True)
    for worker, machine in enumerate(["zen", "zen", "zen", "arm"]):
        shared_tuning.tell_everything(worker)
        shared_tuning.join(worker, machine, {})
    assert shared_tuning.may_work() == [0, 3]
    shared_tuning.leave(0)
    assert shared_tuning.may_work() == [1, 3]
    shared_tuning.settle(1)
    assert shared_tuning.may_work() == [1, 2, 3]
