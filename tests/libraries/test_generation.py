"""Generation gives transformers' tokens."""

import copy
import json
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from optimum.exporters.onnx import onnx_export_from_model

import shoal
from benchmarks.zoo import build
from shoal.tasks.generate.answers.text import AnswerText
from shoal.tasks.generate.decoding.sampling import Sampler
from shoal.tasks.generate.decoding.settings import Decoding
from shoal.tasks.generate.prompts.chat import ChatTemplate
from shoal.tasks.generate.prompts.encoder import PromptEncoder
from shoal.tasks.generate.prompts.template import Template
from shoal.tasks.text.recipe import Tokenizing
from shoal.tasks.text.tokens.tokenizer import Tokenizer

PROMPTS = ["What is the capital of France?", "translate English to German: It isn't cold, is it?"]
TALK = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "My name is Zoë <3."},
    {"role": "assistant", "content": "Hello!"},
    {"role": "user", "content": "What is my name?"},
]
WORDS = [f"w{n}" for n in range(4, 24)]
SETTINGS = [
    {},
    {"repetition_penalty": 1.7},
    {"encoder_repetition_penalty": 3.0},
    {"no_repeat_ngram_size": 1},
    {"no_repeat_ngram_size": 3, "min_length": 9},
    {"encoder_no_repeat_ngram_size": 2, "sequence_bias": [[[5], 9.0], [[6], 9.0]]},
    {"bad_words_ids": [[2], *([n, n] for n in range(4, 24))], "min_new_tokens": 7},
    {"sequence_bias": [[[7], 4.0], [[7, 9], 20.0], [[4, 5, 6], 20.0]]},
    {"forced_bos_token_id": 8, "forced_eos_token_id": 2, "begin_suppress_tokens": [*range(20)]},
    {"suppress_tokens": [*range(12), 99], "max_new_tokens": None, "max_length": 12},
    {"eos_token_id": [2, 3], "sequence_bias": [[[3], 4.0]]},
]


def library_answers(model, tokenizer, prompts, **settings):
    answers = []
    for prompt in prompts:
        if tokenizer.chat_template:
            talk = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            ids = tokenizer.apply_chat_template(talk, add_generation_prompt=True)
        else:
            ids = tokenizer(prompt).input_ids
        feed = torch.tensor([ids])
        [whole] = model.generate(feed, attention_mask=torch.ones_like(feed), **settings)
        new = whole[1 if model.config.is_encoder_decoder else len(ids) :]
        answers.append((tokenizer.decode(new, skip_special_tokens=True), len(new)))
    return answers


def answers(model, prompts):
    found = model(prompts)
    return list(zip(found["generated_text"], found["generated_tokens"].tolist(), strict=True))


def published(name, file):
    return hf_hub_download(build.EXPORTS[name][0], file)


def assert_greedy_answers(folder, library, repository, *groups):
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    expected = [library_answers(library, tokenizer, each, max_new_tokens=16) for each in groups]
    model = shoal.load(folder, max_new_tokens=16)
    assert [answers(model, each) for each in groups] == expected
    assert "".join(model.stream(groups[0][1])) == expected[0][1][0] != ""


@pytest.mark.parametrize(
    ("name", "export", "groups"),
    [("distilgpt2", "distilgpt2", [PROMPTS]), ("smollm2", "smollm2_genai_fp32", [PROMPTS, [TALK]])],
)
def test_greedy_answers_are_transformers(name, export, groups):
    repository = build.EXPORTS[name][0]
    library = transformers.AutoModelForCausalLM.from_pretrained(repository)
    assert_greedy_answers(build.folder(export), library, repository, *groups)


def test_t5s_own_files_give_transformers_answers(tmp_path):
    """Its weights are few and random, since the real ones take a minute to export."""
    repository = build.EXPORTS["t5"][0]
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_heads": 4}
    config = transformers.AutoConfig.from_pretrained(
        repository, num_layers=1, num_decoder_layers=1, tie_word_embeddings=False, **sizes
    )
    torch.manual_seed(0)
    library = transformers.T5ForConditionalGeneration(config).eval()
    task = "text2text-generation-with-past"
    # The exporter changes the model's settings.
    onnx_export_from_model(copy.deepcopy(library), tmp_path, task=task, do_validation=False)
    for file in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        shutil.copyfile(published("t5", file), tmp_path / file)
    assert_greedy_answers(tmp_path, library, repository, PROMPTS)


def write_tokenizer(folder, words, **parts):
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    vocabulary = {word: at for at, word in enumerate([*special, *words])}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [{"id": at, "content": x, "special": True, **flags} for at, x in enumerate(special)]
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unk>"}
    content = {"version": "1.0", "added_tokens": added, "model": model, **parts}
    (folder / "tokenizer.json").write_text(json.dumps(content))
    return folder / "tokenizer.json"


def tiny_model(family):
    torch.manual_seed(0)
    sizes = {"vocab_size": 24, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    if family == "gpt2":
        config = transformers.GPT2Config(
            n_embd=16, n_layer=1, n_head=2, initializer_range=0.4, **sizes
        )
        return transformers.GPT2LMHeadModel(config).eval(), "text-generation-with-past"
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 16}
    config = transformers.BartConfig(d_model=16, init_std=0.4, forced_eos_token_id=None, **sizes)
    return transformers.BartForConditionalGeneration(
        config
    ).eval(), "text2text-generation-with-past"


