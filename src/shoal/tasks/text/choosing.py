"""Makes a recipe from a model's files, its graph and the flags, and says where it is from.

A flag overrides one setting, with a warning if the model says otherwise. `--pool` alone replaces
all that follows the encoder.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from shoal.base.notes import Omission
from shoal.base.options import Options, flag_of
from shoal.base.plurals import counted
from shoal.errors import InputError, ShoalError, UnsupportedError
from shoal.model.signature import Signature
from shoal.tables.source import listed
from shoal.tasks.model_files import beside
from shoal.tasks.options import TaskOptions
from shoal.tasks.outputs.label_options import LabelOptions
from shoal.tasks.outputs.labels import read_classes
from shoal.tasks.outputs.output_options import OutputOptions
from shoal.tasks.text.options import MOST_TOKENS, TextOptions
from shoal.tasks.text.recipe import (
    OWN_VECTOR,
    TOKEN_VECTORS,
    Embedding,
    Feeding,
    Layer,
    TextRecipe,
    Tokenizing,
)
from shoal.tasks.text.recipe.sentence_transformers import find_modules, read_activation
from shoal.tasks.text.recipe.transformers import TransformersFiles
from shoal.tasks.token_inputs import fixed_length, token_roles

_USUAL_LIMIT = 512
_OLD_ACTIVATION = "sbert_ce_default_activation_function"
# The tasks that an option goes with, where that is not all of them.
_ONLY_FOR = {
    "pool": ("embed", "raw"),
    "normalize": ("embed", "raw"),
    "dimensions": ("embed",),
    "chunk": ("embed", "classify", "raw"),
    "prefix": ("embed", "classify", "rerank", "raw"),
    "prompt": ("embed", "classify", "rerank", "raw"),
}


class Chooser:
    """It reads what the tokenizer needs at once, since that can load while the graph does."""

    def __init__(self, model: Any, options: Options) -> None:
        self._model, self._options, self._text = model, options, options[TextOptions]
        self._modules = modules = find_modules(model)
        self._files = TransformersFiles(model, modules.tokenizer_settings if modules else {})
        self._is_static = bool(modules and modules.is_static)
        self._warnings: list[str] = []

    @property
    def module_files(self) -> list[Path]:
        return self._modules.found if self._modules else []

    def tokenizer_file(self) -> Path | None:
        own = self._modules.static_tokenizer if self._modules else None
        return self._text.tokenizer or own or beside(self._model, "tokenizer.json")

    def tokenizing(self) -> Tokenizing:
        if self._is_static:
            return Tokenizing(ends=(None, None))
        lower_case = bool(self._modules and self._modules.encoder.get("do_lower_case", bool))
        own = self._files.tokenizing(is_own=not self._text.tokenizer)
        return replace(own, lower_case=lower_case)

    def found_task(self, outputs: list[str], *, has_pairs: bool) -> tuple[str, str]:
        """What the model is for, and what says so."""
        if self._modules:
            return self._modules.task, "from modules.json"
        if OWN_VECTOR in outputs:
            return "embed", f"as the graph has {OWN_VECTOR!r}"
        task, config = self._files.task, self._files.config
        # A classifier may have been exported without its head.
        if task is None or ("logits" not in outputs and set(TOKEN_VECTORS) & set(outputs)):
            if head := self._files.other_head:
                return "raw", f"as shoal has none for {head}"
            return "raw", "as the model's files name no other"
        if task == "classify" and self._files.labels == 1:
            is_marked = "sentence_transformers" in config or _OLD_ACTIVATION in config
            if is_marked or (has_pairs and config.get("problem_type", str) != "regression"):
                task = "rerank"
        return task, "from config.json"

    def own_vector(self, outputs: list[str]) -> str | None:
        """The output that was trained to stand for a text. SigLIP's pooler was, and BERT's not."""
        names = [OWN_VECTOR, "text_embeds"]
        if self._files.width:
            names.append("pooler_output")
        return next((name for name in names if name in outputs), None)

    def pair(self, task: str) -> tuple[str, str] | None:
        return ("query", "passage") if task == "rerank" else self._files.pair

    def wants_pairs(self, graph: Signature, *, may_have_pairs: bool) -> bool:
        outputs = [arg.name for arg in graph.outputs]
        task, _ = self._task(outputs, has_pairs=may_have_pairs)
        return task == "rerank" or (may_have_pairs and bool(self._files.pair))

    def recipe(
        self, graph: Signature, texts: int, saved_limit: int | None, note: Callable[[str], None]
    ) -> TextRecipe:
        """`texts` is how many a row has, and `saved_limit` is the one in tokenizer.json."""
        outputs = [arg.name for arg in graph.outputs]
        task, origin = self._task(outputs, has_pairs=texts == 2)
        self._check_options(task, origin, texts)
        if asked := self._options[TaskOptions].task:
            self._warn_of_task(asked, outputs)
        if self._modules and asked != "raw":
            self._modules.check_feeding()
        limit, limit_origin = self._limit(fixed_length(graph.inputs), saved_limit)
        prefix = "" if task == "entities" else self._prefix()
        feeding = self._feeding(graph, limit, prefix)
        if texts == 1:  # One text has one type.
            feeding = replace(feeding, types=True)
        elif task == "classify":
            feeding = replace(feeding, empty_seconds=False)
        recipe = TextRecipe(task, self.tokenizing(), feeding, self.own_vector(outputs))
        steps = []
        if task == "embed":
            recipe = replace(recipe, embedding=self._embedding(outputs, prefix))
            steps = recipe.embedding.describe()
        elif task == "rerank":
            recipe = replace(recipe, activation=self._activation())
            steps = [f"the activation {recipe.activation}"] if recipe.activation else []
        elif task == "entities":
            classes = read_classes(self._model, self._options[LabelOptions].labels)
            recipe = replace(recipe, tags=classes.names or ())
            steps = [counted(len(recipe.tags), "tag")] if recipe.tags else []
        parts = [f"task {task}, {origin}" + (f": {', '.join(steps)}" if steps else "")]
        parts += self._describe_feeding(recipe)
        parts += [f"using --max-length {limit}, {limit_origin}"] if limit_origin else []
        if parts[1:] or not self._text.pool:  # Otherwise, the flags have said it all.
            note("; ".join(parts))
        for warning in self._warnings:
            note(Omission(warning))
        return recipe

    def _task(self, outputs: list[str], *, has_pairs: bool) -> tuple[str, str]:
        asked, pool = self._options[TaskOptions].task, self._text.pool
        if asked:
            return asked, "from --task"
        if pool:
            return "raw" if pool == "none" else "embed", "from --pool"
        if OutputOptions in self._options:
            return "raw", "from --outputs"
        found, origin = self.found_task(outputs, has_pairs=has_pairs)
        if self._text.normalize and found != "embed":  # Only the graph's outputs are vectors.
            return "raw", "from --normalize"
        if self._options[LabelOptions].count and found == "rerank":
            return "classify", "as labels are asked for"
        return found, origin

    def _warn_of_task(self, asked: str, outputs: list[str]) -> None:
        found, origin = self.found_task(outputs, has_pairs=False)
        # A model with one label is both a classifier and a reranker.
        if "raw" not in (asked, found) and {asked, found} not in ({found}, {"classify", "rerank"}):
            self._warnings.append(f"--task {asked} overrides the task {found}, {origin}")

    def _check_options(self, task: str, origin: str, texts: int) -> None:
        text = self._text
        wrong = [flag_of(name) for name in text.given if task not in _ONLY_FOR.get(name, [task])]
        if (task, text.pool) == ("embed", "none") or (task == "raw" and text.pooling):
            wrong.append("--pool")
        if task in ("rerank", "entities") and self._options[LabelOptions].top:
            wrong.append("--top")
        if wrong:
            other = "--pool" if task == "raw" and not text.pooling else "--task"
            raise InputError(
                f"{wrong[0]} does not go with the task {task}, {origin}",
                hint=f"leave out {wrong[0]}, or choose what is written with {other}",
            )
        if texts == 2 and (task == "entities" or text.chunk):
            what = "--chunk" if text.chunk else "the task entities"
            raise InputError(f"{what} takes one text a row, not a pair", hint="give --text once")
        if texts == 1 and task == "rerank":
            raise InputError(
                f"the task is rerank, {origin}, which scores pairs of texts",
                hint="give --text QUERY --text PASSAGE, or --task classify for one text a row",
            )

    def _limit(self, fixed: int | None, saved: int | None) -> tuple[int, str | None]:
        stated = self._stated_limit()
        if given := self._text.max_length:
            if stated and (given > stated[0] or (given < stated[0] and self._modules)):
                self._warnings.append(
                    f"--max-length {given} overrides the model's {stated[0]}, from {stated[1]}"
                )
            return given, None
        if fixed and not (stated and stated[0] < fixed):
            return fixed, "the model's fixed length"
        # The file keeps whatever limit its tokenizer was last called with.
        if stated := stated or ((saved, "tokenizer.json") if saved else None):
            return stated[0], f"from {stated[1]}"
        if self._is_static:
            return MOST_TOKENS, None
        return _USUAL_LIMIT, "as no file beside the model gives a limit"

    def _stated_limit(self) -> tuple[int, str] | None:
        files, encoder = self._files, self._modules.encoder if self._modules else None
        if encoder and encoder.path and (stated := encoder.get("max_seq_length", int) or 0) > 0:
            # Some state the size of RoBERTa's table of positions, not all of which can be used.
            most = files.positions if files.after_pad is not None else None
            return min(stated, most or stated), encoder.path.name
        return None if self._is_static else files.limit()

    def _feeding(self, graph: Signature, limit: int, prefix: str) -> Feeding:
        """Only what shows in this graph's inputs is stated, as it is part of a job's identity."""
        feeding = self._files.feeding(limit, prefix)
        roles, fixed = token_roles(graph.inputs).values(), fixed_length(graph.inputs)
        if fixed and self._files.pads_left and "mask" not in roles:
            raise UnsupportedError(
                "the model has a fixed length and no mask, and tokenizer_config.json asks for "
                "padding on the left, which shoal does not do",
                hint="export the model with a dynamic length",
            )
        width = None if fixed else feeding.width
        return replace(
            feeding,
            width=width,
            masks=feeding.masks or "mask" not in roles or not (fixed or width),
            types=feeding.types or "types" not in roles,
            after_pad=feeding.after_pad if "positions" in roles else None,
        )

    def _prefix(self) -> str:
        text, modules = self._text, self._modules
        prompts = modules.prompts if modules else {}
        usual = modules.default_prompt if modules else ""
        if text.prompt is not None:
            if text.prompt not in prompts:
                raise InputError(
                    f"the model has no prompt named {text.prompt!r}",
                    hint=f"give --prompt one of {listed(list(prompts))}"
                    if prompts
                    else "its files have none; give the words themselves, as in --prefix 'query: '",
                )
            return prompts[text.prompt]
        if usual and text.prefix is not None and text.prefix not in prompts.values():
            self._warnings.append(f"--prefix overrides the model's own prompt {usual!r}")
        return usual if text.prefix is None else text.prefix

    def _describe_feeding(self, recipe: TextRecipe) -> list[str]:
        feeding, prompts = recipe.feeding, self._modules.prompts if self._modules else {}
        parts = ["lower case"] if recipe.tokenizing.lower_case else []
        if feeding.prefix:
            parts.append(f"prefix {feeding.prefix!r}")
        elif names := [name for name, words in prompts.items() if words]:
            parts.append(f"no --prompt, of {listed(names)}")
        if feeding.width:
            parts.append(f"padded to {feeding.width}")
        return parts

    def _embedding(self, outputs: list[str], prefix: str) -> Embedding:
        text, modules = self._text, self._modules
        flags: dict[str, Any] = {"dimensions": text.dimensions, "normalize": text.normalize}
        if text.pooling:
            self._warn_of_pool(text.pooling)
            is_asked = bool(self._options[TaskOptions].task)
            return Embedding((text.pooling,), is_fixed=is_asked, **flags)
        if modules is None:
            if OWN_VECTOR in outputs and not text.max_length:
                self._warnings.append(
                    "there is no modules.json, so the model's own limit of tokens and prompts are "
                    "unknown; put all of its .json files beside the graph, or give --max-length"
                )
            return Embedding(**flags)
        if text.normalize is not None and text.normalize != modules.normalises:
            flag, has = ("--normalize", "no") if text.normalize else ("--no-normalize", "a")
            self._warnings.append(f"{flag} overrides modules.json, which has {has} Normalize")
        flags["dimensions"] = text.dimensions or modules.config.get("truncate_dim", int)
        undoes_normalising = text.normalize is False and modules.normalises
        # The graph is not told how long the prefix is.
        skips_prefix = prefix and not modules.pooling().pools_prefix
        if OWN_VECTOR in outputs and not (undoes_normalising or skips_prefix):
            modules.check_first()
            return Embedding(layers=(Layer("normalise"),) if modules.normalises else (), **flags)
        layers = modules.layers()
        return replace(
            modules.pooling(), layers=layers[: -1 if undoes_normalising else None], **flags
        )

    def _warn_of_pool(self, pool: str) -> None:
        if self._modules is None:
            return
        try:
            own = self._modules.pooling().pools
        except ShoalError:  # Which may be why --pool was given.
            own = ("own",)
        dropped = [f"{' and '.join(own)} pooling"] if own and own != (pool,) else []
        kept = "Normalize" if self._text.normalize else None
        dropped += [name for name in self._modules.after_pooling if name != kept]
        if dropped:
            self._warnings.append(
                f"--pool {pool} replaces the model's {', '.join(dropped)}, from modules.json; "
                "leave it out for the model's own vectors"
            )

    def _activation(self) -> str | None:
        config, stated = self._files.config, None
        if self._modules and self._modules.task == "rerank":
            self._modules.check_encoder_alone()
            stated = read_activation(self._modules.config, "activation_fn")
        return (
            stated
            or read_activation(config.part("sentence_transformers"), "activation_fn")
            or read_activation(config, _OLD_ACTIVATION)
        )
