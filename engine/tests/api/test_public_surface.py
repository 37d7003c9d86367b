"""What releases have promised: Python names and signatures, commands, flags, routes and request fields.

Every line of public_surface.txt must still hold. After an addition, run this file to append its lines.
"""

import dataclasses
import inspect
import io
import re
from contextlib import redirect_stdout, suppress
from enum import Enum
from pathlib import Path
from typing import is_typeddict

import paceline
from paceline import cli
from paceline.frontend import beam_search, outputs
from paceline.frontend.vllm_options import IGNORED, ONLY_AT
from paceline.server import flags, operations, routes

PROMISED = Path(__file__).with_name("public_surface.txt")
# Users read these in results, and have no need to import them.
RETURNED = [outputs.EmbeddingOutput, outputs.ClassificationOutput, outputs.ScoringOutput]
RETURNED += [beam_search.BeamSearchOutput, beam_search.BeamSearchSequence]


def arguments(name, function):
    """A line for each, with its place if it may be given by place, so that a new one changes no line."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for place, each in enumerate(parameters):
        if each.kind is each.VAR_KEYWORD:
            yield f"{name}(**)"
        else:
            default = "" if each.default is each.empty else f"={each.default!r}"
            yield f"{name}({'*' if each.kind is each.KEYWORD_ONLY else place}: {each.name}{default})"


def members(kind):
    name = kind.__name__
    yield name
    if is_typeddict(kind) or issubclass(kind, Enum):
        yield from (f"{name}.{key}" for key in getattr(kind, "__members__", None) or kind.__annotations__)
        return
    fields = [entry.name for entry in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    is_result = kind in RETURNED or kind.__module__ == outputs.__name__
    if not is_result:
        yield from arguments(name, kind)
    for member in [
        *fields,
        *(name for each in kind.__mro__ if each.__module__.startswith("paceline") for name in vars(each)),
    ]:
        if not member.startswith("_") and (is_result or member not in fields):
            yield f"{name}.{member}"
            if inspect.isfunction(function := getattr(kind, member, None)):
                yield from arguments(f"{name}.{member}", function)


def python_surface():
    return [
        line for kind in [*map(paceline.__getattr__, paceline.__all__), *RETURNED] for line in members(kind)
    ]


def command_surface():
    for name, command in cli.COMMANDS.items():
        with redirect_stdout(page := io.StringIO()), suppress(SystemExit):
            command(["--help"], None)
        for row in re.findall(r"^  -.*", page.getvalue(), re.MULTILINE):
            options = row.strip().partition("  ")[0]
            for flag in re.findall(r"(?<![\w-])--?[a-z][\w-]*", options):
                yield f"paceline {name} {flag}"
                for choices in re.findall(r"\{(.*)\}", options):
                    yield from (f"paceline {name} {flag} {choice}" for choice in choices.split(","))
    yield from (f"paceline serve {short} is {flag}" for short, flag in flags.SHORT_FLAGS.items())
    yield from (f"paceline serve --{name.replace('_', '-')}" for name in sorted([*IGNORED, *ONLY_AT]))


def http_surface():
    for path, route in (
        routes.ROUTES | routes.PROFILE_ROUTES | routes.LORA_ROUTES | routes.TOKEN_ROUTES | routes.RL_ROUTES
    ).items():
        yield f"{route.method} {path}"
        if isinstance(route, routes.BodyRoute | routes.ControlRoute):
            yield from (f"{route.method} {path} {field}" for field in route.schema.__struct_fields__)
    yield from (f"{route.method} {route.path}/{{id}}" for route in routes.ID_ROUTES)
    yield from (f"GET /version {field}" for field in operations.VERSION_FIELDS)


def surface():
    return list(dict.fromkeys([*python_surface(), *command_surface(), *http_surface()]))


def test_every_promise_is_kept():
    present = set(surface())
    assert [line for line in PROMISED.read_text().splitlines() if line not in present] == []


def test_the_manual_names_every_public_name_and_route():
    docs = Path(__file__).parents[3] / "docs"
    python, serving = ((docs / f"{page}.md").read_text() for page in ("python-reference", "serving"))
    names = {
        word for line in python_surface() for word in re.findall(r"(?:^|\.|: )(\w+)", line.partition("=")[0])
    }
    names -= {kind.__name__ for kind in RETURNED}
    assert sorted(name for name in names if not re.search(rf"\b{name}\b", python)) == []
    assert [path for path in routes.ROUTES if f"{path}`" not in serving] == []


if __name__ == "__main__":
    PROMISED.write_text("\n".join(dict.fromkeys([*PROMISED.read_text().splitlines(), *surface()])) + "\n")
