"""Refuses parallel sizes that the model cannot take, from its config alone and before any worker starts."""

from paceline.config import ConfigError, EngineConfig
from paceline.models.interfaces import supports_parallelism
from paceline.models.registry import native_family
from paceline.weights.model_config import ModelConfig, layer_configs
from paceline.weights.shards import MIN_GROUP_SIZE

EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")


def check_layout(config: EngineConfig, model: ModelConfig) -> None:
    tp_size, pp_size = config.tensor_parallel_size, config.pipeline_parallel_size
    architecture = (model.architectures or [model.model_type])[0]
    family = native_family(architecture)
    if not (family and supports_parallelism(family)):
        raise ConfigError(f"{architecture} runs on one device only; data_parallel_size can add copies of it")
    if config.model_impl == "transformers":
        raise ConfigError("model_impl transformers runs on one device only")
    if config.speculative_config and pp_size > 1:
        raise ConfigError("speculative_config works with tensor parallelism, but with no pipeline")
    is_quantized, model = bool(getattr(model, "quantization_config", None)), model.get_text_config()
    if pp_size > model.num_hidden_layers:
        raise ConfigError(
            f"pipeline_parallel_size is {pp_size}, but {config.model} has {model.num_hidden_layers} layers"
        )
    experts = next((getattr(model, name) for name in EXPERT_COUNTS if getattr(model, name, None)), 0)
    if config.enable_expert_parallel and not experts:
        raise ConfigError(f"enable_expert_parallel needs an MoE model, which {config.model} is not")
    heads = model.num_attention_heads
    sizes = [
        size
        for size in range(1, heads + 1)
        if all(_divides(size, config, layer, experts, is_quantized) for layer in layer_configs(model))
    ]
    if tp_size not in sizes:
        raise ConfigError(
            f"tensor_parallel_size {tp_size} does not divide {config.model}; "
            f"these do: {', '.join(map(str, sizes))}"
        )


def _divides(
    tp_size: int, config: EngineConfig, model: ModelConfig, experts: int, is_quantized: bool
) -> bool:
    heads, kv_heads = model.num_attention_heads, model.num_key_value_heads
    head_size = getattr(model, "v_head_dim", getattr(model, "head_dim", None)) or model.hidden_size // heads
    counts, widths = [heads], [heads * head_size]
    expert_size = getattr(model, "moe_intermediate_size", None)  # if set, some layers may have no experts
    if expert_size or not experts:
        widths.append(getattr(model, "intermediate_size", 0))
    widths += [
        getattr(model, name, 0) for name in ("shared_expert_intermediate_size", "intermediate_size_mlp")
    ]
    counts.append(getattr(model, "linear_num_key_heads", 0))  # of Gated DeltaNet
    if expert_size and getattr(model, "n_shared_experts", None):
        widths.append(expert_size * model.n_shared_experts)
    if experts and config.enable_expert_parallel:
        counts.append(experts)
    elif experts:
        widths.append(expert_size or model.intermediate_size)
    unit = MIN_GROUP_SIZE if tp_size > 1 and is_quantized else 1
    return (
        all(count % tp_size == 0 for count in counts)
        and all(width % (tp_size * unit) == 0 for width in widths)
        and max(kv_heads, tp_size) % min(kv_heads, tp_size) == 0
    )
