"""The scheduler, on a model whose next token follows from all that its cache holds."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from runtime.decoding.tiny import generate, random_prompts

from shoal.errors import InputError
from shoal.runtime.decoding.scheduler import Generation, Scheduler

WORDS = 7


def by_history(tokens):
    return hash(tuple(tokens)) % WORDS


class Lists:
    """A cache is a list of tokens, a byte each. `steps` has the tokens of each step's pieces."""

    def __init__(self, follow=by_history, most_sequences=4, can_resume=True):
        self.most_sequences, self.can_resume = most_sequences, can_resume
        self.cheap_tokens, self._follow, self.steps = 4 if can_resume else 1, follow, []
        self.most_bytes = 0

    def open(self, capacity, encoder_feed):
        return {"capacity": capacity, "tokens": []}

    def cache_bytes(self, state, tokens):
        return tokens

    def copy(self, target, source, tokens):
        assert len(source["tokens"]) >= tokens
        target["tokens"] = source["tokens"][:tokens]

    def step(self, pieces):
        self.steps.append([len(piece.tokens) for piece in pieces])
        chosen = []
        for state, past, tokens, wanted in pieces:
            assert past <= len(state["tokens"]) and past + len(tokens) <= state["capacity"]
            cache = state["tokens"] = state["tokens"][:past] + list(tokens)
            chosen += [self._follow(cache[: len(cache) - i]) for i in reversed(range(wanted))]
        held = {id(piece.state): len(piece.state["tokens"]) for piece in pieces}
        self.most_bytes = max(self.most_bytes, sum(held.values()))
        return np.eye(WORDS, dtype=np.float32)[chosen]


def alone(prompt, count, follow=by_history):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(follow(tokens))
    return tokens[len(prompt) :]


@given(
    rows=st.lists(
        st.tuples(st.integers(0, 600), st.integers(1, 30), st.integers(1, 400)), max_size=7
    ),
    bound=st.sampled_from([1100, 1500, 1 << 30]),
    can_resume=st.booleans(),
)
def test_each_gets_its_own_tokens_within_the_bound(rows, bound, can_resume):
    [start], ends = random_prompts([600], WORDS), random_prompts([x for _, x, _ in rows], WORDS, 1)
    prompts = [start[:shared] + end for (shared, _, _), end in zip(rows, ends, strict=True)]
    counts, model = [count for _, _, count in rows], Lists(can_resume=can_resume)
    done = generate(Scheduler(model, bound), prompts, counts)
    assert [row.tokens for row in done] == list(map(alone, prompts, counts))
    assert model.most_bytes <= bound


def test_schedulers_that_share_a_machine_leave_each_other_room():
    memory, prompts = 6000, random_prompts([20] * 16, WORDS)

    def held():
        return sum(x.cached for each in schedulers for x in (*each._running, *each._ended))

    schedulers = [Scheduler(Lists(), memory // 2, lambda: memory - held()) for _ in range(4)]
    rows = [Generation(prompt, 600, np.argmax) for prompt in prompts]
    for at, row in enumerate(rows):
        schedulers[at % 4].add(row)
    while any(map(len, schedulers)):
        for each in schedulers:
            each.step()
        assert held() < memory
    assert [row.tokens for row in rows] == [alone(prompt, 600) for prompt in prompts]


def test_a_finished_rows_place_is_refilled_at_once():
    model = Lists(most_sequences=2, can_resume=False)
    generate(Scheduler(model, 1000), [[1] * 3, [2] * 5, [3] * 7], [2, 4, 2])
    assert model.steps == [[3, 5], [1, 1], [1, 7], [1, 1]]


def test_a_shared_beginning_is_computed_once():
    [start, *ends], model = random_prompts([500, *[20] * 9], WORDS), Lists()
    generate(Scheduler(model, 1 << 20), [start + end for end in ends], [1] * 9)
    assert sum(map(sum, model.steps)) <= 500 + 9 * 20
    assert max(map(sum, model.steps)) < 300


def test_right_guesses_save_steps():
    model = Lists(follow=lambda tokens: tokens[-5])
    [row] = generate(Scheduler(model, 1000), [[0, 1, 2, 3, 4] * 2], [60])
    assert row.tokens == [0, 1, 2, 3, 4] * 12 and len(model.steps) < 20


def test_a_long_repetition_is_guessed_further():
    model, phrase = Lists(follow=lambda tokens: tokens[-7]), list(range(7))
    [row] = generate(Scheduler(model, 1000), [phrase * 3], [56])
    assert row.tokens == phrase * 8 and len(model.steps[1]) == 2 * model.cheap_tokens


def test_forcing_ending_and_withdrawing():
    scheduler, seen, answers = Scheduler(Lists(), 1000), [], iter([[1, 2], 3, None])
    forced = Generation([5], 9, lambda logits: seen.append(logits.argmax()) or next(answers))
    cut, withdrawn = Generation([5], 3, lambda _: [1, 1]), Generation([5], 9, lambda _: 0)
    for each in (forced, cut, withdrawn):
        scheduler.add(each)
    assert scheduler.step() == []
    scheduler.withdraw(withdrawn)
    assert [scheduler.step() for _ in range(3)] == [[cut], [forced], []]
    assert (forced.tokens, cut.tokens, withdrawn.tokens) == ([1, 2, 3], [1, 1, 1], [0])
    assert seen == list(map(by_history, [[5], [5, 1, 2], [5, 1, 2, 3]]))


def test_a_long_sequence_is_read_in_the_same_pieces_after_it_gave_up_its_cache():
    model, prompts = Lists(can_resume=False), random_prompts([4, 4], WORDS)
    done = generate(Scheduler(model, 800, short_length=20), prompts, [600] * 2)
    assert [row.tokens for row in done] == [alone(prompt, 600) for prompt in prompts]
    assert [x for step in model.steps for x in step if x > 1] == [4, 4, 21, 21, 21]


def test_a_sequence_that_outgrows_the_bound_alone():
    with pytest.raises(InputError, match="all caches may take"):
        generate(Scheduler(Lists(), 50), [[1] * 20], [40])
    with pytest.raises(InputError, match="at least one token"):
        generate(Scheduler(Lists(), 50), [[]], [1])
