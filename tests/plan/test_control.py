"""If, Loop and Scan as regions that hold plans."""

import json

import numpy as np
import pytest
from plan.support import END, Case, assert_same, check_plan, layout, on_plan, plan_of, unoptimised

import shoal
from shoal.errors import InputError
from shoal.ir import codec
from shoal.ir.regions import Loop
from shoal.runtime.engine import Engine


def layer(c, x, weights=None):
    return c.Tanh(c.MatMul(x, c.normal(16, 16) if weights is None else weights))


def both_ways(c, **sizes):
    return [c.feed(**sizes) | {"x0": np.array(way)} for way in (True, False)]


def test_branches_read_outer_values_and_the_plan_goes_on():
    c = Case()
    test, x = c.given(dtype="bool"), layer(c, c.given("n", 16))
    (y,) = c.branch(test, lambda: [layer(c, x)], lambda: [c.Concat(x, x, axis=0)])
    engine = check_plan(c.giving(layer(c, y)), both_ways(c, n=3), "own if own own own")
    assert "region 1: if 'x0', region 2; otherwise region 3" in engine.explain()
    assert codec.decode(json.loads(json.dumps(codec.encode(engine.plan)))) == engine.plan


def test_branches_share_their_weights():
    c = Case()
    test, x, weights = c.given(dtype="bool"), c.given("n", 16), c.constant(c.normal(16, 16))
    ys = c.branch(test, lambda: [layer(c, x, weights)], lambda: [layer(c, c.Neg(x), weights)])
    engine = check_plan(c.giving(*ys), both_ways(c, n=3), "if own own rename")
    first, second = engine.runner.loaded.programs.values()
    assert [*map(id, first.constants.values())] == [*map(id, second.constants.values())] != []


def test_a_branch_ignores_the_dummies_that_only_the_other_reads():
    c = Case()
    test, x, past = c.given(dtype="bool"), c.given("n", 16), c.given("n", 16)
    nothing = np.zeros((0, 16), "float32")
    ys = c.branch(test, lambda: [c.Add(x, past), c.Identity(nothing)], lambda: [layer(c, x), x])
    model, (full, first) = c.giving(*ys), both_ways(c, n=3)
    engine = check_plan(model, [full, first | {"x2": nothing}, first | {"x2": first["x2"][:1]}])
    assert not any(np.shares_memory(y, first["x1"]) for y in on_plan(engine, first))


def test_one_result_under_two_names_is_two_arrays():
    c = Case()
    test, x = c.given(dtype="bool"), c.given(3)
    (y,) = c.branch(test, lambda: [x], lambda: [c.Neg(x)])
    engine = check_plan(c.giving(y, y), both_ways(c), "if own own rename own")
    assert not np.shares_memory(*on_plan(engine, c.feed()))


def test_nested_branches_may_use_the_same_names():
    c = Case()
    outer, inner, x = c.given(dtype="bool"), c.given(dtype="bool"), c.given("n", 16)

    def nested():
        return c.branch(inner, lambda: [layer(c, x)], lambda: [c.Abs(x)])

    (y,) = c.branch(outer, nested, lambda: c.branch(c.Identity(True), nested, nested))
    known = c.nodes[-1].attribute[0].g.node[-1]
    c.nodes.append(known_again := type(known)())
    known_again.CopyFrom(known)
    known_again.input[:], known_again.output[:] = [c.constant(False)], ["again"]
    feeds = [feed | {"x1": np.array(way)} for feed in both_ways(c, n=2) for way in (True, False)]
    check_plan(c.giving(y, "again"), feeds)


@pytest.mark.parametrize("last", ["Neg", "Shrink"])
def test_a_long_chain_of_else_ifs_is_planned_or_given_up(last):
    c = Case()
    choice, x = c.given(dtype="int64"), c.given(3)

    def chain(depth):
        if not depth:
            return [getattr(c, last)(x)]
        return c.branch(c.Equal(choice, depth), lambda: [c.Abs(x)], lambda: chain(depth - 1))

    assert layout(plan_of(c.giving(*chain(25)))).count("if") == 25 * (last == "Neg")


