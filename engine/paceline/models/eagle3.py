"""An EAGLE-3 head: one Llama block that takes a token beside the features of the token before it.

The features of a known token are three of the served model's hidden states, fused. Those of a draft are the
block's own output.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from paceline.config import ConfigError
from paceline.layers.batch import Batch
from paceline.layers.linear import Linear, load_linear
from paceline.layers.rope import cos_sin_table
from paceline.models.interfaces import SupportsAuxHiddenStates
from paceline.models.llama import LlamaBlock
from paceline.weights.model_config import ModelConfig
from paceline.weights.source import Source
from paceline_kernels import ops
from paceline_kernels.norm import Norm


class Eagle3Block(LlamaBlock):
    def load_qkv(self, queries: int, keys: int) -> Linear:
        outputs = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        return load_linear(self.source / "self_attn", 2 * self.hidden, outputs, self.has_bias("qkv"))

    def adjust(self) -> None:
        self.feature_norm = self.norm("hidden_norm")

    def project(self, embedded: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        """The queries, keys and values, and what the block adds its results to."""
        normal = ops.rms_norm(features, self.feature_norm)
        qkv = self.qkv(torch.cat([ops.rms_norm(embedded, self.attention_norm), normal], 1))
        return qkv, normal if getattr(self.config, "norm_before_residual", False) else features


class Eagle3:
    def __init__(
        self, config: ModelConfig, source: Source, target: SupportsAuxHiddenStates, rows: int, context: int
    ) -> None:
        hidden, vocab, layers = config.hidden_size, target.config.vocab_size, target.config.num_hidden_layers
        options = vars(config) | (getattr(config, "eagle_config", None) or {})
        for name in ("norm_before_fc", "fc_norm", "norm_output"):
            if options.get(name):
                raise ConfigError(f"an EAGLE-3 head with {name} is not supported")
        self.taps = options.get("eagle_aux_hidden_state_layer_ids") or [2, layers // 2, layers - 3]
        if not all(0 <= tap < layers for tap in self.taps):
            raise ConfigError(f"the EAGLE-3 head reads layers {self.taps}, but the model has {layers}")
        self.fuse = load_linear(source, len(self.taps) * target.config.hidden_size, {"fc": hidden})
        block = source / ("midlayer" if "midlayer.hidden_norm.weight" in source else "layers.0")
        self.block = Eagle3Block(config, block, 0, cos_sin_table(config, source, context), None)
        self.attentions = [self.block.attention]
        self.norm = Norm(source.tensor("norm.weight", hidden), config.rms_norm_eps)
        self.embed: Callable[[Tensor], Tensor] = target.embed_tokens
        if "embed_tokens.weight" in source and source.config.load_format != "dummy":
            table = source.tensor("embed_tokens.weight", vocab, hidden)
            self.embed = lambda ids: table.index_select(0, ids)
        elif hidden != target.config.hidden_size:
            raise ConfigError(f"the EAGLE-3 head is {hidden} wide, and has no embeddings of its own")
        own_vocab = options.get("draft_vocab_size") or vocab
        self.head = load_linear(source.unrounded, hidden, {"lm_head": own_vocab})
        self._vocab, self._target_ids = vocab, torch.arange(own_vocab, device=source.device)
        if source.config.load_format != "dummy" and (own_vocab < vocab or "d2t" in source):
            self._target_ids += source.stored("d2t", own_vocab)  # it holds distances, not ids
            source.skip("t2d")
        if self._target_ids.min() < 0 or self._target_ids.max() >= vocab:
            raise ConfigError(f"d2t of the EAGLE-3 head points outside the model's {vocab} tokens")
        self.features = source.empty(rows, hidden).zero_()  # by row, of the token before its newest

    def forward(self, batch: Batch) -> Tensor:
        """One token a row. It is cached at the position of its features."""
        (tokens,) = batch.groups
        earlier = tokens._replace(positions=(tokens.positions - 1).clamp_(min=0))
        qkv, x = self.block.project(self.embed(batch.ids), self.features.index_select(0, tokens.rows))
        x = self.block.finish(x, self.block.attention(qkv, Batch(batch.ids, [earlier], batch.jobs, None)))
        self.features[tokens.rows] = x
        return batch.keep_wanted(x)

    def logits(self, hidden: Tensor) -> Tensor:
        """Over the served model's vocabulary."""
        logits = hidden.new_full((len(hidden), self._vocab), -torch.inf)
        return logits.index_copy_(1, self._target_ids, self.head(hidden, norm=self.norm))
