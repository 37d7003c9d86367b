"""The reference of the public Python names, from their source."""

import ast
import copy
import inspect
import textwrap
from collections.abc import Iterator
from importlib import import_module
from types import ModuleType
from typing import Any

from ci.docs.blocks import Block
from ci.docs.markdown import code, markdown_table, one_line

Function = ast.FunctionDef | ast.AsyncFunctionDef
PRIVATE_FROM = {"Kind": "routes"}
"""By class, the first of the fields at its end that are not public."""
FIRST = ("LLM", "AsyncLLM", "SamplingParams", "StructuredOutputsParams", "run", "load", "compare")


def python_names(block: Block) -> str:
    """`PACKAGE`: a section for each name in its `__all__`."""
    package = import_module(block.declaration.strip())
    names = sorted(
        package.__all__, key=lambda name: (FIRST.index(name) if name in FIRST else len(FIRST), name)
    )
    parts = (part for name in names for part in (f"### {name}", *_describe(getattr(package, name))))
    return "\n\n".join(filter(None, parts))


def _describe(thing: Any) -> Iterator[str]:
    if isinstance(thing, ModuleType):
        yield inspect.getdoc(thing) or ""
        functions = (_parse(inspect.unwrap(getattr(thing, name))) for name in thing.__all__)
        yield markdown_table({"Function": code(_signature(each)), "Shows": _doc(each)} for each in functions)
    elif inspect.isfunction(thing):
        yield f"```python\n{_signature(_parse(thing))}\n```"
        yield inspect.getdoc(thing) or ""
    else:
        yield from _describe_class(thing)


def _describe_class(kind: type) -> Iterator[str]:
    node = _parse(kind)
    package = kind.__module__.partition(".")[0]
    bodies = [_parse(each).body for each in kind.__mro__ if each.__module__.startswith(package)]
    methods = {each.name: each for body in bodies for each in body if isinstance(each, Function)}
    if "__init__" in methods and not issubclass(kind, Exception):
        yield f"```python\n{_signature(methods['__init__']).replace('__init__', kind.__name__)}\n```"
    yield ast.get_docstring(node) or ""
    if fields := list(_field_lines(node)):
        yield markdown_table(fields)
    if public := [each for name, each in methods.items() if not name.startswith("_")]:
        yield markdown_table({"Member": code(_signature(each)), "Does": _doc(each)} for each in public)


def _field_lines(node: ast.ClassDef) -> Iterator[dict[str, str]]:
    for statement, following in zip(node.body, [*node.body[1:], None], strict=True):
        text = following.value if isinstance(following, ast.Expr) else None
        meaning = one_line(str(text.value)) if isinstance(text, ast.Constant) else ""
        if isinstance(statement, ast.Assign):  # a member of an enum
            yield {"Member": code(ast.unparse(statement.targets[0])), "Meaning": meaning}
        elif isinstance(statement, ast.AnnAssign):
            if (name := ast.unparse(statement.target)) == PRIVATE_FROM.get(node.name):
                return
            yield {
                "Field": code(name),
                "Type": code(ast.unparse(statement.annotation)),
                "Default": _default(statement.value),
                "Meaning": meaning,
            }


def _default(value: ast.expr | None) -> str:
    if isinstance(value, ast.Call):  # dataclasses.field
        given = {each.arg: ast.unparse(each.value) for each in value.keywords}
        return code(given.get("default") or f"{given['default_factory']}()")
    return code(ast.unparse(value)) if value else ""


def _signature(function: Function) -> str:
    """Return a call's form without its annotations, which name private aliases."""
    if any(ast.unparse(each) == "property" for each in function.decorator_list):
        return function.name
    arguments = copy.deepcopy(function.args)
    for each in ast.walk(arguments):
        if isinstance(each, ast.arg):
            each.annotation = None
    listed = ast.unparse(arguments).removeprefix("self").removeprefix(", ")
    return f"{'async ' * isinstance(function, ast.AsyncFunctionDef)}{function.name}({listed})"


def _doc(function: Function) -> str:
    return one_line(ast.get_docstring(function) or "")


def _parse(thing: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]
