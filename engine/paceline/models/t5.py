"""T5 and Flan-T5: a pre-norm encoder and decoder with no biases, whose attention knows only distances."""

import torch
import torch.nn.functional as F
from torch import Tensor

from paceline.config import ConfigError
from paceline.layers.activation import get_activation
from paceline.layers.attention.cross import CrossAttention, CrossAttentionMetadata, CrossSpec
from paceline.layers.attention.encoder_only import Prompts
from paceline.layers.attention.paged import CacheSpec
from paceline.layers.attention.relative_bias import RelativeBiasAttention, distance_buckets
from paceline.layers.batch import Batch
from paceline.layers.linear import Linear, load_linear
from paceline.layers.linear.loading import load_gate_up_linear
from paceline.layers.norm import load_rms_norm
from paceline.layers.rope import identity_rope_table
from paceline.models.encoder_decoder import load_vocabularies, require_model_type, text_encoder
from paceline.weights.model_config import ModelConfig
from paceline.weights.source import Source
from paceline_kernels import ops
from paceline_kernels.norm import Norm

ATTENTION_SCALE = 1.0  # T5 leaves the usual division by the root of the head size to its weights


class T5MLP:
    """The first T5 has a ReLU. Its version 1.1, and so Flan-T5, has a gated activation."""

    def __init__(self, config: ModelConfig, source: Source) -> None:
        hidden, inner, dense = config.d_model, config.d_ff, source / "DenseReluDense"
        self.norm = _load_norm(config, source / "layer_norm")
        self.gated_activation = get_activation(config.dense_act_fn) if config.is_gated_act else None
        if self.gated_activation:
            self.up_proj = load_gate_up_linear(dense, hidden, inner, bias=False, names=("wi_0", "wi_1"))
        elif config.dense_act_fn == "relu":
            self.up_proj = load_linear(dense, hidden, {"wi": inner})
        else:
            raise ConfigError(f"the activation {config.dense_act_fn} is not supported in T5")
        self.down_proj = load_linear(dense, inner, {"wo": hidden})

    def __call__(self, x: Tensor) -> Tensor:
        inner = self.up_proj(x, norm=self.norm, activation=self.gated_activation)
        return self.down_proj(inner if self.gated_activation else inner.relu_(), residual=x)


class T5Block:
    """The self-attention's projections and the MLP, which both halves have."""

    def __init__(self, config: ModelConfig, source: Source, mlp_index: int) -> None:
        self.heads, self_attention = config.num_heads, source / "layer.0.SelfAttention"
        self.attention_norm = _load_norm(config, source / "layer.0.layer_norm")
        self.qkv_proj = _load_projections(config, self_attention, "q", "k", "v")
        self.o_proj = _load_output_projection(config, self_attention)
        self.mlp = T5MLP(config, source / "layer" / mlp_index)


class T5EncoderBlock(T5Block):
    def __call__(self, x: Tensor, prompts: Prompts) -> Tensor:
        attn_output = prompts.attend(self.qkv_proj(x, norm=self.attention_norm), self.heads, ATTENTION_SCALE)
        return self.mlp(self.o_proj(attn_output, residual=x))


class T5DecoderBlock(T5Block):
    def __init__(
        self,
        config: ModelConfig,
        source: Source,
        attention: RelativeBiasAttention,
        cross: CrossAttentionMetadata,
    ) -> None:
        super().__init__(config, source, mlp_index=2)
        self.attention, enc_dec = attention, source / "layer.1.EncDecAttention"
        enc_dec.skip("relative_attention_bias.weight")  # the first checkpoints have one, which nothing uses
        self.cross_norm = _load_norm(config, source / "layer.1.layer_norm")
        self.cross_q_proj = _load_projections(config, enc_dec, "q")
        self.cross_attention = CrossAttention(
            cross, _load_projections(config, enc_dec, "k", "v"), ATTENTION_SCALE
        )
        self.cross_o_proj = _load_output_projection(config, enc_dec)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        x = self.o_proj(self.attention(self.qkv_proj(x, norm=self.attention_norm), batch), residual=x)
        attn_output = self.cross_attention(self.cross_q_proj(x, norm=self.cross_norm), batch)
        return self.mlp(self.cross_o_proj(attn_output, residual=x))


