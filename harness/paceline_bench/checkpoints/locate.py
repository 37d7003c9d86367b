"""Finds the files of a suite's `model`, which is a Hugging Face name, a folder, or `random:SOURCE`."""

import fcntl
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from paceline_bench.checkpoints.hub import HubUnavailable, fetch_beside, hub_file
from paceline_bench.checkpoints.shapes import SHAPES, vocab_size, word_tokenizer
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
MODELOPT_FILE = "hf_quant_config.json"
# What a random checkpoint keeps of the real model: these, and the second list if it has a tokenizer.json.
PUBLISHED_FILES = (MODELOPT_FILE, "chat_template.jinja", "preprocessor_config.json", "processor_config.json")
TOKENIZER_FILES = ("tokenizer_config.json", "special_tokens_map.json", "generation_config.json")
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def cache_folder() -> Path:
    return Path(os.environ.get("BENCH_CACHE") or Path.home() / ".cache" / "paceline-bench").absolute()


def random_shape(model: str) -> str | None:
    """Return what follows `random:`, a shape, a path or a Hugging Face name, or None for any other model."""
    if not model.startswith("random:"):
        return None
    source = model.removeprefix("random:")
    if source.lower() in SHAPES:
        return source.lower()
    if not (source and os.path.exists(source)) and not HUB_NAME.fullmatch(source):  # noqa: PTH110
        raise BadInput(
            f"model {model}: no such file or folder, and no Hugging Face name; "
            f"the random shapes are {', '.join(SHAPES)}"
        )
    return source


def random_config(model: str) -> dict[str, Any]:
    """Return the config.json that a `random:` model is written from."""
    source = random_shape(model) or model
    if source in SHAPES:
        return SHAPES[source]
    if not (path := Path(source) if Path(source).is_file() else model_file(source, "config.json")):
        raise BadInput(f"model {model}: {source} has no config.json")
    if not isinstance(config := parse_json(read_text(path), path), dict):
        raise BadInput(f"{path} is not a model's config")
    return config


def published_files(model: str) -> dict[str, Path]:
    """Return the small files beside a `random:` model's config, which its checkpoint keeps, by name."""
    source = random_shape(model) or model
    if source in SHAPES or (Path(source).is_file() and Path(source).name != "config.json"):
        return {}
    folder = str(Path(source).parent) if Path(source).is_file() else source
    files = {}
    with suppress(HubUnavailable):  # They are optional, so the cache has to do.
        for name in ("tokenizer.json", *PUBLISHED_FILES):
            if path := model_file(folder, name):
                files[name] = path
        if "tokenizer.json" in files:
            files |= {name: path for name in TOKENIZER_FILES if (path := model_file(folder, name))}
    return files


def weights_path(model: str) -> str:
    """Return the name or folder that a server is told to load. `write_if_random` creates a random one."""
    if not (source := random_shape(model)):
        return model
    name = source.replace("/", "--")
    if source not in SHAPES and Path(source).exists():  # An edited config is another model.
        digest = hashlib.sha256(json.dumps(random_config(model), sort_keys=True).encode())
        for path in published_files(model).values():
            digest.update(path.read_bytes())
        path = Path(source).resolve()
        name = f"{path.parent.name if path.name == 'config.json' else path.name}-{digest.hexdigest()[:8]}"
    return str(cache_folder() / f"random-{name}")


def adapters_path(model: str, count: int, rank: int) -> Path:
    if not random_shape(model):
        raise BadInput(f"random_adapters need a model such as random:llama-8b, not {model}")
    return Path(f"{weights_path(model)}-{count}-adapters-rank-{rank}")


def write_if_random(model: str, *adapters: int) -> None:
    """Write a `random:` model to the cache, unless it is there. Given a count and a rank, write adapters."""
    folder = adapters_path(model, *adapters) if adapters else Path(weights_path(model))
    if not random_shape(model) or folder.exists():
        return
    vocab_size(random_config(model))  # Bad input is reported by this process.
    folder.parent.mkdir(parents=True, exist_ok=True)
    with (folder.parent / f"{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if folder.exists():
            return
        partial = folder.parent / f"{folder.name}.partial"
        partial.mkdir(exist_ok=True)
        command = [sys.executable, "-m", "paceline_bench.checkpoints.write_random", model, str(partial)]
        command += map(str, adapters)
        if (written := subprocess.run(command, capture_output=True, text=True)).returncode:
            shutil.rmtree(partial)
            reason = written.stderr.strip().rpartition("\n")[2][-300:]
            raise BadInput(f"{model} could not be written to {folder}: {reason}")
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
    """Return a model's config, with any ModelOpt settings in it, or None if it cannot be had."""
    source = random_shape(model) or model
    if source != model and (source in SHAPES or Path(source).is_file()):
        path = published_files(model).get(MODELOPT_FILE)
        return with_modelopt(random_config(model), parse_json(read_text(path), path) if path else None)
    config = model_json(source, "config.json", download)
    return config and with_modelopt(config, model_json(source, MODELOPT_FILE, download))


def with_modelopt(config: dict[str, Any], modelopt_file: dict[str, Any] | None) -> dict[str, Any]:
    """Older ModelOpt checkpoints keep their `quantization_config` in a file of its own."""
    if not modelopt_file or config.get("quantization_config"):
        return config
    return config | {
        "quantization_config": modelopt_file.get("quantization", {}) | {"quant_method": "modelopt"}
    }


@cache
def load_vocabulary(model: str) -> Vocabulary:
    path = published_files(model).get("tokenizer.json") if random_shape(model) else _tokenizer_file(model)
    if path is None:
        return Vocabulary(word_tokenizer(vocab_size(random_config(model))))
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
        raise BadInput(
            f"no tokenizer was found: {reason}. A suite may name another `tokenizer`, as may `bench load`"
        )
    return path


def _is_cached(model: str, name: str) -> bool:
    try:
        return hub_file(model, name, download=False) is not None
    except HubUnavailable:
        return False
