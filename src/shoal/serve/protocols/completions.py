"""OpenAI's completions, of a text and of a chat."""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Annotated, Any

import msgspec

from shoal.pipeline.text_stream import TextStream
from shoal.serve.exchange import Emit, Invocation, Refused, Reply
from shoal.serve.models.served import ServedModel
from shoal.serve.protocols.parsing import (
    ANY,
    Count,
    TokenId,
    not_implemented,
    parameters,
    read_object,
)
from shoal.serve.settings import MOST_TEXT_BYTES
from shoal.tables.source import brief
from shoal.tasks.generate.options import GenerateOptions

MOST_CHOICES = 128
# So that one request leaves room in the decoder's steps for others.
_CHOICES_AT_ONCE = 16
_INERT = {
    **dict.fromkeys(("user", "metadata", "service_tier", "safety_identifier", "prediction"), ANY),
    **dict.fromkeys(("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"), ANY),
    "parallel_tool_calls": ANY,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "store": False,
}
_INERT_IN_TEXT = _INERT | {"best_of": 1, "suffix": ""}
_INERT_IN_CHAT = _INERT | {
    "logprobs": False,
    "top_logprobs": 0,
    "tools": [],
    "tool_choice": ("none", "auto"),
    "modalities": ["text"],
}
_Stop = Annotated[str, msgspec.Meta(min_length=1, max_length=256)]


