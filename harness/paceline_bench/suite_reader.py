"""Reads a suite's file, native or vLLM's, applies the command line's options, and validates the result."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from paceline_bench.checkpoints.locate import random_shape
from paceline_bench.engines.command import has_known_port
from paceline_bench.engines.kind import find_kind, kind_names
from paceline_bench.errors import BadInput, check_version, nearest, select_pattern
from paceline_bench.suite.allow_list import AllowList
from paceline_bench.suite.fields import as_list
from paceline_bench.suite.overrides import (
    VARIABLE,
    objects_in,
    parse_setting,
    set_everywhere,
    with_environment,
)
from paceline_bench.suite.paths import as_local, resolve_paths
from paceline_bench.suite.schema import Engine, Suite, Test, check_url
from paceline_bench.suite.secrets import check_row_names
from paceline_bench.suite.validation import check_tree, validate
from paceline_bench.userfiles import parse_json, read_text
from paceline_bench.vllm_compat import suite_files

MAX_SUITE_BYTES = 4 << 20
STOCK_SUITES = (Path(__file__).parent / "suites", Path(__file__).parents[2] / "suites")
"""Where the stock suites are in a wheel, and where they are in a checkout."""


@dataclass
class Choices:
    """The options `--select`, `--engine`, `--model` and `--set`."""

    select: str | None = None
    engines: list[str] = field(default_factory=list)
    model: str | None = None
    settings: list[str] = field(default_factory=list)

    def flags(self) -> list[str]:
        given = [("--select", self.select), ("--model", self.model)]
        given += [("--engine", name) for name in self.engines] + [("--set", each) for each in self.settings]
        return [word for flag, value in given if value for word in (flag, value)]


def find_suite(name: Path) -> Path:
    """Return `name` if it is a file, or else the stock suite of that name."""
    stock = (folder / f"{name}.json" for folder in STOCK_SUITES)
    return name if name.is_file() else next(filter(Path.is_file, stock), name)


def read_suite(path: Path, choices: Choices | None = None) -> Suite:
    path = find_suite(path)
    return read_document(parse_json(read_text(path, MAX_SUITE_BYTES), path), path, choices or Choices())


def read_document(document: Any, path: Path, choices: Choices) -> Suite:
    """Make a suite of parsed JSON. `path` names it in errors, and relative paths start beside it."""
    check_tree(document, path)
    # A path on the command line starts at the working folder; one in the file starts at the file's.
    settings = [(key, _absolute_if_a_file(key, value)) for key, value in map(parse_setting, choices.settings)]
    unplaced = [setting for setting in settings if not set_everywhere(document, *setting)]
    document = with_environment(document)  # After `--set`, since this may leave a key out.
    if suite_files.is_vllm_suite(document):
        document = suite_files.translate(document, path, choices.engines, choices.model)
    if not isinstance(document, dict):
        raise BadInput(f"{path}: a suite is a JSON object, or one of vLLM's lists of tests")
    check_version(document.get("version"), path)
    document.setdefault("name", path.stem)
    for key, value in unplaced:
        _set_new(document, key, value)
    suite = validate(Suite, document, path)
    try:
        resolve_paths(suite, path.absolute().parent)
        _apply_choices(suite, choices)
        check_engines(suite)
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None
    return suite


def _absolute_if_a_file(key: str, value: Any) -> Any:
    names_a_file = re.search(r"(path|dataset|model|tokenizer|file|python|program)$", key)
    is_here = names_a_file and isinstance(value, str) and os.path.exists(value)  # noqa: PTH110
    return str(Path(value).absolute()) if is_here else value


def _set_new(document: dict[str, Any], key: str, value: Any) -> None:
    """Apply a `--set` whose key the file lacked. It may be a top-level key, or one that translation added."""
    first, _, rest = key.replace("-", "_").partition(".")
    if first in Suite.model_fields and first not in document:
        document[first] = {rest: value} if rest else value
    elif not set_everywhere(document, key, value):
        if rest and first in document:
            raise BadInput(f"--set {key}: the suite has nothing at {key.rpartition('.')[0]} to hold it")
        known = dict.fromkeys(
            [*Suite.model_fields, *(name for node in objects_in(document) for name in node)]
        )
        raise BadInput(
            f"--set {key}: the suite has no such key (tests.*.{key} adds one){nearest(first, known)}"
        )


def _apply_choices(suite: Suite, choices: Choices) -> None:
    if choices.model:
        _swap_model(suite, choices.model, choices.engines)
    if choices.engines:
        suite.engines = {name: suite.engines.get(name) or new_engine(name, suite) for name in choices.engines}
        _rename_url_engines(suite)
    select = choices.select or os.environ.get("TEST_SELECTOR") or ""
    pattern, names = select_pattern(select), ", ".join(test.name for test in suite.tests)
    suite.tests = [test for test in suite.tests if pattern.search(test.name)]
    if not any(set(test.engines or suite.engines) & set(suite.engines) for test in suite.tests):
        raise BadInput(
            f"no test matches {select!r} and runs on {', '.join(suite.engines)}; the tests are {names}"
        )


def _swap_model(suite: Suite, model: str, engines: list[str]) -> None:
    suite.model, suite.tokenizer = as_local(model, Path.cwd()), None
    suite.tests = [test.model_copy(update=_unset(test, "model", "tokenizer")) for test in suite.tests]
    for test in suite.tests:
        own = test.engines if isinstance(test.engines, dict) else {}
        for name in test.engines or suite.engines:
            has_own_model = suite.engines[name].model or (name in own and own[name].model)
            if has_own_model and name in (engines or [name]):
                raise BadInput(
                    f"--model cannot swap the model that {name} names itself; leave it out with --engine"
                )


def _unset(test: Test, *keys: str) -> dict[str, None]:
    return {key: None for key in keys if key in type(test).model_fields}


def _rename_url_engines(suite: Suite) -> None:
    """An engine of `--engine URL` is named by its URL, whose path may hold a token."""
    names: dict[str, str] = {}
    for name in suite.engines:
        public = AllowList().value("url", name) if "://" in name else name
        names[name] = f"{public}#{len(names) + 1}" if public in names.values() else public
    suite.engines = {names[name]: engine for name, engine in suite.engines.items()}
    for test in suite.tests:
        if isinstance(test.engines, dict):
            test.engines = {names.get(name, name): own for name, own in test.engines.items()}
        elif test.engines:
            test.engines = [names.get(name, name) for name in test.engines]


def new_engine(name: str, suite: Suite) -> Engine:
    """Return the engine that `--engine` means by a kind's name or by a URL."""
    if "://" in name:
        try:
            return Engine(kind="openai", url=check_url(name))
        except ValueError as error:
            raise BadInput(f"--engine {error}") from None
    if name not in kind_names():
        hint = nearest(name, [*suite.engines, *kind_names()])
        raise BadInput(f"--engine {name} is no engine, kind or http:// URL{hint}")
    return Engine(kind=name)


def check_engines(suite: Suite) -> None:
    """Make the checks that the schema cannot: those that need the kinds, or the environment."""
    engines = dict(suite.engines)
    for name, engine in suite.engines.items():
        engines |= {f"{name}.parts.{key}": Engine(**dict(part)) for key, part in (engine.parts or {}).items()}
    for name, engine in engines.items():
        try:
            kind = find_kind(engine.kind)
        except BadInput as error:
            raise BadInput(f"engines.{name}.kind: {error}") from None
        if not (kind.module or kind.program or engine.command or engine.url):
            raise BadInput(f"engines.{name}: kind {engine.kind} needs a command or a url")
        if name in suite.engines and not has_known_port(engine):
            raise BadInput(f"engines.{name}: the command needs {{port}}, or the engine a port")
    if unset := VARIABLE.search(
        suite.model_dump_json(exclude={"engines": True, "tests": {"__all__": {"engines"}}})
    ):
        raise BadInput(f"the environment variable {unset[1]} is not set")
    for test in suite.tests:
        for model in as_list(test.model or suite.model or []):
            random_shape(model)  # Raises for an unknown shape.
    check_row_names(suite)
