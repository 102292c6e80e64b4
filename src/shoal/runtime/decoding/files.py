"""Finds the graphs of a decoder or an encoder-decoder, and what each takes and gives."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any
from weakref import WeakValueDictionary

from shoal.base.cache import Cache, digest, key_of
from shoal.errors import DataError, ModelError, UnsupportedError
from shoal.model.reading.hub import fetch_relative, find_beside, locate, onnx_files
from shoal.model.reading.source import OWN_FILE, ModelSource
from shoal.model.signature import NodeArg

_PAST = re.compile(r"past(_key_values)?(?=[._])")
# optimum's names, which a variant follows with a suffix such as `_quantized`. The best comes first.
_MERGED, _WITH_PAST, _FIRST = "decoder_model_merged", "decoder_with_past_model", "decoder_model"
_ENCODER = "encoder_model"
_DECODER = re.compile(rf"(?:{_MERGED}|{_WITH_PAST}|{_FIRST})(?P<suffix>.*\.onnx)")
_SETTINGS = ("genai_config.json", "config.json")
_EXPORT = "export it with a cache: `optimum-cli export onnx --task TASK-with-past`"


def cache_name(name: str) -> str | None:
    """The output that continues this input, if it is part of a cache."""
    return _PAST.sub("present", name, count=1) if _PAST.match(name) else None


@dataclass(frozen=True)
class GraphFile:
    """One ONNX file, of which no weights have been read.

    In a sequence that is longer than its `short_length`, it computes all tokens in another way.
    LongRoPE turns them by other angles.
    """

    source: ModelSource
    inputs: list[NodeArg]
    outputs: list[NodeArg]
    external_files: list[str]
    short_length: int | None = None

    @property
    def path(self) -> Path:
        assert self.source.path
        return self.source.path

    @property
    def has_cache(self) -> bool:
        return any(cache_name(arg.name) for arg in self.inputs)

    @cached_property
    def digests(self) -> dict[Path, str]:
        """Its own, and those of its external data."""
        source = self.source
        data = {source.neighbour(x): source.neighbour_digest(x) for x in self.external_files}
        return {self.path: source.digest, **data}


@dataclass(frozen=True)
class DecoderFiles:
    """`step` takes the cache. If it cannot start without one, `first` makes it.

    `open_model` turns these into a `Decoder`.
    """

    step: GraphFile
    first: GraphFile | None
    encoder: GraphFile | None

    @cached_property
    def digests(self) -> dict[Path, str]:
        """Of every file that a `Decoder` needs, with the step's first. Its path finds them all."""
        graphs = filter(None, (self.step, self.first, self.encoder))
        found = {path: each for graph in graphs for path, each in graph.digests.items()}
        return found | {path: digest(content) for path, content in self._settings_file.items()}

    @cached_property
    def _settings_file(self) -> dict[Path, bytes]:
        found = filter(None, (find_beside(self.step.path, name) for name in _SETTINGS))
        return {path: path.read_bytes() for path in islice(found, 1)}

    @cached_property
    def settings(self) -> dict[str, Any]:
        """What the files beside the graphs say of the decoder's architecture, if there are any."""
        for path, content in self._settings_file.items():
            try:
                found = json.loads(content)
                return dict(found["model"]["decoder"] if path.name == _SETTINGS[0] else found)
            except (ValueError, LookupError, TypeError) as error:
                raise DataError(
                    f"cannot read the model's settings in {path}: {error}",
                    hint="correct the file, or fetch it again",
                ) from error
        return {}


# A file's digest takes a pass over it, and a pipeline looks for its model again and again.
_IN_USE: WeakValueDictionary[Path, GraphFile] = WeakValueDictionary()


