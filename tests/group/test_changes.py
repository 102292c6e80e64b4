import gc
import os
import threading
import time

import numpy as np
import pytest
from group.teams import PATIENCE, SECRET, eventually, team

from shoal import ShoalError, group
from shoal.group import algorithms, member


def lost(results):
    assert all(isinstance(result, group.MembershipChanged) for result in results), results
    return [result.lost for result in results]


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_members_leave_one_by_one_from_the_founder_down(transport):
    with team(*[transport] * 4) as members:
        ids = members[0].members

        def last_sum(g):
            total = g.all_reduce(np.ones(200_000))[0]
            if g.rank == 0:
                g.close()
            return total

        while len(members) > 1:
            assert members.each(last_sum) == [len(members)] * len(members)
            gone = members.pop(0)
            assert all(g.members == ids for g in members)
            assert lost(members.each(lambda g: g.broadcast(1, root=1))) == [[gone.id]] * len(
                members
            )
            ids.remove(gone.id)
            assert [(g.members, g.rank) for g in members] == [(ids, r) for r in range(len(ids))]
        members.admit(members.knock())
        assert members.each(lambda g: g.all_reduce(1)) == [2, 2]


def test_members_that_came_in_together_know_a_death_however_late_it_comes():
    """Such members have two links, and one of the two may never carry a word."""
    timeout = 2.0
    with team(*["auto"] * 6, timeout=timeout) as members:
        time.sleep(timeout)
        while len(members) > 1:
            members.pop(0).close()
            changes = members.each(lambda g: g.barrier())
            assert all("left or died" in str(change) for change in changes), changes


def test_losses_between_two_operations_make_one_change():
    with team(*["auto"] * 4) as members:
        gone = [members.pop(0), members.pop(1)]
        for leaver in gone:
            leaver.close()
            eventually(members[0].changes_pending)
        assert lost(members.each(lambda g: g.update())) == [[g.id for g in gone]] * 2
        assert members.each(lambda g: g.all_reduce(1)) == [2, 2]


@pytest.mark.parametrize("told", [0, 1, 2])
@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_death_in_the_middle_of_saying_held_leaves_one_verdict(monkeypatch, transport, told):
    with team(*[transport] * 4) as members:
        victim, returned = members[0], threading.Semaphore(0)

        def meet(epoch, label):
            if epoch is not victim._member.epoch:
                return algorithms.meet(epoch, label)
            for link in list(epoch.links.values())[:told]:
                link.send(label, algorithms.NOTHING)
            for _ in range(told):
                assert returned.acquire(timeout=PATIENCE)
            raise KeyboardInterrupt

        def work(g):
            total = g.all_reduce(1)
            returned.release()
            return total

        monkeypatch.setattr(member, "meet", meet)
        results = members.each(work)[1:]
        monkeypatch.undo()
        # Nobody calls again until all have their verdict: those that returned must help unasked.
        if told or results == [4] * 3:
            assert results == [4] * 3
            results = members.each(lambda g: g.barrier(), members[1:])
        assert lost(results) == [[victim.id]] * 3


def test_joining_through_any_member_waits_for_update():
    with team("auto", "tcp", "auto") as members:
        assert members.each(lambda g: g.changes_pending()) == [False] * 3
        joining = members.knock(via=2)
        eventually(members[1].changes_pending)
        assert members.each(lambda g: g.all_reduce(1)) == [3] * 3
        assert not joining.done()
        members.each(lambda g: g.update())
        members.append(joining.result(PATIENCE))
        assert [g.rank for g in members] == [0, 1, 2, 3]
        assert members.each(lambda g: g.changes_pending()) == [False] * 4


def test_members_that_ask_at_the_same_point_get_the_same_answer():
    with team("auto", "auto") as members:
        assert not members[1].changes_pending()
        joining = members.knock()
        eventually(lambda: members[0]._member.agent.applicants)
        assert [members[0].changes_pending() for _ in range(2)] == [False, True]
        assert members[1].changes_pending()
        members.admit(joining)


def test_a_joiner_outlives_the_member_that_it_asked():
    with team("auto", "auto") as members:
        joining = members.knock(via=0)
        eventually(members[1].changes_pending)
        members.pop(0).close()
        lost(members.each(lambda g: g.barrier()))
        members.admit(joining)
        assert members.each(lambda g: g.all_reduce(1)) == [2, 2]


def test_a_joiner_is_told_when_the_group_ends():
    with team("auto") as members:
        joining = members.knock()
        eventually(members[0].changes_pending)
        members[0].close()
        assert isinstance(joining.exception(PATIENCE), ShoalError)


def test_a_loss_ends_the_wait_for_more_members():
    with team(*["auto"] * 3) as members:
        gone = members.pop()
        waiting = [members.pool.submit(g.update, 9) for g in members]
        gone.close()
        assert lost([future.exception(PATIENCE) for future in waiting]) == [[gone.id]] * 2


def test_a_second_call_is_refused_and_close_ends_the_first():
    with team("auto", "auto") as members:
        waiting = members.pool.submit(members[0].barrier)
        eventually(members[0]._member._busy.locked)
        with pytest.raises(ShoalError, match="under way"):
            members[0].barrier()
        members[0].close()
        assert "closed" in str(waiting.exception(PATIENCE))
        with pytest.raises(ShoalError, match="closed"):
            members[0].all_reduce(1)


@pytest.mark.skipif(not os.path.exists("/proc/self/fd"), reason="needs Linux's /proc")
def test_nothing_is_left_after_closing_or_forgetting_a_group():
    def held():
        gc.collect()
        with open("/proc/self/maps") as maps:
            segments = maps.read().count("shoal-group")
        return len(os.listdir("/proc/self/fd")), threading.active_count(), segments

    before = held()
    with team("auto", "tcp", "auto") as members:
        members.each(lambda g: g.all_reduce(1))
    group.create(secret=SECRET)
    assert all(now <= then for now, then in zip(held(), before, strict=True))
