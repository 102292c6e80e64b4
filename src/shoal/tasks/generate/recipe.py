"""What a model's files say about generating, as data that a worker can be sent."""

import json
from dataclasses import dataclass
from typing import Any, Self

from shoal.base.cache import digest
from shoal.errors import DataError
from shoal.runtime.decoding.files import DecoderFiles
from shoal.tasks.generate.decoding.settings import Decoding, generation_file
from shoal.tasks.model_files import JsonSettings, beside, read_text, settings_beside
from shoal.tasks.text.recipe import Tokenizing
from shoal.tasks.text.recipe.transformers import TransformersFiles

_SPECIAL_TOKENS = [f"{each}_token" for each in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
# What config.json calls a decoder's positions, where it is none of the usual names.
_POSITIONS = ("max_seq_len", "seq_length", "n_ctx", "max_sequence_length")
_NO_LIMIT = 2**24


@dataclass(frozen=True)
class GenerateRecipe:
    """`context` is the most tokens in a sequence, and `vocabulary` the number of logits.

    `special_tokens` are variables of the `chat_template`. If it `cleans_spaces`, decoded text loses
    the spaces before punctuation.
    """

    decoding: Decoding
    tokenizing: Tokenizing
    has_encoder: bool
    context: int
    vocabulary: int
    chat_template: str | None
    special_tokens: tuple[tuple[str, str], ...]
    cleans_spaces: bool

    @classmethod
    def read(cls, model: Any, graphs: DecoderFiles, *, has_own_tokenizer: bool) -> Self:
        files, file = TransformersFiles(model, {}), generation_file(model)
        tokenizer = settings_beside(model, "tokenizer_config.json")
        # The builder's config.json, if there is one, describes the model that it started from.
        config = files.config.updated(files.config.part("text_config").values)
        if not config.values:
            config = settings_beside(model, "genai_config.json").part("model")
        vocabulary = vocabulary_of(graphs, config)
        decoding = Decoding.read(file, vocabulary)
        if graphs.encoder and not decoding.decoder_start_token_id:
            raise DataError(
                "the model's files do not say which token its decoder starts with",
                hint="put decoder_start_token_id in a generation_config.json beside it",
            )
        stated = (config.get(key, int) for key in ("context_length", *_POSITIONS))
        context = _traced_context(graphs, config) or files.positions
        context = context or next(filter(None, stated), None)
        return cls(
            decoding,
            files.tokenizing(is_own=has_own_tokenizer),
            has_encoder=bool(graphs.encoder),
            context=context or (files.limit() or [_NO_LIMIT])[0],
            vocabulary=vocabulary,
            chat_template=_chat_template(model, tokenizer),
            special_tokens=tuple((k, x) for k in _SPECIAL_TOKENS if (x := files.token(k))),
            cleans_spaces=bool(tokenizer.get("clean_up_tokenization_spaces", bool)),
        )

    @property
    def digest(self) -> str:
        rest = self.context, self.chat_template, self.special_tokens, self.cleans_spaces
        return digest(json.dumps([self.decoding.changes, *rest], sort_keys=True).encode())


def vocabulary_of(graphs: DecoderFiles, config: JsonSettings) -> int:
    declared = (arg.shape[-1] for arg in graphs.step.outputs if arg.name == "logits" and arg.shape)
    size = next(declared, None)
    if not (size := size if isinstance(size, int) else config.get("vocab_size", int)):
        raise DataError(
            "neither the model's logits nor its files say how many tokens it has",
            hint="put its config.json beside it",
        )
    return int(size)


def _traced_context(graphs: DecoderFiles, config: JsonSettings) -> int | None:
    """LongRoPE changes its angles past this length, and a traced graph has only the first ones.

    ORT GenAI's builder writes both.
    """
    rope = config.part("rope_scaling").updated(config.part("rope_parameters").values)
    kind = rope.get("rope_type", str) or rope.get("type", str)
    if kind not in ("longrope", "su") or graphs.step.short_length:
        return None
    length: int | None = config.updated(rope.values).get("original_max_position_embeddings", int)
    return length


def _chat_template(model: Any, tokenizer: JsonSettings) -> str | None:
    if path := beside(model, "chat_template.jinja"):
        return read_text(path)
    if "chat_template" not in tokenizer:
        tokenizer = settings_beside(model, "chat_template.json")
    found = tokenizer.get("chat_template", str | list)
    if not isinstance(found, list):
        return found or None
    for each in found:
        if isinstance(each, dict) and each.get("name") == "default":
            return str(each.get("template"))
    raise DataError(
        f"{tokenizer.path} has several chat templates, and none is named 'default'",
        hint="put the one to use in chat_template.jinja",
    )
