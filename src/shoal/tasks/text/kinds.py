"""What each task on text writes. They are fed alike, and differ in what follows the model."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shoal.base.cache import digest
from shoal.base.plurals import counted
from shoal.errors import DataError, InputError
from shoal.tables.source import listed
from shoal.tasks import limits
from shoal.tasks.feeder import fixed_batch
from shoal.tasks.limits import FeedLimits
from shoal.tasks.options import TaskOptions
from shoal.tasks.outputs import labels
from shoal.tasks.outputs.activations import ACTIVATIONS
from shoal.tasks.outputs.results import ResultColumn, as_columns, describe_tensors, example_outputs
from shoal.tasks.tables.task import table_limits
from shoal.tasks.task import Identity, Note, Request, Task
from shoal.tasks.text import entities
from shoal.tasks.text.embedding import choose_output, embedded, is_token_vectors, normalized
from shoal.tasks.text.feeder import TextFeeder
from shoal.tasks.text.options import TextOptions
from shoal.tasks.text.recipe import VECTORS, Feeding, TextRecipe
from shoal.tasks.text.segments import CHUNK_FIELDS, ChunkFeeder, WindowFeeder
from shoal.tasks.text.tokens.tokenizer import Tokenizer
from shoal.tasks.token_inputs import is_cache


class StringTask(Task):
    """For a model that takes text as it is."""

    def outputs(self, note: Note) -> list[ResultColumn]:
        results = self.chosen(describe_tensors(self.engine, self.feeder))
        normalize = self.request.options[TextOptions].normalize
        return as_columns(self.engine, normalized(results) if normalize else results)

    def _feed_limits(self, results: Sequence[ResultColumn]) -> FeedLimits:
        return table_limits(self.engine, results, classical=False)

    def _identity(self) -> Identity:
        normalize = self.request.options[TextOptions].normalize
        return {"--text": self.feeder.reads[0].name, "--normalize": normalize}

    def _portable_options(self) -> TextOptions:
        return replace(self.request.options[TextOptions], text=(self.feeder.reads[0].name,))


class TokenTask(Task):
    """Writes the graph's outputs, and for a classifier its best label too."""

    feeder: TextFeeder
    remedy = (
        "check that the tokenizer is the model's own "
        "and that --max-length is no more than the model takes"
    )
    _feeder_type = TextFeeder

    def __init__(
        self, request: Request, fields: Sequence[pa.Field], tokenizer: Tokenizer, recipe: TextRecipe
    ) -> None:
        self.options = request.options[TextOptions]
        self.recipe, self._tokenizer = recipe, tokenizer
        self.most_tokens, self.splits_rows = recipe.feeding.limit, self.options.chunk
        feeder = ChunkFeeder if self.options.chunk else self._feeder_type
        inputs = request.engine.signature.inputs
        super().__init__(request, feeder(inputs, fields, tokenizer, recipe.feeding))
        self.name = recipe.task

    def results(self) -> list[ResultColumn]:
        results = super().results()
        if self.options.chunk:
            self.combined_fields = [
                *(pa.field(*x) for x in CHUNK_FIELDS),
                *(r.field for r in results),
            ]
        return results

    def outputs(self, note: Note) -> list[ResultColumn]:
        results = self._tensors()
        is_asked = self.options.pool or TaskOptions in self.request.options
        wide = [each for each in results if is_token_vectors(each) and each.name != "logits"]
        if wide and not is_asked:
            flags = "--task embed" if self.recipe.own_vector else "--pool mean"
            note(
                f"writing {wide[0].name!r} for every token; {flags} gives one vector a row, "
                "and --normalize scales it to length 1"
            )
        return as_columns(self.engine, normalized(results) if self.options.normalize else results)

    def _tensors(self) -> list[ResultColumn]:
        results = self.chosen(describe_tensors(self.engine, self.feeder, of_tokens=True))
        return [each for each in results if not is_cache(each.name)] or results

    def _example(self, output: ResultColumn) -> NDArray[Any]:
        return example_outputs(self.engine, self.feeder.example(), [output.output])[0]

    def _width(self, output: ResultColumn) -> int:
        """The size of its last axis, which the graph may leave open."""
        return (output.sizes[-1] or self._example(output).shape[-1]) if output.sizes else 1

    def _logits(self, fits: Callable[[ResultColumn], bool], of: str) -> ResultColumn:
        tensors = self._tensors()
        found = [each for each in tensors if each.dtype.kind == "f" and fits(each)]
        found = [each for each in found if each.name not in VECTORS]
        found = [each for each in found if each.name == "logits"] or found
        if len(found) != 1:
            raise InputError(
                f"the task {self.name} needs one output with the scores of {of}",
                hint=f"name it with --outputs, or write {listed([x.name for x in tensors])} "
                "with --task raw",
            )
        return found[0]

    def _feed_limits(self, results: Sequence[ResultColumn]) -> FeedLimits:
        engine, feeding = self.engine, self.recipe.feeding
        if length := self.feeder.inputs.width:
            pads, is_meant = True, feeding.width or not feeding.masks
            if not is_meant and (effect := limits.reads_padding(engine, results)):
                self.request.note(
                    f"texts are padded to the model's fixed length of {length}, "
                    f"which might change their results, as {effect}"
                )
        else:  # For a fixed batch, rows of other lengths are a better filling than copies.
            needs_filling = (fixed_batch(engine.signature.inputs) or 1) > 1
            pads = needs_filling and limits.ignores_padding(engine, results)
        may_pad = cache(partial(limits.ignores_padding, engine, results))
        return FeedLimits(limits.usual_tokens(engine), pads=pads, may_pad=may_pad)

    def _identity(self) -> Identity:
        options, names = self.options, [field.name for field in self.feeder.reads]
        identity = {
            "tokenizer": self._tokenizer.digest,
            "--text": names if names[1:] else names[0],
            "--pool": options.pooling,
            "--normalize": options.normalize,
            "--max-length": self.most_tokens,
            "--prefix": self.recipe.feeding.prefix,
            "--chunk": options.chunk,
        }
        nouns = {"way of feeding": self._unusual_feeding(), "task": self._steps()}
        return identity | {noun: json.dumps(value) for noun, value in nouns.items() if value}

    def _unusual_feeding(self) -> dict[str, Any]:
        """Where it is not what the tokenizer's own file would lead to."""
        tokenizer, feeding = self._tokenizer, self.recipe.feeding
        usual = asdict(Feeding(feeding.limit, feeding.prefix))
        found = {name: value for name, value in asdict(feeding).items() if value != usual[name]}
        if self.feeder.inputs.width and tokenizer.pad_id != tokenizer.saved_pad_id:
            found["pad"] = tokenizer.pad_id
        if tokenizer.cut_side != tokenizer.saved_side:
            found["side"] = tokenizer.cut_side
        return found

    def _steps(self) -> list[Any]:
        """What follows the model, beyond what the flags say."""
        return []

    def _portable_options(self) -> TextOptions:
        names = tuple(field.name for field in self.feeder.reads)
        file = self._tokenizer.path.absolute()
        return replace(self.options, text=names, tokenizer=file, recipe=self.recipe)


