"""What draft heads share. A head drafts tokens from the hidden states of the model that it was trained on.

A head's KV cache is computed from those hidden states, which last only for their step. So every step ends by
writing that cache, whether or not anything is drafted, and the writing must be cheap.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from paceline.config import ConfigError
from paceline.layers.attention.mla import MLAttention
from paceline.layers.attention.paged import Attention
from paceline.layers.batch import Batch
from paceline.layers.linear import Linear, load_linear
from paceline.layers.linear.tensor_parallel import ColumnParallelLinear
from paceline.models.interfaces import SupportsAuxHiddenStates
from paceline.models.llama import LlamaBlock
from paceline.weights.model_config import ModelConfig
from paceline.weights.source import Source
from paceline_kernels import ops
from paceline_kernels.attention.rope import PagedTokens
from paceline_kernels.norm import Norm


@dataclass(frozen=True)
class DraftVocabulary:
    """A head's token embedding and LM head. Either may be the target's."""

    embed: Callable[[Tensor], Tensor]
    lm_head: Linear
    target_ids: Tensor | None = None  # the token of each output of `lm_head`, if it has only some tokens


class DraftHead(Protocol):
    hidden_size: int
    vocabulary: DraftVocabulary
    attentions: list[Attention]
    aux_layer_ids: list[int]  # the target's hidden states that it reads; see `record_aux_hidden_states`

    def compute_features(self, aux_hidden_states: Tensor) -> Tensor:
        """Turn the target's hidden states, [tokens, layers * its hidden size], into the head's features."""


class AutoregressiveHead(DraftHead, Protocol):
    """A head that drafts token by token, as EAGLE and MTP do.

    Its input at a position is that token's features, and the id of the token after it.
    """

    def write_cache(self, next_ids: Tensor, features: Tensor, tokens: PagedTokens) -> None: ...

    def forward(self, features: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the LM head's input, and the features that stand for the tokens `batch.ids`."""


class CacheWriter:
    """Writes the keys and values of one block's attention, without computing any queries."""

    def __init__(self, block: LlamaBlock, input_size: int) -> None:
        self._attention = attention = block.attention
        source, spec = block.source / "self_attn", attention.spec
        if isinstance(attention, MLAttention):
            self._project = load_linear(
                source, input_size, {"kv_a_proj_with_mqa": spec.head_size}, block.has_bias("qkv")
            )
        else:
            size = source.shard.split(block.config.num_key_value_heads) * spec.head_size
            outputs = {"k_proj": size, "v_proj": size}
            self._project = load_linear(source, input_size, outputs, block.has_bias("qkv"))

    def __call__(self, x: Tensor, tokens: PagedTokens, norm: Norm | None = None) -> None:
        attention, projected = self._attention, self._project(x, norm)
        if isinstance(attention, MLAttention):
            # The kernel rotates at least one query, so the rotary key stands in for one.
            rope = slice(attention.spec.kv_lora_rank, None)
            query, unused = projected[:, None, rope], torch.empty_like(projected)[:, None, rope]
            ops.mla_rope_and_cache(
                projected,
                query,
                unused,
                attention.cache,
                tokens,
                attention.cos_sin,
                attention.latent_norm,
                attention.interleaved,
            )
            return
        ops.rope_and_cache(
            projected,
            attention.cache,
            tokens,
            attention.cos_sin,
            query_norm=attention.query_norm,
            key_norm=attention.key_norm,
            cache_scales=attention.cache_scales,
            rotary_dim=attention.rotary_dim,
            interleaved=attention.interleaved,
        )


def check_head_fits(config: ModelConfig, source: Source, target: ModelConfig, layers: Sequence[int]) -> None:
    """Refuse a head that was trained for another model, or that the tensor-parallel ranks cannot split."""
    name, tp_size = f"the draft head {source.config.model}", source.shard.tp_size
    if not all(layer in range(target.num_hidden_layers + 1) for layer in layers):
        raise ConfigError(
            f"{name} needs a model of {max(layers)} layers or more, not {target.num_hidden_layers}"
        )
    if (trained_for := getattr(config, "num_target_layers", None)) not in (None, target.num_hidden_layers):
        raise ConfigError(f"{name} is for a model of {trained_for} layers, not {target.num_hidden_layers}")
    fewer, more = sorted((config.num_key_value_heads, tp_size))
    if config.num_attention_heads % tp_size or config.intermediate_size % tp_size or more % fewer:
        raise ConfigError(f"tensor_parallel_size {tp_size} does not divide {name}")


def load_draft_vocabulary(
    config: ModelConfig, source: Source, target: SupportsAuxHiddenStates
) -> DraftVocabulary:
    """Load the embedding and the LM head of a head with a checkpoint of its own. It may lack either."""
    source = source.without_online_quantization()
    hidden, vocab_size = config.hidden_size, target.config.vocab_size
    draft_vocab_size = getattr(config, "draft_vocab_size", None)
    is_dummy = source.config.load_format == "dummy"
    has_embedding = "embed_tokens.weight" in source and not is_dummy
    has_lm_head = draft_vocab_size is not None if is_dummy else "lm_head.weight" in source
    if hidden != target.config.hidden_size and not (has_embedding and has_lm_head):
        raise ConfigError(
            f"the draft head {source.config.model} has hidden size {hidden}, so it cannot share the "
            f"embeddings of a model with {target.config.hidden_size}"
        )
    source.skip_modules("verifier_lm_head", "verifier_norm")  # the target's, which only training reads
    embed: Callable[[Tensor], Tensor] = target.embed_tokens
    if has_embedding:
        table = source.tensor("embed_tokens.weight", vocab_size, hidden)
        embed = lambda ids: table.index_select(0, ids)  # noqa: E731
    if not has_lm_head:
        return DraftVocabulary(embed, target.vocabulary.head)
    size = draft_vocab_size or vocab_size
    lm_head = load_linear(source, hidden, {"lm_head": source.shard.split_with_overlap(size)})
    if source.shard.tp_group:
        lm_head = ColumnParallelLinear(lm_head, source.shard, size)
    return DraftVocabulary(embed, lm_head, _load_target_ids(source, size, vocab_size))


def _load_target_ids(source: Source, draft_vocab_size: int, target_vocab_size: int) -> Tensor:
    """Return the target's id for each token of the head's vocabulary. `d2t` holds each id's offset."""
    ids = torch.arange(draft_vocab_size, device=source.device)
    if source.config.load_format != "dummy" and (draft_vocab_size < target_vocab_size or "d2t" in source):
        ids += source.stored("d2t", draft_vocab_size)
        source.skip("t2d")
    if ids.min() < 0 or ids.max() >= target_vocab_size:
        raise ConfigError(
            f"d2t of {source.config.model} points outside the model's {target_vocab_size} tokens"
        )
    return ids