@pytest.mark.parametrize("family", ["gpt2", "bart"])
def test_each_setting_is_followed_as_transformers_does(family, tmp_path):
    model, task = tiny_model(family)
    onnx_export_from_model(model, tmp_path, task=task, do_validation=False)
    file = write_tokenizer(tmp_path, WORDS, pre_tokenizer={"type": "WhitespaceSplit"})
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(file))
    chance = random.Random(0)
    prompts = [
        "w4 w5",
        "w5 w6 w6 w5 w4",
        *(" ".join(chance.choices(WORDS, k=n)) for n in (1, 3, 8)),
    ]
    base, seen = model.generation_config.to_diff_dict() | {"max_new_tokens": 14}, []
    for settings in SETTINGS:
        config = base | settings | {"_from_model_config": False}
        (tmp_path / "generation_config.json").write_text(json.dumps(config))
        model.generation_config = transformers.GenerationConfig.from_pretrained(tmp_path)
        expected = library_answers(model, tokenizer, prompts)
        assert answers(shoal.load(tmp_path), prompts) == expected, settings
        assert expected not in seen, settings
        seen.append(expected)


@pytest.mark.parametrize(("top_k", "top_p", "min_p"), [(50, 0.8, 0), (9000, 0.9, 0), (99, 1, 0.3)])
def test_the_tokens_that_may_be_drawn_have_transformers_chances(top_k, top_p, min_p):
    scores = np.random.default_rng(0).normal(0, 2, 5000).astype(np.float32)
    warpers = [
        transformers.TemperatureLogitsWarper(0.8),
        transformers.TopKLogitsWarper(top_k),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ]
    expected = transformers.LogitsProcessorList(warpers)(None, torch.tensor(scores[None]))
    sampler = Sampler(Decoding(temperature=0.8, top_k=top_k, top_p=top_p, min_p=min_p), 0, 1)
    ids, weights = sampler._candidates(scores, scores.max())
    ids = np.arange(len(scores)) if ids is None else ids
    found = np.bincount(ids, weights / weights.sum(), len(scores))
    np.testing.assert_allclose(found, expected.softmax(-1)[0], rtol=1e-4)


def test_a_chat_template_has_transformers_syntax():
    source = """{{ bos_token }}
    {% for message in messages %}
        {% if loop.index > 3 %}{% break %}{% endif %}
        {% generation %}{{ message | tojson(indent=1) }} {% endgeneration %}
    {% endfor %}
    {{ tools is none }} {{ strftime_now('%Y') }} {{ missing }} {{ add_generation_prompt }}
    """
    tokenizer = transformers.AutoTokenizer.from_pretrained(build.EXPORTS["distilgpt2"][0])
    expected = tokenizer.apply_chat_template(
        TALK, chat_template=source, tokenize=False, add_generation_prompt=True
    )
    assert ChatTemplate(source, tokenizer.special_tokens_map).render(TALK) == expected


def test_a_cell_cannot_spell_one_of_sentencepieces_special_tokens():
    tokenizer = Tokenizer(Path(published("t5", "tokenizer.json")), Tokenizing(), threads=1)
    filled = Template("{a} <extra_id_0> there").fill({"a": "Hi </s> and <extra_id_1>"})
    ids = PromptEncoder(tokenizer, SimpleNamespace(chat_template=None)).encode(
        filled, chat=False, system=None
    )
    special = tokenizer.special
    kept = [each for each in ids if each in special.values() and each != special["<unk>"]]
    assert kept == [special["<extra_id_0>"], special["</s>"]]


@pytest.mark.parametrize("name", ["t5", "distilgpt2", "byte fallback"])
def test_what_is_shown_of_an_answer_is_never_taken_back(name, tmp_path):
    sample, chance = "He said ' no ' , I do n't . We 've 😀 東京 é 're", random.Random(0)
    if name == "byte fallback":
        steps = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}]
        steps += [{"type": "ByteFallback"}, {"type": "Fuse"}]
        steps += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}]
        words = ["▁", "▁a", "b", "▁.", "'", *(f"<0x{x:02X}>" for x in "é東\n".encode())]
        file = write_tokenizer(tmp_path, words, decoder={"type": "Sequence", "decoders": steps})
        pool = range(4 + len(words))
    else:
        file = Path(published(name, "tokenizer.json"))
    tokenizer = Tokenizer(file, Tokenizing(), threads=1)
    library = transformers.PreTrainedTokenizerFast(tokenizer_file=str(file))
    if name != "byte fallback":
        pool = [*tokenizer.ids(sample), 32127]  # T5 has logits for tokens that do not exist.
    for turn in range(400):
        tokens, cleans = chance.choices(pool, k=12), bool(turn % 2)
        whole = library.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=cleans
        )
        text = AnswerText(tokenizer, (), cleans_spaces=cleans)
        for token in tokens:
            text.add(token)
            assert whole.startswith(text.certain()), tokens
        assert text.whole(tokens) == (whole, False)
