"""GPT-2: learned positions, LayerNorm, and an MLP without a gate."""

import torch.nn.functional as F
from torch import Tensor

from paceline.config import ConfigError
from paceline.layers.attention.paged import Attention, CacheSpec
from paceline.layers.batch import Batch
from paceline.layers.embedding import Vocabulary
from paceline.layers.linear import Linear, linear_from
from paceline.layers.linear.lora import adapted
from paceline.layers.mlp import activation_named
from paceline.layers.norm import load_layer_norm
from paceline.layers.rope import unrotated_table
from paceline.models.interfaces import SupportsLoRA
from paceline.weights.lora import Part
from paceline.weights.model_config import ModelConfig
from paceline.weights.source import Source


def transposed_linear(source: Source, name: str, inputs: int, outputs: int) -> Linear:
    stored = source.quantized(name, outputs, inputs)
    weight = stored or source.fill(source.empty(outputs, inputs).T, f"{name}.weight").T
    layer = linear_from(source, weight, source.tensor(f"{name}.bias", outputs))
    return adapted(source, layer, Part(name, (outputs, inputs)))


class Gpt2Block:
    def __init__(self, config: ModelConfig, source: Source, index: int, cos_sin: Tensor) -> None:
        hidden, inner, size = config.n_embd, config.n_inner or 4 * config.n_embd, cos_sin.shape[1]
        scale = size**-0.5 if config.scale_attn_weights else 1.0
        scale /= index + 1 if config.scale_attn_by_inverse_layer_idx else 1
        self.attention_norm, self.mlp_norm = (
            load_layer_norm(source / name, hidden, config.layer_norm_epsilon) for name in ("ln_1", "ln_2")
        )
        self.qkv = transposed_linear(source, "attn.c_attn", hidden, 3 * hidden)
        self.attention = Attention(config.n_head, CacheSpec(config.n_head, size), cos_sin, scale)
        self.output = transposed_linear(source, "attn.c_proj", hidden, hidden)
        self.up = transposed_linear(source, "mlp.c_fc", hidden, inner)
        self.down = transposed_linear(source, "mlp.c_proj", inner, hidden)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        x = self.output(self.attention(self.qkv(self.attention_norm(x)), batch), residual=x)
        return self.down(F.gelu(self.up(self.mlp_norm(x)), approximate="tanh"), residual=x)


class Gpt2(SupportsLoRA):
    def __init__(self, config: ModelConfig, source: Source, context: int) -> None:
        if activation_named(config.activation_function) != "gelu_tanh":
            raise ConfigError(f"the activation {config.activation_function} is not supported in GPT-2")
        # The original checkpoints lack the prefix that transformers now writes.
        trunk = source / "transformer" if "transformer.wte.weight" in source.checkpoint else source
        hidden, tied = config.n_embd, config.tie_word_embeddings
        cos_sin = unrotated_table(hidden // config.n_head, context, source.device)
        self.vocabulary = Vocabulary(source, config.vocab_size, hidden, f"{trunk.prefix}wte", "lm_head", tied)
        self.positions = trunk.tensor("wpe.weight", config.n_positions, hidden)
        self.blocks = [
            Gpt2Block(config, trunk / "h" / index, index, cos_sin) for index in range(config.n_layer)
        ]
        self.norm = load_layer_norm(trunk / "ln_f", hidden, config.layer_norm_epsilon)
        self.attentions = [block.attention for block in self.blocks]

    def forward(self, batch: Batch) -> Tensor:
        x = self.vocabulary.embed(batch.ids) + F.embedding(batch.positions, self.positions)
        for block in self.blocks:
            x = block(x, batch)
        return batch.keep_wanted(x)

    def final_norm(self, hidden: Tensor) -> Tensor:
        return self.norm(hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.vocabulary.head(self.norm(hidden))
