"""The Jinja environment that transformers gives chat templates."""

import json
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser

from paceline.frontend.chat.jinja_sandbox import PlainNamespace, Sandbox
from paceline.frontend.chat.loop_exits import add_loop_exits

_PLAIN_JSON = json.JSONEncoder(ensure_ascii=False)  # json.dumps would make one for each call


class _GenerationBlock(Extension):
    """Accepts `{% generation %}`, which marks the assistant's text for training, and renders its body."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)  # as in transformers, what it sets stays inside


class _DictMaker:
    """Stands in for the class `dict`, whose methods would let a template change any dict."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)

    def fromkeys(self, *args: Any) -> dict[Any, Any]:
        return dict.fromkeys(*args)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)


def _tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    if ensure_ascii or options:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)
    return _PLAIN_JSON.encode(value)


def _is_mapping(value: Any) -> bool:
    """Asking an abstract class is slow, so the usual types are answered first."""
    return type(value) is dict or (type(value) not in (str, int, list) and isinstance(value, Mapping))


@lru_cache(maxsize=16)
def compile_template(source: str) -> jinja2.Template:
    environment = Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationBlock]
    )
    environment.filters["tojson"] = _tojson
    environment.tests["mapping"] = _is_mapping
    environment.globals.update(
        raise_exception=_raise_exception,
        strftime_now=_strftime_now,
        namespace=PlainNamespace,
        dict=_DictMaker(),
    )
    tree = environment.parse(source)
    add_loop_exits(tree)
    return environment.from_string(tree)


def render_template(source: str, variables: dict[str, Any]) -> str:
    template = compile_template(source)
    context = template.new_context(variables)
    try:
        return "".join(template.root_render_func(context))
    finally:
        # A template's macros and its context refer to each other. Left so, they would keep each request's
        # messages alive until the garbage collector runs, which stalls every stream.
        context.parent.clear()
        context.vars.clear()
