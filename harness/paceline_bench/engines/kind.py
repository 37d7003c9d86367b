"""A kind of server is mostly data: how to start it, what to call it with, and how to ask what it is."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import entry_points
from typing import Any

from paceline_bench.client.routes import Route, openai_routes
from paceline_bench.engines import kinds
from paceline_bench.engines.server import Server
from paceline_bench.errors import BadInput, nearest

ENTRY_POINTS = "paceline_bench.kinds"


def ignore_eos(length: int) -> dict[str, Any]:
    return {"ignore_eos": True}


def ignore_eos_and_show_it(length: int) -> dict[str, Any]:
    """A hidden special token would leave its chunk without text, and so without a time."""
    return {"ignore_eos": True, "skip_special_tokens": False}


def reported(path: str, **keys: str) -> Callable[[Server, str], dict[str, Any]]:
    """A `describe` that reads the named facts from the named keys of one route."""
    return lambda server, log: {
        fact: said.get(key) for said in [server.json(path)] for fact, key in keys.items()
    }


@dataclass(frozen=True, kw_only=True)
class Kind:
    module: str | None = None
    """Run with `python -m`."""
    program: str | None = None
    """Found on PATH; also what a container runs."""
    arguments: str = ""
    """With `{model}`, `{host}`, `{port}` and `{scratch}`, a folder that lasts as long as the server."""
    env: dict[str, str] = field(default_factory=dict)
    settings: dict[str, str | dict[Any, str]] = field(default_factory=dict)
    """Each common setting's flags or `NAME=value`, with `{}` for the value; or those for each value."""
    args_without_gpu: dict[str, Any] = field(default_factory=dict)
    """Defaults where its own would be unfair to it on a CPU."""
    files: dict[str, str] = field(default_factory=dict)
    """Written into `{scratch}` before the start."""
    keeps_underscores: bool = False
    """In the names of its flags."""
    key_variable: str | None = None
    """The environment variable that sets its API key."""
    needs_gpu: bool = False
    package: str | None = None
    """The Python distribution whose version is the server's, if it has no route that says."""

    routes: dict[str, Route] = field(default_factory=lambda: openai_routes("completions", "chat"))
    lacks: tuple[str, ...] = ("priorities",)
    """Keys of a workload that it would ignore or refuse; a test with one is skipped."""
    models_path: str | None = "/v1/models"
    counts: bool = False
    """Its /metrics may hold vLLM's counters."""
    token_ids: bool = False
    returns_token_ids: bool = False
    force_length: Callable[[int], dict[str, Any]] | None = None
    """The body fields that make it generate exactly this many tokens."""
    probed: bool = False
    """Whether `token_ids` and `force_length` hold is found out by asking."""
    prepare: Callable[[Server, list[str], dict[str, str], str], None] | None = None
    """Called with the command, environment and model of a launched server, once it listens."""
    describe: Callable[[Server, str], dict[str, Any]] | None = None
    """Fields of `ServerFacts`, from the server's routes and its log."""
    compile_notice: str | None = None
    """What its log says when requests wait for a kernel to compile."""


@cache
def kind_names() -> list[str]:
    built_in = (module.name for module in pkgutil.iter_modules(kinds.__path__))
    return sorted({*built_in, *entry_points(group=ENTRY_POINTS).names})


@cache
def find_kind(name: str) -> Kind:
    if name not in kind_names():
        raise BadInput(f"there is no kind {name!r}{nearest(name, kind_names())}")
    for plugin in entry_points(group=ENTRY_POINTS, name=name):
        return plugin.load()
    return importlib.import_module(f"{kinds.__name__}.{name}").KIND