def test_a_condition_that_planning_knows_folds_away():
    c = Case()
    x = c.given("n", 16, 1)
    is_one = c.Equal(c.Gather(c.Shape(x), [-1]), [1])
    for _ in range(2):
        (y,) = c.branch(is_one, lambda: [c.Squeeze(x, [2])], lambda: [c.Asinh(x)])
    assert check_plan(c.giving(layer(c, y)), [c.feed(n=3)], "own").plan.rows_independent


def squeezed(c, x):
    is_one = c.Equal(c.Gather(c.Shape(x), [1]), [1])
    return c.branch(is_one, lambda: [c.Squeeze(x, [1])], lambda: [x])[0]


def test_a_condition_on_sizes_gives_a_version_for_each_answer():
    c = Case()
    x = c.given("n", "m", 16)
    model = c.giving(layer(c, squeezed(c, x)), squeezed(c, layer(c, x)))
    check_plan(model, [c.feed(n=2, m=m) for m in (1, 3, 0)], "if own own")


def test_a_version_that_makes_no_sense_is_left_out():
    c = Case()
    model = c.giving(c.Gemm(squeezed(c, c.given("n", "m", 16)), c.normal(16, 16)))
    check_plan(model, [c.feed(n=2, m=1)], "own")


def test_a_branch_may_hold_nodes_without_kernels():
    c = Case()
    test, x = c.given(dtype="bool"), c.given("n", 16)
    size = c.Shape(x)
    (y,) = c.branch(
        test,
        lambda: [c.Asinh(layer(c, x))],
        lambda: [c.Shrink(c.Add(x, c.CastLike(c.Mod(25, c.Gather(size, 1)), x)))],
    )
    check_plan(c.giving(layer(c, y)), both_ways(c, n=3), "if own ort ort own")


def counting(c, body, *initial, count=None, condition=""):
    count = c.given(dtype="int64", values=[5]) if count is None else count
    return c.loop(count, condition, initial, body)


def turns(c, *counts, **sizes):
    return [c.feed(**sizes) | {"x1": np.array(count)} for count in counts]


def is_native(engine):
    return all(region.is_steady for region in engine.plan.regions if isinstance(region, Loop))


def test_a_loop_carries_stacks_and_swaps():
    c = Case()
    x = c.given("n", 16)

    def body(i, going, a, b):
        return [going, c.Add(layer(c, b), c.CastLike(i, x)), a, c.Mul(a, x), c.Neg(i)]

    model = c.giving(*counting(c, body, x, c.Neg(x)))
    engine = check_plan(model, turns(c, 1, 2, 40, n=3))
    assert is_native(engine) and "in native code" in engine.explain()
    (feed,) = turns(c, -1, n=3)
    a, _, stack, numbers = on_plan(engine, feed)
    assert (a == feed["x0"]).all() and (stack.shape, numbers.shape) == ((0, 3, 16), (0,))


@pytest.mark.parametrize("rows", [2, 40])
def test_small_and_large_values_are_carried_or_left_alone(rows):
    c = Case()
    x = c.given("n", 16)

    def body(i, going, changed, kept, unread):
        return [going, layer(c, c.Add(changed, kept)), kept, c.Neg(changed)]

    model, feeds = c.giving(*counting(c, body, x, x, x)), turns(c, 0, 3, 3, 3, 4, 3, n=rows)
    engine = check_plan(model, feeds)
    assert len(engine.plan.regions[1].outputs) == 3  # The condition is one of them.
    for feed in feeds:
        assert_same(engine.run(feed), unoptimised(model).run(None, feed))


