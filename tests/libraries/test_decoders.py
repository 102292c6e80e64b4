"""Decoders as optimum exports them: a prompt and its steps run on one plan, as in transformers."""

import numpy as np
import pytest
import torch
import transformers
from optimum.exporters.onnx import onnx_export_from_model

import shoal

SIZES = {"vocab_size": 99, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
CONFIGS = {
    "grouped heads and a window": transformers.MistralConfig(
        **SIZES, intermediate_size=96, num_key_value_heads=2, sliding_window=8
    ),
    "one head of keys and a scattered mask": transformers.FalconConfig(**SIZES),
}


@pytest.mark.filterwarnings("ignore")  # The exporter's, about tracing.
@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_a_prompt_and_its_steps(config, tmp_path):
    torch.manual_seed(0)
    model, ids = (
        transformers.AutoModelForCausalLM.from_config(config).eval(),
        torch.randint(99, (2, 24)),
    )
    expected = model(ids).logits.detach().numpy()
    onnx_export_from_model(model, tmp_path, task="text-generation-with-past", do_validation=False)
    session = shoal.InferenceSession(tmp_path / "model.onnx")
    caches = [x for x in session.get_inputs() if x.name.startswith("past")]
    past = {x.name: np.zeros((2, x.shape[1], 0, x.shape[3]), "float32") for x in caches}
    for start, end in [(0, 20), (20, 21), (21, 24)]:
        feed = {
            "input_ids": ids[:, start:end].numpy(),
            "attention_mask": np.ones((2, end), "int64"),
            "position_ids": np.tile(np.arange(start, end), (2, 1)),
            **past,
        }
        logits, *present = session.run(None, feed)
        np.testing.assert_allclose(logits, expected[:, start:end], atol=1e-5)
        assert session._engine.share_on_kernels(feed) == 1
        past = dict(zip(past, present, strict=True))
