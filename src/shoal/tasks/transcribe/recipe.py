"""What a model's files say about transcribing, as data that a worker can be sent."""

import json
from dataclasses import asdict, dataclass
from typing import Any, Self

from shoal.base.cache import digest
from shoal.errors import DataError, InputError, UnsupportedError
from shoal.runtime.decoding.files import DecoderFiles
from shoal.tables.source import brief
from shoal.tasks.generate.decoding.settings import Decoding, generation_file
from shoal.tasks.generate.recipe import vocabulary_of
from shoal.tasks.model_files import JsonSettings, model_config, settings_beside
from shoal.tasks.transcribe.features import Features
from shoal.tasks.transcribe.languages import language_code
from shoal.tasks.transcribe.timestamps import Timestamps

PREPROCESSOR = "preprocessor_config.json"
ENGLISH = "en"
_USUAL_POSITIONS = 448
_NOT_IMPLEMENTED = ("condition_on_prev_tokens", "no_speech_threshold")
_FETCH = "copy it from the model that was exported, or export that again"


@dataclass(frozen=True)
class SpeechRecipe:
    """`opening` has the decoder's first tokens, with None for a language that is to be detected.

    `languages` pairs tokens with codes, and `positions` is the most tokens in a sequence. Unless it
    is `always_timed`, a recording that fits in one window is decoded without timestamps.
    """

    features: Features
    decoding: Decoding
    timestamps: Timestamps
    opening: tuple[int | None, ...]
    languages: tuple[tuple[int, str], ...]
    positions: int
    always_timed: bool
    cleans_spaces: bool

    @classmethod
    def read(cls, model: Any, graphs: DecoderFiles, language: str | None) -> Self:
        features, file, config = _features(model), generation_file(model), model_config(model)
        if key := next((key for key in _NOT_IMPLEMENTED if file.values.get(key)), None):
            raise UnsupportedError(
                f"{key} in {file.path} is set, which shoal does not implement",
                hint="remove it from the file to transcribe without it",
            )
        # These tokens are part of the opening, so nothing has to force them.
        unforced = file.updated({"forced_decoder_ids": None})
        decoding = Decoding.read(unforced, vocabulary_of(graphs, config))
        untimed = file.get("no_timestamps_token_id", int)
        if not (untimed and decoding.eos_token_id and decoding.decoder_start_token_id):
            raise DataError(
                "no generation_config.json beside the model names Whisper's special tokens, "
                "such as no_timestamps_token_id",
                hint="copy that of the Whisper model which this one comes from",
            )
        codes = {language_code(name): token for name, token in _tokens(file, "lang_to_id").items()}
        opening = [*decoding.decoder_start_token_id, *_after_start(file, config, codes, language)]
        latest_start = file.get("max_initial_timestamp_index", int)
        tokenizer = settings_beside(model, "tokenizer_config.json")
        return cls(
            features,
            decoding,
            Timestamps(untimed + 1, decoding.eos_token_id[0], latest_start),
            tuple(x for x in opening if x != untimed and (codes or x is not None)),
            tuple((token, code) for code, token in codes.items()),
            config.get("max_target_positions", int) or _USUAL_POSITIONS,
            always_timed=bool(file.get("return_timestamps", bool)),
            cleans_spaces=bool(tokenizer.get("clean_up_tokenization_spaces", bool)),
        )

    def language_of(self, opening: tuple[int | None, ...]) -> str | None:
        """None if it has yet to be detected. A model with no tokens for languages knows one."""
        stated = (code for token, code in self.languages if token in opening)
        return None if None in opening else next(stated, ENGLISH)

    def longest(self, start: int) -> int:
        """The most tokens in a sequence that opens with `start` of them."""
        new, whole = self.decoding.max_new_tokens, self.decoding.max_length
        return max(start + 1, min(start + new if new else whole or self.positions, self.positions))

    @property
    def digest(self) -> str:
        own = asdict(self) | {"decoding": self.decoding.changes}
        return digest(json.dumps(own, sort_keys=True).encode())


def _features(model: Any) -> Features:
    settings = settings_beside(model, PREPROCESSOR)
    if not settings.path:  # transformers 5 saves a whole processor in one file.
        settings = settings_beside(model, "processor_config.json").part("feature_extractor")
    if not settings.values:
        raise DataError(f"there is no {PREPROCESSOR} beside the model", hint=_FETCH)
    if (kind := settings.get("feature_extractor_type", str)) not in (
        None,
        "WhisperFeatureExtractor",
    ):
        raise UnsupportedError(
            f"{settings.path} asks for a {kind}, and shoal computes only Whisper's features",
            hint="use a Whisper model, or one that was made from it",
        )
    return Features.read(settings)


def _after_start(
    file: JsonSettings, config: JsonSettings, codes: dict[str, int], language: str | None
) -> list[int | None]:
    """The tokens for the language and the task, as transformers chooses them."""
    if file.get("is_multilingual", bool) is False or not codes:
        if language is not None and language_code(language) != ENGLISH:
            raise InputError(
                f"--language is {language!r}, but the model's files offer only English",
                hint="leave out --language, or use a multilingual model",
            )
        language = None
    elif language is None:
        language = file.get("language", str)
    tasks = _tokens(file, "task_to_id")
    task = file.get("task", str, tasks) if tasks else None
    if task is None and language is None:
        return _forced(file if file.get("forced_decoder_ids", list) else config) or [None]
    if language is not None and language_code(language) not in codes:
        raise InputError(
            f"the model knows no language {language!r}",
            hint=f"leave out --language to have it detected, or give one of {', '.join(codes)}",
        )
    task_token = tasks.get(task or "transcribe")
    first = None if language is None else codes[language_code(language)]
    return [first] if task_token is None else [first, task_token]


def _forced(file: JsonSettings) -> list[int | None]:
    """Pairs of a place and a token, for the places from 1 on. Only the first may be left open."""
    tokens: list[int | None] = []
    for pair in file.get("forced_decoder_ids", list) or ():
        match pair:
            case [place, int() | None as token] if place == len(tokens) + 1:
                tokens.append(token)
            case _:
                raise _bad(file, "forced_decoder_ids")
    return [*tokens[:1], *(token for token in tokens[1:] if token is not None)]


def _tokens(file: JsonSettings, key: str) -> dict[str, int]:
    tokens: dict[str, int] = file.get(key, dict) or {}
    if not all(isinstance(token, int) for token in tokens.values()):
        raise _bad(file, key)
    return tokens


def _bad(file: JsonSettings, key: str) -> DataError:
    return DataError(f"{key} in {file.path} cannot be {brief(file.values[key])}", hint=_FETCH)
