"""Whisper: a decoder like GPT-2's, with cross-attention to an encoded window of audio."""

import torch.nn.functional as F
from torch import Tensor

from paceline.config import ConfigError
from paceline.layers.attention.cross import CrossAttention, CrossAttentionMetadata, CrossSpec
from paceline.layers.attention.paged import Attention, CacheSpec
from paceline.layers.batch import Batch
from paceline.layers.embedding import Vocabulary
from paceline.layers.linear import Linear, load_linear, make_linear
from paceline.layers.norm import load_layer_norm
from paceline.layers.rope import identity_rope_table
from paceline.layers.towers import MediaEncoder, dummy_media, load_tower
from paceline.weights.model_config import ModelConfig
from paceline.weights.source import Source

LAYER_NORM_EPS = 1e-5


class WhisperBlock:
    def __init__(
        self, config: ModelConfig, source: Source, cross: CrossAttentionMetadata, cos_sin: Tensor
    ) -> None:
        hidden, heads, head_size = config.d_model, config.decoder_attention_heads, cos_sin.shape[1]
        self_attn, encoder_attn = source / "self_attn", source / "encoder_attn"

        self.attention_norm = load_layer_norm(source / "self_attn_layer_norm", hidden, LAYER_NORM_EPS)
        self.qkv_proj = _load_projections(self_attn, hidden, "q_proj", "k_proj", "v_proj")
        self.attention = Attention(heads, CacheSpec(heads, head_size), cos_sin, head_size**-0.5)
        self.o_proj = load_linear(self_attn, hidden, {"out_proj": hidden}, bias=True)

        self.cross_norm = load_layer_norm(source / "encoder_attn_layer_norm", hidden, LAYER_NORM_EPS)
        self.cross_q_proj = _load_projections(encoder_attn, hidden, "q_proj")
        self.cross_attention = CrossAttention(
            cross, _load_projections(encoder_attn, hidden, "k_proj", "v_proj")
        )
        self.cross_o_proj = load_linear(encoder_attn, hidden, {"out_proj": hidden}, bias=True)

        self.mlp_norm = load_layer_norm(source / "final_layer_norm", hidden, LAYER_NORM_EPS)
        self.up_proj = load_linear(source, hidden, {"fc1": config.decoder_ffn_dim}, bias=True)
        self.down_proj = load_linear(source, config.decoder_ffn_dim, {"fc2": hidden}, bias=True)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        x = self.o_proj(self.attention(self.qkv_proj(self.attention_norm(x)), batch), residual=x)
        x = self.cross_o_proj(self.cross_attention(self.cross_q_proj(self.cross_norm(x)), batch), residual=x)
        return self.down_proj(F.gelu(self.up_proj(self.mlp_norm(x))), residual=x)


class Whisper:
    def __init__(self, config: ModelConfig, source: Source, context: int) -> None:
        from transformers.models.whisper.modeling_whisper import WhisperEncoder

        if config.activation_function != "gelu":
            raise ConfigError(f"the activation {config.activation_function} is not supported in Whisper")
        hidden, heads, frames = config.d_model, config.decoder_attention_heads, config.max_source_positions
        self.tower = load_tower(WhisperEncoder, config, source / "model.encoder")
        # The encoder's convolutions make one frame of every two in the mel spectrogram.
        window = dummy_media(frames, shape=(config.num_mel_bins, 2 * frames))
        self.media_encoder = MediaEncoder("audio", self.encode, window, max_batch_size=8)

        decoder, tied = source / "model.decoder", config.tie_word_embeddings
        self.cross = CrossAttentionMetadata(CrossSpec(heads, hidden // heads, tokens=frames), source)
        cos_sin = identity_rope_table(hidden // heads, context, source.device)
        self.vocabulary = Vocabulary(
            source, config.vocab_size, hidden, "model.decoder.embed_tokens", "proj_out", tied
        )
        self.position_embeddings = decoder.tensor(
            "embed_positions.weight", config.max_target_positions, hidden
        )
        self.blocks = [
            WhisperBlock(config, decoder / "layers" / index, self.cross, cos_sin)
            for index in range(config.decoder_layers)
        ]
        self.norm = load_layer_norm(decoder / "layer_norm", hidden, LAYER_NORM_EPS)
        self.attentions = [block.attention for block in self.blocks]
        self.attentions += [block.cross_attention for block in self.blocks]

    def encode(self, spectrograms: Tensor, grid: tuple[int, ...]) -> Tensor:
        return self.tower(spectrograms).last_hidden_state

    def forward(self, batch: Batch) -> Tensor:
        self.cross.begin_step(batch)
        x = self.vocabulary.embed(batch.ids) + F.embedding(batch.positions, self.position_embeddings)
        for block in self.blocks:
            x = block(x, batch)
        return batch.keep_wanted(x)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.vocabulary.head(self.norm(hidden))


def _load_projections(source: Source, hidden: int, *names: str) -> Linear:
    """Fuse some of an attention's projections. Whisper's `k_proj` has no bias, so it gets one of zeros."""
    weight, bias = source.empty(len(names), hidden, hidden), source.empty(len(names), hidden)
    for index, name in enumerate(names):
        source.fill(weight[index], f"{name}.weight")
        if name == "k_proj":
            bias[index].zero_()
        else:
            source.fill(bias[index], f"{name}.bias")
    return make_linear(source, weight.flatten(0, 1), bias.flatten())
