"""Sessions whose members are threads, and so can be made to fail at a chosen step."""

import itertools
import os
import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest
from encoders import assert_close, encoder, on_ort, tokens
from group.teams import team
from sharding import layers
from sharding.layers import OnOrt, split, succeeded

import shoal
from shoal.base import free_memory
from shoal.errors import InputError
from shoal.sharding import resources

MLP = layers.mlp(7, 12, 6)
FEED = layers.feed_for(MLP)
[EXPECTED] = on_ort(MLP, FEED)


@pytest.fixture(scope="module")
def pair(teams):
    members, model = teams(2), encoder()
    return members, succeeded(members.each(lambda g: shoal.InferenceSession(model, group=g)))


def on_each(pair, *calls):
    members, sessions = pair
    return members.each(lambda g: calls[g.rank % len(calls)](sessions[g.rank]))


def assert_runs(pair):
    feed = tokens(3, 9)
    [first], [second] = succeeded(on_each(pair, lambda s: s.run(None, feed)))
    assert_close(first, on_ort(encoder(), feed)[0])
    np.testing.assert_array_equal(first, second)


def test_a_split_session_runs_on_compiled_kernels_and_describes_the_whole_model(pair):
    assert_runs(pair)
    session, whole = pair[1][1], layers.onnxruntime.InferenceSession(encoder().SerializeToString())
    for ours, theirs in zip(
        session.get_inputs() + session.get_outputs(),
        whole.get_inputs() + whole.get_outputs(),
        strict=True,
    ):
        assert (ours.name, ours.type, ours.shape) == (theirs.name, theirs.type, theirs.shape)
    text = session.explain()
    assert "2 shards; this is rank 1" in text and "× 24 × 36" in text
    assert "ONNX Runtime" not in text and session.get_providers() == ["CPUExecutionProvider"]


def test_tuning_is_collective_and_keeps_the_answer(pair):
    succeeded(on_each(pair, lambda s: s.tune([tokens(3, 9)], budget=1)))
    assert_runs(pair)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.run(None, tokens(2, 4, seed=1)), "disagree on the feed"),
        (lambda s: s.run(None, tokens(1, 8)), "disagree on the feed"),
        (lambda s: s.run(None, {"ids": tokens(2, 4)["ids"]}), "'mask' is missing"),
        (lambda s: s.run(None, tokens(2, 4) | {"mask": [[1] * 4]}), "batch is 2 in 'ids'"),
        (lambda s: s.run(["other"], tokens(2, 4)), "no output 'other'"),
        (lambda s: s.run(None, None), "not a dict"),
        (lambda s: s.tune([tokens(2, 4)]), "disagree on the call"),
        (lambda s: s.tune([], budget=-1), "the budget is -1"),
    ],
    ids=["values", "shapes", "missing", "sizes", "output", "none", "call", "budget"],
)
def test_one_members_mistake_is_an_error_on_all_and_harms_nothing(pair, call, message):
    for error in on_each(pair, lambda s: s.run(None, tokens(2, 4)), call):
        assert isinstance(error, InputError) and message in error.message
    assert_runs(pair)


def test_a_member_that_makes_a_call_of_its_own_is_told_so(pair):
    errors = on_each(pair, lambda s: s.run(None, tokens(2, 4)), lambda _: pair[0][1].barrier())
    assert all("disagree" in error.message for error in errors)
    assert_runs(pair)


def test_a_feed_that_the_model_refuses_midway_is_an_error_on_all(pair):
    errors = on_each(pair, lambda s: s.run(None, tokens(1, 200)))
    assert all(isinstance(error, InputError) for error in errors)
    assert_runs(pair)


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (layers.mlp(7, 12, 6, seed=1), {}, "disagree on the model"),
        ("missing.onnx", {}, "does not exist"),
        (MLP, {"threads": 0}, "threads is 0"),
        (MLP, {"device": "tpu"}, "no device 'tpu'"),
    ],
    ids=["weights", "path", "threads", "device"],
)
def test_one_member_that_cannot_load_stops_all(teams, model, arguments, message):
    def load(g):
        if g.rank:
            return shoal.InferenceSession(model, group=g, **arguments)
        return shoal.InferenceSession(MLP, group=g)

    assert all(message in error.message for error in teams(2).each(load))


def test_options_that_replace_a_weight_are_refused_rather_than_ignored(teams):
    options, members = shoal.SessionOptions(), teams(2)
    succeeded(members.each(lambda g: shoal.InferenceSession(MLP, options, group=g)))
    value = shoal.OrtValue.ortvalue_from_numpy(np.zeros((7, 12), np.float32))
    options.add_initializer(MLP.graph.initializer[0].name, value)
    errors = members.each(
        lambda g: shoal.InferenceSession(MLP, options if g.rank else None, group=g)
    )
    assert all("replace some weights" in error.message for error in errors)


def test_what_needs_the_whole_model_is_refused(pair):
    for use in (pickle.dumps, lambda session: session.get_input_memory_infos()):
        with pytest.raises(shoal.ShoalError, match="`group`"):
            use(pair[1][0])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_refused_and_harms_nothing(pair):
    if not (child := os.fork()):
        status = 1
        try:
            pair[1][0].run(None, tokens(1, 2))
        except InputError as error:
            status = "forked process" not in error.message
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert_runs(pair)


