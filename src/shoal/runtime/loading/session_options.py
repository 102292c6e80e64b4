"""Loading under a user's SessionOptions, some of which only ONNX Runtime can honour."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from itertools import chain, repeat
from typing import Any

from shoal.backends.mixed import General
from shoal.backends.ort import OrtSession, OrtSettings
from shoal.backends.ort_options import Probed, own_options, try_on_probe
from shoal.base.cache import Cache
from shoal.errors import ModelError
from shoal.ir.regions import Plan
from shoal.model.reading.source import ModelSource
from shoal.model.signature import NodeArg, Signature
from shoal.runtime.loading.fallback import Fallback, fallback_session
from shoal.runtime.loading.loaded import Loaded, as_it_stands, left_to_ort, load
from shoal.runtime.loading.seed import would_ignore_seed

_OPTIONS_COMPLETE = "it needs the session options"
_OPTIONS_REPLACE = "the session options replace weights"


def needs_options(plan: Plan) -> bool:
    """Whether the model was left to ONNX Runtime for what only the options hold."""
    return plan in (left_to_ort(_OPTIONS_COMPLETE), left_to_ort(_OPTIONS_REPLACE))


def load_under_options(
    source: ModelSource,
    cache: Cache,
    theirs: OrtSettings,
    adopt: Callable[[Loaded, General], Fallback],
) -> None:
    """As `load`. `adopt` is also given a session of the very file, under the user's settings."""
    options, original = theirs.options, fallback_session(source, {}, theirs, mixed=False)

    def use(loaded: Loaded) -> Fallback:
        if would_ignore_seed(loaded.plan):
            loaded = replace(loaded, plan=left_to_ort("it draws random numbers after set_seed"))
        if not options:
            return adopt(loaded, original)
        probed = Probed(False, {})
        if loaded.probe:
            probed = try_on_probe(options, bytes(loaded.constants.read(loaded.probe)))
        if reason := _why_only_ort(options, loaded, probed):
            return adopt(as_it_stands(source, original, cache, reason), original)
        if not loaded.plan.regions and isinstance(loaded.general, OrtSession):
            loaded = replace(loaded, general=loaded.general.under(theirs))
        return adopt(replace(loaded, signature=_overridden(loaded.signature, probed)), original)

    try:
        ours = replace(theirs, options=options and own_options(like=options))
        fallback = load(source, cache, ours, use)
    except ModelError as refusal:
        if options is None:
            raise
        # The options may bring the operators or the weights that are missing.
        try:
            fallback = use(as_it_stands(source, original, cache, _OPTIONS_COMPLETE))
        except ModelError:
            raise refusal from None
    if options and options.optimized_model_filepath and fallback.original is not fallback.session:
        fallback.original.load()  # Which writes the file.
        fallback.original.unload()


def _overridden(signature: Signature, probed: Probed) -> Signature:
    """With the sizes that the options give to free dimensions. Programs shape feeds by them."""
    by_name: dict[str, int] = {}

    def fixed(old: Any, new: Any) -> Any:
        if type(new) is int and type(old) is not int:
            return by_name.setdefault(old, new) if old else new
        return by_name.get(old, old)

    def overridden(arg: NodeArg) -> NodeArg:
        found = chain(probed.shapes.get(arg.name, ()), repeat(None))
        return replace(arg, shape=list(map(fixed, arg.shape, found)))

    inputs = list(map(overridden, signature.inputs))
    return replace(signature, inputs=inputs, outputs=list(map(overridden, signature.outputs)))


def _why_only_ort(options: Any, loaded: Loaded, probed: Probed) -> str | None:
    if options.enable_profiling:
        if not isinstance(loaded.general, OrtSession):
            warnings.warn(
                "profiling needs ONNX Runtime, whose answer may differ; see `shoal check`",
                stacklevel=2,
            )
        return "ONNX Runtime's profiler was asked for"
    if probed.replaces_weights:
        return _OPTIONS_REPLACE
    return None
