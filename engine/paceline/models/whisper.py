"""Whisper: a decoder like GPT-2's, which also attends to an encoded window of audio."""

import torch.nn.functional as F
from torch import Tensor

from paceline.config import ConfigError
from paceline.layers.attention.cross import CrossAttention, CrossSpec, WholeView
from paceline.layers.attention.paged import Attention, CacheSpec
from paceline.layers.batch import Batch
from paceline.layers.embedding import Vocabulary
from paceline.layers.linear import Linear, linear_from, load_linear
from paceline.layers.norm import load_layer_norm
from paceline.layers.rope import unrotated_table
from paceline.layers.towers import MediaEncoder, load_tower
from paceline.messages import Media
from paceline.weights.model_config import ModelConfig
from paceline.weights.source import Source

EPS = 1e-5


def load_projections(source: Source, hidden: int, parts: str) -> Linear:
    """Some of q, k and v, side by side. Keys have no bias."""
    weight, bias = source.empty(len(parts), hidden, hidden), source.empty(len(parts), hidden)
    for index, part in enumerate(parts):
        source.fill(weight[index], f"{part}_proj.weight")
        if part == "k":
            bias[index].zero_()
        else:
            source.fill(bias[index], f"{part}_proj.bias")
    return linear_from(source, weight.flatten(0, 1), bias.flatten())


class WhisperBlock:
    def __init__(self, config: ModelConfig, source: Source, view: WholeView, cos_sin: Tensor) -> None:
        hidden, inner, size = config.d_model, config.decoder_ffn_dim, view.spec.head_size
        self.attention_norm, self.cross_norm, self.mlp_norm = (
            load_layer_norm(source / f"{name}_layer_norm", hidden, EPS)
            for name in ("self_attn", "encoder_attn", "final")
        )
        self.qkv = load_projections(source / "self_attn", hidden, "qkv")
        self.attention = Attention(hidden // size, CacheSpec(hidden // size, size), cos_sin, size**-0.5)
        self.output = load_linear(source / "self_attn", hidden, {"out_proj": hidden}, bias=True)
        self.cross_query = load_projections(source / "encoder_attn", hidden, "q")
        self.cross = CrossAttention(view, load_projections(source / "encoder_attn", hidden, "kv"))
        self.cross_output = load_linear(source / "encoder_attn", hidden, {"out_proj": hidden}, bias=True)
        self.up = load_linear(source, hidden, {"fc1": inner}, bias=True)
        self.down = load_linear(source, inner, {"fc2": hidden}, bias=True)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        x = self.output(self.attention(self.qkv(self.attention_norm(x)), batch), residual=x)
        x = self.cross_output(self.cross(self.cross_query(self.cross_norm(x)), batch), residual=x)
        return self.down(F.gelu(self.up(self.mlp_norm(x))), residual=x)


class Whisper:
    def __init__(self, config: ModelConfig, source: Source, context: int) -> None:
        from transformers.models.whisper.modeling_whisper import WhisperEncoder

        if config.activation_function != "gelu":
            raise ConfigError(f"the activation {config.activation_function} is not supported in Whisper")
        hidden, heads, frames = config.d_model, config.decoder_attention_heads, config.max_source_positions
        tower = load_tower(WhisperEncoder, config, source / "model.encoder")
        window = Media(b"", 0, frames, (config.num_mel_bins, 2 * frames), b"")
        self.media_encoder = MediaEncoder("audio", lambda mels, _: tower(mels).last_hidden_state, window, 8)

        decoder, tied = source / "model.decoder", config.tie_word_embeddings
        view = WholeView(CrossSpec(heads, hidden // heads, tokens=frames), source)
        cos_sin = unrotated_table(hidden // heads, context, source.device)
        self.vocabulary = Vocabulary(
            source, config.vocab_size, hidden, "model.decoder.embed_tokens", "proj_out", tied
        )
        self.positions = decoder.tensor("embed_positions.weight", config.max_target_positions, hidden)
        self.blocks = [
            WhisperBlock(config, decoder / "layers" / index, view, cos_sin)
            for index in range(config.decoder_layers)
        ]
        self.norm = load_layer_norm(decoder / "layer_norm", hidden, EPS)
        self.attentions = [block.attention for block in self.blocks] + [block.cross for block in self.blocks]

    def forward(self, batch: Batch) -> Tensor:
        x = self.vocabulary.embed(batch.ids) + F.embedding(batch.positions, self.positions)
        for block in self.blocks:
            x = block(x, batch)
        return batch.keep_wanted(x)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.vocabulary.head(self.norm(hidden))
