"""Read sentence-transformers' settings files: a model's modules and its prompts. Imports no torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import msgspec

from paceline.config import ConfigError, convert_settings
from paceline.weights.files import read_json
from paceline.weights.gguf.header import is_gguf
from paceline.weights.hub import fetch_files

MODULES = "modules.json"
MODEL_SETTINGS = "config_sentence_transformers.json"
TRANSFORMER_SETTINGS = "sentence_bert_config.json"
# Early versions named that file after the architecture, and the library still reads those names.
OLD_TRANSFORMER_SETTINGS = [
    f"sentence_{name}_config.json" for name in ("roberta", "distilbert", "xlm-roberta")
]


class Module(msgspec.Struct):
    """An entry of modules.json: one stage of the model, whose files lie under `path`."""

    type: str
    path: str

    @property
    def kind(self) -> str:
        """The name of its class, such as "Pooling"."""
        return self.type.rpartition(".")[2]

    def file(self, name: str) -> str:
        return Path(self.path, name).as_posix()


class ModelSettings(msgspec.Struct):
    """The fields of config_sentence_transformers.json that change a result."""

    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    truncate_dim: Annotated[int, msgspec.Meta(ge=1)] | None = None
    activation_fn: str | None = None  # of a cross-encoder


@dataclass(frozen=True)
class SentenceTransformerFiles:
    """The library's settings files. A model that has none of them gets empty values."""

    folder: Path
    modules: list[Module] = field(default_factory=list)
    settings: ModelSettings = field(default_factory=ModelSettings)
    transformer_settings: str = TRANSFORMER_SETTINGS  # the name of the Transformer module's file


@dataclass(frozen=True)
class TextSettings:
    """What the front end does to a text before an embedding model or a cross-encoder sees it."""

    prompts: dict[str, str]  # prefixes for a text, by name
    default_prompt: str  # the prefix for a request that chooses none
    include_prompt: bool  # whether the prefix's tokens are pooled with the text's
    lower_case: bool


def read_files(model: str, revision: str | None) -> SentenceTransformerFiles:
    """Fetch and parse the settings files, which include the config of each Pooling and Dense module."""
    if is_gguf(model):
        return SentenceTransformerFiles(Path(model))
    folder = fetch_files(model, revision, ["config.json", MODULES, MODEL_SETTINGS, TRANSFORMER_SETTINGS])
    modules = convert_settings(read_json(folder / MODULES, list), list[Module], folder / MODULES)
    settings = convert_settings(read_json(folder / MODEL_SETTINGS), ModelSettings, folder / MODEL_SETTINGS)
    if modules:
        configs = [module.file("config.json") for module in modules if module.kind in ("Pooling", "Dense")]
        folder = fetch_files(model, revision, [MODULES, *configs, *OLD_TRANSFORMER_SETTINGS])
    present = (name for name in (TRANSFORMER_SETTINGS, *OLD_TRANSFORMER_SETTINGS) if (folder / name).exists())
    return SentenceTransformerFiles(folder, modules, settings, next(present, TRANSFORMER_SETTINGS))


def read_text_settings(model: str, revision: str | None) -> TextSettings:
    files = read_files(model, revision)
    # The library gives every embedding model these two names, and treats null as no prefix.
    stored = {"query": None, "document": None} | (files.settings.prompts or {})
    prompts = {name: text or "" for name, text in stored.items()}
    default = files.settings.default_prompt_name
    if default is not None and default not in prompts:
        raise ConfigError(
            f"default_prompt_name in {files.folder / MODEL_SETTINGS} is {default!r}, "
            "which is not one of its prompts"
        )
    pooling_configs = [
        read_json(files.folder / module.file("config.json"))
        for module in files.modules
        if module.kind == "Pooling"
    ]
    return TextSettings(
        prompts=prompts,
        default_prompt="" if default is None else prompts[default],
        include_prompt=all(config.get("include_prompt", True) for config in pooling_configs),
        lower_case=bool(read_json(files.folder / files.transformer_settings).get("do_lower_case")),
    )
