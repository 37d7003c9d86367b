"""Decide whether a model pools its hidden states into one vector, and how.

The architecture decides first, then sentence-transformers' files, then --pooler-config.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from paceline.config import ConfigError, EngineConfig
from paceline.weights.files import read_json
from paceline.weights.hub import fetch_files
from paceline.weights.model_config import ModelConfig
from paceline.weights.sentence_transformers import MODULES, SentenceTransformerFiles, read_files

# sentence-transformers' pooling modes, old names and new, and vLLM's pooling type for each.
POOLING_TYPES = {
    "cls": "CLS",
    "cls_token": "CLS",
    "mean": "MEAN",
    "mean_tokens": "MEAN",
    "lasttoken": "LAST",
}
POOLER_CONFIG_ALIASES = {"seq_pooling_type": "pooling_type", "normalize": "use_activation"}
# Settings of the Transformer and Dense modules that we do not implement: each must be unset, or one of these.
SUPPORTED_MODULE_SETTINGS: dict[str, tuple[str, ...]] = {
    "transformer_task": ("feature-extraction",),
    "module_input_name": ("sentence_embedding",),
    "module_output_name": ("token_embeddings", "sentence_embedding"),
    **dict.fromkeys(("use_residual", "processing_kwargs", "config_args", "config_kwargs"), ()),
}


@dataclass
class PoolingSettings:
    task: Literal["embed", "classify"]
    method: str  # the pooling type: CLS, MEAN or LAST
    activation: str = "normalize"  # the last step: normalize, softmax or sigmoid
    activated: bool = True  # whether the activation is applied for a request that does not say
    context: int | None = None  # the longest input that the model was trained for
    dense: list[tuple[Path, str]] = field(default_factory=list)  # each Dense layer's weights and activation
    truncate_dim: int | None = None  # how many values of an embedding are kept, after the activation


def read_pooling(config: EngineConfig, model: ModelConfig, is_encoder: bool) -> PoolingSettings | None:
    """Return how the model pools, or None if it generates."""
    architecture = (model.architectures or [""])[0]
    is_classifier = architecture.endswith("ForSequenceClassification")
    has_no_head = architecture.endswith("Model") and not architecture.endswith("LMHeadModel")
    must_pool = is_encoder or is_classifier or has_no_head
    asked_to_pool = (
        config.runner == "pooling" or config.convert in ("embed", "classify") or bool(config.pooler_config)
    )
    if config.runner == "generate":
        if must_pool or asked_to_pool:
            cause = f"{architecture} only pools" if must_pool else "convert and pooler_config are for pooling"
            raise ConfigError(f"runner is generate, but {cause}")
        return None
    files = read_files(config.model, config.revision)
    if not (must_pool or asked_to_pool or files.modules):
        return None
    _check_supported(config, model, architecture, is_classifier)

    settings = PoolingSettings("embed", "CLS" if is_encoder else "LAST")
    settings.context = read_json(files.folder / files.transformer_settings).get("max_seq_length")
    if is_classifier and config.convert != "embed":
        _apply_classifier(settings, model, files)
    elif files.modules:
        _apply_modules(settings, config, files)
    _apply_pooler_config(settings, config.pooler_config)
    if settings.method == "CLS" and not is_encoder:
        raise ConfigError("CLS pooling is not supported for a decoder, whose first token sees no other")
    return settings


def _check_supported(
    config: EngineConfig, model: ModelConfig, architecture: str, is_classifier: bool
) -> None:
    if config.batch_invariant or config.model_impl == "transformers":
        setting = "batch_invariant" if config.batch_invariant else "model_impl transformers"
        raise ConfigError(f"{setting} is not supported for a model that pools")
    if config.convert == "classify" and not is_classifier:
        raise ConfigError(f"convert is classify, but {architecture} has no classifier")
    if config.convert != "embed" and re.search("ForToken|ForQuestion|ForMultiple", architecture):
        raise ConfigError(f"the architecture {architecture} is not supported")
    if any(name.startswith("AutoModel") for name in getattr(model, "auto_map", None) or ()):
        raise ConfigError(
            f"{config.model} has code of its own, which may not attend or pool as {model.model_type} does; "
            """if it does, --hf-overrides '{"auto_map": null}' runs it"""
        )


def _apply_classifier(settings: PoolingSettings, model: ModelConfig, files: SentenceTransformerFiles) -> None:
    independent_labels = model.num_labels == 1 or model.problem_type == "multi_label_classification"
    settings.task = "classify"
    settings.activation = "sigmoid" if independent_labels else "softmax"
    settings.activated = model.problem_type != "regression"
    # A cross-encoder names its activation in one of three places, depending on the library's version.
    if class_path := (
        files.settings.activation_fn
        or getattr(model, "sentence_transformers", {}).get("activation_fn")
        or getattr(model, "sbert_ce_default_activation_function", None)
    ):
        settings.activated = _activation_name(class_path, "identity", "sigmoid") == "sigmoid"
        if settings.activated:
            settings.activation = "sigmoid"


def _apply_modules(settings: PoolingSettings, config: EngineConfig, files: SentenceTransformerFiles) -> None:
    """Follow modules.json, which must list the model, its pooling, any Dense layers and maybe Normalize."""
    folder, kinds = files.folder, [module.kind for module in files.modules]
    is_supported = re.fullmatch("Transformer Pooling( Dense)*( Normalize)?", " ".join(kinds))
    if not is_supported or folder / files.modules[0].path != folder:
        raise ConfigError(f"{MODULES} lists {', '.join(kinds)}, which is not supported")
    settings.method = _read_pooling_type(folder / files.modules[1].file("config.json"))
    settings.activated = kinds[-1] == "Normalize"
    settings.truncate_dim = files.settings.truncate_dim

    dense_modules = [module for module in files.modules if module.kind == "Dense"]
    weights = [module.file("model.safetensors") for module in dense_modules]
    folder = fetch_files(config.model, config.revision, [MODULES, "tokenizer_config.json", *weights])
    for module, name in zip(dense_modules, weights, strict=True):
        class_path = _read_module(folder / module.file("config.json")).get("activation_function", "Tanh")
        settings.dense.append((folder / name, _activation_name(class_path, "identity", "tanh", "relu")))
    if "message" in (_read_module(folder / files.transformer_settings).get("modality_config") or ()):
        raise ConfigError(f"the model in {folder} takes chat messages, which is not supported for pooling")
    # Newer versions of sentence-transformers keep the length with the tokenizer alone.
    settings.context = settings.context or read_json(folder / "tokenizer_config.json").get("model_max_length")


def _read_pooling_type(path: Path) -> str:
    """Newer files have a `pooling_mode`. Older ones have a flag `pooling_mode_NAME` for every mode."""
    fields = read_json(path)
    flagged = [
        key.removeprefix("pooling_mode_") for key, is_on in fields.items() if "_mode_" in key and is_on
    ]
    modes = fields.get("pooling_mode") or flagged
    mode = " and ".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    if mode not in POOLING_TYPES:
        raise ConfigError(f"the pooling mode {mode!r} in {path} is not supported")
    return POOLING_TYPES[mode]


def _read_module(path: Path) -> dict[str, Any]:
    fields = read_json(path)
    for name, supported in SUPPORTED_MODULE_SETTINGS.items():
        if fields.get(name) and fields[name] not in supported:
            raise ConfigError(f"{name} {fields[name]} in {path} is not supported")
    return fields


def _apply_pooler_config(settings: PoolingSettings, pooler_config: dict[str, Any]) -> None:
    for key, value in pooler_config.items():
        match POOLER_CONFIG_ALIASES.get(key, key), value:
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


def _activation_name(class_path: str, *supported: str) -> str:
    """Turn a path such as "torch.nn.modules.activation.Tanh" into "tanh"."""
    name = str(class_path).rpartition(".")[2].lower()
    if name not in supported:
        raise ConfigError(f"the activation {class_path} is not supported")
    return name
