"""The small files of a checkpoint that the front end reads."""

import json
from pathlib import Path
from typing import Any

from paceline.config import ConfigError

PATTERNS = ["config.json", "generation_config.json", "token*", "special_tokens_map.json", "*.jinja"]
PATTERNS += ["vocab.txt", "sentence_bert_config.json", "*processor_config.json", "chat_template.json"]


def find_folder(name: str, revision: str | None) -> Path:
    """The folder `name`, or the Hugging Face repository of that name without its weights."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=PATTERNS))
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise ConfigError(
            f"{name} is neither a folder nor a Hugging Face model within reach: {cause}"
        ) from None


def read_json(path: Path) -> dict[str, Any]:
    """The object in an optional file."""
    if not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} must hold a JSON object")
    return content
