"""What the front end knows of a model before the engine is up: tokenizer, chat template and defaults."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from paceline.config import ConfigError, EngineConfig
from paceline.frontend.chat.template import ChatTemplate
from paceline.frontend.params import RequestError, SamplingParams
from paceline.frontend.settings import FrontendConfig
from paceline.frontend.tokenizer import Tokenizer
from paceline.weights.files import find_folder, read_json
from paceline.weights.gguf.header import is_gguf
from paceline.weights.gguf.tokenizer import write_assets

if TYPE_CHECKING:
    from paceline.frontend.multimodal.images import Images
    from paceline.frontend.multimodal.whisper import Speech

_FILES = ["config.json", "generation_config.json", "token*", "special_tokens_map.json", "*.jinja"]
_FILES += ["vocab.txt", "sentence_bert_config.json", "*processor_config.json", "chat_template.json"]
_IMAGES = {"idefics3": "TiledImages", "smolvlm": "TiledImages", "qwen2_5_vl": "PatchedImages"}
_SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class Assets:
    def __init__(self, engine: EngineConfig, config: FrontendConfig) -> None:
        self.engine = engine
        self.config = config
        if is_gguf(engine.model):
            self._unpacked = TemporaryDirectory(prefix="paceline-")
            folder = tokenizer_folder = Path(self._unpacked.name)
            write_assets(Path(engine.model), folder, tokenizer=not config.tokenizer)
        else:
            folder = tokenizer_folder = find_folder(engine.model, engine.revision, _FILES)
        if config.tokenizer or config.tokenizer_revision:
            tokenizer_folder = find_folder(
                config.tokenizer or engine.model, config.tokenizer_revision, _FILES
            )
        if not any(folder.iterdir()):
            raise ConfigError(f"{folder} is empty: it has no config.json")
        self.tokenizer = Tokenizer(tokenizer_folder)
        self.lower_case = bool(read_json(folder / "sentence_bert_config.json").get("do_lower_case"))

        model = read_json(folder / "config.json") | engine.hf_overrides
        generation = read_json(folder / "generation_config.json")
        family = str(model.get("model_type"))
        self.images = _images(family, folder, self.tokenizer, config) if family in _IMAGES else None
        self.speech = _speech(folder, self.tokenizer, model | generation) if family == "whisper" else None
        self.template = ChatTemplate(self.tokenizer, config, takes_images=self.images is not None)

        listed = (model | generation).get("eos_token_id")
        own = self.tokenizer.token_id(self.tokenizer.named_tokens.get("eos_token", ""))
        ids = [own, *listed] if isinstance(listed, list) else [own, listed]
        self.eos_ids = [id for id in dict.fromkeys(ids) if isinstance(id, int)]
        self.sampling_defaults = _sampling_defaults(generation, config)
        # The model's own max_new_tokens is a default. One that the operator set is also a ceiling.
        self.output_ceiling: int | None = _sampling_defaults({}, config).get("max_tokens")


def _images(family: str, folder: Path, tokenizer: Tokenizer, config: FrontendConfig) -> "Images":
    from paceline.frontend.multimodal import images  # brings in Pillow and transformers

    return getattr(images, _IMAGES[family])(folder, tokenizer, config)


def _speech(folder: Path, tokenizer: Tokenizer, generation: dict[str, Any]) -> "Speech":
    try:
        from paceline.frontend.multimodal.whisper import Speech
    except ImportError:
        raise ConfigError("a speech model needs an extra: pip install 'paceline[audio]'") from None
    return Speech(folder, tokenizer, generation)


def _sampling_defaults(generation: dict[str, Any], config: FrontendConfig) -> dict[str, Any]:
    if config.generation_config == "vllm":
        generation = {}
    elif config.generation_config != "auto":
        path = Path(config.generation_config, "generation_config.json")
        if not path.is_file():
            raise ConfigError(f"generation_config must be auto, vllm or a folder, and {path} does not exist")
        generation = read_json(path)
    generation = generation | config.override_generation_config
    defaults = {name: generation[name] for name in _SAMPLING_DEFAULTS if generation.get(name) is not None}
    if generation.get("max_new_tokens") is not None:
        defaults["max_tokens"] = generation["max_new_tokens"]
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise ConfigError(f"generation_config: {error}") from None
    return defaults
