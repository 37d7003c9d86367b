"""Loads what the front end needs of a model: tokenizer, chat template, media processors and defaults.

None of it depends on the engine, so it loads while the engine starts.
"""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from paceline.config import ConfigError, EngineConfig
from paceline.frontend.chat.template import NAMED_TEMPLATES_FOLDER, ChatTemplate
from paceline.frontend.encoder_decoder import MODEL_TYPES, EncoderDecoderProcessor
from paceline.frontend.multimodal.registry import load_image_processor, load_video_processor
from paceline.frontend.no_tokenizer import NoTokenizer
from paceline.frontend.params import RequestError, SamplingParams
from paceline.frontend.settings import FrontendConfig
from paceline.frontend.tokenizer import Tokenizer
from paceline.weights.files import read_json
from paceline.weights.gguf.header import is_gguf
from paceline.weights.gguf.tokenizer import write_assets
from paceline.weights.hub import fetch_files
from paceline.weights.overrides import apply_overrides
from paceline.weights.sentence_transformers import read_text_settings

if TYPE_CHECKING:
    from paceline.frontend.multimodal.whisper import WhisperProcessor

_FILES = [
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "vocab.txt",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
    f"{NAMED_TEMPLATES_FOLDER}/tool_use.jinja",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
]
_VOCABULARY_FILES = ("tokenizer.json", "vocab.txt")
_SAMPLING_DEFAULTS = (
    *("temperature", "top_p", "top_k", "min_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "skip_special_tokens"),
)


class Assets:
    def __init__(self, engine: EngineConfig, config: FrontendConfig) -> None:
        if config.skip_tokenizer_init:  # media need their placeholder tokens
            config = replace(config, language_model_only=True)
        self.engine = engine
        self.config = config
        if is_gguf(engine.model):
            self._unpacked_gguf = TemporaryDirectory(prefix="paceline-")
            folder = tokenizer_folder = Path(self._unpacked_gguf.name)
            write_assets(Path(engine.model), folder, tokenizer=not config.tokenizer)
        else:
            folder = tokenizer_folder = fetch_files(engine.model, engine.revision, _FILES)
        if config.tokenizer or config.tokenizer_revision:
            tokenizer_folder = fetch_files(
                config.tokenizer or engine.model, config.tokenizer_revision, _FILES
            )
        if not any(folder.iterdir()):
            raise ConfigError(f"{folder} is empty: it has no config.json")
        has_tokenizer = any((tokenizer_folder / name).exists() for name in _VOCABULARY_FILES)
        if not (has_tokenizer or config.skip_tokenizer_init):
            raise ConfigError(f"{config.tokenizer or engine.model} has no tokenizer.json")
        self.tokenizer = tokenizer = (
            NoTokenizer() if config.skip_tokenizer_init else Tokenizer(tokenizer_folder)
        )
        self.text_settings = read_text_settings(engine.model, engine.revision)

        model_config = apply_overrides(read_json(folder / "config.json"), engine.hf_overrides)
        generation_config = read_json(folder / "generation_config.json")
        model_type = str(model_config.get("model_type"))
        self.image_processor = load_image_processor(model_config, folder, tokenizer, config)
        self.video_processor = load_video_processor(model_config, folder, tokenizer, config)
        self.whisper: WhisperProcessor | None = None
        if model_type == "whisper":
            self.whisper = _load_whisper(folder, tokenizer, model_config | generation_config)
        processors = {"image": self.image_processor, "video": self.video_processor}
        placeholders = {modality: each.token for modality, each in processors.items() if each}
        self.template = ChatTemplate(tokenizer, config, placeholders)
        self.chat_format = self.template.dialect(has_tools=True).format

        configs = generation_config, model_config, model_config.get("text_config") or {}
        self.eos_ids = _eos_ids(tokenizer, configs, self.chat_format.stop)
        self.sampling_defaults = _sampling_defaults(generation_config, config)
        self.encoder_decoder: EncoderDecoderProcessor | None = None
        if model_type in MODEL_TYPES:  # an older checkpoint keeps its generation settings in config.json
            rules = _chosen_generation_config(generation_config or model_config, config)
            self.encoder_decoder = EncoderDecoderProcessor(tokenizer, model_config | generation_config, rules)
            if max_tokens := self.encoder_decoder.default_max_tokens:
                self.sampling_defaults.setdefault("max_tokens", max_tokens)
        # The model's own max_new_tokens is only a default. One that the operator set also caps max_tokens.
        self.max_tokens_cap: int | None = _sampling_defaults({}, config).get("max_tokens")


def _load_whisper(
    folder: Path, tokenizer: Tokenizer, generation_config: dict[str, Any]
) -> "WhisperProcessor":
    try:
        from paceline.frontend.multimodal.whisper import WhisperProcessor
    except ImportError:
        raise ConfigError("a speech model needs an extra: pip install 'paceline[audio]'") from None
    return WhisperProcessor(folder, tokenizer, generation_config)


def _eos_ids(tokenizer: Tokenizer, configs: Iterable[dict[str, Any]], stop: tuple[str, ...]) -> list[int]:
    """Return the end tokens: the tokenizer's, those of the first config that has any, and `stop`."""
    listed = next((each["eos_token_id"] for each in configs if each.get("eos_token_id") is not None), None)
    ids = [tokenizer.token_id(tokenizer.named_tokens.get("eos_token", ""))]
    ids += listed if isinstance(listed, list) else [listed]
    ids += map(tokenizer.token_id, stop)
    return [id for id in dict.fromkeys(ids) if isinstance(id, int)]


def _chosen_generation_config(generation_config: dict[str, Any], config: FrontendConfig) -> dict[str, Any]:
    """Return the model's generation config, or the one that the settings put in its place, with overrides."""
    if config.generation_config == "vllm":
        generation_config = {}
    elif config.generation_config != "auto":
        path = Path(config.generation_config, "generation_config.json")
        if not path.is_file():
            raise ConfigError(f"generation_config must be auto, vllm or a folder, and {path} does not exist")
        generation_config = read_json(path)
    return generation_config | config.override_generation_config


def _sampling_defaults(generation_config: dict[str, Any], config: FrontendConfig) -> dict[str, Any]:
    """Return the fields of SamplingParams that the model's generation config and the settings give."""
    given = _chosen_generation_config(generation_config, config)
    defaults = {name: given[name] for name in _SAMPLING_DEFAULTS if given.get(name) is not None}
    if given.get("max_new_tokens") is not None:
        defaults["max_tokens"] = given["max_new_tokens"]
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise ConfigError(f"generation_config: {error}") from None
    return defaults
