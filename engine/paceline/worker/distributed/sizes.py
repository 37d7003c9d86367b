"""Refuses parallel sizes that the model cannot take, from its config alone and before any worker starts."""

from paceline.config import ConfigError, EngineConfig
from paceline.models.interfaces import supports_parallelism
from paceline.models.registry import native_family
from paceline.weights.model_config import ModelConfig, layer_configs
from paceline.weights.shards import MIN_GROUP_SIZE

EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")
# The heads of attention, of Gated DeltaNet, and of Mamba-2 under each family's name for them.
HEAD_COUNTS = ("num_attention_heads", "linear_num_key_heads", "mamba_n_heads", "mamba_num_heads", "num_heads")
SHARED_COUNTS = ("num_key_value_heads", "mamba_n_groups", "n_groups")  # several ranks may hold the same one
MLP_SIZES = (
    "intermediate_size_mlp",
    "moe_shared_expert_intermediate_size",
    "shared_expert_intermediate_size",
    "shared_intermediate_size",
)
LARGEST_SIZE = 64  # of a model without heads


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
    largest = getattr(model, "num_attention_heads", LARGEST_SIZE)
    sizes = [
        size
        for size in range(1, largest + 1)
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
    counts = [getattr(model, name, 0) for name in HEAD_COUNTS]
    widths = _widths(model, has_experts=experts > 0)
    if experts and config.enable_expert_parallel:
        counts.append(experts)
    elif experts:
        widths.append(getattr(model, "moe_intermediate_size", None) or model.intermediate_size)
    unit = MIN_GROUP_SIZE if tp_size > 1 and is_quantized else 1
    shared_counts = [getattr(model, name, 1) for name in SHARED_COUNTS]
    return (
        all(count % tp_size == 0 for count in counts)
        and all(width % (tp_size * unit) == 0 for width in widths)
        and all(max(count, tp_size) % min(count, tp_size) == 0 for count in shared_counts)
    )


def _widths(model: ModelConfig, has_experts: bool) -> list[int]:
    """Return the input sizes of the row-parallel layers, apart from those of routed experts."""
    widths = [getattr(model, name, 0) for name in MLP_SIZES]
    if heads := getattr(model, "num_attention_heads", 0):
        head_size = getattr(model, "v_head_dim", getattr(model, "head_dim", None))
        widths.append(heads * head_size if head_size else model.hidden_size)
    expert_size = getattr(model, "moe_intermediate_size", None)  # if set, some layers may have no experts
    if expert_size or not has_experts or model.model_type == "jamba":
        widths.append(getattr(model, "intermediate_size", 0))
    if expert_size and getattr(model, "n_shared_experts", None):
        widths.append(expert_size * model.n_shared_experts)
    return widths
