"""Renders a conversation with a model's chat template, as transformers does, in Jinja's sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from shoal.errors import DataError, InputError

_HINT = "correct the model's chat template, or add --no-chat"


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_Generation, "jinja2.ext.loopcontrols"],
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _refuse, **special_tokens}
        try:
            self._template = environment.from_string(source)
        except (jinja2.TemplateError, RecursionError) as error:
            raise DataError(f"cannot read the model's chat template: {error}", _HINT) from None

    def render(self, messages: Sequence[Mapping[str, Any]], now: str | None = None) -> str:
        """The text up to where the assistant's answer starts."""
        time = datetime.fromisoformat(now) if now else datetime.now()
        try:
            return self._template.render(
                messages=messages,
                tools=None,
                documents=None,
                add_generation_prompt=True,
                strftime_now=time.strftime,
            )
        except InputError:
            raise
        except Exception as error:  # A template is a program, and may fail in any way.
            raise InputError(f"the model's chat template fails on it: {error}", _HINT) from None


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words, which only training needs."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **more: Any) -> str:
    """Jinja's own filter escapes what is special in HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **more)


def _refuse(message: str) -> NoReturn:
    raise InputError(
        f"the model's chat template refuses it: {message}", hint="change the messages, or --system"
    )
