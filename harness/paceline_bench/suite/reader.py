"""From a suite's file and the command line's options to a validated suite."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from paceline_bench.checkpoints.locate import random_shape
from paceline_bench.engines.command import is_told_its_port
from paceline_bench.engines.kind import find_kind, kind_names
from paceline_bench.errors import BadInput, nearest
from paceline_bench.suite import vllm_files
from paceline_bench.suite.cells import VARIABLE
from paceline_bench.suite.fields import as_list
from paceline_bench.suite.overrides import objects_in, parse_setting, set_everywhere, with_environment
from paceline_bench.suite.schema import Engine, EngineSettings, Suite, check_url
from paceline_bench.suite.validation import validate
from paceline_bench.userfiles import parse_json, read_text

MAX_SUITE_BYTES = 4 << 20
STOCK_SUITES = (Path(__file__).parents[1] / "suites", Path(__file__).parents[3] / "suites")
"""In a wheel, and in a checkout."""


@dataclass
class Choices:
    select: str | None = None
    engines: list[str] = field(default_factory=list)
    model: str | None = None
    settings: list[str] = field(default_factory=list)


def find_suite(name: Path) -> Path:
    stock = (folder / f"{name}.json" for folder in STOCK_SUITES)
    return name if name.is_file() else next(filter(Path.is_file, stock), name)


def read_suite(path: Path, choices: Choices | None = None) -> Suite:
    path, choices = find_suite(path), choices or Choices()
    document = with_environment(parse_json(read_text(path, MAX_SUITE_BYTES), path))
    # A path on the command line starts at the working folder; one in the file starts at the file's.
    settings = [(key, _from_here(key, value)) for key, value in map(parse_setting, choices.settings)]
    unplaced = [setting for setting in settings if not set_everywhere(document, *setting)]
    if vllm_files.is_vllm_suite(document):
        document = vllm_files.translate(document, path, choices.engines, choices.model)
    if not isinstance(document, dict):
        raise BadInput(f"{path}: a suite is a JSON object, or one of vLLM's lists of tests")
    document.setdefault("name", path.stem)
    for key, value in unplaced:
        _set_new(document, key, value)
    suite = validate(document, path)
    try:
        _resolve_paths(suite, path.absolute().parent)
        _choose(suite, choices)
        check_engines(suite)
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None
    return suite


def _from_here(key: str, value: Any) -> Any:
    names_a_file = re.search(r"(path|dataset|model|tokenizer|file|python|program)$", key)
    return (
        str(Path(value).absolute())
        if names_a_file and isinstance(value, str) and Path(value).exists()
        else value
    )


def _set_new(document: dict[str, Any], key: str, value: Any) -> None:
    first, _, rest = key.replace("-", "_").partition(".")
    if first in Suite.model_fields and first not in document:
        document[first] = {rest: value} if rest else value
    elif not set_everywhere(document, key, value):
        known = dict.fromkeys(
            [*Suite.model_fields, *(name for node in objects_in(document) for name in node)]
        )
        raise BadInput(
            f"--set {key}: the suite has no such key (tests.*.{key} adds one){nearest(first, known)}"
        )


def _resolve_paths(node: Any, folder: Path) -> Any:
    if isinstance(node, Path):
        return folder / os.path.expanduser(node)  # noqa: PTH111  # Path's raises for an unknown user.
    if isinstance(node, list):
        return [_resolve_paths(each, folder) for each in node]
    if isinstance(node, dict):
        return {key: _resolve_paths(each, folder) for key, each in node.items()}
    if isinstance(node, BaseModel):
        for key, value in node:
            if value and key == "command":  # A bare word such as `serve` is no path, whatever lies there.
                node.__dict__[key] = [
                    _local(word, folder) if re.search("[./]", word) else word for word in value
                ]
            elif value and key in ("model", "tokenizer", "python", "program"):
                found = [_local(word, folder) for word in as_list(value)]
                node.__dict__[key] = found if isinstance(value, list) else found[0]
            else:
                node.__dict__[key] = _resolve_paths(value, folder)
    return node


def _local(word: str, folder: Path) -> str:
    """A name such as a model's is a path only if it looks like one, or if that file exists."""
    path = folder / os.path.expanduser(word)  # noqa: PTH111
    is_path = word.startswith(("./", "../", "~/")) or (word and os.path.exists(path))  # noqa: PTH110
    return os.path.normpath(path) if is_path and not VARIABLE.search(word) else word


def _choose(suite: Suite, choices: Choices) -> None:
    if choices.model:
        suite.model, suite.tokenizer = _local(choices.model, Path.cwd()), None
        for test in suite.tests:
            test.model = None
            own: list[EngineSettings] = list(test.engines.values()) if isinstance(test.engines, dict) else []
            for name in test.engines or suite.engines:
                if name in (choices.engines or [name]) and any(
                    each.model for each in (suite.engines[name], *own)
                ):
                    raise BadInput(
                        f"--model cannot swap the model that {name} names itself; leave it out with --engine"
                    )
    if choices.engines:
        suite.engines = {name: suite.engines.get(name) or new_engine(name, suite) for name in choices.engines}
    pattern = choices.select or os.environ.get("TEST_SELECTOR") or ""
    names = ", ".join(test.name for test in suite.tests)
    try:
        suite.tests = [test for test in suite.tests if re.search(pattern, test.name)]
    except re.error as error:
        raise BadInput(f"--select {pattern} is not a regular expression: {error}") from None
    if not any(set(test.engines or suite.engines) & set(suite.engines) for test in suite.tests):
        raise BadInput(
            f"no test matches {pattern!r} and runs on {', '.join(suite.engines)}; the tests are {names}"
        )


def new_engine(name: str, suite: Suite) -> Engine:
    if "://" in name:
        try:
            return Engine(kind="openai", url=check_url(name))
        except ValueError as error:
            raise BadInput(f"--engine {error}") from None
    if name not in kind_names():
        raise BadInput(
            f"--engine {name} is no engine or kind{nearest(name, [*suite.engines, *kind_names()])}"
        )
    return Engine(kind=name)


def check_engines(suite: Suite) -> None:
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
        if engine.image and kind.prepare:
            raise BadInput(f"engines.{name}: start the {engine.kind} container yourself, and give its url")
        if name in suite.engines and not is_told_its_port(engine):
            raise BadInput(f"engines.{name}: the command needs {{port}}, or the engine a port")
    if unset := VARIABLE.search(
        suite.model_dump_json(exclude={"engines": True, "tests": {"__all__": {"engines"}}})
    ):
        raise BadInput(f"the environment variable {unset[1]} is not set")
    for test in suite.tests:
        for model in as_list(test.model or suite.model or []):
            random_shape(model)
