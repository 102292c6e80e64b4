import os
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from docs.pages import in_shell
from tasks.generate import models
from tasks.generate.models import END, greedy, write_json, write_settings

import shoal
from shoal.job import stream
from shoal.tasks.generate.writer import Writer

PROMPTS = [f"prompt {n}" * (1 + n % 3) for n in range(40)]


def rows_of(columns):
    return list(zip(*columns.values(), strict=True))


@pytest.fixture
def data():
    Path("in.csv").write_text("\n".join(["prompt", *PROMPTS]))
    return "in.csv"


def test_each_row_gets_its_greedy_answer_and_those_cut_short_are_counted(run, caplog):
    found, expected = run(PROMPTS, max_new_tokens=12), [greedy(x.encode(), 12) for x in PROMPTS]
    assert list(found) == ["generated_text", "generated_tokens", "finish_reason"]
    assert rows_of(found) == expected
    cut = found["finish_reason"].count("length")
    assert 1 < cut < len(PROMPTS)
    assert f"{cut} rows reached the limit" in caplog.text


def test_the_limit_is_the_flags_or_the_files_or_256(run):
    def length(**options):
        return run(["abc"], **options)["generated_tokens"][0]

    write_json("config.json", n_positions=1000)
    write_settings(suppress_tokens=[END], max_length=20)
    assert length() == 256
    write_settings(suppress_tokens=[END], max_length=10)
    assert (length(), length(max_new_tokens=30)) == (7, 30)
    write_settings(suppress_tokens=[END], max_length=10, max_new_tokens=4)
    assert length() == 4


def test_other_files_stand_in_for_generation_config(run):
    os.remove("generation_config.json")
    write_json("config.json", eos_token_id=END, forced_eos_token_id=END, min_length=9, max_length=9)
    [(text, count, reason)] = rows_of(run(["abc"]))
    assert (len(text), count, reason) == (5, 6, "length")
    os.remove("config.json")
    model = {"eos_token_id": [END, ord("a")], "context_length": 300, "decoder": {}}
    write_json("genai_config.json", model=model, search={"max_length": 300, "min_length": 300})
    assert run(["abc"])["generated_tokens"] == [256]
    assert run(["a" * 290])["generated_tokens"] == [10]


def test_a_top_k_that_genai_wrote_for_greedy_decoding_does_not_undo_a_temperature(run):
    sampled = run(["a"] * 4, temperature=2, max_new_tokens=9)
    os.remove("generation_config.json")
    model, search = {"eos_token_id": END, "decoder": {}}, {"do_sample": False, "top_k": 1}
    write_json("genai_config.json", model=model, search=search)
    assert run(["a"] * 4, temperature=2, max_new_tokens=9) == sampled


def test_beam_search_is_refused_until_a_temperature_is_given(run, folder):
    write_settings(num_beams=4, length_penalty=2.0, early_stopping=True)
    with pytest.raises(shoal.ShoalError, match="beam search") as caught:
        run(["a"], top_k=5)
    assert "--temperature 0" in caught.value.hint
    assert rows_of(run(["a"], temperature=0, max_new_tokens=5)) == [greedy(b"a", 5)]
    assert "answers.parquet --temperature 0" in in_shell(f"shoal inspect {folder}").stdout


@pytest.mark.parametrize(
    "settings",
    [
        {"guidance_scale": 2.0},
        {"num_return_sequences": 2},
        {"do_sample": True, "typical_p": 0.5},
        {"repetition_penalty": 0},
        {"bad_words_ids": [[999]]},
        {"top_k": "many"},
    ],
)
def test_a_setting_that_cannot_be_followed_is_an_error(run, settings):
    write_settings(**settings)
    with pytest.raises(shoal.ShoalError, match=list(settings)[-1]):
        run(["a"])


