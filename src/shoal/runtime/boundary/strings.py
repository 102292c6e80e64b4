"""Turns a feed's strings into the codes that the model's core takes. See `analysis.strings`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shoal.backends.cpu.python_objects import ObjectLoops, vocabulary
from shoal.base.cache import Cache
from shoal.errors import InputError
from shoal.model.signature import Edge, Signature
from shoal.runtime.boundary.feeds import Feed, checker

_OBJECT, _CODE = np.dtype(object), np.dtype(np.int64)


class StringInputs:
    """`signature` is the model's own, in which the `edges` are strings."""

    def __init__(self, edges: Sequence[Edge], signature: Signature, cache: Cache) -> None:
        self._look_up = ObjectLoops(cache).look_up
        self._tables = [(e.name, vocabulary(e.keys)) for e in edges]
        self._checks = {arg.name: checker(arg) for arg in signature.inputs}

    def coded(self, feed: Any) -> Any:
        """Whatever else is wrong with the feed is left to the boundary."""
        if type(feed) is not dict and not isinstance(feed, Mapping):
            return feed
        try:
            return self._coded(feed)
        except TypeError:  # The checks decode bytes, and refuse anything else.
            given = (name for name, _ in self._tables if name in feed)
            return self._coded({**feed, **{name: self._checks[name](feed[name]) for name in given}})

    def _coded(self, feed: Feed) -> dict[str, Any]:
        coded = dict(feed)
        jobs: list[Any] = []
        for name, (table, memo) in self._tables:
            if name in coded:
                strings = coded[name]
                if type(strings) is not np.ndarray or strings.dtype != _OBJECT:
                    strings = self._checks[name](strings)
                codes = coded[name] = np.empty(strings.shape, _CODE)
                jobs += strings.ravel(), codes, codes.size, table, memo
        try:
            self._look_up(jobs)
        except UnicodeEncodeError as error:
            raise InputError(
                f"the string {error.object!r} is not valid Unicode", "remove its lone surrogates"
            ) from error
        return coded
