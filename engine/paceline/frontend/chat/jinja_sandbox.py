"""Jinja's immutable sandbox, without its checks where their answer is known.

A template reads each message's fields many times, and Jinja makes several Python calls for each read. Here a
key of a plain dict, or a harmless method of a dict or a string, is reached directly. Every other case goes
the usual way, so a template renders the same text and can reach nothing more.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.exceptions import SecurityError
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment, safe_range
from jinja2.utils import Namespace

_DICT_ATTRIBUTES = frozenset(dir(dict))
# By name, the type on which each method can neither change anything nor reach another attribute.
_SAFE_METHODS = {
    **{name: "str" for name in dir(str) if not name.startswith(("_", "format"))},
    **dict.fromkeys(("get", "items", "keys", "values"), "dict"),
}


class PlainNamespace(Namespace):
    """Keeps its values as plain attributes. Jinja's own runs Python code for each look-up."""

    __getattribute__ = object.__getattribute__

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        for name, value in (dict(*args, **kwargs) if args else kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(name, str) and name[:1] == "_":  # as in transformers: Python gives such names meaning
            raise SecurityError(f"a namespace cannot hold {name!r}, which starts with an underscore")
        self.__dict__[name] = value

    def __repr__(self) -> str:
        return f"<Namespace {self.__dict__!r}>"


class _InliningCodeGenerator(CodeGenerator):
    """Writes the common case of each look-up into the template's Python code, in front of the usual call."""

    def enter_frame(self, frame: Frame) -> None:
        # Jinja copies a loop's variables for functions that ask for their context, and we offer none.
        frame.loop_frame = False
        super().enter_frame(frame)

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        if node.attr in _DICT_ATTRIBUTES:
            super().visit_Getattr(node, frame)
        else:
            self._write_key_lookup(node.node, node.attr, "getattr", frame)

    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:
        match node.arg:
            case nodes.Const(value=str(key)):
                self._write_key_lookup(node.node, key, "getitem", frame)
            case _:
                super().visit_Getitem(node, frame)

    def visit_Call(self, node: nodes.Call, frame: Frame, forward_caller: bool = False) -> None:
        method = node.node
        has_plain_arguments = not (node.kwargs or node.dyn_args or node.dyn_kwargs or forward_caller)
        if not (isinstance(method, nodes.Getattr) and method.attr in _SAFE_METHODS and has_plain_arguments):
            super().visit_Call(node, frame, forward_caller=forward_caller)
            return
        self.write(f"(owner.{method.attr} if type(owner := ")
        self.visit(method.node, frame)
        self.write(f") is {_SAFE_METHODS[method.attr]} ")
        self.write(f"else environment.checked_method(context, owner, {method.attr!r}))(")
        for argument in node.args:
            self.visit(argument, frame)
            self.write(", ")
        self.write(")")

    def _write_key_lookup(self, owner: nodes.Node, key: str, fallback: str, frame: Frame) -> None:
        self.write(f"(owner[{key!r}] if type(owner := ")
        self.visit(owner, frame)
        self.write(f") is dict and {key!r} in owner else environment.{fallback}(owner, {key!r}))")


class Sandbox(ImmutableSandboxedEnvironment):
    code_generator_class = _InliningCodeGenerator

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is PlainNamespace and attribute in obj.__dict__:
            return obj.__dict__[attribute]
        if kind is dict and attribute not in _DICT_ATTRIBUTES and attribute not in obj:
            return self.undefined(obj=obj, name=attribute)
        if kind is LoopContext and not attribute.startswith("_"):
            try:
                return getattr(obj, attribute)
            except AttributeError:
                pass
        return super().getattr(obj, attribute)

    def checked_method(self, context: Context, obj: Any, name: str) -> Callable[..., Any]:
        return partial(self.call, context, self.getattr(obj, name))

    def call(self, context: Context, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        if "_block_vars" not in kwargs:  # Jinja takes these out again
            if type(obj) is Macro:
                return obj(context.eval_ctx, *args, **kwargs)
            if obj is PlainNamespace or obj is safe_range:
                return obj(*args, **kwargs)
        return super().call(context, obj, *args, **kwargs)