def test_a_sample_depends_on_the_seed_and_the_rows_number_alone(run):
    def texts(rows, **options):
        return run(rows, max_new_tokens=20, min_new_tokens=9, **options)["generated_text"]

    write_settings(do_sample=True)
    same = texts(["a"] * 4)
    assert len(set(same)) == 4
    assert texts(["a" * 200, None, "b", "a"], seed=0, rejects="bad.csv")[3] == same[3]
    assert not set(texts(["a"] * 4, seed=1)) & set(same)
    assert texts(["a"] * 4, top_k=1) == texts(["a"] * 4, temperature=0)


def test_a_row_whose_logits_are_no_numbers_is_rejected_alone(run):
    following = models.RAMBLING.copy()
    following[ord("!")] = np.nan
    models.write_decoder(following)
    found = run(["a", "!", "b"], max_new_tokens=4, rejects="bad.csv")
    assert rows_of(found) == [greedy(b"a", 4), (None, None, None), greedy(b"b", 4)]
    with pytest.raises(shoal.ShoalError, match=r"row 2 .* nan"):
        run(["a", "!", "b"])


def test_a_stopped_job_keeps_each_finished_row_and_resumes_with_the_same(folder, data, monkeypatch):
    options = {"temperature": 1, "max_new_tokens": 20, "stop": ["q", "zz"], "threads": 1}
    whole = shoal.run(folder, data, **options)
    outputs, answered = Writer.outputs, []

    def counted(writer):
        answered.append(writer)
        if len(answered) == 26:
            raise KeyboardInterrupt
        return outputs(writer)

    monkeypatch.setattr(Writer, "outputs", counted)
    monkeypatch.setattr(stream, "SAVE_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        shoal.run(folder, data, "out.parquet", **options)
    shoal.run(folder, data, "out.parquet", **options)
    assert pq.read_table("out.parquet").equals(whole)
    assert len(answered) == len(PROMPTS) + 1


@pytest.mark.parametrize("workers", [None, pytest.param(1, marks=pytest.mark.long)])
def test_a_chat_template_is_told_the_time_at_which_the_job_first_started(folder, data, workers):
    Path("chat_template.jinja").write_text("{{ strftime_now('%f') }}")
    outputs, answered = Writer.outputs, []

    def counted(writer):
        answered.append(writer)
        if len(answered) == 3:
            raise KeyboardInterrupt
        return outputs(writer)

    options = {"temperature": 1, "top_k": 1, "max_new_tokens": 8}  # Equal rows are all run.
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Writer, "outputs", counted)
        patch.setattr(stream, "SAVE_SECONDS", 0)
        shoal.run(folder, data, "out.parquet", **options)
    shoal.run(folder, data, "out.parquet", workers=workers, **options)
    first = greedy(answered[0]._prompt.tokens.tolist(), 8)
    assert set(rows_of(pq.read_table("out.parquet").to_pydict())) == {first}


def test_workers_give_the_same_rows_and_the_same_summary(folder, data):
    Path("chat_template.jinja").write_text(models.CHAT)
    write_json("schema.json", properties={"a": {"enum": ["x", "y"]}, "b": {"type": "string"}})
    write_settings(repetition_penalty=1.2, bad_words_ids=[[97, 98]], sequence_bias=[[[34], 9.0]])
    options = {"template": "Q: {prompt}", "temperature": 1, "seed": -3, "max_new_tokens": 20}
    flags = " ".join(f"--{name.replace('_', '-')} '{x}'" for name, x in options.items())
    told = in_shell(f"shoal run . {data} -o out.parquet --workers 2 --schema schema.json {flags}")
    alone = shoal.run(folder, data, schema="schema.json", **options)
    assert pq.read_table("out.parquet").equals(alone), told.stdout
    assert f"{alone['finish_reason'].to_pylist().count('length')} rows reached" in told.stdout


def test_the_graphs_outputs_are_still_to_be_had(run):
    assert list(run(["abc"], task="raw")) == ["logits"]
