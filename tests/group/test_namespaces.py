"""Hosts are network namespaces with no route to anything but each other. None has a name, so each
ends with the processes in it."""

import shutil
import subprocess

import pytest
from group.teams import ask, form

TIMEOUT = 2.0


def inside(process):
    return ["nsenter", f"--target={process.child.pid}", "--net"]


def ip(process, *commands):
    script = "\n".join(commands).encode()
    subprocess.run([*inside(process), "ip", "-batch", "-"], input=script, check=True)


@pytest.fixture
def hosts(spawn):
    """Given the members on each host, returns the switch and the members."""
    if not all(map(shutil.which, ("ip", "unshare", "nsenter"))):
        pytest.skip("needs iproute2 and util-linux")
    trial = "ip link add bridge0 type bridge && ip link add port0 type veth peer name eth0"
    if subprocess.run(["unshare", "--net", "sh", "-c", trial], capture_output=True).returncode:
        pytest.skip("needs the right to make network namespaces, bridges and veth pairs")

    def build(*counts):
        switch, *firsts = spawn(1 + len(counts), ["unshare", "--net"])
        ask([switch, *firsts], "loaded")  # Only now is each certain to be in its namespace.
        ip(switch, "link add bridge0 type bridge", "link set bridge0 up")
        members = []
        for number, (first, count) in enumerate(zip(firsts, counts, strict=True), 1):
            pair = f"link add port{number} type veth peer name eth0 netns {first.child.pid}"
            ip(switch, pair, f"link set port{number} master bridge0 up")
            ip(first, f"addr add 10.0.0.{number}/24 dev eth0", "link set eth0 up", "link set lo up")
            members += [first, *(spawn(count - 1, inside(first)) if count > 1 else [])]
        return switch, members

    return build


def test_an_even_split_goes_to_the_side_with_the_most_senior_member(hosts):
    switch, members = hosts(2, 2)
    ids = form(members, host="10.0.0.1", timeout=TIMEOUT)
    assert ask(members, "links") == [["SharedLink", "TcpLink", "TcpLink"]] * 4
    assert ask(members, "sums", steps=2, length=500_000) == [[]] * 4
    ip(switch, "link set port1 nomaster")
    seniors, also, *juniors = ask(members, "sums", steps=2)
    assert seniors == also
    assert sorted(member for _, lost in seniors for member in lost) == sorted(ids[2:])
    assert [list(answer) for answer in juniors] == [["Evicted"]] * 2


def test_a_founder_that_is_cut_off_yields_to_the_majority(hosts):
    switch, members = hosts(1, 2)
    ids = form(members, host="10.0.0.1", timeout=TIMEOUT)
    ip(switch, "link set port1 nomaster")
    founder, *others = ask(members, "sums", steps=2)
    assert list(founder) == ["Evicted"]
    assert others == [[[0, ids[:1]]]] * 2


def test_a_cut_between_two_of_three_hosts_costs_the_junior(hosts):
    switch, members = hosts(1, 1, 1)
    ids = form(members, host="10.0.0.1", timeout=TIMEOUT)
    ip(switch, *(f"link set port{n} type bridge_slave isolated on" for n in (1, 3)))
    *others, junior = ask(members, "sums", steps=2)
    assert list(junior) == ["Evicted"]
    assert others == [[[0, ids[2:]]]] * 2
