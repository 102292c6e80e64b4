"""All that is done to a text and to the model's outputs, as data that a worker can be sent.

`transformers` and `sentence_transformers` read the files of those libraries.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

# What exporters call an encoder's vector for each token, and one for the whole text.
TOKEN_VECTORS = ("last_hidden_state", "token_embeddings", "sequence_output")
OWN_VECTOR = "sentence_embedding"
VECTORS = (*TOKEN_VECTORS, OWN_VECTOR, "text_embeds", "pooler_output")


@dataclass(frozen=True)
class Tokenizing:
    """What a library changes in a tokenizer.json as it loads it. None leaves a setting alone.

    `bert_normalizer` has settings for that normalizer, and `ends` the token to put before and
    the one to put after each text. `pad_id` serves where no file names a pad token.
    """

    lower_case: bool = False
    bert_normalizer: tuple[tuple[str, bool | None], ...] = ()
    prefix_space: bool | None = None
    ends: tuple[str | None, str | None] | None = None
    cut_side: str | None = None
    pad_token: str | None = None
    pad_id: int | None = None


@dataclass(frozen=True)
class Feeding:
    """How tokens become inputs. `width` is a length that the model needs, yet does not declare.

    Without `masks` the model sees its padding, and without `types` all tokens are of type 0.
    Where positions come `after_pad`, as RoBERTa's do, they count from there and skip pad tokens.
    Without `empty_seconds`, a pair whose second text is empty is fed as its first alone.
    """

    limit: int
    prefix: str = ""
    width: int | None = None
    masks: bool = True
    types: bool = True
    after_pad: int | None = None
    empty_seconds: bool = True


@dataclass(frozen=True)
class Layer:
    """A step that follows pooling. `weights` is a safetensors file."""

    kind: Literal["dense", "layer norm", "normalise"]
    weights: Path | None = None
    activation: str = "Identity"


@dataclass(frozen=True)
class Embedding:
    """The steps, in their order. With no `pools`, the graph gives one vector a row itself.

    `normalize` is the flag, which acts last, and `is_fixed` is about the column's type.
    """

    pools: tuple[str, ...] = ()
    pools_prefix: bool = True
    layers: tuple[Layer, ...] = ()
    dimensions: int | None = None
    normalize: bool | None = None
    is_fixed: bool = True

    def describe(self) -> list[str]:
        steps = [f"{' and '.join(self.pools)} pooling" if self.pools else "the graph's own vector"]
        words = {"dense": "a dense layer", "layer norm": "a layer norm", "normalise": "normalised"}
        steps += [words[layer.kind] for layer in self.layers]
        steps += [f"cut to {self.dimensions} dimensions"] if self.dimensions else []
        if self.normalize and steps[-1] != "normalised":
            steps.append("normalised")
        return steps


@dataclass(frozen=True)
class TextRecipe:
    """`own_vector` is an output that stands for the whole text, if the graph has one.

    `activation` is a reranker's and `tags` are those for entities, if the files give them.
    """

    task: str
    tokenizing: Tokenizing
    feeding: Feeding
    own_vector: str | None = None
    embedding: Embedding = Embedding()
    activation: str | None = None
    tags: tuple[str, ...] = ()

    def files(self) -> dict[str, Path]:
        layers = enumerate(self.embedding.layers)
        return {f"layer-{number}": each.weights for number, each in layers if each.weights}

    def moved(self, files: Mapping[str, Any]) -> Self:
        """The same, with its `files` in other places."""
        layers = tuple(
            replace(each, weights=files.get(f"layer-{number}"))
            for number, each in enumerate(self.embedding.layers)
        )
        return replace(self, embedding=replace(self.embedding, layers=layers))
