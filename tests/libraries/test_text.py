"""Each task on text gives what the model's own library gives."""

import json
import random
import shutil

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from docs.pages import EXPORTED, GUIDES, follow, in_shell
from huggingface_hub import hf_hub_download
from mock_hub import published, serving
from optimum.exporters.onnx import onnx_export_from_model
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import shoal
from benchmarks.zoo import build
from shoal.tasks.text.recipe import Tokenizing
from shoal.tasks.text.tokens.offsets import Tracer
from shoal.tasks.text.tokens.tokenizer import Tokenizer

MINILM = build.EXPORTS["minilm"][0]
SHORT = [
    "Angela Merkel met José Ñúñez of Siemens in Zürich.",
    "  A dull, LOUD film\twith [SEP] in it. ",
    "Москва — столица России. 東京は日本の首都です。",
    "القاهرة مدينة كبيرة 😀 नई दिल्ली ภาษาไทย Paris",
    "",
]
LONG = " ".join(f"{SHORT[n % 4]} Then {n} ships left Lisbon." for n in range(24))
TEXTS = [*SHORT, LONG]
TINY = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def run(model, texts=TEXTS, **options):
    return shoal.run(model, pa.table({"text": texts}), **options).to_pydict()


def assert_same(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


@pytest.fixture(scope="module")
def minilm():
    return SentenceTransformer(MINILM, device="cpu")


def test_a_repository_and_a_table_are_all_that_it_takes(minilm, tmp_path, monkeypatch):
    folder = build.folder("minilm")
    monkeypatch.chdir(tmp_path)
    pyarrow.csv.write_csv(pa.table({"id": range(len(TEXTS)), "text": TEXTS}), "docs.csv")
    with serving({MINILM: published(folder, folder / "model.onnx")}, monkeypatch, tmp_path / "hub"):
        result = in_shell(f"shoal run hf://{MINILM} docs.csv -o vectors.parquet")
    assert result.returncode == 0, result.stdout
    assert_same(pq.read_table("vectors.parquet")["embedding"].to_pylist(), minilm.encode(TEXTS))


def test_each_chunk_has_the_vector_of_its_whole_text(minilm):
    found = run(build.folder("minilm"), [LONG, "東京タワー" * 90], chunk=True, prefix="passage: ")
    texts = [f"passage: {chunk}" for chunk in found["chunk"]]
    assert len(texts) > 4 and max(map(len, minilm.tokenizer(texts)["input_ids"])) <= 256
    assert_same(found["embedding"], minilm.encode(texts))


def test_a_chain_of_modules_as_the_library_saves_it(tmp_path):
    torch.manual_seed(0)
    norm = modules.LayerNorm(48)
    torch.nn.init.normal_(norm.norm.weight)
    chain = [
        modules.Transformer(MINILM, max_seq_length=40),
        modules.Pooling(384, modules.Pooling.POOLING_MODES, include_prompt=False),
        modules.Dense(6 * 384, 48, activation_function=torch.nn.GELU()),
        norm,
        modules.Dense(48, 32, bias=False),
        modules.Normalize(),
    ]
    prompts = {"query": "Find: ", "document": "The passage says "}
    model = SentenceTransformer(modules=chain, prompts=prompts, default_prompt_name="document")
    model.save(str(tmp_path), create_model_card=False)
    (tmp_path / "onnx").mkdir()
    (tmp_path / "onnx" / "model.onnx").symlink_to(build.folder("minilm") / "model.onnx")
    assert_same(run(tmp_path)["embedding"], model.encode(TEXTS))
    assert_same(
        run(tmp_path, prompt="query", dimensions=8)["embedding"],
        model.encode(TEXTS, prompt_name="query", truncate_dim=8),
    )


def test_a_decoder_with_a_cache_embeds_its_last_token(tmp_path):
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.pad_token = tokenizer.eos_token
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.5, **TINY)
    transformers.LlamaModel(config).save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    encoder = modules.Transformer(str(tmp_path / "base"), max_seq_length=50, do_lower_case=True)
    model = SentenceTransformer(modules=[encoder, modules.Pooling(16, "lasttoken")])
    model.save(str(tmp_path / "model"), create_model_card=False)
    expected = model.encode(TEXTS[:4] + TEXTS[5:])
    # optimum gives a cache only to a model that generates.
    decoder = transformers.LlamaForCausalLM(config)
    decoder.model, decoder.lm_head = encoder.model, torch.nn.Identity()
    task, folder = "text-generation-with-past", tmp_path / "model" / "onnx"
    onnx_export_from_model(decoder, folder, task=task, do_validation=False)
    assert "past_key_values.0.key" in {
        x.name for x in shoal.InferenceSession(tmp_path / "model").get_inputs()
    }
    assert_same(run(tmp_path / "model", TEXTS[:4] + TEXTS[5:])["embedding"], expected)