@pytest.mark.parametrize("count", ["", END, 30])
def test_a_loop_stops_when_its_body_says_so(count):
    c = Case()
    limit = c.given(dtype="int64")

    def body(i, going, total):
        return [c.Less(i, limit), c.Add(total, i), total]

    ys = counting(c, body, 0, count=count, condition=c.Less(-5, limit))
    model = c.giving(*ys, c.Neg(ys[1]))
    assert is_native(check_plan(model, [{"x0": np.array(n)} for n in (0, 15, 16, 200, 3, -9)]))


def test_a_wild_index_in_a_loop_is_refused():
    c = Case()
    table = c.given("n", 4)
    ys = counting(c, lambda i, going: [going, c.Gather(table, i)])
    engine = check_plan(c.giving(*ys), turns(c, 3, n=3))
    with pytest.raises(InputError, match="index 3 is out of range"):
        engine.run(*turns(c, 4, n=3))


@pytest.mark.parametrize("width", [16, 1024])
def test_a_loop_whose_sizes_change_needs_work_to_repay_its_turns(width):
    c = Case()
    x = c.given("n", width)

    def body(i, going, rows):
        new = c.Tanh(c.MatMul(c.ReduceMean(rows, [0]), c.normal(width, width)))
        return [going, c.Concat(rows, new, axis=0), new]

    model = c.giving(*counting(c, body, x))
    if width == 16:
        assert plan_of(model).notes[0].startswith("Loop: too little work in each turn")
    else:
        assert not is_native(check_plan(model, turns(c, 1, 3, n=2), "loop own rename rename"))


def test_a_condition_that_the_loop_does_not_take_stays_on_onnx_runtime():
    c = Case()
    ys = counting(c, lambda i, going, y: [c.Less(i, 2), c.Neg(y)], c.given(3))
    assert not plan_of(c.giving(*ys)).regions


@pytest.mark.parametrize("axes", [(0, 0), (1, -1)])
@pytest.mark.parametrize("backwards", [(0, 0), (1, 0), (0, 1)])
def test_a_scan(axes, backwards):
    c = Case()
    x = c.given(*("m", "n")[:: -1 if axes[0] else 1], 16)
    state = c.given("n", 16)
    ys = c.scan(
        [state],
        [x, c.given("m")],
        lambda h, row, gain: [y := layer(c, c.Add(h, row)), c.Mul(y, gain)],
        scan_input_axes=[axes[0], 0],
        scan_input_directions=[backwards[0], 0],
        scan_output_axes=[axes[1]],
        scan_output_directions=[backwards[1]],
    )
    model = c.giving(ys[0], c.Neg(ys[1]))
    assert is_native(check_plan(model, [c.feed(n=2, m=5), c.feed(n=1, m=1)]))


def looping_branch():
    c = Case()
    test, x = c.given(dtype="bool"), c.given("n", 16)

    def repeated():
        return c.loop(3, "", [x], lambda i, going, y: [going, layer(c, y)])

    (y,) = c.branch(test, repeated, lambda: [layer(c, x)])
    return c.giving(layer(c, y)), both_ways(c, n=4)


def test_small_calls_are_replayed_whichever_way_they_go(monkeypatch):
    model, feeds = looping_branch()
    engine = Engine(model, threads=1)
    for _ in range(2):
        engine.run(feeds[0])
    monkeypatch.setattr(engine.runner.loaded, "run", None)
    for feed in feeds * 2:
        assert_same(engine.run(feed), unoptimised(model).run(None, feed))


@pytest.mark.parametrize("tolerance", [None, 1e-2])
def test_tuning_one_way_serves_both(tolerance, tmp_path):
    model, feeds = looping_branch()
    session = shoal.InferenceSession(
        model.SerializeToString(), threads=1, tolerance=tolerance, cache_dir=tmp_path
    )
    session.tune(feeds[0], budget=1)
    for feed in feeds:
        expected = unoptimised(model).run(None, feed)
        np.testing.assert_allclose(session.run(None, feed), expected, atol=tolerance or 1e-5)
    assert layout(session._engine.plan) == "if known loop own own own"
