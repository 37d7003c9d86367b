"""A run owns its folder, and no command destroys or moves a file that `bench` did not write."""

import asyncio
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

import pytest
from answering_server import invoke
from wire_server import at_once

from paceline_bench.errors import BadInput
from paceline_bench.results.rows import read_summary
from paceline_bench.results.summary import write_summary
from paceline_bench.runner.run import exit_status, run_suite
from paceline_bench.suite_reader import read_suite

RELEASED_RUN = Path(__file__).parents[1] / "releases" / "0.1.0" / "run"
LOAD = ["--model", "random:tiny", "--input-len", 8, "--output-len", 4, "--num-prompts", 1, "--num-warmups", 0]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def plant(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")


@pytest.fixture
def suite(wire, write_suite):
    return read_suite(write_suite({"a": wire()}))


def test_runs_that_begin_in_the_same_second_get_a_folder_each(wire, tmp_path, monkeypatch):
    class StoppedClock(datetime):
        @classmethod
        def now(cls):
            return cls(2026, 1, 2)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("paceline_bench.outputs.folders.datetime", StoppedClock)
    url = wire().url
    for label in ("first", "second"):
        invoke("load", url, *LOAD, "--label", label)
    assert [read_summary(run).rows[0].engine for run in sorted(tmp_path.glob("runs/*"))] == [
        "first",
        "second",
    ]


def test_a_folder_is_refused_while_another_run_writes_to_it(wire, write_suite, suite, tmp_path):
    arrived, released, out = threading.Event(), threading.Event(), tmp_path / "out"

    async def held(asked):
        arrived.set()
        await asyncio.to_thread(released.wait, 60)
        await at_once(asked)

    with ThreadPoolExecutor() as threads:
        first = threads.submit(run_suite, read_suite(write_suite({"first": wire(held)})), out)
        try:
            assert arrived.wait(60)
            for resume in (False, True):
                with pytest.raises(BadInput, match="in use by another bench command"):
                    run_suite(suite, out, resume)
            with pytest.raises(BadInput, match="in use by another bench command"):
                invoke("report", out)
        finally:
            released.set()
    assert [(row.engine, row.valid) for row in first.result().rows] == [("first", True)]
    assert sorted(path.name for path in out.iterdir()) == ["records", "run.json", "summary.json"]


@pytest.mark.slow
def test_nothing_is_reused_without_resume_and_nothing_is_lost(wire, write_suite, tmp_path):
    server, out = wire(), tmp_path / "out"
    suite = read_suite(write_suite({"a": server, "absent": {"kind": "tgi", "program": "/nowhere"}}))
    summary = run_suite(suite, out)
    assert (exit_status(summary, strict=False), exit_status(summary, strict=True)) == (0, 1)
    run_suite(suite, out, resume=True)
    assert len(server.timed) == 1
    plant(out, "csv/rows.csv")
    run_suite(suite, out)
    assert len(server.timed) == 2 and not (out / "csv").exists()
    assert read_summary(out / ".earlier" / "1") == summary
    write_summary(converted := tmp_path / "converted", summary)
    run_suite(suite, converted)
    assert read_summary(converted / ".earlier" / "1") == summary


def test_only_an_earlier_runs_own_files_are_moved(suite, tmp_path):
    out = shutil.copytree(RELEASED_RUN, tmp_path / "out")
    earlier = contents(out)
    mine = ["logs/train.log", "plots/loss.png", "csv/prices.csv", "samples/a.wav", "run.json.partial"]
    plant(out, *mine, ".earlier/2/run.json")
    assert run_suite(suite, out).rows[0].valid
    assert [(out / name).read_text() for name in mine] == ["mine"] * len(mine)
    assert contents(out / ".earlier" / "3") == earlier


@pytest.mark.parametrize("name", ["report.md", "report.html", "summary.json", "run.json", "ceilings.json"])
def test_a_users_file_with_the_name_of_a_runs_is_left_alone(suite, tmp_path, name):
    plant(out := tmp_path / "out", name)
    with pytest.raises(BadInput, match=name):
        run_suite(suite, out)
    assert contents(out) == {Path(name): b"mine"}


def test_a_page_is_written_again_only_if_nobody_has_edited_it(tmp_path):
    page = tmp_path / "compare.md"
    for _ in range(2):
        invoke("compare", RELEASED_RUN, RELEASED_RUN, "--markdown", page)
    page.write_text(edited := "My notes.\n" + page.read_text())
    with pytest.raises(BadInput, match="has been edited"):
        invoke("compare", RELEASED_RUN, RELEASED_RUN, "--markdown", page)
    assert page.read_text() == edited


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("report {run}", "run/report.md"),
        ("compare {run} {run} --markdown notes.md", "notes.md"),
        ("history . --out index.html", "index.html"),
        ("calibrate --out calibration.json", "calibration.json"),
        ("load {url} {load} --save-result --result-filename result.json", "result.json"),
        ("load {url} {load} --append-result --result-filename notes.md", "notes.md"),
    ],
)
def test_no_command_overwrites_a_users_file(wire, tmp_path, monkeypatch, command, name):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(RELEASED_RUN, "run")
    plant(tmp_path, name)
    server = wire()
    with pytest.raises(BadInput, match=Path(name).name):
        invoke(*command.format(run="run", url=server.url, load=" ".join(map(str, LOAD))).split())
    assert (tmp_path / name).read_text() == "mine" and not server.timed


def test_convert_overwrites_no_result(tmp_path):
    invoke("convert", RELEASED_RUN, "--out", tmp_path)
    last = max(tmp_path.glob("*.json"))
    last.write_text(json.dumps({"another": "result"}))
    before = contents(tmp_path)
    with pytest.raises(BadInput, match="already exists"):
        invoke("convert", RELEASED_RUN, "--out", tmp_path)
    assert contents(tmp_path) == before
