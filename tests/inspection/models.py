"""Small models that the tests of `shoal inspect` share."""

import numpy as np
from encoders import Builder, encoder
from onnx import helper

HOSTILE = "</title></style><script>alert(1)</script><img src=x onerror=f()>\"'&lt;\x1b[2J\n\u202e"
HOSTILE_SHOWN = HOSTILE.replace("\x1b", r"\x1b").replace("\n", r"\n").replace("\u202e", r"\u202e")


def layer(shape=("n", 16)):
    b = Builder()
    return b.model(y=b.Relu(b.MatMul(b.input("x", shape), b.normal(16, 8))))


def interrupted_encoder():
    """Three regions, since no kernel runs the node between the layers."""
    used = []

    def once(b, x):
        used.append(x)
        return b.Hardmax(x) if len(used) == 1 else x

    return encoder(width=32, layers=4, between=once)


def unknown_operator(name="Frob"):
    b = Builder()
    product = b.MatMul(b.input("x", ["n", 16]), b.normal(16, 8))
    model = b.model(y=getattr(b, name)(product, domain="acme"))
    model.opset_import.add(domain="acme", version=1)
    return model


def hostile():
    """A model that runs, with HOSTILE wherever a model may have text."""
    b = Builder()
    x = b.input(f"in{HOSTILE}", [HOSTILE, f"length{HOSTILE}", 16])
    model = b.model(**{f"out{HOSTILE}": b.Hardmax(b.MatMul(x, np.eye(16)), axis=0)})
    for i, node in enumerate(model.graph.node):
        node.name = f"{i}{HOSTILE}"
    model.producer_name = model.domain = HOSTILE
    model.graph.input[0].type.denotation = HOSTILE
    model.graph.input[0].type.tensor_type.shape.dim[1].denotation = HOSTILE
    helper.set_model_props(model, {HOSTILE: "value"})
    return model
