"""Finds the files of a suite's `model`, which is a Hugging Face name, a folder, or `random:SHAPE`."""

import fcntl
import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from paceline_bench.checkpoints.hub import HubUnavailable, fetch_beside, hub_file
from paceline_bench.checkpoints.shapes import SHAPES, word_tokenizer
from paceline_bench.checkpoints.vocabulary import Vocabulary
from paceline_bench.errors import BadInput
from paceline_bench.userfiles import parse_json, read_text

TOKENIZER_SETTINGS_FILES = (
    "tokenizer_config.json",
    "config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
OLDER_VOCABULARY_FILES = (
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
)


def cache_folder() -> Path:
    return Path(os.environ.get("BENCH_CACHE") or Path.home() / ".cache" / "paceline-bench").absolute()


def random_shape(model: str) -> str | None:
    """Return the SHAPE of `random:SHAPE`, or None for any other model."""
    if not model.startswith("random:"):
        return None
    if (shape := model.removeprefix("random:").lower()) not in SHAPES:
        raise BadInput(f"model {model}: the random shapes are {', '.join(SHAPES)}")
    return shape


def weights_path(model: str) -> str:
    """Return the name or folder that a server is told to load. `write_if_random` creates a random one."""
    return str(cache_folder() / f"random-{shape}") if (shape := random_shape(model)) else model


def adapters_path(model: str, count: int, rank: int) -> Path:
    if not random_shape(model):
        raise BadInput(f"random_adapters need a model such as random:llama-8b, not {model}")
    return Path(f"{weights_path(model)}-{count}-adapters-rank-{rank}")


def write_if_random(model: str, *adapters: int) -> None:
    """Write a `random:` model to the cache, unless it is there. Given a count and a rank, write adapters."""
    folder = adapters_path(model, *adapters) if adapters else Path(weights_path(model))
    if not (shape := random_shape(model)) or folder.exists():
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    with (folder.parent / f"{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if folder.exists():
            return
        partial = folder.parent / f"{folder.name}.partial"
        partial.mkdir(exist_ok=True)
        command = [sys.executable, "-m", "paceline_bench.checkpoints.write_random", shape, str(partial)]
        command += map(str, adapters)
        if (written := subprocess.run(command, capture_output=True, text=True)).returncode:
            shutil.rmtree(partial)
            raise BadInput(f"{model} could not be written to {folder}: {written.stderr.strip()[-300:]}")
        partial.rename(folder)


def model_file(model: str, name: str, download: bool = True) -> Path | None:
    """Return a file of a model's folder or repository, or None if it has none. May raise `HubUnavailable`."""
    if Path(model).exists():
        return path if (path := Path(model) / name).exists() else None
    return hub_file(model, name, download)


def model_json(model: str, name: str, download: bool = True) -> dict[str, Any] | None:
    """Return one of a model's JSON files, or None if it cannot be had: only a server may know the model."""
    try:
        path = model_file(model, name, download)
    except HubUnavailable:
        return None
    return parse_json(read_text(path), path) if path else None


def model_config(model: str, download: bool = True) -> dict[str, Any] | None:
    return SHAPES[shape] if (shape := random_shape(model)) else model_json(model, "config.json", download)


@cache
def load_vocabulary(model: str) -> Vocabulary:
    if shape := random_shape(model):
        return Vocabulary(word_tokenizer(SHAPES[shape]["vocab_size"]))
    path = _tokenizer_file(model)
    if path.name != "tokenizer.json":  # transformers is slow to import, but it converts older formats.
        return Vocabulary(load_transformers_tokenizer(model).backend_tokenizer)
    try:
        return Vocabulary(Tokenizer.from_file(str(path)))
    except Exception as error:  # The library raises nothing narrower.
        raise BadInput(f"{path} is not a tokenizer: {error}") from None


def tokenizer_folder(model: str) -> str:
    """Return a local folder with a model's tokenizer. Given a name, transformers would list its files."""
    path = _tokenizer_file(model)
    if not Path(model).exists():
        vocabularies = () if path.name == "tokenizer.json" else OLDER_VOCABULARY_FILES
        fetch_beside(model, path, [*TOKENIZER_SETTINGS_FILES, *vocabularies])
    return str(path.parent)


def load_transformers_tokenizer(model: str) -> Any:
    from transformers import AutoTokenizer

    folder = tokenizer_folder(model)
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, TypeError, ImportError) as error:
        raise BadInput(f"the tokenizer of {model} did not load: {error}") from None


def _tokenizer_file(model: str) -> Path:
    """Return a model's `tokenizer.json`, or its `tokenizer_config.json` if it has only an older format."""
    unavailable = None
    try:
        path = model_file(model, "tokenizer.json") or model_file(model, "tokenizer_config.json")
    except HubUnavailable as error:  # The cache may hold an older format.
        unavailable = error
        has_older_format = any(_is_cached(model, name) for name in OLDER_VOCABULARY_FILES)
        path = model_file(model, "tokenizer_config.json", download=False) if has_older_format else None
    if path is None:
        reason = unavailable or f"{model} has neither tokenizer.json nor tokenizer_config.json"
        raise BadInput(f"no tokenizer was found: {reason}. A suite may also name another `tokenizer`")
    return path


def _is_cached(model: str, name: str) -> bool:
    try:
        return hub_file(model, name, download=False) is not None
    except HubUnavailable:
        return False
