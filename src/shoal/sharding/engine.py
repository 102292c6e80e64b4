"""A model split over a group, as one member sees it. Every method but `explain` is a collective.

Each call first makes sure that the model is divided among the present members, which is also all
that the constructor does. So a newcomer's constructor pairs with whatever the others call next.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from shoal.base.cache import Cache, digest
from shoal.base.memory import release_freed
from shoal.base.plurals import counted
from shoal.errors import InputError, lacks_memory, needs_whole_model
from shoal.group import Group, MembershipChanged
from shoal.runtime.batching import Batching
from shoal.runtime.boundary.feeds import Feed, check_run_options, checked_samples
from shoal.runtime.model import Model, RunReport
from shoal.sharding import resources
from shoal.sharding.agreement import compared, fingerprint, together
from shoal.sharding.part import ModelPart, Trace
from shoal.sharding.split.program import MemberProgram
from shoal.sharding.stored import StoredModel
from shoal.tuning.logs.records import Record

T = TypeVar("T")

_log = logging.getLogger("shoal")


@dataclass(frozen=True)
class ShardSettings:
    """`load` makes an engine of a segment and a number of threads.

    Without `threads`, the members on one machine share its CPUs. `ort_options` are the user's.
    """

    load: Callable[[Any, int], Model]
    threads: int | None = None
    cache_dir: str | os.PathLike[str] | None = None
    ort_options: Any = None


class ShardedEngine(Model):
    """Arguments are checked together, so that one member's bad argument is an error on all."""

    info: StoredModel

    def __init__(self, group: Group, model: Any, settings: Callable[[], ShardSettings]) -> None:
        self._group, self._process = group, os.getpid()
        self._busy = threading.Lock()
        self._members: list[str] | None = None
        self._part: ModelPart | None = None
        self._did_fit = False
        self.report = RunReport()
        self._open: Callable[[], StoredModel] = partial(self._open_model, model, settings)
        self._survive(lambda: None)

    @property
    def batching(self) -> Batching:
        return Batching(self.info)

    def run(
        self, feed: Feed, outputs: Sequence[str] | None = None, options: Any = None
    ) -> list[Any]:
        """The outputs that this member asks for, given the feed that all must give."""
        return self.info.outputs_from_core(*self.run_core(feed, outputs, options))

    def run_on_device(self, feed: Feed, outputs: Sequence[str] | None, options: Any) -> list[Any]:
        return self.run_core(feed, outputs, options, keep_on_device=True)[1]

    def run_batches(
        self, feeds: Iterable[Feed], outputs: Sequence[str] | None = None
    ) -> Iterator[list[Any]]:
        for feed in feeds:
            yield self.info.edges.from_core(*self.run_core(feed, outputs), dicts=False)

    def run_core(
        self,
        feed: Feed,
        outputs: Sequence[str] | None,
        options: Any = None,
        *,
        keep_on_device: bool = False,
    ) -> tuple[Sequence[str], list[Any]]:
        """The names and values of the outputs, with maps still as tensors."""

        def check() -> tuple[Feed, Sequence[str]]:
            if keep_on_device:
                raise needs_whole_model("`keep_on_device`")
            if options is not None:
                check_run_options(options)
                if options.terminate:
                    raise InputError("the run was stopped", "set `run_options.terminate` to False")
            return self._checked(feed), self.info.boundary.outputs(outputs)

        def attempt() -> tuple[Sequence[str], list[Any]]:
            feed, names = together(self._group, check, lambda x: self._facts("run", x[0]))
            values = dict(zip(self.info.boundary.names, self._run(feed), strict=True))
            return names, [values[name] for name in names]

        return self._survive(attempt)

    def tune(
        self, feeds: Sequence[Feed], budget: float, records: list[Record] | None = None
    ) -> list[Record]:
        start = time.monotonic()
        checked: list[tuple[list[Feed], float]] = []

        def check() -> tuple[list[Feed], float]:
            if not checked:  # The feeds may be an iterator.
                samples, seconds = checked_samples(feeds, budget)
                checked.append((list(map(self._checked, samples)), start + seconds))
            return checked[0]

        def attempt() -> None:
            feeds, deadline = together(self._group, check, lambda x: self._facts("tune", x[0]))
            distinct = {repr(self.info.sizes(feed)): feed for feed in feeds}
            traces = []
            for feed in distinct.values():
                if self._group.all_reduce(np.array(time.monotonic() < deadline), "min"):
                    traces.append(self._trace(feed))
            if traces:
                together(self._group, partial(self._loaded.tune, traces, deadline))

        self._survive(attempt)
        return []

    def is_tuned(self, feed: Feed) -> bool:
        def attempt() -> bool:
            check = partial(self._checked, feed)
            trace = self._trace(together(self._group, check, partial(self._facts, "is_tuned")))
            return bool(self._group.all_reduce(np.array(self._loaded.is_tuned(trace)), "min"))

        return self._survive(attempt)

    def explain(self) -> str:
        part, total = self._part, self.info.weight_bytes
        if part is None:
            return "not loaded: the next run divides the model among the members"
        (rank, members), program = part.place, part.program
        held = f"{program.bytes:,} of the {total:,} bytes of weights"
        lines = [f"split into {counted(members, 'shard')}; this is rank {rank}, which holds {held}"]
        lines += [*program.split, *program.ignored, *part.explain(), *self.info.edges.notes]
        return "\n".join(lines)

    @property
    def _loaded(self) -> ModelPart:
        assert self._part
        return self._part

    def _survive(self, attempt: Callable[[], T]) -> T:
        if os.getpid() != self._process:
            raise InputError(
                "a session with a `group` cannot be used in a forked process",
                hint="join the group in that process, and make its own session there",
            )
        with self._busy:
            while True:
                try:
                    if self._members != self._group.members:
                        self._divide()
                    return attempt()
                except MembershipChanged as change:
                    left = counted(self._group.size, "member")
                    _log.warning("%s; dividing the model among %s", change.message, left)
                except BaseException as error:
                    # As in the group's own calls, an interrupted member has left.
                    if not isinstance(error, Exception):
                        self._group.close()
                    raise

    def _divide(self) -> None:
        group, self._members = self._group, None
        model = together(group, self._open, lambda _: self._facts("load"))
        self._open = lambda: model  # Which lets go of the caller's copy.
        place = group.rank, group.size
        if self._part and self._part.place != place:
            self._part = None
            release_freed()
        program = together(
            group,
            lambda: self._part.program if self._part else model.program(*place),
            lambda program: {"split": digest(repr(program.exchanges).encode())},
        )
        threads, shortage = resources.claim(group, 0 if self._part else program.bytes)
        if shortage:
            raise resources.does_not_fit(model.source.name, group.size, self._did_fit, shortage)
        together(group, partial(self._load, program, self._settings.threads or threads))
        self._members, self._did_fit = group.members, True

    def _open_model(self, model: Any, settings: Callable[[], ShardSettings]) -> StoredModel:
        if not hasattr(self, "info"):
            self._settings = settings()
            stored = StoredModel(model, Cache(self._settings.cache_dir))
            if self._settings.ort_options is not None:
                stored.refuse_replaced_weights(self._settings.ort_options)
            self.info = stored
        return self.info

    def _load(self, program: MemberProgram, threads: int) -> None:
        if self._part:
            return
        group, load = self._group, self._settings.load
        try:
            place = group.rank, group.size
            self._part = ModelPart(self.info, program, place, lambda recipe: load(recipe, threads))
        except Exception as error:
            if not lacks_memory(error):
                raise
        else:
            for note in program.ignored[:1]:
                _log.warning("%s; `explain` lists all such annotations", note)
            return
        # Outside the handler, whose traceback holds on to all that had been loaded.
        release_freed()
        detail = (
            f"rank {group.rank} ran out while it loaded {program.bytes / 1e6:,.1f} MB of weights"
        )
        raise resources.does_not_fit(self.info.source.name, group.size, self._did_fit, detail)

    def _checked(self, feed: Feed) -> Feed:
        checked = self.info.checked(feed)
        self.info.sizes(checked)
        return checked

    def _facts(self, call: str, feed: Any = None) -> dict[str, str]:
        facts = {"call": call, "model": digest(repr(self.info.digests).encode())[:16]}
        if feed is not None:
            facts["feed"] = f"digest {fingerprint(feed)}"
        return facts

    def _run(self, feed: Feed, trace: Trace | None = None) -> list[Any]:
        group = self._group
        outputs, differing = compared(
            group,
            partial(self._loaded.run, group, feed, trace),
            lambda outputs: {"outputs": fingerprint(outputs)},
            is_midway=True,
        )
        if not differing:
            return outputs
        # Members with other CPUs or other kernels round differently, yet must get one answer.
        return [
            group.broadcast(x) if isinstance(x, np.ndarray) and x.dtype.kind in "biuf" else x
            for x in outputs
        ]

    def _trace(self, feed: Feed) -> Trace:
        trace: Trace = {}
        self._run(feed, trace)
        return trace