def find_decoder(model: Any, cache_dir: str | os.PathLike[str] | None) -> DecoderFiles | None:
    """Given a folder, a repository or one of the decoder's files. None if nothing has a cache."""
    if not isinstance(model, str | os.PathLike):
        return None
    cache, named = Cache(cache_dir), named_graph(model)
    if not (match := _DECODER.fullmatch(named.name)):
        step = _read(named, cache)
        return DecoderFiles(step, None, None) if step.has_cache else None

    def sibling(stem: str) -> GraphFile | None:
        with suppress(ModelError):
            path = fetch_relative(named, stem + match["suffix"])
            return _read(path, cache)
        return None

    step = _read(named, cache)
    if not step.has_cache:
        step = sibling(_MERGED) or sibling(_WITH_PAST) or step
    if not step.has_cache:
        return None

    def required(stem: str) -> GraphFile:
        return _read(_required(named, stem + match["suffix"]), cache)

    first = required(_FIRST) if step.path.name.startswith(_WITH_PAST) else None
    has_encoder = any(arg.name.startswith("encoder_") for arg in (first or step).inputs)
    return DecoderFiles(step, first, required(_ENCODER) if has_encoder else None)


def require_decoder(model: Any, cache_dir: str | os.PathLike[str] | None) -> DecoderFiles:
    if found := find_decoder(model, cache_dir):
        return found
    if not isinstance(model, str | os.PathLike):
        raise UnsupportedError(
            "generating needs the files that go with a model", hint="give the path of its folder"
        )
    raise UnsupportedError(
        f"model {os.fspath(model)!r} cannot generate, as it takes no cache of past keys and values",
        hint=_EXPORT,
    )


def named_graph(model: str | os.PathLike[str]) -> Path:
    """The model's plain file, or else the best of its decoders."""
    try:
        return locate(model)
    except ModelError:
        with suppress(ModelError):
            for name in _decoders_among(onnx_files(model)):
                return locate(f"{os.fspath(model).rstrip('/')}/{name}")
        raise


def _decoders_among(files: list[str]) -> Iterator[str]:
    for stem in (_MERGED, _WITH_PAST, _FIRST):
        yield from sorted((x for x in files if PurePosixPath(x).name.startswith(stem)), key=len)


def _required(beside: Path, name: str) -> Path:
    try:
        return fetch_relative(beside, name)
    except ModelError as error:
        raise ModelError(
            f"{beside.name} needs {name}, which is not in {beside.parent}",
            hint="copy all of the export's files into one folder",
        ) from error


def _read(path: Path, cache: Cache) -> GraphFile:
    known = _IN_USE.get(path.absolute())
    if not (known and known.source.is_in_place()):
        known = _IN_USE[path.absolute()] = _read_anew(path, cache)
    return known


def _read_anew(path: Path, cache: Cache) -> GraphFile:
    source = ModelSource(path)
    if source.is_in_orts_format():
        return GraphFile(source, [], [], [])
    key = key_of(source.digest, "ends")
    entry = cache.get_json("plans", key)
    if entry is None:
        cache.put_json("plans", key, entry := _ends(source))
    inputs, outputs = ([NodeArg(**arg) for arg in entry[part]] for part in ("inputs", "outputs"))
    return GraphFile(source, inputs, outputs, entry["external"], entry["short_length"])


def _ends(source: ModelSource) -> dict[str, Any]:
    from shoal.model import types
    from shoal.runtime.loading.preparing import parsed_lightly

    def described(value: Any) -> dict[str, Any]:
        shape = types.declared_shape(value.type)
        dims = [types.size_of(dim) for dim in shape.dim] if shape else []
        return asdict(NodeArg(value.name, types.spell(value.type), dims))

    parsed = parsed_lightly(source)
    graph = parsed.model.graph
    weights = {tensor.name for tensor in graph.initializer}
    return {
        "inputs": [described(value) for value in graph.input if value.name not in weights],
        "outputs": [described(value) for value in graph.output],
        "external": [name for name in parsed.external_files if name != OWN_FILE],
        "short_length": next(_compared_lengths(parsed.model), None),
    }


def _compared_lengths(model: Any) -> Iterator[int]:
    """The numbers that its length, or its last position, is tested for passing."""
    from shoal.model.graph.view import OnnxGraph

    measures = {"Greater": "Gather", "GreaterOrEqual": "ReduceMax"}
    for node in OnnxGraph(model).nodes:
        if node.op in measures and node.input(0).maker(measures[node.op]):
            limit = node.input(1).constant()
            if limit is not None and limit.size == 1 and limit.dtype.kind == "i" and limit > 1:
                yield limit.item()