class EmbedTask(TokenTask):
    def outputs(self, note: Note) -> list[ResultColumn]:
        embedding, prefix = self.recipe.embedding, self.recipe.feeding.prefix
        output = choose_output(self._tensors(), self.recipe, note)
        if embedding.normalize is False and not embedding.pools:
            self._check_not_normalised(output)
        skipped = 0
        if prefix and not embedding.pools_prefix:
            skipped = len(self._tokenizer.encode([prefix]).ids) - bool(
                self._tokenizer.special_ends[1]
            )
        return [embedded(output, self._width(output), embedding, skipped)]

    def _check_not_normalised(self, output: ResultColumn) -> None:
        if np.allclose(np.linalg.norm(self._example(output), axis=-1), 1, atol=1e-3):
            raise InputError(
                f"--no-normalize cannot undo the graph's own normalising of {output.name!r}",
                hint="pool the tokens' vectors with --pool, such as --pool mean",
            )

    def _check_outputs(self) -> None:
        """Only one is written."""

    def _steps(self) -> list[Any]:
        embedding = self.recipe.embedding
        if self.options.pooling and not (embedding.dimensions or embedding.is_fixed):
            return []
        layers = [
            [each.kind, each.activation, each.weights and digest(each.weights.read_bytes())]
            for each in embedding.layers
        ]
        return [self.name, embedding.pools, embedding.pools_prefix, layers, embedding.dimensions]


class RerankTask(TokenTask):
    def outputs(self, note: Note) -> list[ResultColumn]:
        logits = self._logits(lambda x: len(x.sizes) < 2 and not x.per_token, "a pair")
        count = self._width(logits)
        activation = ACTIVATIONS[
            self.recipe.activation or ("Sigmoid" if count == 1 else "Identity")
        ]

        def score(tensor: NDArray[Any], rows: int) -> NDArray[Any]:
            with np.errstate(all="ignore"):
                scores = activation(tensor.reshape(rows, count).astype(np.float32))
            return scores[:, 0] if count == 1 else scores

        sizes = () if count == 1 else (count,)
        return [ResultColumn("score", logits.output, np.dtype(np.float32), sizes, derive=score)]

    def _steps(self) -> list[Any]:
        return [self.name, self.recipe.activation]


class EntitiesTask(TokenTask):
    feeder: WindowFeeder
    combined_fields = (entities.FIELD,)
    _feeder_type = WindowFeeder

    def results(self) -> list[ResultColumn]:
        return self.outputs(self.request.note)

    def outputs(self, note: Note) -> list[ResultColumn]:
        logits = self._logits(is_token_vectors, "each token")
        count = self._width(logits)
        tags = self.recipe.tags or labels.unnamed(count)
        if count != len(tags):
            raise DataError(
                f"there are names for {counted(len(tags), 'tag')}, "
                f"but the model's output {logits.name!r} has {counted(count, 'value')} a token",
                hint="give --labels a file with one tag a line, in the order of the model's",
            )
        self.feeder.tags = entities.Tags(tags)
        return [logits]

    def _steps(self) -> list[Any]:
        return [self.name, self.recipe.tags]


KINDS = {"embed": EmbedTask, "rerank": RerankTask, "entities": EntitiesTask}
