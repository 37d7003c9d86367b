"""The Jinja environment that transformers gives chat templates."""

import json
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

_DICT_ATTRIBUTES = frozenset(dir(dict))
_STRING_METHODS = frozenset(dir(str)) - {"format", "format_map"}
_BUILT_IN_METHOD = type("".strip)


class _Namespace(Namespace):
    """Keeps its values as plain attributes. Jinja's own runs Python code for each look-up."""

    __getattribute__ = object.__getattribute__

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.__dict__.update(*args, **kwargs)

    def __setitem__(self, name: str, value: Any) -> None:
        self.__dict__[name] = value

    def __repr__(self) -> str:
        return f"<Namespace {self.__dict__!r}>"


class _Sandbox(ImmutableSandboxedEnvironment):
    """Skips the sandbox's checks where their answer is known. They slow a long conversation down."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is _Namespace and attribute in obj.__dict__:
            return obj.__dict__[attribute]
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        is_safe = (
            kind is LoopContext
            or (kind is dict and attribute == "get")
            or (kind is str and attribute in _STRING_METHODS)
        )
        if is_safe and not attribute.startswith("_"):
            try:
                return getattr(obj, attribute)
            except AttributeError:
                pass
        return super().getattr(obj, attribute)

    def call(self, context: Context, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Jinja passes a loop's variables along, for functions that ask for their context.
        if type(obj) is _BUILT_IN_METHOD and kwargs.keys() <= {"_loop_vars", "_block_vars"}:
            return obj(*args)
        return super().call(context, obj, *args, **kwargs)


class _GenerationBlock(Extension):
    """Accepts `{% generation %}`, which marks the assistant's text for training, and renders its body."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)


def _tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@lru_cache(maxsize=16)
def compile_template(source: str) -> jinja2.Template:
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationBlock]
    )
    environment.filters["tojson"] = _tojson
    environment.globals.update(
        raise_exception=_raise_exception, strftime_now=_strftime_now, namespace=_Namespace
    )
    return environment.from_string(source)
