"""A tiny model in a folder, with the files that publishers put beside one."""

import json
from pathlib import Path

import numpy as np
from cli.tiny import WIDTH
from safetensors.numpy import save_file

_random = np.random.default_rng(1)
DENSE = {
    "linear.weight": _random.normal(0, 0.1, (3, WIDTH)).astype(np.float32),
    "linear.bias": _random.normal(size=3).astype(np.float32),
}
PAIR = [
    {"SpecialToken": {"id": "[CLS]", "type_id": 0}},
    {"Sequence": {"id": "A", "type_id": 0}},
    {"SpecialToken": {"id": "[SEP]", "type_id": 0}},
    {"Sequence": {"id": "B", "type_id": 1}},
    {"SpecialToken": {"id": "[SEP]", "type_id": 1}},
]


def write_json(path, **content):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(json.dumps(content))


def write_modules(*after, pooling=None, **encoder):
    """A Transformer, a Pooling, and the modules that are named `after` them."""
    names = ["Transformer", "Pooling", *after]
    modules = [
        {"path": f"{at}_{name}" if at else "", "type": f"sentence_transformers.models.{name}"}
        for at, name in enumerate(names)
    ]
    Path("modules.json").write_text(json.dumps(modules))
    write_json("sentence_bert_config.json", **{"max_seq_length": 6} | encoder)
    write_json("1_Pooling/config.json", **pooling or {"pooling_mode_mean_tokens": True})
    if "Dense" in names:
        folder = modules[names.index("Dense")]["path"]
        write_json(f"{folder}/config.json", activation_function="torch.nn.modules.activation.Tanh")
        save_file(DENSE, f"{folder}/model.safetensors")


def write_config(head, labels, **settings):
    names = dict(enumerate(labels))
    write_json("config.json", architectures=[f"BertFor{head}"], id2label=names, **settings)


def with_pairs():
    content = json.loads(Path("tokenizer.json").read_text())
    content["post_processor"]["pair"] = PAIR
    write_json("tokenizer.json", **content)


def unit(vector):
    return vector / np.linalg.norm(vector)