class T5Encoder:
    def __init__(self, config: ModelConfig, source: Source, context: int) -> None:
        self.blocks = [
            T5EncoderBlock(config, source / "block" / index, mlp_index=1)
            for index in range(config.num_layers)
        ]
        self.norm = _load_norm(config, source / "final_layer_norm")
        self.bias = _load_bias(config, source)
        # Half of the buckets are for keys before their query, and half for those after it.
        half = config.relative_attention_num_buckets // 2
        one_way = distance_buckets(context, half, config.relative_attention_max_distance)
        self.buckets = torch.cat([one_way.flip(0), one_way[1:] + half]).to(source.device)

    def __call__(self, x: Tensor, prompts: Prompts) -> Tensor:
        prompts.add_bias(self._bias_matrix)
        for block in self.blocks:
            x = block(x, prompts)
        return ops.rms_norm(x, self.norm)

    def _bias_matrix(self, length: int) -> Tensor:
        """Return [heads, queries, keys]. Each row is the one before it, moved along by one key."""
        middle = len(self.buckets) // 2
        by_offset = F.embedding(self.buckets[middle - length + 1 : middle + length], self.bias)
        return by_offset.T.contiguous().unfold(1, length, 1).flip(1)


class T5:
    def __init__(self, config: ModelConfig, source: Source, context: int) -> None:
        require_model_type(config, "t5")
        # The first T5's LM head is its embedding, and it scales what goes into it. Later ones have a head of
        # their own, though transformers' config says that every T5 ties the two.
        is_first_t5 = config.scale_decoder_outputs
        self.logits_scale = config.d_model**-0.5 if is_first_t5 else None
        ties_head = is_first_t5 or "lm_head.weight" not in source
        self.embed_for_encoder, self.vocabulary = load_vocabularies(config, source, "", ties_head)
        self.encoder = T5Encoder(config, source / "encoder", context)
        self.media_encoder = text_encoder(self.encode, context)

        decoder, heads, head_size = source / "decoder", config.num_heads, config.d_kv
        self.cross = CrossAttentionMetadata(CrossSpec(heads, head_size, tokens=context), source)
        cos_sin, bias = identity_rope_table(head_size, context, source.device), _load_bias(config, decoder)
        buckets = distance_buckets(
            context, config.relative_attention_num_buckets, config.relative_attention_max_distance
        ).to(source.device)
        self.blocks = []
        for index in range(config.num_decoder_layers):
            attention = RelativeBiasAttention(
                heads, CacheSpec(heads, head_size), cos_sin, ATTENTION_SCALE, bias=bias, buckets=buckets
            )
            self.blocks.append(T5DecoderBlock(config, decoder / "block" / index, attention, self.cross))
        self.attentions = [
            layer for block in self.blocks for layer in (block.attention, block.cross_attention)
        ]
        self.norm = _load_norm(config, decoder / "final_layer_norm")

    def encode(self, prompts: Prompts) -> Tensor:
        return self.encoder(self.embed_for_encoder(prompts.ids), prompts)

    def forward(self, batch: Batch) -> Tensor:
        self.cross.begin_step(batch)
        x = self.vocabulary.embed(batch.ids)
        for block in self.blocks:
            x = block(x, batch)
        return batch.keep_wanted(x)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.vocabulary.head(hidden, norm=self.norm)
        return logits.mul_(self.logits_scale) if self.logits_scale else logits


def _load_norm(config: ModelConfig, source: Source) -> Norm:
    return load_rms_norm(source, config.d_model, config.layer_norm_epsilon)


def _load_projections(config: ModelConfig, source: Source, *names: str) -> Linear:
    return load_linear(source, config.d_model, dict.fromkeys(names, config.num_heads * config.d_kv))


def _load_output_projection(config: ModelConfig, source: Source) -> Linear:
    return load_linear(source, config.num_heads * config.d_kv, {"o": config.d_model})


def _load_bias(config: ModelConfig, source: Source) -> Tensor:
    """Load a half's relative position bias. Its first block stores it, and all of them use it."""
    name = "block.0.layer.0.SelfAttention.relative_attention_bias.weight"
    return source.tensor(name, config.relative_attention_num_buckets, config.num_heads)
