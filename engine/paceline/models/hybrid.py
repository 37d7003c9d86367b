"""The base of hybrid families, in which some blocks have a recurrent layer in place of attention."""

from torch import Tensor

from paceline.layers.batch import Batch
from paceline.layers.recurrent.base import RecurrentLayer
from paceline.models.llama import Llama, LlamaBlock
from paceline.weights.model_config import ModelConfig
from paceline.weights.source import Source

ATTENTION_TYPES = ("full_attention", "attention")


class HybridBlock(LlamaBlock):
    """A decoder layer of either type."""

    recurrent_layer: RecurrentLayer

    def __call__(self, x: Tensor, batch: Batch, last: bool) -> Tensor:
        if self.has_kv_cache:
            return super().__call__(x, batch, last)
        mixed = self.mix(x, batch)
        if last:
            x, mixed = batch.keep_wanted(x), batch.keep_wanted(mixed)
        return self.after_attention(x, mixed)

    def mix(self, x: Tensor, batch: Batch) -> Tensor:
        """Apply `attention_norm`, the input projection and the recurrent layer. `o_proj` takes the result."""
        raise NotImplementedError

    def load_attention(self, cos_sin: Tensor, window: int | None) -> None:
        self.has_kv_cache = self.config.layer_types[self.index] in ATTENTION_TYPES
        if self.has_kv_cache:
            self.load_full_attention(cos_sin)
        else:
            self.load_recurrent_layer()

    def load_full_attention(self, cos_sin: Tensor) -> None:
        super().load_attention(cos_sin, None)

    def load_recurrent_layer(self) -> None:
        """Set `recurrent_layer`, `o_proj` and whatever else `mix` needs."""
        raise NotImplementedError


class Hybrid(Llama):
    recurrent_types: tuple[str, ...] = ("linear_attention",)  # the names of its other layer type

    def __init__(self, config: ModelConfig, source: Source, context: int) -> None:
        super().__init__(config, source, context)
        self.recurrent_layers = [
            block.recurrent_layer
            for block in self.blocks
            if isinstance(block, HybridBlock) and not block.has_kv_cache
        ]

    def windows(self) -> dict[str, int | None]:
        return dict.fromkeys(ATTENTION_TYPES + self.recurrent_types)
