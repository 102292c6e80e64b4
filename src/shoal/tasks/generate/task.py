"""Takes on the requests to run a model that has a cache and gives logits."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shoal.base.options import NO_OPTIONS, Options, flag_of
from shoal.errors import InputError, UnsupportedError
from shoal.model.reading.hub_files import parse_address
from shoal.model.signature import NodeArg
from shoal.runtime.decoding.files import DecoderFiles, find_decoder, require_decoder
from shoal.tasks import Suggestion
from shoal.tasks.generate.options import GenerateOptions
from shoal.tasks.generate.prompts.template import Template
from shoal.tasks.model_files import beside, readable_config
from shoal.tasks.options import TaskOptions
from shoal.tasks.task import Request, Task
from shoal.tasks.text.columns import holds_token_ids
from shoal.tasks.text.options import TextOptions
from shoal.tasks.token_inputs import takes_tokens

_HEADS = ("CausalLM", "LMHead", "ConditionalGeneration", "MTModel", "EncoderDecoderModel")


def generating_graphs(model: Any, options: Options, cache_dir: Path | None) -> DecoderFiles | None:
    """The model's graphs, if these options have it generate. It is not loaded."""
    if _is_asked(options):
        return require_decoder(model, cache_dir)
    others = options.flags_beyond(*GenerateOptions.options(), *TextOptions.options())
    is_other = others or options[TextOptions].pool
    if is_other or not _may_generate(model) or not (graphs := find_decoder(model, cache_dir)):
        return None
    has_logits = any(arg.name == "logits" for arg in graphs.step.outputs)
    return graphs if has_logits and _reads_text(graphs) else None


def template_columns(options: Options) -> tuple[str, ...]:
    template = options[GenerateOptions].template
    return () if template is None else Template(template).names


def suggest(model: str, inputs: Sequence[NodeArg], outputs: Sequence[NodeArg]) -> Suggestion | None:
    if not (graphs := generating_graphs(model, NO_OPTIONS, None)):
        return None
    from shoal.tasks.generate.recipe import GenerateRecipe

    found = GenerateRecipe.read(model, graphs, has_own_tokenizer=True)
    arguments, remark = "prompts.csv -o answers.parquet", "The task is generate."
    if found.decoding.num_beams > 1:
        arguments += " --temperature 0"
        remark += " Its files ask for beam search, in place of which this decodes greedily."
    if not beside(model, "tokenizer.json"):
        arguments += " --tokenizer tokenizer.json"
    return Suggestion(arguments, remark)


def bind(request: Request) -> Task | None:
    options = request.options
    if GenerateOptions in options and not _is_asked(options):
        flag = flag_of(next(iter(options[GenerateOptions].given)))
        raise InputError(
            f"{flag} does not go with --task {options[TaskOptions].task}", hint=f"leave out {flag}"
        )
    if not (graphs := generating_graphs(request.model, options, request.cache_dir)):
        return None
    if not (_is_asked(options) or options[TextOptions].text) and holds_token_ids(request.source):
        return None
    _check(options)
    if not _reads_text(graphs):
        raise UnsupportedError(
            "the model's input is not token ids, so it cannot answer a prompt",
            hint="leave out --task and the options for generating",
        )
    from shoal.tasks.generate.generating import GenerateTask

    return GenerateTask(request, graphs)


def _is_asked(options: Options) -> bool:
    task = options[TaskOptions].task
    return task == "generate" or (task is None and GenerateOptions in options)


def _check(options: Options) -> None:
    if others := options.flags_beyond("task", "text", "tokenizer", *GenerateOptions.options()):
        flag = others[0]
        instead = {"--max-length": "--max-new-tokens", "--prefix": "--template"}.get(flag)
        raise InputError(
            f"{flag} does not go with generating text",
            hint=f"use {instead}" if instead else "leave it out, or name another task with --task",
        )


def _may_generate(model: Any) -> bool:
    """By its files alone, which spares other models a look at their graphs."""
    if not isinstance(model, str | os.PathLike):
        return False
    if not (parse_address(os.fspath(model)) or os.path.exists(model)):
        return False  # Mistakes in the data are told before this one.
    config = readable_config(model)
    names_class = bool(config.values.get("architectures"))
    if not (any(map(config.has_head, _HEADS)) if names_class else beside(model, "tokenizer.json")):
        return False
    # sentence-transformers makes embedders of language models.
    return not beside(model, "modules.json")


def _reads_text(graphs: DecoderFiles) -> bool:
    return takes_tokens((graphs.encoder or graphs.step).inputs)
