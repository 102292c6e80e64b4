"""Takes on the requests to run a model over recordings.

Most requests are not for these, so all that it takes to decode them is imported late.
"""

import importlib.util
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shoal.base.options import NO_OPTIONS, Options
from shoal.errors import InputError, UnsupportedError
from shoal.model.signature import NodeArg
from shoal.runtime.decoding.files import DecoderFiles, find_decoder
from shoal.tables.media import RECORDINGS
from shoal.tables.readers.media_source import MediaSource
from shoal.tasks import Suggestion
from shoal.tasks.model_files import readable_config
from shoal.tasks.options import TaskOptions
from shoal.tasks.task import Request, Task
from shoal.tasks.transcribe.options import AudioOptions


def takes_audio(model: Any, options: Options) -> bool:
    """By the options and config.json alone."""
    if _is_asked(options):
        return True
    config = readable_config(model)
    return "num_mel_bins" in config or config.has_head("ForCTC")


def transcribing_graphs(
    model: Any, options: Options, cache_dir: Path | None
) -> DecoderFiles | None:
    """The model's graphs, if these options have it transcribe. It is not loaded."""
    if _is_asked(options):
        return _required_graphs(model, cache_dir)
    if options[TaskOptions].task or not takes_audio(model, options):
        return None
    graphs = find_decoder(model, cache_dir)
    return graphs if graphs and graphs.encoder else None


def suggest(model: str, inputs: Sequence[NodeArg], outputs: Sequence[NodeArg]) -> Suggestion | None:
    if not transcribing_graphs(model, NO_OPTIONS, None):
        return None
    return Suggestion("recordings/ -o transcripts.csv", "The task is transcribe.")


def bind(request: Request) -> Task | None:
    model, options = request.model, request.options
    graphs = transcribing_graphs(model, options, request.cache_dir)
    if not (graphs or _has_recordings(request)):
        return None
    graphs = graphs or _required_graphs(model, request.cache_dir)
    if others := options.flags_beyond("task", "tokenizer", *AudioOptions.options()):
        raise InputError(
            f"{others[0]} does not go with transcribing",
            hint="leave it out; --audio COLUMN says where a table has its recordings",
        )
    if importlib.util.find_spec("av") is None:
        raise UnsupportedError(
            "reading recordings needs PyAV, which is not installed",
            hint="install shoal's extra `audio` (pip install '.[audio]' in its folder)",
        )
    from shoal.tasks.transcribe.transcribing import TranscribeTask

    return TranscribeTask(request, graphs)


def _is_asked(options: Options) -> bool:
    return options[TaskOptions].task == "transcribe" or AudioOptions in options


def _has_recordings(request: Request) -> bool:
    source = request.source
    if isinstance(source, MediaSource):
        return source.medium is RECORDINGS
    if not (takes_audio(request.model, request.options) and source.estimate_rows()):
        return False
    from shoal.tasks.media.binding import MediaBinder

    return bool(MediaBinder(request, RECORDINGS).candidates())


def _required_graphs(model: Any, cache_dir: Path | None) -> DecoderFiles:
    graphs = find_decoder(model, cache_dir)
    if graphs and graphs.encoder:
        return graphs
    if readable_config(model).has_head("ForCTC"):
        raise UnsupportedError(
            "the model transcribes by CTC, and shoal does so only with an encoder and a decoder",
            hint="use a Whisper model, or give this one a column of samples to get its logits",
        )
    name = repr(os.fspath(model)) if isinstance(model, str | os.PathLike) else "in memory"
    raise UnsupportedError(
        f"the model {name} cannot transcribe, as it is not an encoder and a decoder with a cache",
        hint="give the folder of a Whisper model, as `optimum-cli export onnx "
        "--task automatic-speech-recognition-with-past` writes it",
    )