class _Named(torch.nn.Module):
    def __init__(self, model, names, output):
        super().__init__()
        self.model, self.names, self.output = model, names, output

    def forward(self, *tensors):
        return self.model(**dict(zip(self.names, tensors, strict=True)))[self.output]


def export(model, folder, names, output):
    """With a tokenizer of RoBERTa's, which is returned."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("FacebookAI/roberta-base")
    tokenizer.save_pretrained(folder)
    model.config.save_pretrained(folder)
    axes = {name: {0: "batch", 1: "length"} for name in names}
    axes[output] = axes[names[0]] if output == "last_hidden_state" else {0: "batch"}
    example = tuple(torch.ones(2, 5, dtype=torch.long) for _ in names)
    graph, path = _Named(model, names, output).eval(), folder / "model.onnx"
    keywords = {"input_names": names, "output_names": [output], "dynamic_axes": axes}
    torch.onnx.export(graph, example, path, dynamo=False, **keywords)
    return tokenizer


@torch.no_grad()
def test_roberta_gets_its_own_positions_and_limit(tmp_path):
    config = transformers.RobertaConfig(max_position_embeddings=40, **TINY)
    model = transformers.RobertaModel(config).eval()
    names = ["input_ids", "attention_mask", "position_ids"]
    tokenizer = export(model, tmp_path, names, "last_hidden_state")
    feeds = (tokenizer(x, truncation=True, max_length=38, return_tensors="pt") for x in TEXTS)
    expected = [model(**feed)[0][0].mean(0) for feed in feeds]
    assert_same(run(tmp_path, pool="mean")["embedding"], expected)


@torch.no_grad()
def test_siglip_is_padded_as_it_was_trained(tmp_path):
    model = transformers.SiglipTextModel(transformers.SiglipTextConfig(50265, **TINY)).eval()
    tokenizer = export(model, tmp_path, ["input_ids"], "pooler_output")
    feed = tokenizer(TEXTS, padding="max_length", truncation=True, max_length=64)
    expected = model(torch.tensor(feed["input_ids"])).pooler_output
    assert_same(run(tmp_path)["pooler_output"], expected)
    assert_same(run(tmp_path, task="embed")["embedding"], expected)


def test_a_static_model_has_no_special_tokens_and_no_limit(tmp_path):
    static = modules.StaticEmbedding(transformers.AutoTokenizer.from_pretrained(MINILM), None, 8)
    static.tokenizer.no_truncation()
    model = SentenceTransformer(modules=[static], device="cpu")
    model.save(str(tmp_path), create_model_card=False)
    graph = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        mean (int64[rows, length] input_ids) => (float[rows, 8] sentence_embedding) {
            tokens = Gather(vectors, input_ids)
            sentence_embedding = ReduceMean <axes = [1], keepdims = 0> (tokens)
        }""")
    vectors = static.embedding.weight.detach().numpy()
    graph.graph.initializer.append(onnx.numpy_helper.from_array(vectors, "vectors"))
    onnx.save(graph, tmp_path / "model.onnx")
    texts = list(filter(None, TEXTS))
    assert_same(run(tmp_path, texts)["embedding"], model.encode(texts))


