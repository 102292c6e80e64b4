"""The task `transcribe`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import pyarrow as pa

from shoal.base.options import Options
from shoal.errors import DataError, UnsupportedError
from shoal.model.signature import NodeArg
from shoal.runtime.decoding.files import DecoderFiles
from shoal.tables.media import RECORDINGS
from shoal.tables.readers.media_source import MediaSource, stamp_files
from shoal.tasks.generate.answers.text import without_spaces
from shoal.tasks.generate.decoding.loop import DecodingTask
from shoal.tasks.limits import FeedLimits
from shoal.tasks.media.binding import MediaBinder
from shoal.tasks.media.linked_files import linked_media
from shoal.tasks.model_files import tokenizer_file
from shoal.tasks.outputs.results import ResultColumn
from shoal.tasks.task import Identity, Minibatch, Request
from shoal.tasks.text.options import TextOptions
from shoal.tasks.text.recipe import Tokenizing
from shoal.tasks.text.tokens.tokenizer import Tokenizer
from shoal.tasks.transcribe.features import Features
from shoal.tasks.transcribe.feeder import RECORDING, ROWS_AT_ONCE, AudioFeeder
from shoal.tasks.transcribe.options import AudioOptions
from shoal.tasks.transcribe.recipe import PREPROCESSOR, SpeechRecipe
from shoal.tasks.transcribe.transcriber import Transcriber

_SEGMENT = pa.struct({"start": pa.float64(), "end": pa.float64(), "text": pa.string()})
# For a worker that cannot open a file, and so gets it whole.
_MOST_SENT_BYTES = 1 << 30


class TranscribeTask(DecodingTask):
    feeder: AudioFeeder
    remedy = "replace or remove the recording"
    rows_at_once = ROWS_AT_ONCE
    combined_fields = (
        pa.field("text", pa.string()),
        pa.field("language", pa.string()),
        pa.field("segments", pa.list_(_SEGMENT)),
    )

    def __init__(self, request: Request, graphs: DecoderFiles) -> None:
        # All that can be told without the model is told before it is loaded.
        options, source = request.options[AudioOptions], request.source
        recipe = options.recipe or SpeechRecipe.read(request.model, graphs, options.language)
        self._recipe, self._target = recipe, _target(graphs, recipe.features)
        self._tokenizer = _tokenizer(request)
        # Rows that a program holds need no name, and may all be broken.
        is_lone = (
            len(source.names) == 1 and not source.files and not isinstance(source, MediaSource)
        )
        name = options.audio or (source.names[0] if is_lone else None)
        binder = MediaBinder(request, RECORDINGS)
        column, self._stamp = binder.bind(name, options.root, options.renamed)
        super().__init__(replace(request, model=graphs), AudioFeeder(column, recipe.features))
        self.name, self.linked_files = "transcribe", linked_media(column, _MOST_SENT_BYTES)
        language = recipe.language_of(recipe.opening) or "detected in each recording"
        request.note(f"the task is transcribe: greedy, and the language is {language}")

    def portable_options(self) -> Options:
        return Options.of(TextOptions(tokenizer=self._tokenizer.path), self._portable_options())

    def _row(self, batch: Minibatch) -> Transcriber:
        return Transcriber(batch.feed[RECORDING][0], self._recipe, self._target, self._spell)

    def _spell(self, tokens: list[int]) -> str:
        text = self._tokenizer.decode(tokens)
        return (without_spaces(text) if self._recipe.cleans_spaces else text).strip()

    def _feed_limits(self, results: Sequence[ResultColumn]) -> FeedLimits:
        return FeedLimits(tokens=1)

    def _identity(self) -> Identity:
        recipe = self._recipe
        return {
            "column of recordings": self.feeder.reads[0].name,
            "--language": recipe.language_of(recipe.opening),
            "tokenizer": self._tokenizer.digest,
            "model's settings": recipe.digest,
            **({"audio files": self._stamp()} if self._stamp else {}),
        }

    def _portable_options(self) -> AudioOptions:
        column = self.feeder.column
        renamed = tuple(column.renamed.items())
        return AudioOptions(column.field.name, None, self._recipe, column.root, renamed)


def _target(graphs: DecoderFiles, features: Features) -> NodeArg:
    inputs = graphs.encoder.inputs if graphs.encoder else []
    if len(inputs) != 1 or len(inputs[0].shape) != 3:
        raise UnsupportedError(
            "the model has no encoder whose one input is a spectrogram",
            hint="use a Whisper model, as optimum exports it",
        )
    [target], shape = inputs, [features.bands, features.window_frames]
    if any(isinstance(x, int) and x != y for x, y in zip(target.shape[1:], shape, strict=True)):
        raise DataError(
            f"{PREPROCESSOR} makes features of shape {shape}, "
            f"but the model takes {list(target.shape[1:])}",
            hint="put the model's own file beside it",
        )
    return target


def _tokenizer(request: Request) -> Tokenizer:
    path = tokenizer_file(request.model, request.options[TextOptions].tokenizer)
    return _read_tokenizer(path, stamp_files([str(path)]))


@lru_cache(maxsize=1)
def _read_tokenizer(path: Path, stamp: str) -> Tokenizer:
    """A pipeline has a task for each language that its callers name, and they can share this."""
    return Tokenizer(path, Tokenizing(), threads=1)
