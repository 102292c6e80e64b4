"""Tiny models and a tokenizer, with what they should compute written out in NumPy."""

import json

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

WORDS = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "NA", "123", "None", "nan", *"abcdefgh"]
CLS, SEP, PAD = 1, 2, 3
WIDTH = 4
_random = np.random.default_rng(0)
VECTORS = _random.normal(size=(len(WORDS), WIDTH)).astype(np.float32)
POSITIONS = _random.normal(size=(64, WIDTH)).astype(np.float32)
TYPES = _random.normal(size=(2, WIDTH)).astype(np.float32)


def write_tokenizer(path, special=True, **settings):
    def token(name):
        return {"SpecialToken": {"id": name, "type_id": 0}}

    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    template = {
        "type": "TemplateProcessing",
        "single": [token("[CLS]"), first, token("[SEP]")],
        "pair": [first, second],
        "special_tokens": {
            name: {"id": name, "ids": [WORDS.index(name)], "tokens": [name]}
            for name in ("[CLS]", "[SEP]")
        },
    }
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    tokenizer = {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [],
        "normalizer": None,
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": template if special else None,
        "decoder": None,
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "[UNK]"},
    }
    path.write_text(json.dumps(tokenizer | settings))
    return path


def token_ids(text, limit=64):
    words = [WORDS.index(word) if word in WORDS else 0 for word in text.split()]
    return [CLS, *words[: limit - 2], SEP]


def token_vectors(text, limit=64):
    """What the encoder gives for this text alone."""
    ids = token_ids(text, limit)
    vectors = VECTORS[ids] + POSITIONS[: len(ids)] + TYPES[0]
    return vectors + vectors.sum(axis=0)


def write_model(path, nodes, inputs, outputs, **weights):
    """`inputs` and `outputs` are lists of (name, element type, shape)."""
    graph = helper.make_graph(
        nodes,
        "tiny",
        [helper.make_tensor_value_info(*each) for each in inputs],
        [helper.make_tensor_value_info(*each) for each in outputs],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()],
    )
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)
    return path


def write_encoder(
    path, outputs=("last_hidden_state",), batch="batch", length="length", ints=TensorProto.INT64
):
    """Each token's vector depends on all four inputs, and on every unmasked token of its row."""
    node = helper.make_node
    nodes = [
        node("Gather", ["vectors", "input_ids"], ["word"]),
        node("Gather", ["positions", "position_ids"], ["position"]),
        node("Gather", ["types", "token_type_ids"], ["type"]),
        node("Sum", ["word", "position", "type"], ["embedded"]),
        node("Cast", ["attention_mask"], ["mask"], to=TensorProto.FLOAT),
        node("Unsqueeze", ["mask", "last"], ["weight"]),
        node("Mul", ["embedded", "weight"], ["masked"]),
        node("ReduceSum", ["masked", "tokens"], ["context"]),
        node("Add", ["embedded", "context"], ["last_hidden_state"]),
        node("ReduceSum", ["masked", "tokens"], ["logits"], keepdims=0),
        node("ArgMax", ["logits"], ["label"], axis=1, keepdims=0),
    ]
    known = {
        "embedded": (TensorProto.FLOAT, [batch, length, WIDTH]),
        "last_hidden_state": (TensorProto.FLOAT, [batch, length, WIDTH]),
        "logits": (TensorProto.FLOAT, [batch, WIDTH]),
        "label": (TensorProto.INT64, [batch]),
    }
    names = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
    return write_model(
        path,
        nodes,
        [(name, ints, [batch, length]) for name in names],
        [(name, *known[name]) for name in outputs],
        vectors=VECTORS,
        positions=POSITIONS,
        types=TYPES,
        last=[2],
        tokens=[1],
    )


def write_identity(path, element, shape, name="x"):
    nodes = [helper.make_node("Identity", [name], ["y"])]
    return write_model(path, nodes, [(name, element, shape)], [("y", element, shape)])
