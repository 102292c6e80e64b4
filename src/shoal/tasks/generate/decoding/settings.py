"""Reads how a model's tokens are to be chosen, from the files of transformers or of ORT GenAI."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from shoal.errors import DataError, UnsupportedError
from shoal.tables.source import brief
from shoal.tasks.model_files import JsonSettings, beside, model_config

Tokens = tuple[int, ...]

# transformers' default, which old files spell out, and which stands for no choice at all.
_DEFAULT_MAX_LENGTH = 20
# These would change the tokens, unless they have these values. Keys that transformers does not
# know either change nothing there, and are passed over.
_NOT_IMPLEMENTED: dict[str, Any] = {
    **dict.fromkeys(("constraints", "dola_layers", "force_words_ids", "forced_decoder_ids")),
    **dict.fromkeys(("exponential_decay_length_penalty", "max_time", "watermarking_config")),
    "guidance_scale": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "token_healing": False,
}
_NOT_IN_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0}
# The type of each, and its least and greatest value.
_NUMBERS = {
    **dict.fromkeys(("max_new_tokens", "max_length", "num_beams"), (int, 1, math.inf)),
    **dict.fromkeys(("min_new_tokens", "min_length", "top_k"), (int, 0, math.inf)),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), (int, 0, math.inf)),
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty"), (float, 1e-6, 1e6)),
    **dict.fromkeys(("top_p", "min_p"), (float, 0, 1)),
    "temperature": (float, 0, math.inf),
}
_TOKENS = (
    *("eos_token_id", "forced_bos_token_id", "forced_eos_token_id"),
    *("suppress_tokens", "begin_suppress_tokens"),
)


@dataclass(frozen=True)
class Decoding:
    """The settings have transformers' names and defaults. Lengths count a decoder's prompt too.

    `unsupported_in_sampling` names a setting that stands in the way only if tokens are drawn.
    """

    eos_token_id: Tokens = ()
    decoder_start_token_id: Tokens = ()
    max_new_tokens: int | None = None
    max_length: int | None = None
    min_new_tokens: int | None = None
    min_length: int = 0
    stop_strings: tuple[str, ...] = ()
    num_beams: int = 1
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    encoder_repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    encoder_no_repeat_ngram_size: int = 0
    sequence_bias: tuple[tuple[Tokens, float], ...] = ()
    bad_words_ids: tuple[Tokens, ...] = ()
    forced_bos_token_id: Tokens = ()
    forced_eos_token_id: Tokens = ()
    suppress_tokens: Tokens = ()
    begin_suppress_tokens: Tokens = ()
    remove_invalid_values: bool = False
    unsupported_in_sampling: str | None = None

    @classmethod
    def read(cls, file: JsonSettings, vocabulary: int) -> Self:
        """`vocabulary` is how many tokens the model has logits for."""
        if key := _first_set(file, _NOT_IMPLEMENTED):
            raise UnsupportedError(
                f"{key} in {file.path} is {brief(file.values[key])}, "
                "which shoal does not implement",
                hint="remove it from the file to generate without it",
            )
        reader = _Reader(file, vocabulary)
        start = reader.tokens("decoder_start_token_id") or reader.tokens("bos_token_id")
        values = {
            **{key: reader.number(key, *bounds) for key, bounds in _NUMBERS.items()},
            **{key: reader.tokens(key) for key in _TOKENS},
            **{key: file.get(key, bool) for key in ("do_sample", "remove_invalid_values")},
            "decoder_start_token_id": start,
            "stop_strings": reader.strings("stop_strings"),
            "sequence_bias": reader.biases("sequence_bias"),
            "bad_words_ids": reader.sequences("bad_words_ids"),
            "unsupported_in_sampling": _first_set(file, _NOT_IN_SAMPLING),
        }
        if values["max_length"] == _DEFAULT_MAX_LENGTH:
            del values["max_length"]
        return cls(**{key: value for key, value in values.items() if value is not None})

    @property
    def samples(self) -> bool:
        return self.do_sample and self.temperature > 0

    @property
    def changes(self) -> dict[str, Any]:
        """What differs from the defaults, so that a new setting changes no job's identity."""
        defaults = asdict(type(self)())
        return {key: x for key, x in asdict(self).items() if x != defaults[key]}

    def overridden(self, **flags: Any) -> Self:
        """A flag about sampling turns it on, and a temperature takes the place of beams too."""
        flags = {key: value for key, value in flags.items() if value is not None}
        if flags.keys() & {"temperature", "top_p", "top_k"}:
            flags["do_sample"] = True
        if "temperature" in flags:
            flags["num_beams"] = 1
        decoding = replace(self, **flags)
        if decoding.num_beams > 1:
            raise UnsupportedError(
                f"the model's files ask for beam search (num_beams is {self.num_beams}), "
                "which shoal does not do",
                hint="add --temperature 0 for greedy decoding",
            )
        if decoding.samples and self.unsupported_in_sampling:
            raise UnsupportedError(
                f"the model's files ask for {self.unsupported_in_sampling} in sampling, "
                "which shoal does not implement",
                hint="remove it from them, or add --temperature 0 for greedy decoding",
            )
        return decoding


