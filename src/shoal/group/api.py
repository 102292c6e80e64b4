"""The public face of a member: checks the arguments, and names each call for the others."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, Literal, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from shoal.base.recent import Recent
from shoal.errors import InputError
from shoal.group import algorithms, arrays
from shoal.group.agent import DEFAULT_TIMEOUT, Agent
from shoal.group.algorithms import NOTHING, meet
from shoal.group.epoch import Epoch
from shoal.group.member import Member
from shoal.group.transport import native, sockets
from shoal.group.transport.frames import Kind, Label
from shoal.group.transport.links import Array

T = TypeVar("T")
Transport = Literal["auto", "tcp"]

_BARRIER: Label = (Kind.TopologySetup, "barrier()")


def create(
    host: str = "127.0.0.1",
    port: int = 0,
    *,
    secret: str,
    timeout: float = DEFAULT_TIMEOUT,
    transport: Transport = "auto",
) -> "Group":
    """Start a group of one. Others join through its `address`, and enter in `update`."""
    _check_place(host, port)
    agent = _agent(secret, timeout, transport, founder=True)
    agent.found(host, port)
    return Group(Member(agent))


def join(
    address: str,
    *,
    secret: str,
    timeout: float | None = None,
    transport: Transport = "auto",
    host: str | None = None,
    port: int = 0,
) -> "Group":
    """Enter through any member's address. Returns once the members admit it in `update`.

    By default it takes the group's timeout, and listens on the interface that leads to `address`.
    """
    sockets.split(address)
    _check_place("any" if host is None else host, port)
    agent = _agent(secret, timeout, transport, founder=False)
    agent.join(address, host, port)
    return Group(Member(agent))


def _check_place(host: object, port: object) -> None:
    if not (isinstance(host, str) and host and isinstance(port, int) and 0 <= port < 65536):
        raise InputError(
            f"cannot listen on host {host!r} and port {port!r}",
            "give a name or IP address, and a port from 0 (any) to 65535",
        )


def _agent(secret: str, timeout: float | None, transport: str, *, founder: bool) -> Agent:
    if not isinstance(secret, str) or not secret:
        raise InputError("`secret` must be a string, not empty", "use `secrets.token_hex()`")
    if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
        raise InputError(f"`timeout` is {timeout!r}", "give a positive number of seconds")
    if transport not in ("auto", "tcp"):
        raise InputError(f"there is no transport {transport!r}", "use 'auto' or 'tcp'")
    share = transport == "auto" and native.CAN_SHARE
    key = secret.encode(errors="surrogatepass")
    return Agent(key, timeout and float(timeout), share=share, founder=founder)


class Group:
    """One member's handle. Every member makes the same calls in the same order.

    Each call returns on all survivors, with all of `members` as contributors, or raises
    `MembershipChanged` on all of them. No call changes its input or returns a view of it.
    """

    def __init__(self, member: Member) -> None:
        self._member = member
        self._reductions: Recent[tuple[Label, np.ufunc, bool]] = Recent()

    @property
    def id(self) -> str:
        return self._member.agent.id

    @property
    def address(self) -> str:
        return self._member.agent.address

    @property
    def members(self) -> list[str]:
        """The ids by rank, the most senior first."""
        return list(self._member.epoch.view.members)

    @property
    def rank(self) -> int:
        return self._member.epoch.rank

    @property
    def size(self) -> int:
        return self._member.epoch.size

    def __repr__(self) -> str:
        return f"<Group member {self.id} at {self.address}, rank {self.rank} of {self.size}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Leave. The first operation that lacks this member raises `MembershipChanged`."""
        self._member.close()

    def update(self, min_size: int = 1) -> None:
        """Admit everyone who is waiting, as soon as that makes at least `min_size` members."""
        try:
            min_size = _integer(min_size, "min_size", 1 << 31)
        except InputError as error:
            self._member.refuse(Kind.UpdateTopology, error)
        self._member.update(min_size)

    def changes_pending(self) -> bool:
        """Whether someone waits to join, or has been lost.

        It waits for no other member's call, yet members that ask at the same point in their
        programs get the same answer, unless a loss is about to make the next call raise on all of
        them. So `if g.changes_pending(): g.update()` is safe.
        """
        return self._member.changes_pending()

    def barrier(self) -> None:
        self._member.run(_BARRIER, meet)

    def all_reduce(self, x: ArrayLike, op: str = "sum", out: Array | None = None) -> Array:
        """Everyone's `x` folded by "sum", "prod", "min" or "max", with the same bits everywhere."""
        member = self._member
        try:
            x = x if type(x) is np.ndarray else arrays.numeric(x)
            key = (op if type(op) is str else None, x.dtype, x.shape, member.epoch.size)
            label, fold, small = self._reductions.get(key) or self._plan(key, x, op)
            if out is None:
                out = np.empty(x.shape, x.dtype)
            else:
                arrays.check_out(out, x)
        except InputError as error:
            member.refuse(Kind.AllReduce, error)
        if small and out.flags.c_contiguous:
            member.run(label, meet, x.ravel(), fold, np.asarray(out).ravel())
        else:
            member.run(label, algorithms.all_reduce, x, fold, np.asarray(out))
        return out

    def _plan(self, key: Any, x: Array, op: str) -> tuple[Label, np.ufunc, bool]:
        epoch = self._member.epoch
        fold, name = arrays.fold_named(op)
        label = (Kind.AllReduce, f"all_reduce({_typed(arrays.numeric(x))}, op={name})")
        small = 0 < x.nbytes <= epoch.wiring.piece and algorithms.rides_along(epoch, x, fold)
        return self._reductions.put(key, (label, fold, small))

    def reduce(self, x: ArrayLike, op: str = "sum", root: int = 0) -> Array | None:
        """Like `all_reduce`, but only the root gets the result."""
        try:
            x, (fold, name), root = arrays.numeric(x), arrays.fold_named(op), self._root(root)
        except InputError as error:
            self._member.refuse(Kind.Reduce, error)
        label = (Kind.Reduce, f"reduce({_typed(x)}, op={name}, root={root})")
        return self._run(label, algorithms.reduce, x, fold, root)

    def reduce_scatter(self, x: ArrayLike, op: str = "sum") -> Array:
        """This rank's share of the reduction, with axis 0 split as `numpy.array_split` does."""
        try:
            x, (fold, name) = arrays.numeric(x), arrays.fold_named(op)
            if not x.ndim:
                raise InputError("`x` has no axis to split", "use `all_reduce` for a scalar")
        except InputError as error:
            self._member.refuse(Kind.ReduceScatter, error)
        label = (Kind.ReduceScatter, f"reduce_scatter({_typed(x)}, op={name})")
        return self._run(label, algorithms.reduce_scatter, x, fold)

    def broadcast(self, x: ArrayLike | None = None, root: int = 0) -> Array:
        """The root's `x`. The others pass None."""
        try:
            root = self._root(root)
            x = arrays.numeric(x) if root == self.rank else NOTHING
        except InputError as error:
            self._member.refuse(Kind.Broadcast, error)
        return self._run((Kind.Broadcast, f"broadcast(root={root})"), algorithms.broadcast, x, root)

    def scatter(self, parts: Sequence[ArrayLike] | Array | None = None, root: int = 0) -> Array:
        """This rank's entry of the root's `parts`, which may differ in shape. Others pass None."""
        try:
            root = self._root(root)
            shares = self._shares(parts) if root == self.rank else []
        except InputError as error:
            self._member.refuse(Kind.Scatter, error)
        return self._run((Kind.Scatter, f"scatter(root={root})"), algorithms.scatter, shares, root)

    def gather(self, x: ArrayLike, root: int = 0) -> list[Array] | None:
        """Everyone's `x` by rank, on the root only. Shapes may differ."""
        try:
            x, root = arrays.numeric(x), self._root(root)
        except InputError as error:
            self._member.refuse(Kind.Gather, error)
        label = (Kind.Gather, f"gather({x.dtype}, root={root})")
        return self._run(label, algorithms.gather, x, root)

    def all_gather(self, x: ArrayLike) -> list[Array]:
        """Everyone's `x` by rank. Shapes may differ."""
        try:
            x = arrays.numeric(x)
        except InputError as error:
            self._member.refuse(Kind.AllGather, error)
        return self._run((Kind.AllGather, f"all_gather({x.dtype})"), algorithms.all_gather, x)

    def _run(self, label: Label, move: Callable[..., T], *arguments: object) -> T:
        def work(epoch: Epoch, label: Label) -> T:
            meet(epoch, label)
            return move(epoch, label, *arguments)

        return self._member.run(label, work)

    def _root(self, root: int) -> int:
        return _integer(root, "root", self.size)

    def _shares(self, parts: Any) -> list[Array]:
        if isinstance(parts, Mapping | Set):
            raise InputError(f"`parts` is a {type(parts).__name__}", "pass a list, ordered by rank")
        shares = list(parts) if np.iterable(parts) else []
        if len(shares) != self.size:
            raise InputError(
                f"`parts` has {len(shares)} arrays for {self.size} members",
                "pass one for each rank, such as `np.array_split(x, g.size)`",
            )
        return [arrays.numeric(share, f"parts[{rank}]") for rank, share in enumerate(shares)]


def _typed(x: Array) -> str:
    return f"{x.dtype} {x.shape}"


def _integer(value: Any, name: str, limit: int) -> int:
    if not isinstance(value, int | np.integer) or not 0 <= value < limit:
        raise InputError(f"`{name}` is {value!r}", f"give an integer from 0 to {limit - 1}")
    return operator.index(value)