def run(engine):
    return engine.run(FEED)[0]


@pytest.mark.parametrize("segment", [0, 1])
def test_one_member_that_fails_in_a_segment_stops_the_run_on_all(teams, segment):
    members, calls = teams(3), itertools.count()

    class Failing(OnOrt):
        def run(self, feed):
            if next(calls) == segment:
                raise MemoryError
            return super().run(feed)

    engines = succeeded(members.each(lambda g: split(g, MLP, Failing if g.rank == 1 else OnOrt)))
    assert all("not enough memory" in error.message for error in members.each(run, engines))
    for y in succeeded(members.each(run, engines)):
        assert_close(y, EXPECTED)


def test_members_that_round_differently_still_get_the_same_bits(teams):
    class Rounding(OnOrt):
        def run(self, feed):
            return [np.nextafter(x, np.float32(9)) for x in super().run(feed)]

    first, second = teams(2).each(lambda g: run(split(g, MLP, Rounding if g.rank else OnOrt)))
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize(("size", "victim"), [(2, 0), (3, 0), (3, 1)])
def test_a_member_may_die_before_any_collective(size, victim):
    for fatal in itertools.count():
        with team(*["auto"] * size) as members:
            dying, calls = members[victim], itertools.count()

            def operate(*arguments, g=dying, calls=calls, fatal=fatal, run=dying._member.run):
                if next(calls) == fatal:
                    g.close()
                return run(*arguments)

            dying._member.run = operate
            results = members.each(lambda g: run(split(g, MLP)))
            outcome = results.pop(victim)
            for y in succeeded(results):
                assert_close(y, EXPECTED)
            if not isinstance(outcome, shoal.ShoalError):
                break
    assert fatal == 7  # Four while loading, and three in a run.


def test_a_member_that_is_interrupted_between_collectives_has_left():
    def interrupt(feed):
        raise KeyboardInterrupt

    with team("auto", "auto") as members:
        engines = succeeded(members.each(lambda g: split(g, MLP)))
        engines[1]._run = interrupt
        y, interruption = members.each(run, engines)
        assert isinstance(interruption, KeyboardInterrupt)
        assert_close(y, EXPECTED)


def test_a_newcomer_gets_a_share_at_the_next_run():
    with team("auto", "auto") as members:
        engines = succeeded(members.each(lambda g: split(g, MLP)))
        members.admit(members.knock())
        results = members.each(lambda g: run(engines[g.rank] if g.rank < 2 else split(g, MLP)))
        for y in succeeded(results):
            assert_close(y, EXPECTED)
        assert "3 shards" in engines[0].explain()


@pytest.mark.parametrize("is_foreseen", [True, False])
def test_survivors_say_so_if_the_model_no_longer_fits_and_recover_with_help(
    monkeypatch, is_foreseen
):
    def load(recipe, threads):
        if len(members) == 1:
            raise MemoryError
        return OnOrt(recipe, threads)

    monkeypatch.setattr(
        resources, "free_memory", lambda rank: {f"{rank}": 400} if is_foreseen else {}
    )
    with team("auto", "auto") as members:
        engine, _ = succeeded(members.each(lambda g: split(g, MLP, load)))
        members.pop().close()
        with pytest.raises(shoal.ShoalError, match="no longer fits in the memory of 1 member"):
            run(engine)
        members.admit(members.knock())
        for y in succeeded(members.each(lambda g: run(split(g, MLP) if g.rank else engine))):
            assert_close(y, EXPECTED)


def test_members_on_one_machine_share_its_memory(teams, monkeypatch):
    monkeypatch.setattr(resources, "free_memory", lambda rank: {"the machine": 400})
    errors = teams(2).each(lambda g: split(g, MLP))
    # A member that is a pool's worker passes its error on as a pickle.
    assert all("does not fit" in error.message for error in pickle.loads(pickle.dumps(errors)))


def test_a_control_groups_limit_counts_without_its_page_cache(tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    files = {"cgroup": "0::/a/b", "a/b/memory.max": "max", "a/memory.max": "1000\n"}
    for name, text in (files | {"a/memory.stat": "anon 300\nfile 600\n"}).items():
        (tmp_path / name).write_text(text)
    assert list(free_memory._left_in_control_groups(tmp_path / "cgroup", tmp_path)) == [
        (Path("/a"), 700)
    ]


@pytest.mark.parametrize("change", ["deleted", "overwritten"])
def test_survivors_never_mix_in_the_weights_of_a_changed_file(tmp_path, change):
    model, path = layers.mlp(150, 200, 150, seed=len(change)), tmp_path / "m.onnx"
    onnx.save(model, path)
    feed = layers.feed_for(model)
    with team("auto", "auto") as members:
        engine, _ = succeeded(members.each(lambda g: split(g, path)))
        members[1].close()
        if change == "deleted":
            path.unlink()
            assert_close(engine.run(feed)[0], on_ort(model, feed)[0])
        else:
            onnx.save(layers.mlp(150, 200, 150, seed=99), path)
            with pytest.raises(shoal.ShoalError, match="overwritten"):
                engine.run(feed)