def generation_file(model: Any) -> JsonSettings:
    """Its generation_config.json, or whatever has the same settings where there is none."""
    if path := beside(model, "generation_config.json"):
        return JsonSettings.read(path)
    if path := beside(model, "genai_config.json"):
        whole = JsonSettings.read(path)
        file = whole.part("model").updated(whole.part("search").values)
        # The builder writes the length of the context there, which is no wish for long answers.
        if file.values.get("max_length") == file.values.get("context_length"):
            file = file.updated({"max_length": None})
        # It has also spelled greedy decoding as a top_k of 1, which would undo --temperature.
        if file.values.get("top_k") == 1 and not file.values.get("do_sample"):
            file = file.updated({"top_k": None})
        return file
    config = model_config(model)
    inner = config.part("decoder").updated(config.part("text_config").values)
    return inner.updated({key: x for key, x in config.values.items() if x is not None})


def _first_set(file: JsonSettings, neutral: dict[str, Any]) -> str | None:
    return next((k for k, x in neutral.items() if file.values.get(k) not in (None, [], x)), None)


@dataclass(frozen=True)
class _Reader:
    file: JsonSettings
    vocabulary: int

    def number(self, key: str, kind: type, low: float, high: float) -> Any:
        value = self.file.get(key, int if kind is int else int | float)
        self._require(key, value is None or low <= value <= high)
        return value and kind(value)

    def tokens(self, key: str) -> Tokens:
        value = self.file.get(key, int | list)
        tokens = [value] if isinstance(value, int) else value or []
        self._require(key, all(isinstance(each, int) for each in tokens))
        if key.startswith(("forced", "decoder")):
            return self._sequence(key, tokens) if tokens else ()
        # One that the model lacks never comes, and so needs no rule.
        return tuple(each for each in tokens if 0 <= each < self.vocabulary)

    def sequences(self, key: str) -> tuple[Tokens, ...]:
        return tuple(self._sequence(key, each) for each in self.file.get(key, list) or ())

    def biases(self, key: str) -> tuple[tuple[Tokens, float], ...]:
        pairs = self.file.get(key, list) or ()
        self._require(key, all(isinstance(each, list) and len(each) == 2 for each in pairs))
        self._require(key, all(isinstance(bias, int | float) for _, bias in pairs))
        return tuple((self._sequence(key, tokens), float(bias)) for tokens, bias in pairs)

    def strings(self, key: str) -> tuple[str, ...]:
        value = self.file.get(key, str | list) or []
        strings = [value] if isinstance(value, str) else value
        self._require(key, all(isinstance(each, str) and each for each in strings))
        return tuple(strings)

    def _sequence(self, key: str, tokens: Any) -> Tokens:
        self._require(key, isinstance(tokens, list) and bool(tokens))
        self._require(key, all(isinstance(x, int) and 0 <= x < self.vocabulary for x in tokens))
        return tuple(tokens)

    def _require(self, key: str, is_valid: bool) -> None:
        if not is_valid:
            raise DataError(
                f"{key} in {self.file.path} cannot be {brief(self.file.values[key])}",
                hint="correct the file, or fetch it again",
            )
