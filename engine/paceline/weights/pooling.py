"""Whether a model pools, and how: from its architecture, sentence-transformers' files and the settings."""

import logging
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from paceline.config import ConfigError, EngineConfig
from paceline.weights.files import find_folder, read_json
from paceline.weights.model_config import ModelConfig, settings_folder

log = logging.getLogger("paceline")

MODES = {"cls": "CLS", "cls_token": "CLS", "mean": "MEAN", "mean_tokens": "MEAN", "lasttoken": "LAST"}
ALIASES = {"seq_pooling_type": "pooling_type", "normalize": "use_activation"}
# What the Transformer and Dense modules may say of these, besides nothing.
PLAIN: dict[str, tuple[str, ...]] = {
    "transformer_task": ("feature-extraction",),
    "module_input_name": ("sentence_embedding",),
    "module_output_name": ("token_embeddings", "sentence_embedding"),
    **dict.fromkeys(("use_residual", "processing_kwargs", "config_args", "config_kwargs"), ()),
}


@dataclass
class PoolingSettings:
    task: Literal["embed", "classify"]
    method: str  # CLS, MEAN or LAST
    activation: str = "normalize"  # or softmax or sigmoid
    activated: bool = True  # unless a request says otherwise
    context: int | None = None  # the longest input that it was trained for
    dense: list[tuple[Path, str]] = field(default_factory=list)  # each layer's weights and activation


def read_pooling(config: EngineConfig, model: ModelConfig, is_encoder: bool) -> PoolingSettings | None:
    """None for a model that generates."""
    architecture = (model.architectures or [""])[0]
    classifies = architecture.endswith("ForSequenceClassification")
    headless = architecture.endswith("Model") and not architecture.endswith("LMHeadModel")
    must_pool = is_encoder or classifies or headless
    asked = (
        config.runner == "pooling" or config.convert in ("embed", "classify") or bool(config.pooler_config)
    )
    if config.runner == "generate":
        if must_pool or asked:
            cause = f"{architecture} only pools" if must_pool else "convert and pooler_config are for pooling"
            raise ConfigError(f"runner is generate, but {cause}")
        return None
    folder = settings_folder(config.model, config.revision)
    modules = read_json(folder / "modules.json", list)
    if not (must_pool or asked or modules):
        return None
    if config.batch_invariant or config.model_impl == "transformers":
        setting = "batch_invariant" if config.batch_invariant else "model_impl transformers"
        raise ConfigError(f"{setting} is not supported for a model that pools")
    if config.convert == "classify" and not classifies:
        raise ConfigError(f"convert is classify, but {architecture} has no classifier")
    if config.convert != "embed" and re.search("ForToken|ForQuestion|ForMultiple", architecture):
        raise ConfigError(f"the architecture {architecture} is not supported")
    if any(name.startswith("AutoModel") for name in getattr(model, "auto_map", None) or ()):
        raise ConfigError(
            f"{config.model} has code of its own, which may not attend or pool as {model.model_type} does; "
            """if it does, --hf-overrides '{"auto_map": null}' runs it"""
        )

    settings = PoolingSettings("embed", "CLS" if is_encoder else "LAST")
    settings.context = read_json(folder / "sentence_bert_config.json").get("max_seq_length")
    if classifies and config.convert != "embed":
        _as_classifier(settings, model, folder)
    elif modules:
        _follow_modules(settings, modules, folder)
    if settings.dense:
        find_folder(config.model, config.revision, ["?_Dense/model.safetensors"])
    _override(settings, config.pooler_config)
    if settings.method == "CLS" and not is_encoder:
        raise ConfigError("CLS pooling is not supported for a decoder, whose first token sees no other")
    return settings


def _as_classifier(settings: PoolingSettings, model: ModelConfig, folder: Path) -> None:
    independent = model.num_labels == 1 or model.problem_type == "multi_label_classification"
    settings.task, settings.activation = "classify", "sigmoid" if independent else "softmax"
    settings.activated = model.problem_type != "regression"
    if named := (
        read_json(folder / "config_sentence_transformers.json").get("activation_fn")
        or getattr(model, "sentence_transformers", {}).get("activation_fn")
        or getattr(model, "sbert_ce_default_activation_function", None)
    ):
        settings.activated = _activation(named, "identity", "sigmoid") == "sigmoid"
        settings.activation = "sigmoid" if settings.activated else settings.activation


def _follow_modules(settings: PoolingSettings, modules: Any, folder: Path) -> None:
    try:
        kinds = [module["type"].rpartition(".")[2] for module in modules]
        first, pooling, *rest = (folder / module["path"] for module in modules)
    except (TypeError, KeyError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"{folder / 'modules.json'} does not list a model and its pooling: {error!r}"
        ) from error
    if not re.fullmatch("Transformer Pooling( Dense)*( Normalize)?", " ".join(kinds)) or first != folder:
        raise ConfigError(f"modules.json lists {', '.join(kinds)}, which is not supported")
    fields = read_json(pooling / "config.json")
    modes = [key.removeprefix("pooling_mode_") for key, on in fields.items() if "_mode_" in key and on]
    mode = str(fields.get("pooling_mode") or " and ".join(modes))
    if mode not in MODES:
        raise ConfigError(f"the pooling mode {mode!r} in {pooling / 'config.json'} is not supported")
    settings.method, settings.activated = MODES[mode], kinds[-1] == "Normalize"
    for dense in rest[: kinds.count("Dense")]:
        named = _read_module(dense / "config.json").get("activation_function", "Tanh")
        settings.dense.append((dense / "model.safetensors", _activation(named, "identity", "tanh", "relu")))
    if "message" in (_read_module(folder / "sentence_bert_config.json").get("modality_config") or ()):
        raise ConfigError(f"the model in {folder} takes chat messages, which is not supported for pooling")
    # Newer versions of sentence-transformers keep the length with the tokenizer alone.
    settings.context = settings.context or read_json(folder / "tokenizer_config.json").get("model_max_length")
    usage = read_json(folder / "config_sentence_transformers.json")
    if prompt := (usage.get("prompts") or {}).get(usage.get("default_prompt_name")):
        log.warning("sentence-transformers starts this model's inputs with %r; paceline does not", prompt)


def _read_module(path: Path) -> dict[str, Any]:
    fields = read_json(path)
    for name, plain in PLAIN.items():
        if fields.get(name) and fields[name] not in plain:
            raise ConfigError(f"{name} {fields[name]} in {path} is not supported")
    return fields


def _override(settings: PoolingSettings, overrides: dict[str, Any]) -> None:
    for key, value in overrides.items():
        match ALIASES.get(key, key), value:
            case _, None:
                pass
            case "pooling_type", "CLS" | "MEAN" | "LAST":
                settings.method = value
            case "use_activation", bool():
                settings.activated = value
            case _:
                raise ConfigError(
                    f"pooler_config's {key}={value!r} is not supported; it takes "
                    "pooling_type (CLS, MEAN or LAST) and use_activation (true or false)"
                )


def _activation(path: str, *supported: str) -> str:
    if (name := str(path).rpartition(".")[2].lower()) not in supported:
        raise ConfigError(f"the activation {path} is not supported")
    return name
