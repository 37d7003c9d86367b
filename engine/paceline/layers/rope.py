"""The table of rotary position angles."""

import torch
import torch.nn.functional as F
from torch import Tensor

from paceline.config import ConfigError
from paceline.weights.model_config import ModelConfig
from paceline.weights.source import Source

SCALINGS = ("linear", "llama3", "longrope", "yarn")
# What we or transformers' functions follow, or what changes nothing. Any other parameter is refused.
PARAMETERS = frozenset(
    """
    attention_factor attn_factor beta_fast beta_slow factor finetuned high_freq_factor long_factor
    low_freq_factor mrope_section mscale mscale_all_dim original_max_position_embeddings
    partial_rotary_factor rope_theta rope_type short_factor truncate type
    """.split()  # noqa: SIM905
)


def cos_sin_table(
    config: ModelConfig, source: Source, context: int, layer_type: str = "full_attention", part: bool = False
) -> Tensor:
    """[context, head size] in float32, cosines first. It pairs the two halves of a head.

    A model that rotates `part` of each head must move that part's halves to the start of each half.
    """
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    own_type = layer_type if layer_type in config.rope_parameters else None
    parameters = config.rope_parameters.get(layer_type, config.rope_parameters)
    kind = parameters.get("rope_type", "default")
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    size = int(head_size * parameters.get("partial_rotary_factor", 1))
    if kind not in (*SCALINGS, "default"):
        raise ConfigError(f"RoPE scaling of type {kind} is not supported")
    if unknown := parameters.keys() - PARAMETERS:
        raise ConfigError(f"the RoPE parameter {min(unknown)} is not supported")
    if size != head_size and not part:
        raise ConfigError(f"partial_rotary_factor is not supported for {config.model_type}")
    if kind == "default":
        frequencies, gain = 1.0 / parameters["rope_theta"] ** (torch.arange(0, size, 2).float() / size), 1.0
    else:  # LongRoPE chooses its factors by the longest context, since cached keys cannot be rotated again
        frequencies, gain = ROPE_INIT_FUNCTIONS[kind](config, seq_len=context, layer_type=own_type)
    if kind == "yarn":  # transformers ignores it; YaRN's own code and vLLM do not
        gain *= parameters.get("attn_factor", 1)
    angles = torch.arange(context, device=source.device).float()[:, None] * frequencies.to(source.device)
    rest = 0, head_size // 2 - len(frequencies)
    return torch.cat([F.pad(angles.cos() * gain, rest, value=1), F.pad(angles.sin() * gain, rest)], dim=1)


def unrotated_table(head_size: int, positions: int, device: torch.device) -> Tensor:
    """For models that mark positions in another way."""
    return F.pad(torch.ones(positions, head_size // 2, device=device), (0, head_size // 2))
