"""GPT-2: learned position embeddings, LayerNorm, and an MLP without a gate."""

import torch.nn.functional as F
from torch import Tensor

from paceline.config import ConfigError
from paceline.layers.activation import get_activation
from paceline.layers.attention.paged import Attention, CacheSpec
from paceline.layers.batch import Batch
from paceline.layers.embedding import Vocabulary
from paceline.layers.linear.stored_layouts import load_conv1d_linear
from paceline.layers.norm import load_layer_norm
from paceline.layers.rope import identity_rope_table
from paceline.models.interfaces import SupportsLoRA
from paceline.weights.model_config import ModelConfig
from paceline.weights.source import Source


class Gpt2Block:
    def __init__(self, config: ModelConfig, source: Source, index: int, cos_sin: Tensor) -> None:
        hidden, head_size = config.n_embd, cos_sin.shape[1]
        intermediate_size = config.n_inner or 4 * hidden
        scale = head_size**-0.5 if config.scale_attn_weights else 1.0
        if config.scale_attn_by_inverse_layer_idx:
            scale /= index + 1
        self.attention_norm = load_layer_norm(source / "ln_1", hidden, config.layer_norm_epsilon)
        self.qkv_proj = load_conv1d_linear(source, "attn.c_attn", hidden, 3 * hidden)
        self.attention = Attention(config.n_head, CacheSpec(config.n_head, head_size), cos_sin, scale)
        self.o_proj = load_conv1d_linear(source, "attn.c_proj", hidden, hidden)
        self.mlp_norm = load_layer_norm(source / "ln_2", hidden, config.layer_norm_epsilon)
        self.up_proj = load_conv1d_linear(source, "mlp.c_fc", hidden, intermediate_size)
        self.down_proj = load_conv1d_linear(source, "mlp.c_proj", intermediate_size, hidden)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        x = self.o_proj(self.attention(self.qkv_proj(self.attention_norm(x)), batch), residual=x)
        return self.down_proj(F.gelu(self.up_proj(self.mlp_norm(x)), approximate="tanh"), residual=x)


class Gpt2(SupportsLoRA):
    def __init__(self, config: ModelConfig, source: Source, context: int) -> None:
        if get_activation(config.activation_function) != "gelu_tanh":
            raise ConfigError(f"the activation {config.activation_function} is not supported in GPT-2")
        # The original checkpoints lack the prefix that transformers now writes.
        decoder = source / "transformer" if "transformer.wte.weight" in source else source
        hidden, tied = config.n_embd, config.tie_word_embeddings
        cos_sin = identity_rope_table(hidden // config.n_head, context, source.device)
        self.vocabulary = Vocabulary(
            source, config.vocab_size, hidden, f"{decoder.prefix}wte", "lm_head", tied
        )
        self.position_embeddings = decoder.tensor("wpe.weight", config.n_positions, hidden)
        self.blocks = [
            Gpt2Block(config, decoder / "h" / index, index, cos_sin) for index in range(config.n_layer)
        ]
        self.norm = load_layer_norm(decoder / "ln_f", hidden, config.layer_norm_epsilon)
        self.attentions = [block.attention for block in self.blocks]

    def forward(self, batch: Batch) -> Tensor:
        x = self.vocabulary.embed(batch.ids) + F.embedding(batch.positions, self.position_embeddings)
        for block in self.blocks:
            x = block(x, batch)
        return batch.keep_wanted(x)

    def final_norm(self, hidden: Tensor) -> Tensor:
        return self.norm(hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.vocabulary.head(self.norm(hidden))
