"""Reads config.json and tokenizer_config.json as transformers does."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from shoal.tasks.model_files import JsonSettings, model_config, settings_beside
from shoal.tasks.text.recipe import Feeding, Tokenizing

_TASKS = {"ForSequenceClassification": "classify", "ForTokenClassification": "entities"}
# By model_type. Positions start after the id of the pad token, for which these are the defaults.
_POSITIONS_AFTER_PAD = {
    **dict.fromkeys(("roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl"), 1),
    **dict.fromkeys(("camembert", "data2vec-text", "esm", "ibert", "longformer", "luke"), 1),
    **dict.fromkeys(("altclip_text_model", "clap_text_model", "layoutlmv3", "mpnet", "xmod"), 1),
    **dict.fromkeys(("lilt", "markuplm"), 0),
}
# These pool the last position, and were trained with every text padded to this length.
_FULL_WIDTH = dict.fromkeys(("siglip", "siglip_text_model", "siglip2", "siglip2_text_model"), 64)
_BERT_NORMALIZER = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
# These classes choose the tokens at a text's ends anew. By default, do they put one at its start?
_ADDS_START = {"Llama": True, "CodeLlama": True, "Gemma": True, "Cohere": True, "GPTNeoX": False}
# These classes make no token types, whatever their tokenizer.json has for a pair's second text.
_WITHOUT_TYPES = {
    *("Bart", "BigBird", "Bloom", "Camembert", "DistilBert", "Gemma", "GPT2", "GPTNeoX"),
    *("Llama", "Longformer", "MPNet", "Qwen2", "Roberta", "T5", "XLMRoberta"),
}
# transformers writes 10³⁰ where it knows no limit.
_NO_LIMIT = 10**7


class TransformersFiles:
    """`overrides` take the place of settings in tokenizer_config.json."""

    def __init__(self, model: Any, overrides: Mapping[str, Any]) -> None:
        self._model = model
        self.config = model_config(model)
        self._tokenizer = settings_beside(model, "tokenizer_config.json").updated(overrides)
        # A model of text and images keeps the settings for text apart.
        self._text = self.config.updated(self.config.part("text_config").values)

    @property
    def task(self) -> str | None:
        """The pipeline that the model's class is for."""
        return next((task for head, task in _TASKS.items() if self.config.has_head(head)), None)

    @property
    def other_head(self) -> str | None:
        """A class such as BertForMaskedLM, whose pipeline is no task here."""
        names = map(str, self.config.get("architectures", list) or ())
        return None if self.task else next((name for name in names if "For" in name), None)

    @property
    def labels(self) -> int:
        return len(self.config.part("id2label").values) or self.config.get("num_labels", int) or 2

    @property
    def pair(self) -> tuple[str, str] | None:
        """What the two texts are, for a model whose class or labels show that it takes two."""
        if self.config.has_head("ForQuestionAnswering"):
            return "question", "context"
        labels = map(str, self.config.part("id2label").values.values())
        return ("premise", "hypothesis") if "entailment" in map(str.lower, labels) else None

    @property
    def pads_left(self) -> bool:
        return bool(self._tokenizer.get("padding_side", str) == "left")

    def tokenizing(self, *, is_own: bool) -> Tokenizing:
        """A tokenizer that is not the model's `own` splits texts as it is."""
        settings = self._tokenizer
        pad_token, pad_id = self.token("pad_token"), self._text.get("pad_token_id", int)
        side = settings.get("truncation_side", str, among=("left", "right"))
        if not is_own:
            return Tokenizing(cut_side=side, pad_token=pad_token, pad_id=pad_id)
        family = self._family
        stated = [key for key in _BERT_NORMALIZER if key in settings and family != "PreTrained"]
        return Tokenizing(
            bert_normalizer=tuple((_BERT_NORMALIZER[k], settings.get(k, bool)) for k in stated),
            prefix_space=settings.get("add_prefix_space", bool),
            ends=self._ends(_ADDS_START[family]) if family in _ADDS_START else None,
            cut_side=side,
            pad_token=pad_token,
            pad_id=pad_id,
        )

    def feeding(self, limit: int, prefix: str) -> Feeding:
        self._tokenizer.get("split_special_tokens", bool, among=["False"])
        # An input that the tokenizer does not make has the model's default.
        made = self._tokenizer.get("model_input_names", list)
        masks = not self.width if made is None else "attention_mask" in made
        types = self._family not in _WITHOUT_TYPES if made is None else "token_type_ids" in made
        return Feeding(limit, prefix, self.width, masks, types, self.after_pad)

    @cached_property
    def width(self) -> int | None:
        usual = _FULL_WIDTH.get(self._text.get("model_type", str) or "")
        return usual and (self._text.get("max_position_embeddings", int) or usual)

    @cached_property
    def after_pad(self) -> int | None:
        usual = _POSITIONS_AFTER_PAD.get(self._text.get("model_type", str) or "")
        stated = self._text.get("pad_token_id", int)
        return usual if usual is None or stated is None else stated

    @cached_property
    def positions(self) -> int | None:
        """How many tokens the model has positions for."""
        count = _length(self._text, "max_position_embeddings") or _length(self._text, "n_positions")
        if count is None:
            return self.width
        if self.after_pad is not None:
            return count - self.after_pad - 1
        # Other kin of RoBERTa show by a count such as 514 or 8,194.
        return count - 2 * (count % 64 == 2 and count > 2)

    def limit(self) -> tuple[int, str] | None:
        """The most tokens that the model is said to take, and the file that says so."""
        stated = _length(self._tokenizer, "model_max_length")
        if stated and stated <= (self.positions or stated):
            return stated, "tokenizer_config.json"
        return (self.positions, "config.json") if self.positions else None

    @property
    def _family(self) -> str:
        return (self._tokenizer.get("tokenizer_class", str) or "").partition("Tokenizer")[0]

    def _ends(self, usual_start: bool) -> tuple[str | None, str | None]:
        start, end = (self._tokenizer.get(f"add_{each}_token", bool) for each in ("bos", "eos"))
        adds_start = usual_start if start is None else start
        first, last = self.token("bos_token"), self.token("eos_token")
        return first if adds_start else None, last if end else None

    def token(self, key: str) -> str | None:
        settings = self._tokenizer if key in self._tokenizer else self._special_tokens
        token = settings.get(key, str | dict)
        return token.get("content") if isinstance(token, dict) else token

    @cached_property
    def _special_tokens(self) -> JsonSettings:
        return settings_beside(self._model, "special_tokens_map.json")


def _length(settings: JsonSettings, key: str) -> int | None:
    value = settings.get(key, int | float)
    return int(value) if value and 1 <= value < _NO_LIMIT else None
