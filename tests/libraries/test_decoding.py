"""Tiny random models of many families, as optimum exports them, give transformers' logits."""

import numpy as np
import pytest
import torch
import transformers
from optimum.exporters.onnx import onnx_export_from_model
from runtime.decoding.tiny import compiled, generate, products_are_shared, random_prompts

WORDS = 96
LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
GPT = {"n_embd": 32, "n_layer": 2, "n_head": 4}
BART = {"d_model": 32, "init_std": 0.2} | {
    f"{part}_{name}": size
    for part in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 48}.items()
}
DECODERS = {
    "llama": LLAMA,
    "gpt2": GPT,
    "qwen2": LLAMA,
    "mistral": LLAMA | {"sliding_window": 7},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
}
MORE_DECODERS = {
    "gemma": LLAMA | {"head_dim": 8},
    "gemma2": LLAMA | {"head_dim": 8, "sliding_window": 7},
    "gemma3_text": LLAMA | {"head_dim": 8, "sliding_window": 7},
    "cohere": LLAMA,
    "qwen3": LLAMA | {"head_dim": 8},
    "phi": LLAMA | {"num_key_value_heads": 4},
    "phi3": LLAMA,
    "gpt_neox": LLAMA,
    "gptj": GPT | {"rotary_dim": 4},
    "gpt_bigcode": GPT,
    "opt": LLAMA | {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.2},
    "falcon": LLAMA,
    "mpt": {"d_model": 32, "n_heads": 4, "n_layers": 2},
}
WITH_ENCODER = {
    "t5": {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4},
    "bart": BART,
    "whisper": BART | {"num_mel_bins": 80, "suppress_tokens": None, "begin_suppress_tokens": None},
}


def exported(family, settings, kind, task, folder):
    torch.manual_seed(0)
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "decoder_start_token_id"), 0)
    config = transformers.AutoConfig.for_model(
        family, vocab_size=WORDS, initializer_range=0.2, eos_token_id=1, **tokens, **settings
    )
    model = kind.from_config(config).eval()
    model.save_pretrained(folder / "torch")
    onnx_export_from_model(model, folder, task=f"{task}-with-past", do_validation=False)
    return kind.from_pretrained(folder / "torch", attn_implementation="eager").eval()


def check(decoder, logits_of, prompts, feeds=None):
    assert not decoder.report.notes
    for row in generate(decoder.scheduler(), prompts, [14] * len(prompts), feeds):
        feed = {name: torch.from_numpy(x) for name, x in (row.encoder_feed or {}).items()}
        with torch.no_grad():
            expected = logits_of(torch.tensor([row.prompt + row.tokens[:-1]]), feed)[
                0, -14:
            ].numpy()
        errors = np.linalg.norm(row.choose.seen - expected, axis=1)
        assert (errors < 1e-4 * np.linalg.norm(expected, axis=1)).all()
    assert products_are_shared(decoder)


@pytest.mark.parametrize(
    "family", [*DECODERS, *(pytest.param(x, marks=pytest.mark.long) for x in MORE_DECODERS)]
)
def test_decoders(family, tmp_path):
    settings, kind = (DECODERS | MORE_DECODERS)[family], transformers.AutoModelForCausalLM
    model = exported(family, settings, kind, "text-generation", tmp_path)
    start, *ends = random_prompts([25, 1, 3, 20], WORDS)
    decoder = compiled(tmp_path)
    check(decoder, lambda tokens, _: model(tokens).logits, ends + [start + end for end in ends])
    assert "pieces: any" in decoder.explain()


@pytest.mark.parametrize("family", WITH_ENCODER)
def test_encoder_decoders(family, tmp_path):
    kind, task = transformers.AutoModelForSeq2SeqLM, "text2text-generation"
    sources = map(np.array, random_prompts([1, 6, 40], WORDS, seed=1))
    feeds = [{"input_ids": x[None], "attention_mask": np.ones_like(x[None])} for x in sources]
    if family == "whisper":
        kind, task = transformers.AutoModelForSpeechSeq2Seq, "automatic-speech-recognition"
        sounds = np.random.default_rng(0).normal(size=(3, 1, 80, 3000)).astype("float32")
        feeds = [{"input_features": sound} for sound in sounds]
    model = exported(family, WITH_ENCODER[family], kind, task, tmp_path)

    def logits_of(tokens, feed):
        return model(decoder_input_ids=tokens, **feed).logits

    for name in ("decoder_model_merged.onnx", "decoder_with_past_model.onnx"):
        check(compiled(tmp_path / name), logits_of, random_prompts([1, 4, 20], WORDS), feeds)
