"""Every example in the docs is parsed by the product's own parsers. At night the guides are followed."""

import ast
import contextlib
import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import typer
from doc_examples import Reader, commands, examples
from pydantic import TypeAdapter

from ci.docs.pages import ROOT, all_pages
from paceline import config
from paceline.frontend.settings import FrontendConfig
from paceline.server.flags import read_flags
from paceline.server.settings import BatchConfig, ServerConfig
from paceline.server.terminal import chat_parser
from paceline_bench.cli import build_app
from paceline_bench.suite import schema
from paceline_bench.suite_reader import Choices, read_suite
from paceline_bench.vllm_compat.bench_serve import parse_flags

BENCH = typer.main.get_command(build_app()).commands
OF_THE_READERS_MACHINE = re.compile("variable \\w+ is not set|/data is not a folder|--engine mine is no")
# By guide, what its text promises that a reader will see.
GUIDES = {
    "agents": [
        r"Chat format: tool calls: granite",
        r"call: get_temperature .*Oslo",
        r"answer: .*17",
        r"cached prompt tokens: [1-9]",
        r'"max_model_len": ?8192',
    ],
    "choose-deployment": [r"Serve it with:\n.*paceline serve", r"\n(clear|only|tie|untested) paceline\["],
    "gate-ci": [r"(?s)passed.*FAILED.*exit status 1", r"paceline/batch/concurrency=8"],
    "from-vllm": [
        r"Ignoring options.*--async-scheduling, --enable-auto-tool-choice",
        r'"role": ?"assistant"',
        r"vllm:generation_tokens_total\S* [1-9]",
        r"(?s)server +ok.*paceline +ok",
        r"Paris",
        r"skipped: vllm",
    ],
}


def of_language(language):
    return [
        (page.name, each.text) for page in all_pages() for each in examples(page) if each.language == language
    ]


def parse_command(program, name, *words):
    if (program, name) == ("paceline", "chat"):
        chat_parser().parse_args(words)
    elif program == "paceline":
        own = {"serve": [], "tune": [], "run-batch": [BatchConfig]}[name]
        read_flags(name, list(words), config.EngineConfig, FrontendConfig, ServerConfig, *own)
    elif name == "load":
        parse_flags(list(words))
    else:
        given = BENCH[name].make_context(name, list(words)).params
        suite = str(given.get("suite", ""))
        if suite.startswith("suites/") or re.fullmatch(r"[\w-]+", suite):  # A stock suite must exist.
            choices = Choices(
                given["select"], list(given["engine"] or []), given["model"], list(given["settings"] or [])
            )
            read_suite(Path(suite), choices)


def test_every_command_parses(monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(config, "available_memory", lambda: 2**40)
    found = [(page, command) for page, script in of_language("sh") for command in commands(script)]
    assert len(found) > 60
    failed = []
    for page, command in found:
        try:
            parse_command(*command)
        except (Exception, SystemExit) as error:
            if not OF_THE_READERS_MACHINE.search(str(error)):
                failed.append(f"{page}: {' '.join(command)}: {error!r}")
    assert not failed, "\n".join(failed)


def test_every_suite_and_test_is_valid():
    documents = [json.loads(text) for _, text in of_language("json") if text.startswith("{")]
    suites = [schema.Suite.model_validate(each) for each in documents if "tests" in each]
    tests = [
        TypeAdapter(schema.Test).validate_python(each) for each in documents if {"name", "type"} <= set(each)
    ]
    assert len(suites) >= 4 and len(tests) >= 6


def test_every_python_example_imports_names_that_exist():
    nodes = [
        node
        for page, text in of_language("python")
        if page != "python-reference.md"
        for node in ast.parse(text).body
    ]
    imports = [
        node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("paceline")
    ]
    assert len(imports) > 10
    exec(compile(ast.Module(imports, []), "the docs", "exec"), {})


@pytest.mark.slow
@pytest.mark.nightly
@pytest.mark.parametrize("guide", GUIDES)
def test_a_reader_can_follow_the_guide(guide, tmp_path):
    with contextlib.closing(Reader(tmp_path)) as reader:
        for example in examples(ROOT / f"docs/{guide}.md"):
            reader.follow(example)
    assert [promise for promise in GUIDES[guide] if not re.search(promise, reader.output)] == []


@pytest.mark.slow
@pytest.mark.nightly
@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/notebooks.md"])
def test_the_pages_python_runs_as_one_program(page, tmp_path):
    shutil.copytree(ROOT / "results/example", tmp_path / "results/example")
    program = "\n".join(each.text for each in examples(ROOT / page) if each.language == "python")
    assert program
    Reader(tmp_path).run([sys.executable, "-c"], program)


@pytest.mark.slow
@pytest.mark.nightly
@pytest.mark.parametrize(
    ("page", "model", "promise"),
    [
        ("serving", "SmolLM2", r"data: \[DONE\]"),
        ("tasks", "all-MiniLM", r'(?s)"embedding".*"relevance_score"'),
        ("tasks", "flan-t5-small", "Wie"),
    ],
)
def test_a_reference_pages_server_answers_the_requests_after_it(page, model, promise, tmp_path):
    scripts = [each for each in examples(ROOT / f"docs/{page}.md") if each.language == "sh"]
    at = next(at for at, each in enumerate(scripts) if re.match(f"paceline serve .*{model}", each.text))
    with contextlib.closing(Reader(tmp_path)) as reader:
        reader.follow(scripts[at])
        reader.follow(scripts[at + 1])
    assert re.search(promise, reader.output)
