"""Through OpenAI's own client."""

import json
import shutil
from functools import partial

import numpy as np
import openai
import pytest
from cli.tiny import token_ids
from serve.conftest import hosted
from serve.models import NAMES, vector
from tasks.generate.models import ASSISTANT, END, USER, greedy
from tasks.transcribe.sounds import chirp, encoded
from tasks.transcribe.test_jobs import change

import shoal

HELLO = [{"role": "user", "content": "hi"}]
# The client calls its own `completions` deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


def test_models_are_listed_by_their_names(client):
    assert [model.id for model in client.models.list()] == NAMES
    assert client.models.retrieve("churn").id == "churn"
    with pytest.raises(openai.NotFoundError) as caught:
        client.embeddings.create(model="hf://a/b", input="a")
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")


@pytest.mark.parametrize("form", [{}, {"encoding_format": "float"}])
@pytest.mark.parametrize("texts", [["a b"], ["a", "", "b c d", "a"], ["a b c", "d"] * 40])
def test_embeddings_are_those_of_a_job(client, texts, form):
    reply = client.embeddings.create(model="embedder", input=texts, user="me", **form)
    assert [each.index for each in reply.data] == list(range(len(texts)))
    vectors = [each.embedding for each in reply.data]
    np.testing.assert_allclose(vectors, list(map(vector, texts)), atol=1e-5)
    assert reply.usage.prompt_tokens == sum(len(token_ids(text)) for text in texts)


def test_token_ids_stand_for_their_text_with_or_without_its_ends(client):
    ids = token_ids("a b")
    for given in (ids, [ids], [ids[1:-1]]):
        [found] = client.embeddings.create(model="embedder", input=given).data
        np.testing.assert_allclose(found.embedding, vector("a b"), atol=1e-5)
    for wrong in ([999], [-1], [[]], [], ["a", 1]):
        with pytest.raises(openai.BadRequestError):
            client.embeddings.create(model="embedder", input=wrong)


def test_dimensions_are_those_of_the_option(client, paths):
    [found] = client.embeddings.create(model="embedder", input="a b", dimensions=2).data
    [expected] = shoal.load(paths["embedder"], dimensions=2)("a b")["embedding"]
    np.testing.assert_allclose(found.embedding, expected, atol=1e-5)
    with pytest.raises(openai.BadRequestError, match="vectors have 4"):
        client.embeddings.create(model="embedder", input="a", dimensions=5)


@pytest.mark.parametrize("spell", [str, token_ids])
def test_a_text_that_was_cut_is_named(client, spell):
    texts = ["a b c d", "a b c d e"]
    reply = client.embeddings.create(model="embedder", input=list(map(spell, texts)))
    assert (reply.truncated, reply.data[1].truncated) == ([1], True)
    np.testing.assert_allclose(reply.data[1].embedding, vector(texts[1]), atol=1e-5)


def test_completions_continue_texts_or_tokens(client):
    for prompts in (["ab", "c"], [[97, 98], [99]]):
        reply = client.completions.create(model="writer", prompt=prompts, max_tokens=9)
        expected = [greedy(b"ab", 9), greedy(b"c", 9)]
        assert [(x.text, x.finish_reason) for x in reply.choices] == [x[::2] for x in expected]
        assert reply.usage.prompt_tokens == 3
        assert reply.usage.completion_tokens == sum(x[1] for x in expected)
    echoed = client.completions.create(model="reciter", prompt="a>", echo=True, stream=True)
    assert "".join(chunk.choices[0].text for chunk in echoed) == "a>hére!"


def test_a_chat_streams_what_it_would_answer_whole(client):
    text, count, reason = greedy([USER, *b"hi", END, ASSISTANT], 12)
    asked = {"model": "writer", "messages": HELLO, "max_completion_tokens": 12, "temperature": 0}
    [choice] = client.chat.completions.create(
        **asked, frequency_penalty=0, tool_choice="auto"
    ).choices
    assert (choice.message.content, choice.finish_reason) == (text, reason)
    usage = {"include_usage": True}
    *chunks, last = client.chat.completions.create(**asked, stream=True, stream_options=usage)
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(x.choices[0].delta.content or "" for x in chunks) == text
    assert [x.choices[0].finish_reason for x in chunks] == [None] * (len(chunks) - 1) + [reason]
    assert (last.choices, last.usage.prompt_tokens, last.usage.completion_tokens) == ([], 5, count)


def test_a_stop_is_left_out(client):
    [choice] = client.completions.create(model="reciter", prompt=">", stop=["e!", "é"]).choices
    assert (choice.text, choice.finish_reason) == ("h", "stop")


def test_no_stops_take_back_those_of_the_loaded_model(paths):
    with hosted(paths["reciter"], stop="é") as server:
        asked = [{"prompt": ">"} | stop for stop in ({}, {"stop": None}, {"stop": []})]
        texts = [server.ask("/v1/completions", x).json["choices"][0]["text"] for x in asked]
    assert texts == ["h", "h", "hére!"]
    model = shoal.load(paths["reciter"], stop="é", chat=False)
    assert [model(">", stop=x)["generated_text"] for x in (None, [])] == [["h"], ["hére!"]]


