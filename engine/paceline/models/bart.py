"""BART: a post-norm encoder and decoder, with learned positions."""

import torch.nn.functional as F
from torch import Tensor

from paceline.config import ConfigError
from paceline.layers.attention.cross import CrossAttention, CrossAttentionMetadata, CrossSpec
from paceline.layers.attention.encoder_only import Prompts
from paceline.layers.attention.paged import Attention, CacheSpec
from paceline.layers.batch import Batch
from paceline.layers.linear import Linear, load_linear
from paceline.layers.norm import load_layer_norm
from paceline.layers.rope import identity_rope_table
from paceline.models.bert import ACTIVATIONS
from paceline.models.encoder_decoder import load_vocabularies, require_model_type, text_encoder
from paceline.weights.model_config import ModelConfig
from paceline.weights.source import Source

LAYER_NORM_EPS = 1e-5
FIRST_POSITION = 2  # the row of a table of positions that a prompt's first token takes


class BartEmbedding:
    """Scales a half's token embeddings, adds its own positions, and normalises the sum."""

    def __init__(self, config: ModelConfig, source: Source) -> None:
        hidden = config.d_model
        self.scale = hidden**0.5 if config.scale_embedding else 1.0
        table = source.tensor(
            "embed_positions.weight", FIRST_POSITION + config.max_position_embeddings, hidden
        )
        self.position_embeddings = table[FIRST_POSITION:]
        self.norm = load_layer_norm(source / "layernorm_embedding", hidden, LAYER_NORM_EPS)

    def __call__(self, embeddings: Tensor, positions: Tensor) -> Tensor:
        return self.norm(F.embedding(positions, self.position_embeddings).add_(embeddings, alpha=self.scale))


class BartBlock:
    """The self-attention's projections and the MLP, which both halves have."""

    def __init__(self, config: ModelConfig, source: Source, heads: int, intermediate_size: int) -> None:
        hidden, self.heads = config.d_model, heads
        self.qkv_proj = _load_projections(source / "self_attn", hidden, "q_proj", "k_proj", "v_proj")
        self.o_proj = _load_projections(source / "self_attn", hidden, "out_proj")
        self.attention_norm = load_layer_norm(source / "self_attn_layer_norm", hidden, LAYER_NORM_EPS)
        self.activation = ACTIVATIONS[config.activation_function]
        self.up_proj = load_linear(source, hidden, {"fc1": intermediate_size}, bias=True)
        self.down_proj = load_linear(source, intermediate_size, {"fc2": hidden}, bias=True)
        self.mlp_norm = load_layer_norm(source / "final_layer_norm", hidden, LAYER_NORM_EPS)

    def mlp(self, x: Tensor) -> Tensor:
        return self.mlp_norm(self.down_proj(self.activation(self.up_proj(x)), residual=x))


class BartEncoderBlock(BartBlock):
    def __call__(self, x: Tensor, prompts: Prompts) -> Tensor:
        x = self.attention_norm(self.o_proj(prompts.attend(self.qkv_proj(x), self.heads), residual=x))
        return self.mlp(x)


class BartDecoderBlock(BartBlock):
    def __init__(
        self, config: ModelConfig, source: Source, cross: CrossAttentionMetadata, cos_sin: Tensor
    ) -> None:
        super().__init__(config, source, config.decoder_attention_heads, config.decoder_ffn_dim)
        hidden, head_size, encoder_attn = config.d_model, cos_sin.shape[1], source / "encoder_attn"
        self.attention = Attention(self.heads, CacheSpec(self.heads, head_size), cos_sin, head_size**-0.5)
        self.cross_q_proj = _load_projections(encoder_attn, hidden, "q_proj")
        self.cross_attention = CrossAttention(
            cross, _load_projections(encoder_attn, hidden, "k_proj", "v_proj")
        )
        self.cross_o_proj = _load_projections(encoder_attn, hidden, "out_proj")
        self.cross_norm = load_layer_norm(source / "encoder_attn_layer_norm", hidden, LAYER_NORM_EPS)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        x = self.attention_norm(self.o_proj(self.attention(self.qkv_proj(x), batch), residual=x))
        x = self.cross_norm(self.cross_o_proj(self.cross_attention(self.cross_q_proj(x), batch), residual=x))
        return self.mlp(x)


class Bart:
    def __init__(self, config: ModelConfig, source: Source, context: int) -> None:
        require_model_type(config, "bart")
        if config.activation_function not in ACTIVATIONS:
            raise ConfigError(f"the activation {config.activation_function} is not supported in BART")
        encoder, decoder = source / "model.encoder", source / "model.decoder"
        source.skip("model.encoder.version", "model.decoder.version")  # left by fairseq
        self.embed_for_encoder, self.vocabulary = load_vocabularies(
            config, source, "model.", config.tie_word_embeddings
        )
        self.logits_bias = source.tensor_or_zeros("final_logits_bias", 1, config.vocab_size)

        self.encoder_embedding = BartEmbedding(config, encoder)
        self.encoder_blocks = [
            BartEncoderBlock(
                config, encoder / "layers" / index, config.encoder_attention_heads, config.encoder_ffn_dim
            )
            for index in range(config.encoder_layers)
        ]
        self.media_encoder = text_encoder(self.encode, context)

        heads = config.decoder_attention_heads
        self.cross = CrossAttentionMetadata(CrossSpec(heads, config.d_model // heads, tokens=context), source)
        cos_sin = identity_rope_table(config.d_model // heads, context, source.device)
        self.embedding = BartEmbedding(config, decoder)
        self.blocks = [
            BartDecoderBlock(config, decoder / "layers" / index, self.cross, cos_sin)
            for index in range(config.decoder_layers)
        ]
        self.attentions = [block.attention for block in self.blocks]
        self.attentions += [block.cross_attention for block in self.blocks]

    def encode(self, prompts: Prompts) -> Tensor:
        x = self.encoder_embedding(self.embed_for_encoder(prompts.ids), prompts.positions)
        for block in self.encoder_blocks:
            x = block(x, prompts)
        return x

    def forward(self, batch: Batch) -> Tensor:
        self.cross.begin_step(batch)
        x = self.embedding(self.vocabulary.embed(batch.ids), batch.positions)
        for block in self.blocks:
            x = block(x, batch)
        return batch.keep_wanted(x)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.vocabulary.head(hidden).add_(self.logits_bias)


def _load_projections(source: Source, hidden: int, *names: str) -> Linear:
    return load_linear(source, hidden, dict.fromkeys(names, hidden), bias=True)
