"""Opens a run's folder: a new one, or an interrupted one."""

import hashlib
import json
import re
import secrets
import sys
from pathlib import Path

from paceline_bench.checkpoints.locate import model_config
from paceline_bench.errors import BadInput
from paceline_bench.outputs.files import write_whole
from paceline_bench.outputs.folders import _new_folder, make_room
from paceline_bench.results.rows import Hardware, Manifest, Provenance, read_stored
from paceline_bench.runner.provenance import commit, provenance, short_paths, versions
from paceline_bench.suite.cells import Cell
from paceline_bench.suite.schema import Suite
from paceline_bench.suite.secrets import find_secrets, without_secrets


def default_folder(name: str) -> Path:
    return _new_folder(re.sub(r"[^\w.]+", "-", name).strip("-."))


def suite_secrets(suite: Suite) -> list[str]:
    return find_secrets(suite.model_dump(), sys.argv)


def open_run(
    folder: Path, suite: Suite, cells: list[Cell], resume: bool, models: set[str], machine: Hardware
) -> Manifest:
    """`models` are those that will run; the others' configs are not fetched."""
    hidden, path = suite_secrets(suite), folder / "run.json"
    stored = without_secrets(suite.model_dump(mode="json", exclude_none=True), hidden)
    # Without defaults, so that a key added by a later release changes no digest.
    chosen = without_secrets(suite.model_dump(mode="json", exclude_defaults=True), hidden)
    digests = {
        key: hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]
        for key, value in chosen.items()
    }
    if resume and path.exists():
        manifest = read_stored(path, Manifest)
        if changed := sorted({key for key, _ in digests.items() ^ manifest.digests.items()}):
            raise BadInput(
                f"--resume: {folder} is a run of another suite, which differs in {', '.join(changed)}"
            )
        if not manifest.run.hardware.is_like(machine):
            raise BadInput(f"--resume: {folder} was begun on other hardware, so its rows would not compare")
        return manifest
    run = provenance(suite.name)
    run.hardware = machine
    run.command = without_secrets(run.command, hidden)
    # The model and the tokenizer are loaded again by these names.
    run.suite = short_paths(stored) | {key: stored[key] for key in ("model", "tokenizer") if key in stored}
    run.prompt_seed = secrets.randbits(32) if suite.prompt_seed is None else suite.prompt_seed
    run.model_configs = {model: config for model in sorted(models) if (config := model_config(model))}
    manifest = Manifest(run=run, cells=[cell.info for cell in cells], digests=digests)
    make_room(folder)
    write_whole(path, manifest.model_dump_json(indent=1).encode())
    return manifest


def other_code_notes(begun: Provenance) -> list[str]:
    """`run.json` names the code that a run began with, so passes made with other code must say so."""
    before, now = {"commit": begun.commit} | begun.versions, {"commit": commit()} | versions()
    changed = [f"{name} {value}" for name, value in now.items() if value != before.get(name)]
    return [f"Measured with other code than run.json names: {', '.join(changed)}."] if changed else []
