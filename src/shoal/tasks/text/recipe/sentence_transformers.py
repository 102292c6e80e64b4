"""Reads modules.json, and the files that it leads to, as sentence-transformers does.

The ONNX file usually holds only the first module. A module or setting that could change the
result, and is not understood, is refused.
"""

import posixpath
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from shoal.errors import DataError, InputError, UnsupportedError
from shoal.model.reading.hub import find_relative, locate
from shoal.tables.source import brief
from shoal.tasks.model_files import JsonSettings, beside, read_json
from shoal.tasks.outputs.activations import ACTIVATIONS
from shoal.tasks.text.recipe import Embedding, Layer

_ENCODER_FILES = [
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_ENCODER_KEYS = {
    *("max_seq_length", "do_lower_case", "tokenizer_args", "processor_kwargs"),
    *("transformer_task", "modality_config", "module_output_name"),
    # These bear on how the weights are loaded and run, which the export has settled.
    *("model_args", "model_kwargs", "config_args", "config_kwargs", "unpad_inputs", "backend"),
}
_TEXT_ALONE = [
    {"method": "forward", "method_output_name": name} for name in ("last_hidden_state", "logits")
]
# By the name in newer files: the switch in older ones, and shoal's name. Several go in this order.
_POOLS = {
    "cls": ("cls_token", "cls"),
    "max": ("max_tokens", "max"),
    "mean": ("mean_tokens", "mean"),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", "scaled sum"),
    "weightedmean": ("weightedmean_tokens", "weighted mean"),
    "lasttoken": ("lasttoken", "last"),
}
_POOLING_KEYS = {
    *("embedding_dimension", "word_embedding_dimension", "pooling_mode", "include_prompt"),
    *(f"pooling_mode_{switch}" for switch, _ in _POOLS.values()),
}
_DENSE_ENDS = ("module_input_name", "module_output_name")
_DENSE_KEYS = {"in_features", "out_features", "bias", "activation_function", *_DENSE_ENDS}
_AS_IT_IS = "--task raw feeds the text as it is, and writes the graph's outputs"
_EXPORT_ALL = (
    "export all of its modules with `optimum-cli export onnx --library sentence_transformers`, "
    "or go without them with --pool or --task raw"
)


@dataclass(frozen=True)
class _Module:
    type: str
    folder: str

    @property
    def name(self) -> str:
        """A class of another package keeps its full name, and so passes for none of these."""
        is_own = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if is_own else self.type


def find_modules(model: Any) -> "SentenceFiles | None":
    """A model with a config.json of its own, in some folder of another, is no part of that one."""
    file = beside(model, "modules.json")
    if file is None:
        return None
    files, folder = SentenceFiles(model, file), locate(model).absolute().parent
    is_part = "onnx" in folder.name.lower() or folder.name == files.encoder_folder
    is_apart = (
        not is_part and not folder.samefile(file.parent) and (folder / "config.json").exists()
    )
    return None if is_apart else files


class SentenceFiles:
    def __init__(self, model: Any, file: Path) -> None:
        self._model, self._file = model, file
        # The modules' own files, as far as they have been asked for.
        self.found: list[Path] = []
        entries = read_json(file)
        if not (isinstance(entries, list) and entries and all(map(_is_module, entries))):
            raise DataError(
                f"{file} is not a list of modules, each with a type and a path",
                hint="correct the file, or fetch it again",
            )
        self._modules = [_Module(each["type"], each["path"]) for each in entries]
        self.encoder_folder = self._modules[0].folder
        self.config = JsonSettings.read(
            find_relative(model, file, "config_sentence_transformers.json")
        )

    @property
    def task(self) -> str:
        return "rerank" if self.config.get("model_type", str) == "CrossEncoder" else "embed"

    @property
    def is_static(self) -> bool:
        """Such a model takes the mean of its tokens' vectors, and has no encoder."""
        return self._modules[0].name == "StaticEmbedding"

    @property
    def static_tokenizer(self) -> Path | None:
        return self._find(self._modules[0], "tokenizer.json") if self.is_static else None

    @property
    def normalises(self) -> bool:
        return self._modules[-1].name == "Normalize"

    @property
    def after_pooling(self) -> list[str]:
        return [each.name for each in self._modules[1:] if each.name not in ("Pooling", "Dropout")]

    @cached_property
    def encoder(self) -> JsonSettings:
        files = (self._find(self._modules[0], name) for name in _ENCODER_FILES)
        return JsonSettings.read(next(filter(None, files), None))

    @property
    def tokenizer_settings(self) -> dict[str, Any]:
        given = (self.encoder.get(key, dict) for key in ("tokenizer_args", "processor_kwargs"))
        return next(filter(None, given), {})

    @cached_property
    def prompts(self) -> dict[str, str]:
        prompts = self.config.part("prompts")
        return {name: prompts.get(name, str) or "" for name in prompts.values}

    @property
    def default_prompt(self) -> str:
        name = self.config.get("default_prompt_name", str, among=self.prompts)
        return self.prompts.get(name, "")

    def check_feeding(self) -> None:
        self.encoder.refuse_others(_ENCODER_KEYS, _AS_IT_IS)
        ways = self.encoder.get("modality_config", dict) or {}
        if "message" in ways:
            raise UnsupportedError(
                f"the modality_config in {self.encoder.path} puts each text through the chat "
                "template, which shoal does only to generate",
                hint=_AS_IT_IS,
            )
        if ways and ways.get("text") not in _TEXT_ALONE:
            raise UnsupportedError(
                f"{self.encoder.path} has a modality_config that shoal does not implement: "
                f"{brief(ways)}",
                hint=_AS_IT_IS,
            )

    def check_first(self) -> None:
        """A graph may hold every module, but the first also decides how a text is tokenized."""
        if (name := self._modules[0].name) not in ("Transformer", "StaticEmbedding"):
            raise UnsupportedError(
                f"{self._file} starts with the module {brief(name)}, "
                "whose way of tokenizing shoal does not know",
                hint=_AS_IT_IS,
            )

    def check_encoder_alone(self) -> None:
        self._expect(self._modules[:1], "Transformer")
        self._expect(self._modules[1:])

    def pooling(self) -> Embedding:
        """The first Pooling module's part."""
        module = next((each for each in self._modules if each.name == "Pooling"), None)
        if module is None:
            return Embedding()
        settings = self._settings(module, _POOLING_KEYS)
        stated = settings.get("pooling_mode", str | list, among=_POOLS)
        on = [
            mode for mode, (key, _) in _POOLS.items() if settings.get(f"pooling_mode_{key}", bool)
        ]
        modes = [stated] if isinstance(stated, str) else stated or on or ["mean"]
        pools_prefix = settings.get("include_prompt", bool) is not False
        return Embedding(tuple(_POOLS[mode][1] for mode in modes), pools_prefix)

    def layers(self) -> tuple[Layer, ...]:
        """Those that follow a Transformer and its Pooling."""
        self._expect(self._modules[:1], "Transformer")
        self._expect(self._modules[1:2], "Pooling")
        self._expect(self._modules[2:], "Dense", "LayerNorm", "Normalize", "Dropout")
        if len(self._modules) < 2:
            raise InputError(f"{self._file} has no Pooling module", hint="choose one with --pool")
        return tuple(self._layer(each) for each in self._modules[2:] if each.name != "Dropout")

    def _layer(self, module: _Module) -> Layer:
        if module.name == "Normalize":
            return Layer("normalise")
        if module.name == "LayerNorm":
            return Layer("layer norm", self._weights(module))
        settings = self._settings(module, _DENSE_KEYS)
        for key in _DENSE_ENDS:
            settings.get(key, str, among=["sentence_embedding"])
        activation = read_activation(settings, "activation_function") or "Tanh"
        return Layer("dense", self._weights(module), activation)

    def _weights(self, module: _Module) -> Path:
        if file := self._find(module, "model.safetensors"):
            return file.absolute()
        raise DataError(
            f"the module {module.folder} in {self._file} has no model.safetensors",
            hint="shoal reads no pickle, such as pytorch_model.bin: load and save the model with "
            f"sentence-transformers, or {_EXPORT_ALL}",
        )

    def _settings(self, module: _Module, known: Collection[str]) -> JsonSettings:
        file = self._find(module, "config.json")
        if file is None:
            raise DataError(
                f"{self._file} lists the module {module.name}, "
                f"but there is no {posixpath.join(module.folder, 'config.json')}",
                hint="copy the module's folder along with the model",
            )
        settings = JsonSettings.read(file)
        settings.refuse_others(known, _EXPORT_ALL)
        return settings

    def _find(self, module: _Module, name: str) -> Path | None:
        if file := find_relative(self._model, self._file, posixpath.join(module.folder, name)):
            self.found.append(file)
        return file

    def _expect(self, modules: list[_Module], *names: str) -> None:
        if other := next((each for each in modules if each.name not in names), None):
            raise UnsupportedError(
                f"{self._file} has the module {brief(other.name)}, "
                "which shoal does not implement in that place",
                hint=_EXPORT_ALL,
            )


def read_activation(settings: JsonSettings, key: str) -> str | None:
    """It is stated as a class, such as torch.nn.modules.linear.Identity."""
    stated = settings.get(key, str)
    if stated is None:
        return None
    name: str = stated.rpartition(".")[2]
    if not stated.startswith("torch.") or name not in ACTIVATIONS:
        raise UnsupportedError(
            f"{settings.path} has the activation {stated}, which shoal does not implement",
            hint="--task raw writes the graph's outputs",
        )
    return name


def _is_module(entry: Any) -> bool:
    return isinstance(entry, dict) and all(isinstance(entry.get(k), str) for k in ("type", "path"))