@pytest.mark.parametrize(
    "repository",
    ["albert/albert-base-v2", "FacebookAI/xlm-roberta-base", "answerdotai/ModernBERT-base"],
)
def test_other_families_score_pairs_with_three_labels(repository, tmp_path):
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository, model_max_length=64)
    config = transformers.AutoConfig.from_pretrained(
        repository, num_labels=3, initializer_range=0.5, reference_compile=False, **TINY
    )
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    pairs = [("Who met José?", text) for text in TEXTS]
    expected = CrossEncoder(str(tmp_path), device="cpu").predict(pairs)
    onnx_export_from_model(
        model, tmp_path / "onnx", task="text-classification", do_validation=False
    )
    assert_same(shoal.load(tmp_path, task="rerank")(pairs)["score"], expected)


@pytest.mark.parametrize("problem", [None, "multi_label_classification", "regression"])
def test_classify(problem, tmp_path):
    folder = build.folder("sst2")
    for file in folder.iterdir():
        (
            shutil.copy(file, tmp_path)
            if file.suffix == ".json"
            else (tmp_path / file.name).symlink_to(file)
        )
    config = json.loads((folder / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"problem_type": problem}))
    pipeline = transformers.pipeline("text-classification", build.EXPORTS["sst2"][0], device="cpu")
    pipeline.model.config.problem_type = problem
    rows = [{"text": text} for text in TEXTS]
    if problem:
        rows = [{"text": first, "text_pair": SHORT[0]} for first in SHORT]
    found = shoal.run(tmp_path, pa.Table.from_pylist(rows)).to_pydict()
    expected = pipeline(rows, truncation=True)
    assert found["label"] == [each["label"] for each in expected]
    assert_same(found["score"], [each["score"] for each in expected])


def test_rerank():
    pairs = [("Who met José?", text) for text in TEXTS] + [(LONG, LONG[200:]), (LONG, SHORT[0])]
    table = pa.table(list(map(list, zip(*pairs, strict=True))), names=["query", "passage"])
    found = shoal.run(build.folder("reranker"), table, text=["query", "passage"])
    expected = CrossEncoder(build.EXPORTS["reranker"][0], device="cpu").predict(pairs)
    assert_same(found["score"].to_pylist(), expected)


def test_entities():
    pipeline = transformers.pipeline(
        "ner", build.EXPORTS["ner"][0], aggregation_strategy="simple", stride=128, device="cpu"
    )
    found = run(build.folder("ner"))["entities"]
    for text, ours, theirs in zip(TEXTS, found, pipeline(TEXTS), strict=True):
        assert [(x["label"], x["start"], x["end"], x["text"]) for x in ours] == [
            (x["entity_group"], x["start"], x["end"], text[x["start"] : x["end"]]) for x in theirs
        ]
        assert_same([x["score"] for x in ours], [x["score"] for x in theirs])
    assert found[-1][-1]["end"] == len(LONG) - 1


@pytest.mark.parametrize(
    "repository",
    [MINILM, "FacebookAI/roberta-base", "distilbert/distilgpt2", "google-t5/t5-small"],
)
def test_offsets_are_those_of_the_last_tokenizers_that_gave_them(repository, tmp_path):
    file = shutil.copy(hf_hub_download(repository, "tokenizer.json"), tmp_path)
    tokenizer = Tokenizer(tmp_path / file, Tokenizing(), threads=1)
    tracer, chance = Tracer(tokenizer), random.Random(0)
    words = [*" ".join(SHORT).split(), "İ", "ΟΔΟΣ", "ﬁ½", "a😀b", "##", "\n", "\u00a0", "x" * 120]
    for _ in range(300):
        text = "".join(chance.choice(words) + " " * chance.randint(0, 2) for _ in range(6))
        encoding = tokenizer.inner.encode(text, add_special_tokens=False)
        assert list(map(tuple, tracer.offsets(text, encoding.ids))) == encoding.offsets, text


@pytest.mark.parametrize(("guide", "name"), EXPORTED.items())
def test_a_guide_shows_what_its_examples_print(guide, name, tmp_path, monkeypatch, capsys):
    folder = build.folder(name)
    monkeypatch.chdir(tmp_path)
    repository = {build.EXPORTS[name][0]: published(folder, folder / "model.onnx")}
    with serving(repository, monkeypatch, tmp_path / ".hub"):
        follow(GUIDES / "text" / f"{guide}.md", capsys)
