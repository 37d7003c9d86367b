"""Rotary position embedding (RoPE): the table of cosines and sines that the attention layers apply."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from paceline.config import ConfigError
from paceline.weights.model_config import ModelConfig
from paceline.weights.source import Source

ROPE_TYPES = ("default", "linear", "llama3", "longrope", "proportional", "yarn")
# Parameters that we or transformers' functions implement, or that change nothing. Any other is refused.
KNOWN_PARAMETERS = frozenset(
    """
    attention_factor attn_factor beta_fast beta_slow factor finetuned high_freq_factor llama_4_scaling_beta
    long_factor low_freq_factor max_position_embeddings mrope_interleaved mrope_section mscale mscale_all_dim
    original_max_position_embeddings partial_rotary_factor rope_theta rope_type short_factor truncate type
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
    Under a `partial_rotary_factor` the last frequencies turn nothing, and a model that allows one must give
    its attention layers their `rotary_dim`.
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
    # Proportional RoPE pairs elements across the whole head, however few of them turn.
    if rotary_size != head_size and rope_type != "proportional" and not allow_partial_rotary:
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


def rotary_dim(config: ModelConfig, head_size: int) -> int:
    """Return how many elements, from the start of a head, RoPE pairs up."""
    parameters = config.rope_parameters
    if parameters.get("rope_type") == "proportional":
        return head_size
    return int(head_size * parameters.get("partial_rotary_factor", 1))


def mrope_axes(sections: Sequence[int], interleaved: bool, head_size: int) -> Tensor:
    """Return, for each column of a RoPE table, whether M-RoPE has it follow time (0), height or width.

    `sections` counts each axis's frequencies. They come one axis after another, or `interleaved`.
    """
    axes = torch.zeros(head_size // 2, dtype=torch.int64, device="cpu")
    for axis in (1, 2):
        if interleaved:
            axes[axis : 3 * sections[axis] : 3] = axis
        else:
            axes[sum(sections[:axis]) : sum(sections[: axis + 1])] = axis
    return axes.repeat(2)


def long_context_query_scales(positions: Tensor, period: int, beta: float) -> Tensor:
    """Return Llama 4's attention temperature: queries grow with the logarithm of the periods behind them."""
    return 1 + beta * (positions // period).float().log1p()


def identity_rope_table(head_size: int, positions: int, device: torch.device) -> Tensor:
    """Return a table that rotates nothing, for attention layers that do not use our RoPE."""
    return F.pad(torch.ones(positions, head_size // 2, device=device), (0, head_size // 2))
