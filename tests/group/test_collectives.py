import functools

import ml_dtypes
import numpy as np
import pytest
from group.teams import team

from shoal import ShoalError
from shoal.group import algorithms

TEAMS = {
    "alone": ["auto"],
    "shared pair": ["auto"] * 2,
    "tcp pair": ["tcp"] * 2,
    "mixed three": ["auto", "tcp", "auto"],
    "mixed tree": ["auto", "auto", "tcp"] + ["auto"] * (algorithms.DIRECT_MEMBERS - 1),
}
FOLDS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
DTYPES = [*"?bBhHiIlLefdgFDG", ">f4", ml_dtypes.bfloat16]
LAYOUTS = {
    "scalar": lambda x: x[0, ...],
    "empty": lambda x: x[:0].reshape(0, 3),
    "no columns": lambda x: x[:0].reshape(5, 0),
    "fewer than members": lambda x: x[:2],
    "one piece": lambda x: x[:30_000],
    "many pieces": lambda x: x,
    "stepped": lambda x: x[::-3],
    "transposed": lambda x: x[:700_000].reshape(700, 1000).T,
    "forty axes": lambda x: x[:6].reshape((1,) * 38 + (2, 3)).T,
    "repeated": lambda x: np.broadcast_to(x[:7], (9, 7)),
}


@pytest.fixture(scope="module", params=TEAMS)
def members(request):
    with team(*TEAMS[request.param]) as members:
        yield members


def inputs(members, layout):
    """Whole numbers, so that the order of a sum cannot matter; read-only, so nobody writes."""
    whole = np.random.default_rng(0).integers(-99, 99, (len(members), 900_001)).astype(np.float32)
    whole.flags.writeable = False
    return [LAYOUTS[layout](row) for row in whole]


def same(got, expected):
    if expected is None or isinstance(expected, list):
        assert type(got) is type(expected), got
        for pair in zip(got or [], expected or [], strict=True):
            same(*pair)
    else:
        assert isinstance(got, np.ndarray), got
        np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_collective_on_every_layout(members, layout):
    xs, size = inputs(members, layout), len(members)
    total, root = np.asarray(sum(xs)), size // 2

    def at_root(value):
        return [value if rank == root else None for rank in range(size)]

    same(members.each(lambda g: g.all_reduce(xs[g.rank])), [total] * size)
    same(members.each(lambda g: g.reduce(xs[g.rank], "sum", root)), at_root(total))
    same(members.each(lambda g: g.broadcast(at_root(xs[0])[g.rank], root)), [xs[0]] * size)
    same(members.each(lambda g: g.scatter(at_root(xs)[g.rank], root)), xs)
    same(members.each(lambda g: g.gather(xs[g.rank], root)), at_root(xs))
    same(members.each(lambda g: g.all_gather(xs[g.rank])), [xs] * size)
    if total.ndim:
        same(members.each(lambda g: g.reduce_scatter(xs[g.rank])), np.array_split(total, size))
    assert members.each(lambda g: g.barrier()) == [None] * size


@pytest.mark.parametrize("op", FOLDS)
def test_every_dtype(members, op):
    for dtype in DTYPES:
        xs = list(np.random.default_rng(1).integers(0, 3, (len(members), 11)).astype(dtype))
        total = functools.reduce(FOLDS[op], xs).astype(dtype)

        def work(g, xs=xs):
            x = xs[g.rank]
            return [g.all_reduce(x, op), g.broadcast(g.reduce(x, op)), g.reduce_scatter(x, op)]

        same(members.each(work), [[total, total, s] for s in np.array_split(total, len(members))])


def test_parts_of_unequal_size(members):
    parts = [
        np.arange(rank**2 * 50_000).reshape(rank, rank * 50_000) for rank in range(len(members))
    ]
    same(members.each(lambda g: g.scatter(None if g.rank else parts)), parts)
    same(members.each(lambda g: g.all_gather(parts[g.rank])), [parts] * len(members))
    same(members.each(lambda g: g.gather(parts[g.rank]))[0], parts)


@pytest.mark.parametrize("length", [5, 40_000, 400_001])
def test_rounding_is_the_same_on_all_members_and_on_all_transports(members, length):
    xs = np.random.default_rng(2).standard_normal((len(members), length), np.float32)
    with team(*["tcp"] * len(members)) as others:
        sums = [t.each(lambda g: g.all_reduce(xs[g.rank]).tobytes()) for t in (members, others)]
    assert len({*sums[0], *sums[1]}) == 1
    np.testing.assert_allclose(np.frombuffer(sums[0][0], np.float32), xs.sum(0), atol=1e-5)


