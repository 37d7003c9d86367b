"""What a suite's `model` stands for: a Hugging Face name, a folder, or `random:SHAPE`."""

import fcntl
import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from paceline_bench.checkpoints.shapes import SHAPES, word_tokenizer
from paceline_bench.checkpoints.vocabulary import Vocabulary
from paceline_bench.errors import BadInput
from paceline_bench.userfiles import parse_json, read_text


def cache_folder() -> Path:
    return Path(os.environ.get("BENCH_CACHE") or Path.home() / ".cache" / "paceline-bench").absolute()


def random_shape(model: str) -> str | None:
    if not model.startswith("random:"):
        return None
    if (shape := model.removeprefix("random:").lower()) not in SHAPES:
        raise BadInput(f"model {model}: the random shapes are {', '.join(SHAPES)}")
    return shape


def weights_path(model: str) -> str:
    """What a server is told to load. Writes nothing."""
    return str(cache_folder() / f"random-{shape}") if (shape := random_shape(model)) else model


def adapters_path(model: str, count: int, rank: int) -> Path:
    if not random_shape(model):
        raise BadInput(f"random_adapters need a model such as random:llama-8b, not {model}")
    return Path(f"{weights_path(model)}-{count}-adapters-rank-{rank}")


def write_if_random(model: str, *adapters: int) -> None:
    """The checkpoint; or, given their count and rank, its adapters."""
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
    if Path(model).exists():
        return path if (path := Path(model) / name).exists() else None
    from huggingface_hub import hf_hub_download

    for local_only in (True, False) if download else (True,):
        try:
            return Path(hf_hub_download(model, name, local_files_only=local_only))
        except (OSError, ValueError):
            continue
    return None


def model_json(model: str, name: str, download: bool = True) -> dict[str, Any] | None:
    path = model_file(model, name, download)
    return parse_json(read_text(path), path) if path else None


def model_config(model: str, download: bool = True) -> dict[str, Any] | None:
    return SHAPES[shape] if (shape := random_shape(model)) else model_json(model, "config.json", download)


@cache
def load_vocabulary(model: str) -> Vocabulary:
    if shape := random_shape(model):
        return Vocabulary(word_tokenizer(SHAPES[shape]["vocab_size"]))
    if path := model_file(model, "tokenizer.json"):
        try:
            return Vocabulary(Tokenizer.from_file(str(path)))
        except Exception as error:  # The library raises nothing narrower.
            raise BadInput(f"{path} is not a tokenizer: {error}") from None
    if not model_file(model, "tokenizer_config.json"):
        raise BadInput(
            f"no tokenizer was found for {model}: it is neither a model's folder nor a Hugging Face model "
            "within reach. Check the name, or give a `tokenizer`"
        )
    from transformers import AutoTokenizer  # Slow to import, but it converts older tokenizer files.

    return Vocabulary(AutoTokenizer.from_pretrained(model).backend_tokenizer)
