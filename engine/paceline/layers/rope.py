"""Rotary position embedding (RoPE): the table of cosines and sines that the attention layers apply."""

import torch
import torch.nn.functional as F
from torch import Tensor

from paceline.config import ConfigError
from paceline.weights.model_config import ModelConfig
from paceline.weights.source import Source

ROPE_TYPES = ("default", "linear", "llama3", "longrope", "yarn")
# Parameters that we or transformers' functions implement, or that change nothing. Any other is refused.
KNOWN_PARAMETERS = frozenset(
    """
    attention_factor attn_factor beta_fast beta_slow factor finetuned high_freq_factor long_factor
    low_freq_factor mrope_section mscale mscale_all_dim original_max_position_embeddings
    partial_rotary_factor rope_theta rope_type short_factor truncate type
    """.split()  # noqa: SIM905
)


def cos_sin_table(
    config: ModelConfig,
    source: Source,
    context: int,
    layer_type: str = "full_attention",
    allow_partial_rotary: bool = False,
) -> Tensor:
    """Return the float32 table [context, head size]: each position's cosines, and then its sines.

    The rotation is NeoX-style: it pairs element `i` of a head's first half with element `i` of its second.
    Under a `partial_rotary_factor` only the start of each half turns, so a model that allows one must
    permute its queries and keys to match.
    """
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    differs_by_layer = layer_type in config.rope_parameters
    parameters = config.rope_parameters[layer_type] if differs_by_layer else config.rope_parameters
    rope_type = parameters.get("rope_type", "default")
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rotary_size = int(head_size * parameters.get("partial_rotary_factor", 1))
    if rope_type not in ROPE_TYPES:
        raise ConfigError(f"RoPE scaling of type {rope_type} is not supported")
    if unknown := parameters.keys() - KNOWN_PARAMETERS:
        raise ConfigError(f"the RoPE parameter {min(unknown)} is not supported")
    if rotary_size != head_size and not allow_partial_rotary:
        raise ConfigError(f"partial_rotary_factor is not supported for {config.model_type}")

    if rope_type == "default":
        exponents = torch.arange(0, rotary_size, 2).float() / rotary_size
        inv_freq, mscale = 1.0 / parameters["rope_theta"] ** exponents, 1.0
    else:  # LongRoPE chooses its factors by the longest context, since cached keys cannot be rotated again
        inv_freq, mscale = ROPE_INIT_FUNCTIONS[rope_type](
            config, seq_len=context, layer_type=layer_type if differs_by_layer else None
        )
    if rope_type == "yarn":  # transformers ignores attn_factor; YaRN's own code and vLLM do not
        mscale *= parameters.get("attn_factor", 1)
    angles = torch.arange(context, device=source.device).float()[:, None] * inv_freq.to(source.device)
    unrotated = 0, head_size // 2 - len(inv_freq)
    cos = F.pad(angles.cos() * mscale, unrotated, value=1)
    sin = F.pad(angles.sin() * mscale, unrotated, value=0)
    return torch.cat([cos, sin], dim=1)


def identity_rope_table(head_size: int, positions: int, device: torch.device) -> Tensor:
    """Return a table that rotates nothing, for attention layers that do not use our RoPE."""
    return F.pad(torch.ones(positions, head_size // 2, device=device), (0, head_size // 2))
