"""Writes `run.json` for a new run, and checks that a resumed run is the one that it describes."""

import hashlib
import json
import secrets
from pathlib import Path

from paceline_bench.checkpoints.locate import model_config
from paceline_bench.errors import BadInput
from paceline_bench.outputs.folders import make_room
from paceline_bench.results.remarks import Remark
from paceline_bench.results.rows import (
    Hardware,
    Manifest,
    Provenance,
    read_manifest,
    write_manifest,
)
from paceline_bench.runner.cells import Cell, tests_by_name
from paceline_bench.runner.data_files import data_digest, require_same_data
from paceline_bench.runner.provenance import commit, provenance, versions
from paceline_bench.suite.schema import Suite
from paceline_bench.suite.secrets import public_suite, short_paths, without_credentials

MAY_CHANGE_ON_RESUME = {"order"}
"""Keys of a suite that change no pass's work."""


def begin_run(
    folder: Path,
    suite: Suite,
    cells: list[Cell],
    models: set[str],
    machine: Hardware,
    command: str | None = None,
) -> Manifest:
    """Start a new run in a locked folder. `models` are those that will run, whose configs are stored."""
    run = provenance(suite.name)
    run.hardware, run.command = machine, command or run.command
    stored = public_suite(suite)
    # The model and the tokenizer keep their full paths, since they are loaded again by these names.
    run.suite = short_paths(stored) | {key: stored[key] for key in ("model", "tokenizer") if key in stored}
    run.prompt_seed = secrets.randbits(32) if suite.prompt_seed is None else suite.prompt_seed
    run.model_configs = {model: config for model in sorted(models) if (config := model_config(model))}
    tests = tests_by_name(cells)
    run.data_digests = {name: digest for name, test in tests.items() if (digest := data_digest(test))}
    manifest = Manifest(run=run, cells=[cell.info for cell in cells], digests=_suite_digests(suite))
    make_room(folder)
    write_manifest(folder, manifest)
    return manifest


def resume_run(folder: Path, suite: Suite, cells: list[Cell], machine: Hardware) -> Manifest:
    """Return an interrupted run's manifest. Raise `BadInput` if the suite, data or hardware has changed."""
    manifest = read_manifest(folder)
    differing = {key for key, _ in _suite_digests(suite).items() ^ manifest.digests.items()}
    if changed := sorted(differing - MAY_CHANGE_ON_RESUME):
        raise BadInput(f"--resume: {folder} is a run of another suite, which differs in {', '.join(changed)}")
    for test in tests_by_name(cells).values():
        require_same_data(test, manifest.run.data_digests)
    if not manifest.run.hardware.is_like(machine):
        raise BadInput(f"--resume: {folder} was begun on other hardware, so its rows would not compare")
    return manifest


def other_code_notes(run: Provenance) -> list[Remark]:
    """Return a note for each pass if this process runs another commit or other versions than `run` names."""
    before = {"commit": run.commit} | run.versions
    now = {"commit": commit()} | versions()
    changed = {name: value for name, value in now.items() if value != before.get(name)}
    if not changed:
        return []
    listed = ", ".join(f"{name} {value}" for name, value in changed.items())
    return [Remark.of("other_code", f"Measured with other code than run.json names: {listed}.", now=changed)]


def _suite_digests(suite: Suite) -> dict[str, str]:
    """Digest each key of the suite. Defaults are left out, so a later release may add keys."""
    settings = without_credentials(suite.model_dump(mode="json", exclude_defaults=True))
    return {
        key: hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]
        for key, value in settings.items()
    }
