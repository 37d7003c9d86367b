"""Lists the tensors of a model's published, unquantised checkpoint, from its config alone."""

import re
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from paceline_bench.checkpoints.shapes import SHAPES

WEIGHT_STD = 0.02
EXPERT_STACK = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)")
FLOAT32_TENSORS = ("A_log", "e_score_correction_bias")


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    std: float = WEIGHT_STD
    values: Tensor | None = None
    """Those of a tensor that is not drawn from a normal distribution, such as a norm's weight."""


TensorSpecs = dict[str, TensorSpec]


def tensor_specs(config: dict[str, Any]) -> TensorSpecs:
    """Return the checkpoint's tensors by name."""
    if config in SHAPES.values():
        return _built_in_specs(config)
    model = _model_without_weights(config)
    specs = _saved_specs(model)
    return specs | _mtp_specs(specs, config.get("text_config", config))


def number_experts(name: str, spec: TensorSpec, hidden_size: int) -> TensorSpecs:
    """Split a stack of experts into a matrix for each expert and projection. Other tensors stay whole."""
    if not (match := EXPERT_STACK.fullmatch(name)):
        return {name: spec}
    num_experts, rows, columns = spec.shape
    width = rows * columns // hidden_size  # Families differ in which of the two dimensions comes first.
    shapes = {"down_proj": (hidden_size, width)}
    if match[2] == "gate_up_proj":
        shapes = dict.fromkeys(("gate_proj", "up_proj"), (width // 2, hidden_size))
    return {
        f"{match[1]}.{expert}.{projection}.weight": TensorSpec(shape)
        for expert in range(num_experts)
        for projection, shape in shapes.items()
    }


def _embedding_std(hidden_size: int, multiplier: float = 1.0) -> float:
    """Wide random layers drown out a small embedding, and MoE routing would then favour a few experts."""
    return 4.0 / multiplier if hidden_size >= 2048 else WEIGHT_STD


def _built_in_specs(config: dict[str, Any]) -> TensorSpecs:
    """List the tensors of one of `SHAPES`, which saves the seconds that importing transformers takes."""
    hidden, head_dim = config["hidden_size"], config["head_dim"]
    query, key = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
    layer: dict[str, tuple[int, ...]] = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (query, hidden),
        "self_attn.k_proj": (key, hidden),
        "self_attn.v_proj": (key, hidden),
        "self_attn.o_proj": (hidden, query),
    }
    if config["model_type"] != "llama":
        layer |= {"self_attn.q_norm": (head_dim,), "self_attn.k_norm": (head_dim,)}
    if experts := config.get("num_experts", 0):
        layer["mlp.gate"] = (experts, hidden)
    intermediate = config["moe_intermediate_size" if experts else "intermediate_size"]
    for mlp in [f"mlp.experts.{expert}" for expert in range(experts)] or ["mlp"]:
        layer[f"{mlp}.gate_proj"] = layer[f"{mlp}.up_proj"] = (intermediate, hidden)
        layer[f"{mlp}.down_proj"] = (hidden, intermediate)

    table = (config["vocab_size"], hidden)
    shapes: dict[str, tuple[int, ...]] = {"model.norm": (hidden,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = table
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return {"model.embed_tokens.weight": TensorSpec(table, _embedding_std(hidden))} | {
        f"{name}.weight": TensorSpec(shape, values=torch.ones(shape) if len(shape) == 1 else None)
        for name, shape in shapes.items()
    }


def _model_without_weights(config: dict[str, Any]) -> Any:
    """Build transformers' model, with its matrices on the meta device and its vectors initialised.

    The family's own initialisation knows whether a norm starts at 0 or at 1, and the stable decay rates.
    """
    import transformers

    if config.get("model_type") not in transformers.CONFIG_MAPPING:
        raise ValueError(f"transformers does not know the model_type {config.get('model_type')}")
    fields = {key: value for key, value in deepcopy(config).items() if key != "quantization_config"}
    config_class = transformers.CONFIG_MAPPING[config["model_type"]]
    # A Mamba-2 config that transformers saved spells its infinite time step limit as an object.
    parsed = config_class.from_dict(config_class._decode_special_floats(fields))
    model_class: Any = getattr(transformers, (parsed.architectures or [""])[0], None)
    with torch.device("meta"):
        model = (model_class or transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(parsed)])._from_config(parsed)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.ndim <= 1 or name.endswith("A_log") or not tensor.is_floating_point():
            values = torch.full(tensor.shape, "bias" not in name, dtype=tensor.dtype)
            owner, _, attribute = name.rpartition(".")
            is_parameter = isinstance(tensor, nn.Parameter)
            setattr(
                model.get_submodule(owner), attribute, nn.Parameter(values, False) if is_parameter else values
            )
    for module in model.modules():
        module._is_hf_initialized = False
    torch.manual_seed(0)
    model.initialize_weights()
    return model


def _saved_specs(model: Any) -> TensorSpecs:
    """Ask transformers under which names, and in which layout, it would save the model."""
    from transformers.core_model_loading import revert_weight_conversion

    tensors = model.state_dict(keep_vars=True)
    tensors = {name: tensor for name, tensor in tensors.items() if name not in model.all_tied_weights_keys}
    # Qwen3.5 is published with its experts stacked, though transformers would save them one by one.
    as_published = model.config.model_type == "qwen3_5_moe"
    saved = tensors if as_published else revert_weight_conversion(model, tensors)
    embedding, text = model.get_input_embeddings(), model.config.get_text_config()
    multiplier = getattr(embedding, "scalar_embed_scale", getattr(text, "embedding_multiplier", 1.0))
    specs = {}
    for name, tensor in saved.items():
        std = WEIGHT_STD
        if tensor is embedding.weight:
            std = _embedding_std(tensor.shape[1], multiplier)
        elif tensor.ndim == 3 and tensor.shape[1] == 1:  # A depthwise convolution sums only a few inputs.
            std = tensor.shape[2] ** -0.5
        specs[name] = TensorSpec(tuple(tensor.shape), std, None if tensor.is_meta else tensor.detach())
    return specs


def _mtp_specs(specs: TensorSpecs, text: dict[str, Any]) -> TensorSpecs:
    """List the multi-token prediction (MTP) layers of Qwen3.5, Qwen3-Next, DeepSeek-V3 and GLM-4.5.

    transformers leaves them out. Each is a decoder layer with full attention, and a few tensors around it.
    """
    is_qwen3_next = text.get("model_type") == "qwen3_next"
    qwen_layers = text.get("mtp_num_hidden_layers", int(is_qwen3_next))
    deepseek_layers = text.get("num_nextn_predict_layers")
    attention = re.compile(r"(model\.(?:language_model\.)?)layers\.(\d+)\.self_attn\.")
    matches = [match for name in specs if (match := attention.match(name))]
    if not (qwen_layers or deepseek_layers) or not matches:
        return {}
    decoder, last = matches[0][1], max(int(match[2]) for match in matches)
    prefix, hidden = f"{decoder}layers.{last}.", text["hidden_size"]
    layer: TensorSpecs = {}
    for name, spec in specs.items():
        if name.startswith(prefix):
            layer |= number_experts(name.removeprefix(prefix), spec, hidden)
    norm, projection = specs[f"{decoder}norm.weight"], TensorSpec((hidden, 2 * hidden))
    if qwen_layers:
        head = {
            f"mtp.{name}.weight": norm for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        }
        head["mtp.fc.weight"] = projection
        prefixes = [f"mtp.layers.{index}." for index in range(qwen_layers)]
    else:
        head, embedding = {}, specs[f"{decoder}embed_tokens.weight"]
        layer |= {f"{name}.weight": norm for name in ("enorm", "hnorm", "shared_head.norm")}
        layer |= {"eh_proj.weight": projection, "embed_tokens.weight": embedding}
        layer["shared_head.head.weight"] = TensorSpec(embedding.shape)
        prefixes = [f"{decoder}layers.{last + 1 + index}." for index in range(deepseek_layers or 0)]
    return head | {prefix + name: spec for prefix in prefixes for name, spec in layer.items()}
