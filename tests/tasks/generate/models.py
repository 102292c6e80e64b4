"""A tiny decoder over bytes, with the files that publishers put beside one."""

import json
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

SPECIAL = ["<|end|>", "<|user|>", "<|system|>", "<|assistant|>"]
END, USER, SYSTEM, ASSISTANT = range(256, 260)
SIZE, CONTEXT = 260, 96
CHAT = (
    "{% for message in messages %}\n"
    "  {% if message.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}\n"
    "<|{{ message.role }}|>{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)

_random = np.random.default_rng(0)
_VALUES = _random.normal(size=(SIZE, 1, 4)).astype(np.float32)
_MIXING = _random.normal(size=(4, SIZE)).astype(np.float32)
# It writes small letters, and now and then ends.
RAMBLING = _random.normal(size=(SIZE, SIZE)).astype(np.float32)
RAMBLING[:, [*range(ord("a"), ord("z") + 1), END]] += 8


def reciting(text):
    """Logits by which it answers a prompt that ends in `>` with a text of distinct bytes."""
    following = np.zeros((SIZE, SIZE), np.float32)
    for token, after in pairwise([*f">{text}".encode(), END]):
        following[token, after] = 100
    return following


def logits_after(tokens, following=RAMBLING):
    return following[tokens[-1]] + np.sin(_VALUES[tokens, 0].sum(axis=0)) @ _MIXING


def greedy(prompt, limit):
    """The text, the number of tokens and the reason."""
    tokens = []
    while len(tokens) < limit and END not in tokens:
        tokens.append(int(logits_after([*prompt, *tokens]).argmax()))
    text = bytes(token for token in tokens if token < 256).decode()
    return text, len(tokens), "stop" if END in tokens else "length"


def write_json(name, **content):
    Path(name).write_text(json.dumps(content))


def write_settings(**settings):
    write_json("generation_config.json", eos_token_id=END, **settings)


def write_decoder(following=RAMBLING):
    """Its logits follow from the last token, and from the sum of all that is in its cache."""
    node = helper.make_node
    nodes = [
        node("Gather", ["values", "input_ids"], ["new"]),
        node("Transpose", ["new"], ["heads"], perm=[0, 2, 1, 3]),
        node("Concat", ["past_key_values.0.key", "heads"], ["present.0.key"], axis=2),
        node("ReduceSum", ["present.0.key", "axis"], ["sum"], keepdims=0),
        node("Sin", ["sum"], ["state"]),
        node("MatMul", ["state", "mixing"], ["mixed"]),
        node("Gather", ["following", "input_ids"], ["own"]),
        node("Add", ["own", "mixed"], ["logits"]),
    ]
    weights = {"values": _VALUES, "mixing": _MIXING, "following": following, "axis": np.array([2])}
    value, real = helper.make_tensor_value_info, TensorProto.FLOAT
    inputs = [
        value("input_ids", TensorProto.INT64, ["n", "new"]),
        value("past_key_values.0.key", real, ["n", 1, "past", 4]),
    ]
    outputs = [
        value("logits", real, ["n", "new", SIZE]),
        value("present.0.key", real, ["n", 1, "all", 4]),
    ]
    tensors = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "decoder", inputs, outputs, tensors)
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), "model.onnx")


def write_tokenizer():
    """A token's id is its byte, which GPT-2 spells as a printable character."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocabulary = {chr(byte): byte for byte in printable}
    vocabulary |= {chr(256 + at): byte for at, byte in enumerate(others)}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": END + at, "content": x, "special": True, **flags} for at, x in enumerate(SPECIAL)
    ]
    level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": True,
    }
    model = {"type": "BPE", "vocab": vocabulary, "merges": []}
    parts = {"added_tokens": added, "pre_tokenizer": level, "decoder": level, "model": model}
    write_json("tokenizer.json", version="1.0", **parts)
    write_json("tokenizer_config.json", eos_token=SPECIAL[0])
