"""Multi-token prediction (MTP): a draft head that is trained with its model, and stored in its checkpoint.

It is one more decoder block. Its input is a projection of two normalised vectors: the next token's embedding,
and the model's hidden state after its final norm. It has a final norm of its own, whose output goes to the
model's LM head, and stands for that hidden state when it drafts again.
"""

from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from paceline.layers.batch import Batch
from paceline.layers.linear import load_linear
from paceline.models.draft_head import CacheWriter, DraftVocabulary
from paceline.models.llama import Llama
from paceline.weights.source import Source
from paceline_kernels import ops
from paceline_kernels.attention.rope import PagedTokens


class MTPLayout(NamedTuple):
    """The modules under which a family's checkpoints store the head."""

    block: str
    embedding_norm: str
    hidden_norm: str
    projection: str
    final_norm: str
    layer_index: int  # the block is built as the model's block of this index would be

    @classmethod
    def qwen(cls, attention_layer_index: int) -> "MTPLayout":
        return cls(
            block="mtp.layers.0",
            embedding_norm="mtp.pre_fc_norm_embedding",
            hidden_norm="mtp.pre_fc_norm_hidden",
            projection="mtp.fc",
            final_norm="mtp.norm",
            layer_index=attention_layer_index,
        )

    @classmethod
    def deepseek(cls, model: Llama) -> "MTPLayout":
        """The head is numbered as the layer after the last. Its embedding and LM head copy the model's."""
        index = model.config.num_hidden_layers
        layer = f"{model.decoder.prefix}layers.{index}"
        return cls(
            block=layer,
            embedding_norm=f"{layer}.enorm",
            hidden_norm=f"{layer}.hnorm",
            projection=f"{layer}.eh_proj",
            final_norm=f"{layer}.shared_head.norm",
            layer_index=index,
        )

    def is_stored(self, source: Source) -> bool:
        """Only the tensors tell: a fine-tune's config often claims a head that was dropped."""
        return f"{self.final_norm}.weight" in source


@runtime_checkable
class SupportsMTP(Protocol):
    """A subclass of `Llama` whose checkpoints may hold an MTP head."""

    def mtp_layout(self) -> MTPLayout: ...


class MTPHead:
    def __init__(self, target: Llama, layout: MTPLayout, source: Source) -> None:
        config = target.config
        self.hidden_size, self.aux_layer_ids = config.hidden_size, [config.num_hidden_layers]
        self.vocabulary = DraftVocabulary(target.embed_tokens, target.vocabulary.head)
        self._target_norm = target.norm
        self.embedding_norm = target.load_final_norm(source / layout.embedding_norm)
        self.hidden_norm = target.load_final_norm(source / layout.hidden_norm)
        self.projection = load_linear(source, 2 * self.hidden_size, {layout.projection: self.hidden_size})
        cos_sin = target.rope_tables["full_attention"]
        self.block = target.block(config, source / layout.block, layout.layer_index, cos_sin, None)
        self.norm = target.load_final_norm(source / layout.final_norm)
        self.attentions = [self.block.attention]
        self._cache_writer = CacheWriter(self.block, self.hidden_size)

    def compute_features(self, aux_hidden_states: Tensor) -> Tensor:
        return ops.rms_norm(aux_hidden_states, self._target_norm)

    def write_cache(self, next_ids: Tensor, features: Tensor, tokens: PagedTokens) -> None:
        self._cache_writer(self._block_input(next_ids, features), tokens, self.block.attention_norm)

    def forward(self, features: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        x = ops.rms_norm(self.block(self._block_input(batch.ids, features), batch, False), self.norm)
        return x, x

    def _block_input(self, next_ids: Tensor, features: Tensor) -> Tensor:
        embedded = ops.rms_norm(self.vocabulary.embed(next_ids), self.embedding_norm)
        return self.projection(torch.cat([embedded, ops.rms_norm(features, self.hidden_norm)], 1))
