from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from tasks.generate import models
from tasks.generate.models import ASSISTANT, END, USER, greedy, reciting, write_decoder

import shoal
from shoal.errors import PromptTooLongError


def test_pieces_are_whole_characters(folder):
    write_decoder(reciting("aé😀東z"))
    stream = shoal.load(folder).stream("say>")
    assert stream.prompt_tokens == 4
    assert list(stream) == list("aé😀東z")
    assert (stream.text, stream.generated_tokens, stream.finish_reason) == ("aé😀東z", 12, "stop")


def test_what_may_become_a_stop_string_is_held_back(folder):
    write_decoder(reciting("abcdefgh"))
    model = shoal.load(folder, stop=["bcX", "efg"])
    assert list(model.stream(">")) == ["a", "bcd"]
    assert list(model.stream(">", max_new_tokens=3)) == ["a", "bc"]
    assert list(model.stream(">", stop="a")) == []
    found = model(">")
    assert (found["generated_text"], found["generated_tokens"].tolist()) == (["abcd"], [7])
    assert found["finish_reason"] == ["stop"]


def test_a_space_is_held_back_where_the_tokenizer_cleans_them_up(folder):
    write_decoder(reciting("do n't"))
    models.write_json("tokenizer_config.json", clean_up_tokenization_spaces=True)
    assert list(shoal.load(folder).stream(">")) == ["d", "o", "n't"]


def test_a_stream_takes_a_text_messages_tokens_or_cells(folder):
    Path("chat_template.jinja").write_text(models.CHAT)
    model = shoal.load(folder, max_new_tokens=6)
    tokens, messages = [USER, *b"hi", END, ASSISTANT], [{"role": "user", "content": "hi"}]
    streams = [model.stream(each) for each in ("hi", messages, tokens)]
    streams += [
        model.stream("<|user|>hi<|end|><|assistant|>", chat=False),
        model.stream({"a": "h", "b": "i"}, template="{a}{b}"),
    ]
    expected = greedy(tokens, 6)[0]
    assert {"".join(each) for each in streams} == {expected}
    for rows in ("hi", messages, [messages], {"prompt": ["hi"]}, {"prompt": [messages]}):
        assert model(rows)["generated_text"] == [expected]


def test_calls_from_many_threads_have_their_own_settings(folder):
    model = shoal.load(folder, min_new_tokens=5, max_new_tokens=30)

    def answer(n):
        options = {"temperature": n % 3, "seed": n, "max_new_tokens": 5 + n}
        if n % 4 == 0:
            options["schema"] = {"enum": ["yes", "no"]}
        streamed = "".join(model.stream("abc", row=2, **options))
        return streamed, model(["x", "abc"], **options)["generated_text"][1]

    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(answer, range(12)))
    assert together == list(map(answer, range(12)))
    assert all(streamed == called for streamed, called in together)
    assert together[0][0] in ('"yes"', '"no"') and len(set(together)) > 8


def test_a_stream_that_is_closed_or_left_holds_up_no_other(folder):
    model = shoal.load(folder, min_new_tokens=50, max_new_tokens=50)
    closed, left = model.stream("a"), model.stream("b")
    first = next(closed) + next(left)
    closed.close()
    assert len(model(["c"])["generated_text"][0]) == 50
    assert (list(closed), closed.finish_reason) == ([], None)
    assert first[1] + "".join(left) == model("b")["generated_text"][0]


def test_mistakes_are_raised_before_the_first_piece(folder):
    model = shoal.load(folder)
    with pytest.raises(PromptTooLongError):
        model.stream("a" * 200)
    for prompt in ("", [], [999], [-1], None, "\ud800", [{"role": "user", "content": "a"}]):
        with pytest.raises(shoal.ShoalError):
            model.stream(prompt)
    with pytest.raises(TypeError, match="max_tokens"):
        model.stream("a", max_tokens=3)


@pytest.mark.parametrize(
    ("stop", "text", "tokens"),
    [
        ("<|user|>", "xa", 3),
        ("a<|user|>", "x", 3),
        ("<|user|>bc", "xa", 5),
        ("a<|user|>b", "x", 4),
        ("c<|end|>", "xab", 6),
        ("<|user|>c", "xabc", 6),
        ("a<|system|>", "xabc", 6),
    ],
)
def test_a_stop_string_may_spell_special_tokens(folder, stop, text, tokens):
    following = reciting("xabc")
    following[ord("a"), USER], following[USER, ord("b")] = 200, 100
    write_decoder(following)
    model = shoal.load(folder, stop=stop)
    found = model(">")
    assert (found["generated_text"], found["generated_tokens"].tolist()) == ([text], [tokens])
    assert "".join(model.stream(">")) == text