def test_a_seed_gives_the_samples_of_a_job(client, paths):
    def sampled(**seed):
        asked = {"model": "writer", "prompt": "a", "temperature": 1.5, "max_tokens": 20, "n": 3}
        return [choice.text for choice in client.completions.create(**asked, **seed).choices]

    options = {"chat": False, "temperature": 1.5, "max_new_tokens": 20, "seed": 7}
    assert sampled(seed=7) == shoal.load(paths["writer"], **options)(["a"] * 3)["generated_text"]
    assert sampled() != sampled()


def test_a_schema_shapes_the_answer_and_is_never_a_path(client, tmp_path):
    def answer(schema):
        form = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
        reply = client.chat.completions.create(model="writer", messages=HELLO, response_format=form)
        return json.loads(reply.choices[0].message.content)

    properties = {"mood": {"enum": ["good", "bad"]}}
    schema = {"type": "object", "properties": properties, "required": ["mood"]}
    schema["additionalProperties"] = False
    assert answer(schema) in ({"mood": "good"}, {"mood": "bad"})
    (path := tmp_path / "schema.json").write_text(json.dumps(schema))
    for wrong in (str(path), {"$ref": path.as_uri()}):
        with pytest.raises(openai.BadRequestError):
            answer(wrong)


@pytest.mark.parametrize(
    "more",
    [
        {"logprobs": True},
        {"presence_penalty": 0.5},
        {"logit_bias": {"1": 5}},
        {"tools": [{"type": "function", "function": {"name": "f"}}]},
        {"repetition_penalty": 1.2},
        {"temperature": -1},
        {"max_tokens": "9"},
        {"n": 1000},
        {"stream_options": {"continuous_usage_stats": True}},
        {"model": "churn"},
        {"messages": [{"role": "tool", "content": "a"}]},
    ],
    ids=lambda more: min(more),
)
def test_what_is_wrong_or_not_implemented_is_refused_by_name(client, more):
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(model="writer", messages=HELLO, stream=True, extra_body=more)
    assert (caught.value.type, caught.value.param) == ("invalid_request_error", min(more))


def test_an_error_names_parameters_and_not_flags(client):
    with pytest.raises(openai.BadRequestError, match="min_tokens is more than max_tokens"):
        client.completions.create(
            model="writer", prompt="a", max_tokens=1, extra_body={"min_tokens": 2}
        )


def test_a_prompt_is_never_cut_and_is_only_text(client):
    with pytest.raises(openai.BadRequestError) as caught:
        client.completions.create(model="writer", prompt="a" * 5000)
    assert caught.value.code == "context_length_exceeded"
    picture = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]
    with pytest.raises(openai.BadRequestError, match="no text"):
        client.chat.completions.create(model="writer", messages=picture)


def test_transcriptions_are_those_of_a_job(client, paths):
    def heard(content=None, **more):
        file = ("a.flac", content or sound)
        return client.audio.transcriptions.create(model="whisper", file=file, **more)

    sound = encoded(chirp(2), "flac")
    expected = shoal.load(paths["whisper"], language="de")([sound])
    [text], [segments] = expected["text"], expected["segments"]
    assert heard(language="de", temperature=0).text == text
    assert heard(language="de", response_format="text") == f"{text}\n"
    whole = heard(
        language="de", response_format="verbose_json", timestamp_granularities=["segment"]
    )
    assert (whole.language, whole.duration) == ("de", 2)
    assert [{"start": x.start, "end": x.end, "text": x.text} for x in whole.segments] == segments
    assert heard(language="de", response_format="srt").count(" --> 00:00:0") == len(segments)
    assert heard(response_format="vtt").startswith("WEBVTT\n\n00:00:0")
    for wrong in (
        {"content": b"no sound"},
        {"language": "xx"},
        {"prompt": "a"},
        {"temperature": 0.5},
        {"timestamp_granularities": ["word", "segment"]},
    ):
        with pytest.raises(openai.BadRequestError):
            heard(**wrong)


def test_a_recording_past_the_limit_is_refused(client, monkeypatch):
    monkeypatch.setattr("shoal.tasks.transcribe.feeder._MOST_SERVED_SECONDS", 1)
    with pytest.raises(openai.BadRequestError, match="longer than the limit of 1 s"):
        client.audio.transcriptions.create(model="whisper", file=encoded(chirp(2)))


def test_a_transcript_that_was_cut_says_so(paths, tmp_path):
    folder, sound = shutil.copytree(paths["whisper"], tmp_path / "whisper"), encoded(chirp(2))
    change(folder / "generation_config.json", suppress_tokens=list(range(22, 50)), max_length=8)
    with hosted(folder) as server, openai.OpenAI(base_url=f"{server.url}/v1", api_key="a") as own:
        create = partial(own.audio.with_raw_response.transcriptions.create, model="whisper")
        assert create(file=sound).parse().truncated == [0]
        assert create(file=sound, response_format="srt").headers["shoal-truncated"] == "1"
        assert server.ask("/models/whisper/predict", sound).json["truncated"] == [0]