@pytest.mark.parametrize("rows", [3, 1000])
def test_a_strided_out_is_filled_and_returned(members, rows):
    def work(g):
        both = np.ones((rows, 300, 2))
        x, out = both[..., 0], both[..., 1]
        return g.all_reduce(x, out=out) is out and (out == g.size).all() and (x == 1).all()

    assert members.each(work) == [True] * len(members)


def test_no_result_is_a_view_of_an_input(members):
    x = np.ones(3)

    def work(g):
        results = [g.all_reduce(x), g.broadcast(x), g.scatter([x] * g.size), *g.all_gather(x)]
        return any(np.shares_memory(result, x) for result in results)

    assert members.each(work) == [False] * len(members)


def test_an_overflow_is_infinity_whatever_numpy_was_told(members):
    def work(g):
        with np.errstate(all="raise"):
            return g.all_reduce(np.float16([60_000]))

    expected = np.float16([np.inf if len(members) > 1 else 60_000])
    same(members.each(work), [expected] * len(members))


DISSENTS = {
    "barrier()": lambda g: g.barrier(),
    "float64 (4,)": lambda g: g.all_reduce(np.ones(4)),
    "float64 (900000,)": lambda g: g.all_reduce(np.ones(900_000)),
    "int8 (3,)": lambda g: g.all_reduce(np.ones(3, np.int8)),
    "op=max": lambda g: g.all_reduce(np.ones(3), "max"),
    "broadcast(root=0)": lambda g: g.broadcast(np.ones(3)),
    "update(min_size=1)": lambda g: g.update(),
}


@pytest.mark.parametrize("call", DISSENTS)
def test_a_disagreement_names_the_members_to_all_and_harms_nothing(members, call):
    for odd in {members[0], members[-1]} if len(members) > 1 else ():
        for error in members.each(
            lambda g, odd=odd: DISSENTS[call](g) if g is odd else g.all_reduce(np.ones(3))
        ):
            assert isinstance(error, ShoalError)
            assert call in str(error)
            assert all(g.id in str(error) for g in members)
    assert members.each(lambda g: g.all_reduce(1)) == [len(members)] * len(members)


def in_place(g):
    x = np.ones(4)
    return g.all_reduce(x[:3], out=x[1:])


class Tensor:
    def __array__(self, *_, **__):
        raise RuntimeError("it requires grad")


MISTAKES = {
    "overlaps": in_place,
    "`out` is float32": lambda g: g.all_reduce(np.ones(3), out=np.ones(3, np.float32)),
    "`out` is list": lambda g: g.all_reduce(np.ones(1), out=[0]),
    "read-only": lambda g: g.all_reduce(np.ones(3), out=np.broadcast_to(0.0, 3)),
    "no reduction 'mean'": lambda g: g.reduce(np.ones(3), "mean"),
    "no reduction []": lambda g: g.all_reduce(np.ones(3), []),
    "dtype object": lambda g: g.all_reduce(np.array([{}])),
    "dtype <U1": lambda g: g.all_gather("a"),
    "not an array": lambda g: g.gather([[1], [1, 2]]),
    "`x` is None": lambda g: g.broadcast(None),
    "`root` is -1": lambda g: g.gather(1, root=-1),
    "`parts` has 99": lambda g: g.scatter([1] * 99),
    "`parts` is a dict": lambda g: g.scatter(dict.fromkeys(range(g.size), np.ones(2))),
    "masked": lambda g: g.all_reduce(np.ma.array([1, 2], mask=[0, 1])),
    "requires grad": lambda g: g.all_reduce(Tensor()),
    "no axis": lambda g: g.reduce_scatter(1.0),
    "`min_size` is 'a'": lambda g: g.update("a"),
}


def test_one_members_mistake_is_an_error_on_all(members):
    for cause, mistake in MISTAKES.items():
        for error in members.each(lambda g, call=mistake: g.barrier() if g.rank else call(g)):
            assert isinstance(error, ShoalError)
            assert cause in str(error)
    assert members.each(lambda g: g.all_reduce(1)) == [len(members)] * len(members)
