"""`Kind` describes one kind of server: how to start it, how to call it, and what it can do."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from paceline_bench.client.routes import Route, openai_routes
from paceline_bench.engines.gauges import Gauges
from paceline_bench.engines.server import Server
from paceline_bench.engines.slots import Slots
from paceline_bench.errors import BadInput, nearest
from paceline_bench.suite.engine_settings import EngineSettings

ENTRY_POINTS = "paceline_bench.kinds"


def ignore_eos(length: int) -> dict[str, Any]:
    return {"ignore_eos": True}


def ignore_eos_and_keep_special_tokens(length: int) -> dict[str, Any]:
    """A skipped special token would leave its chunk without text, and the client could not time it."""
    return {"ignore_eos": True, "skip_special_tokens": False}


def describe_from(path: str, **keys: str) -> Callable[[Server, str], dict[str, Any]]:
    """Return a `Kind.describe` that reads one JSON route. Each keyword maps a fact to its key there."""

    def describe(server: Server, log: str) -> dict[str, Any]:
        reply = server.json(path)
        return {fact: reply.get(key) for fact, key in keys.items()}

    return describe


@dataclass(frozen=True, kw_only=True)
class Kind:
    """A kind of server, which a plugin can add."""

    # How to start it.
    module: str | None = None
    """The module to run with `python -m`."""
    program: str | None = None
    """The executable to look for on PATH. A container runs it too."""
    arguments: str = ""
    """May hold `{model}`, `{host}`, `{port}` and `{scratch}`, a folder that lasts as long as the server."""
    env: dict[str, str] = field(default_factory=dict)
    """Environment variables, with the same placeholders."""
    settings: dict[str, str | dict[Any, str]] = field(default_factory=dict)
    """Translates the suite's common settings. Each maps to flags or to `NAME=value`, with `{}` for the
    value, or to a dict that gives those for each supported value."""
    args_without_gpu: dict[str, Any] = field(default_factory=dict)
    """Default `args` on a machine without a GPU, where the server's own defaults would hold it back."""
    files: dict[str, str] = field(default_factory=dict)
    """Files to write into `{scratch}` before it starts: the text for each name."""
    keeps_underscores: bool = False
    """Its flags are spelled like `--max_seq_len`, not like `--max-seq-len`."""
    key_variable: str | None = None
    """The environment variable that sets its API key."""
    needs_gpu: bool = False
    """It cannot run on a CPU."""
    package: str | None = None
    """The Python distribution that gives its version, if no route does."""

    # What it can do.
    lacks: tuple[str, ...] = ("priorities",)
    """Keys of a workload, or sampling fields, that it would ignore or refuse. A test with one is skipped."""
    models_path: str | None = "/v1/models"
    """The route that lists its models."""
    counts: bool = False
    """Its /metrics page may have vLLM's counters."""
    token_ids: bool = False
    """It accepts a prompt as token ids."""
    returns_token_ids: bool = False
    """It honours `return_token_ids`."""
    force_length: Callable[[int], dict[str, Any]] | None = None
    """Returns the body fields that make it generate exactly this many tokens."""
    probed: bool = False
    """Whether `token_ids` and `force_length` work is found out by trying them on the server."""

    # Private from here on: for the built-in kinds.
    routes: dict[str, Route] = field(default_factory=lambda: openai_routes("completions", "chat"))
    older_protocol: "Kind | None" = None
    """Takes this kind's place for a server that answers only that protocol."""
    docker_arguments: str | None = None
    """What follows Docker's options, with `{image}`. By default, `program` replaces the entrypoint."""
    priority_args: dict[str, Any] = field(default_factory=dict)
    """The `args` without which it would ignore a request's priority."""
    cache_report_args: dict[str, Any] = field(default_factory=dict)
    """The `args` without which it would not report cached tokens. It always gets them."""
    slot_settings: Callable[[Slots, EngineSettings], EngineSettings] | None = None
    """For a server with a fixed number of request slots: the settings to add to the user's for these."""
    prepare: Callable[[Server, list[str], dict[str, str], str], None] | None = None
    """Loads the model into a launched server once it listens. It gets the words that run the server's
    program, the environment and the model."""
    describe: Callable[[Server, str], dict[str, Any]] | None = None
    """Returns fields of `ServerFacts`, from the server's routes and its log."""
    read_args: Callable[[Server], dict[str, Any]] | None = None
    """Asks a server for the `args` that it was started with."""
    read_gauges: Callable[[Server], Gauges] | None = None
    """Asks a server for its queue and its cache use. By default vLLM's gauges are read, if it `counts`."""
    compile_notice: str | None = None
    """What it logs when requests have to wait for a kernel to compile."""


@cache
def kind_names() -> list[str]:
    built_in = (module.name for module in pkgutil.iter_modules([str(Path(__file__).with_name("kinds"))]))
    return sorted({*built_in, *entry_points(group=ENTRY_POINTS).names})


@cache
def find_kind(name: str) -> Kind:
    """Return the kind of this name. A plugin takes precedence over a built-in kind."""
    if name not in kind_names():
        raise BadInput(f"there is no kind {name!r}{nearest(name, kind_names())}")
    for plugin in entry_points(group=ENTRY_POINTS, name=name):
        return plugin.load()
    return importlib.import_module(f"{__package__}.kinds.{name}").KIND
