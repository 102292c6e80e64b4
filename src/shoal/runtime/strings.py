"""Turns a feed's strings into the codes that the model's core takes. See `analysis.strings`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shoal.backends.cpu.python_objects import ObjectLoops
from shoal.base.cache import Cache
from shoal.model.signature import Edge, Signature
from shoal.runtime.feeds import checker

_OBJECT, _CODE = np.dtype(object), np.dtype(np.int64)


class StringInputs:
    """`signature` is the model's own, in which the `edges` are strings."""

    def __init__(self, edges: Sequence[Edge], signature: Signature, cache: Cache) -> None:
        self._look_up = ObjectLoops(cache).look_up
        self._tables = [(e.name, {key: i for i, key in enumerate(e.keys)}) for e in edges]
        self._checks = {arg.name: checker(arg) for arg in signature.inputs}

    def coded(self, feed: Any) -> Any:
        """Whatever else is wrong with the feed is left to the boundary."""
        if type(feed) is not dict and not isinstance(feed, Mapping):
            return feed
        coded, look_up = dict(feed), self._look_up
        for name, table in self._tables:
            if name not in coded:
                continue
            strings = coded[name]
            if type(strings) is not np.ndarray or strings.dtype is not _OBJECT:
                strings = self._checks[name](strings)
            codes = coded[name] = np.empty(strings.shape, _CODE)
            try:
                look_up(strings.ravel(), codes, codes.size, table)
            except TypeError:  # Bytes are decoded, and the rest is refused.
                look_up(self._checks[name](strings).ravel(), codes, codes.size, table)
        return coded