class StreamOptions(msgspec.Struct, forbid_unknown_fields=True):
    """Obfuscation only pads a chunk, and no client reads it."""

    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class Sampling(msgspec.Struct, kw_only=True):
    model: str = ""
    max_tokens: Count | None = None
    min_tokens: TokenId | None = None
    temperature: Annotated[float, msgspec.Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    top_k: TokenId | None = None
    seed: Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    stop: _Stop | Annotated[list[_Stop], msgspec.Meta(max_length=16)] | None = None
    response_format: dict[str, Any] | None = None
    n: Count = 1
    stream: bool = False
    stream_options: StreamOptions | None = None


class CompletionRequest(Sampling):
    prompt: str | list[str | TokenId | list[TokenId]]
    echo: bool = False


class ChatRequest(Sampling):
    messages: Annotated[list[dict[str, Any]], msgspec.Meta(min_length=1)]
    max_completion_tokens: Count | None = None


async def complete(model: ServedModel, call: Invocation, emit: Emit) -> Reply:
    asked = parameters(_given(call), CompletionRequest, _INERT_IN_TEXT)
    given = [asked.prompt] if isinstance(asked.prompt, str) else asked.prompt
    if len(kinds := set(map(type, given))) != 1:
        raise Refused(400, "prompt must be a text, token ids, or a list of either", "prompt")
    if asked.echo and kinds != {str}:
        raise not_implemented("echo", "echo with token ids")
    prompts: list[Any] = [given] if kinds == {int} else given
    answer = _Answer(model, call, emit, asked, is_chat=False)
    return await answer.reply(prompts, echoes=asked.echo)


async def chat(model: ServedModel, call: Invocation, emit: Emit) -> Reply:
    asked = parameters(_given(call), ChatRequest, _INERT_IN_CHAT)
    asked.max_tokens = asked.max_completion_tokens or asked.max_tokens
    for message in asked.messages:
        if (role := message.get("role")) == "developer":
            message["role"] = "system"
        elif role not in ("system", "user", "assistant"):
            raise not_implemented("messages", f"the role {brief(role)}")
        if message.get("tool_calls") or message.get("function_call"):
            raise not_implemented("messages", "calling tools")
    return await _Answer(model, call, emit, asked, is_chat=True).reply([asked.messages])


def event(content: object) -> bytes:
    return b"data: " + msgspec.json.encode(content) + b"\n\n"


def _given(call: Invocation) -> dict[str, Any]:
    if len(call.body) > MOST_TEXT_BYTES:
        raise Refused(413, f"the prompts are longer than the limit of {MOST_TEXT_BYTES:,} bytes")
    return read_object(call.body)


def _schema(form: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """Only ever a dict, since the task would take a string for a path."""
    match form:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    message = "response_format must be text, json_object, or json_schema with a schema"
    raise Refused(400, message, "response_format")


class _Answer:
    def __init__(
        self, model: ServedModel, call: Invocation, emit: Emit, asked: Sampling, *, is_chat: bool
    ) -> None:
        model.require("generate")
        self._model, self._emit, self._asked, self._is_chat = model, emit, asked, is_chat
        seeds = asked.seed, model.options[GenerateOptions].seed, call.number
        self._options: dict[str, Any] = {
            "max_new_tokens": asked.max_tokens,
            "min_new_tokens": asked.min_tokens,
            "temperature": asked.temperature,
            "top_p": asked.top_p,
            "top_k": asked.top_k,
            "seed": next(seed for seed in seeds if seed is not None),
            "stop": asked.stop,
            "schema": _schema(asked.response_format),
            "chat": is_chat,
        }
        whole = "chat.completion.chunk" if asked.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{call.number:x}",
            "object": whole if is_chat else "text_completion",
            "created": int(time.time()),
            "model": model.name,
        }
        # What the client has of each choice, from a worker that has died.
        self._said: dict[int, str] = {}
        self._ended: set[int] = set()
        for part in call.sent:
            self._recall(msgspec.json.decode(part.removeprefix(b"data: ")))

    async def reply(self, prompts: list[Any], *, echoes: bool = False) -> Reply:
        asked, room = self._asked, asyncio.Semaphore(_CHOICES_AT_ONCE)
        if len(prompts) * asked.n > MOST_CHOICES:
            raise Refused(400, f"a request may have at most {MOST_CHOICES} choices", "n")
        repeated = [prompt for prompt in prompts for _ in range(asked.n)]
        # Every mistake is found before anything is sent.
        streams = await self._model.lanes.alone(lambda _: self._streams(repeated))

        async def choice(index: int) -> dict[str, Any]:
            async with room:
                return await self._choice(index, streams[index], repeated[index] if echoes else "")

        with ExitStack() as stack:
            tasks = [asyncio.create_task(choice(index)) for index in range(len(streams))]
            for task, stream in zip(tasks, streams, strict=True):
                stack.callback(stream.close)
                stack.callback(task.cancel)
            choices = await asyncio.gather(*tasks)
        read = sum(stream.prompt_tokens for stream in streams[:: asked.n])
        written = sum(stream.generated_tokens or 0 for stream in streams)
        usage = {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
        }
        if not asked.stream:
            body = msgspec.json.encode(self._head | {"choices": choices, "usage": usage})
        elif asked.stream_options and asked.stream_options.include_usage:
            body = event(self._head | {"choices": [], "usage": usage}) + b"data: [DONE]\n\n"
        else:
            body = b"data: [DONE]\n\n"
        return Reply(body, prompt_tokens=read, generated_tokens=written)

    def _streams(self, prompts: list[Any]) -> list[TextStream]:
        return [self._model.stream(x, row=row, **self._options) for row, x in enumerate(prompts, 1)]

    async def _choice(self, index: int, stream: TextStream, start: str) -> dict[str, Any]:
        loop, streams = asyncio.get_running_loop(), self._asked.stream

        def say(text: str) -> None:
            said = self._said.get(index, "")
            if text.startswith(said) and (text != said or index not in self._said):
                self._send(index, text[len(said) :], None)
                self._said[index] = text

        def read(is_wanted: Callable[[], bool]) -> None:
            for _ in stream:
                if streams:
                    loop.call_soon_threadsafe(say, start + stream.text)

        if streams:
            say(start)
        await self._model.lanes.alone(read)
        text, reason = start + stream.text, stream.finish_reason
        if streams and self._said[index] != text:
            raise Refused(500, "a worker was lost, and another began this answer differently")
        if streams and index not in self._ended:
            self._send(index, "", reason)
        message = {"role": "assistant", "content": text, "refusal": None}
        own = {"message": message} if self._is_chat else {"text": text}
        return {"index": index, **own, "logprobs": None, "finish_reason": reason}

    def _send(self, index: int, text: str, reason: str | None) -> None:
        delta = {} if reason else {"content": text}
        delta |= {} if index in self._said else {"role": "assistant"}
        own = {"delta": delta} if self._is_chat else {"text": text}
        choice = {"index": index, **own, "logprobs": None, "finish_reason": reason}
        self._emit(event(self._head | {"choices": [choice]}))

    def _recall(self, chunk: dict[str, Any]) -> None:
        [choice], self._head["created"] = chunk["choices"], chunk["created"]
        index = choice["index"]
        text = choice["delta"].get("content", "") if self._is_chat else choice["text"]
        self._said[index] = self._said.get(index, "") + text
        if choice["finish_reason"]:
            self._ended.add(index)
