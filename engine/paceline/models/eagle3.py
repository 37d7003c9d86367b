"""An EAGLE-3 draft head: one Llama block that reads a token's embedding and the previous token's features.

For a token that the target model has run, the features are three of its auxiliary hidden states, projected
to one by `fc`. For a draft token they are the block's own output.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from paceline.config import ConfigError
from paceline.layers.batch import Batch
from paceline.layers.linear import Linear, load_linear
from paceline.layers.norm import load_rms_norm
from paceline.layers.rope import cos_sin_table
from paceline.models.interfaces import SupportsAuxHiddenStates
from paceline.models.llama import LlamaBlock
from paceline.weights.model_config import ModelConfig
from paceline.weights.shards import Dim
from paceline.weights.source import Source
from paceline_kernels import ops


class Eagle3Block(LlamaBlock):
    def load_qkv_proj(self, q_size: Dim, kv_size: Dim) -> Linear:
        outputs = {"q_proj": q_size, "k_proj": kv_size, "v_proj": kv_size}
        return load_linear(self.source / "self_attn", 2 * self.hidden_size, outputs, self.has_bias("qkv"))

    def adjust(self) -> None:
        self.feature_norm = self.load_norm("hidden_norm")

    def project(self, embedded: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the fused queries, keys and values, and the residual that the block adds its results to."""
        normed = ops.rms_norm(features, self.feature_norm)
        qkv = self.qkv_proj(torch.cat([ops.rms_norm(embedded, self.attention_norm), normed], 1))
        return qkv, normed if getattr(self.config, "norm_before_residual", False) else features


class Eagle3:
    def __init__(
        self,
        config: ModelConfig,
        source: Source,
        target: SupportsAuxHiddenStates,
        num_slots: int,
        context: int,
    ) -> None:
        options = vars(config) | (getattr(config, "eagle_config", None) or {})
        for name in ("norm_before_fc", "fc_norm", "norm_output"):
            if options.get(name):
                raise ConfigError(f"an EAGLE-3 head with {name} is not supported")
        hidden, self._target_vocab_size = config.hidden_size, target.config.vocab_size
        draft_vocab_size = options.get("draft_vocab_size") or self._target_vocab_size

        self.aux_layer_ids = aux_hidden_state_layers(config, target.config.num_hidden_layers)
        self.fuse = load_linear(source, len(self.aux_layer_ids) * target.config.hidden_size, {"fc": hidden})
        layer = source / ("midlayer" if "midlayer.hidden_norm.weight" in source else "layers.0")
        self.block = Eagle3Block(config, layer, 0, cos_sin_table(config, source, context), window=None)
        self.attentions = [self.block.attention]
        self.norm = load_rms_norm(source / "norm", hidden, config.rms_norm_eps)
        self.embed = _load_embedding(source, target, hidden)
        self.lm_head = load_linear(
            source.without_online_quantization(), hidden, {"lm_head": draft_vocab_size}
        )
        self._target_ids = _load_target_ids(source, draft_vocab_size, self._target_vocab_size)
        # For each request slot, the features of the token before its newest.
        self.features = source.empty(num_slots, hidden).zero_()

    def forward(self, batch: Batch) -> Tensor:
        """Run one draft step, one token for each request.

        A token's keys and values are cached one position back, at the token that its features came from.
        """
        (tokens,) = batch.groups
        shifted = tokens._replace(positions=(tokens.positions - 1).clamp_(min=0))
        features = self.features.index_select(0, tokens.request_slots)
        qkv, x = self.block.project(self.embed(batch.ids), features)
        x = self.block.after_attention(x, self.block.attention(qkv, replace(batch, groups=[shifted])))
        self.features[tokens.request_slots] = x
        return batch.keep_wanted(x)

    def logits(self, hidden: Tensor) -> Tensor:
        """Return logits over the target's vocabulary: minus infinity for a token that the head lacks."""
        logits = hidden.new_full((len(hidden), self._target_vocab_size), -torch.inf)
        return logits.index_copy_(1, self._target_ids, self.lm_head(hidden, norm=self.norm))


def aux_hidden_state_layers(config: ModelConfig, num_target_layers: int) -> list[int]:
    """Return the target's blocks whose inputs the head reads.

    The `speculators` library lists those blocks at the config's top level. Heads trained for SGLang list,
    under `eagle_config`, the blocks whose outputs they read: each is one less.
    """
    key = "eagle_aux_hidden_state_layer_ids"
    if output_layers := (getattr(config, "eagle_config", None) or {}).get(key):
        layers = [layer + 1 for layer in output_layers]
    else:
        layers = getattr(config, key, None) or [2, num_target_layers // 2, num_target_layers - 3]
    if not all(0 <= layer < num_target_layers for layer in layers):
        raise ConfigError(f"the EAGLE-3 head reads layers {layers}, but the model has {num_target_layers}")
    return layers


def _load_embedding(
    source: Source, target: SupportsAuxHiddenStates, hidden: int
) -> Callable[[Tensor], Tensor]:
    """Return the head's own token embedding if it has one, and otherwise the target's."""
    if "embed_tokens.weight" in source and source.config.load_format != "dummy":
        table = source.tensor("embed_tokens.weight", target.config.vocab_size, hidden)
        return lambda ids: table.index_select(0, ids)
    if hidden != target.config.hidden_size:
        raise ConfigError(f"the EAGLE-3 head has hidden size {hidden}, and no embeddings of its own")
    return target.embed_tokens


def _load_target_ids(source: Source, draft_vocab_size: int, target_vocab_size: int) -> Tensor:
    """Return the target's id for each token of the head's vocabulary. `d2t` holds each id's offset."""
    ids = torch.arange(draft_vocab_size, device=source.device)
    if source.config.load_format != "dummy" and (draft_vocab_size < target_vocab_size or "d2t" in source):
        ids += source.stored("d2t", draft_vocab_size)
        source.skip("t2d")
    if ids.min() < 0 or ids.max() >= target_vocab_size:
        raise ConfigError(f"d2t of the EAGLE-3 head points outside the model's {target_vocab_size} tokens")
    return ids
