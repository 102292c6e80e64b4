"""Data-parallel training that loses its founder, gains a member, and still converges.

Run `python examples/elastic_training.py`. Three processes fit a small network to tell the inside of
a circle from the outside. The founder is killed at step 100, and a newcomer starts after that.
"""

import multiprocessing
import os
import secrets
import signal
import sys

import numpy as np

from shoal import group

HIDDEN, STEPS, RATE = 16, 600, 1.0
POINTS = np.random.default_rng(0).uniform(-1, 1, (1200, 2))
X = np.c_[POINTS, np.ones(len(POINTS))]
INSIDE = np.square(POINTS).sum(axis=1) < 0.6


def forward(weights, x):
    first, second = weights[: 3 * HIDDEN].reshape(3, HIDDEN), weights[3 * HIDDEN :]
    hidden = np.tanh(x @ first)
    return hidden, 1 / (1 + np.exp(-hidden @ second))


def gradient(weights, x, y):
    """Of the cross-entropy, summed over these rows."""
    hidden, p = forward(weights, x)
    back = np.outer(p - y, weights[3 * HIDDEN :]) * (1 - hidden**2)
    return np.r_[(x.T @ back).ravel(), hidden.T @ (p - y)]


def train(g, addresses, weights=None, doomed=False):
    """A newcomer has no weights, and gets them from rank 0, which has been there the longest."""
    step, behind = 0, True
    while step < STEPS:
        if doomed and step == 100:
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            # A real job would carry on short-handed. This one is so brief that it waits.
            if not behind and (g.changes_pending() or (step >= 200 and g.size < 3)):
                g.update(min_size=3)
                behind = True
                say(g, f"step {step}: admitted {g.members[-1]}")
            if behind:
                state = g.broadcast(np.r_[step, weights] if g.rank == 0 else None)
                step, weights, behind = int(state[0]), state[1:], False
            mine = slice(g.rank, None, g.size)
            weights -= RATE * g.all_reduce(gradient(weights, X[mine], INSIDE[mine])) / len(X)
            step += 1
        except group.MembershipChanged as change:
            # No survivor took this step, so all repeat it, with the rows divided anew.
            say(g, f"step {step}: lost {', '.join(change.lost)}; {g.size} carry on")
            if g.rank == 0:
                addresses.put(g.address)
    accuracy = np.mean((forward(weights, X)[1] > 0.5) == INSIDE)
    if accuracy < 0.95 or any((other != weights).any() for other in g.all_gather(weights)):
        sys.exit(f"accuracy is {accuracy:.1%}, or the members' weights differ")
    say(g, f"step {step}: converged to {accuracy:.1%}, with the same weights on {g.size} members")


def say(g, text):
    if g.rank == 0:
        print(text, flush=True)


def founder(secret, addresses):
    with group.create(secret=secret) as g:
        addresses.put(g.address)
        g.update(min_size=3)
        train(g, addresses, np.random.default_rng(1).normal(0, 1, 4 * HIDDEN), doomed=True)


def joiner(secret, addresses, address):
    with group.join(address, secret=secret) as g:
        train(g, addresses)


def main():
    context = multiprocessing.get_context("spawn")
    secret, addresses, members = secrets.token_hex(), context.SimpleQueue(), []

    def start(role, *arguments):
        members.append(context.Process(target=role, args=(secret, addresses, *arguments)))
        members[-1].start()

    start(founder)
    first = addresses.get()
    start(joiner, first)
    start(joiner, first)
    start(joiner, addresses.get())  # a survivor's, once the founder is gone
    for member in members:
        member.join()
    sys.exit(any(member.exitcode for member in members[1:]))


if __name__ == "__main__":
    main()
