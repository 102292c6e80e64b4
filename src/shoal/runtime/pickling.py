"""What a session is made from, in a form that can be pickled for another process.

Kernels and threads cannot travel, and need not: the other process finds the kernels in the cache.
"""

import os
import secrets
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from shoal.backends.ort_options import own_options
from shoal.base.cache import Cache
from shoal.errors import ModelError, UnsupportedError
from shoal.model.reading.source import ModelSource
from shoal.runtime.devices import load_engine
from shoal.runtime.engine import Engine
from shoal.runtime.loading.session_options import needs_options

# A pool may unpickle one session for every task, so the last few keep their engines.
_MOST_KEPT = 4
_taken_over: dict[tuple[str, str], Engine] = {}


@dataclass
class EngineRecipe:
    """`keywords` are the engine's. Once unpickled, `model` is a path or bytes, `options` a dict.

    `only_ort` says why, if the model is one that shoal could not even try to compile.
    """

    model: Any
    options: Any
    keywords: dict[str, Any]
    device: str = "cpu"
    token: str = field(default_factory=secrets.token_hex)
    digests: list[str] | None = None
    needs_options: bool = False
    only_ort: str = ""

    def ort_options(self) -> Any:
        is_unpickled = isinstance(self.options, dict)
        return own_options(like=SimpleNamespace(**self.options)) if is_unpickled else self.options

    def load(self) -> Engine:
        options = self.ort_options()
        engine = load_engine(self.model, device=self.device, ort_options=options, **self.keywords)
        if self.digests not in (None, engine.info.digests):
            raise ModelError(
                f"{engine.info.source.name} has changed since the pickled session loaded it",
                hint="make the session again, from the model as it is now",
            )
        self.digests = engine.info.digests
        self.needs_options = needs_options(engine.plan)
        is_profiled = options and options.enable_profiling
        is_foreign = self.needs_options or is_profiled or engine.info.source.is_in_orts_format()
        self.only_ort = engine.plan.notes[0] if is_foreign else ""
        # The other process may have another working directory, or another environment.
        self.keywords = self.keywords | {"cache_dir": Cache(self.keywords["cache_dir"]).folder}
        return engine

    def take_over(self) -> Engine:
        key = self.token, self.device
        kept = _taken_over.pop(key, None)
        engine = _taken_over[key] = kept or self.load()
        for old in list(_taken_over)[:-_MOST_KEPT]:
            _taken_over.pop(old, None)
        return engine

    def __getstate__(self) -> dict[str, Any]:
        if self.needs_options:
            raise UnsupportedError(
                "the session cannot be pickled: its model needs weights or operators "
                "from its SessionOptions, which cannot be copied",
                hint="make the session in the other process, or start that with `fork`",
            )
        model, options = self.model, self.options
        if isinstance(model, ModelSource):
            has_other_files = len(self.digests or ()) > 1
            is_named = model.path and (has_other_files or model.is_in_place())
            model = os.fspath(model.path or "") if is_named else bytes(model.read())
        if options is not None and not isinstance(options, dict):
            found = ((name, getattr(options, name)) for name in dir(options) if name[0] != "_")
            options = {name: value for name, value in found if not callable(value)}
        return vars(self) | {"model": model, "options": options}
