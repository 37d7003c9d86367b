"""Nemotron-H: each layer is one of Mamba-2, attention without RoPE, and an MLP with a squared ReLU."""

from collections.abc import Callable

from torch import Tensor

from paceline.config import ConfigError
from paceline.layers.attention.paged import Attention, CacheSpec
from paceline.layers.batch import Batch
from paceline.layers.embedding import Vocabulary
from paceline.layers.linear import load_linear
from paceline.layers.norm import load_rms_norm
from paceline.layers.recurrent.mamba2 import Mamba2
from paceline.layers.rope import identity_rope_table
from paceline.models.interfaces import SupportsLoRA
from paceline.weights.model_config import ModelConfig
from paceline.weights.source import Source

MAMBA_TYPES, ATTENTION_TYPES = ("mamba", "linear_attention"), ("attention", "full_attention")


class NemotronHBlock:
    """A norm, and a mixer between two projections."""

    def __init__(self, config: ModelConfig, source: Source, layer_type: str, cos_sin: Tensor) -> None:
        self.norm = load_rms_norm(source / "norm", config.hidden_size, config.layer_norm_epsilon)
        source, hidden = source / "mixer", config.hidden_size
        self.mixer: Callable[[Tensor, Batch], Tensor]
        if layer_type in MAMBA_TYPES:
            self.mixer = mamba = _load_mamba(config, source)
            inputs, out_name, size = {"in_proj": mamba.input_size}, "out_proj", mamba.output_size
            bias = config.use_bias
        elif layer_type in ATTENTION_TYPES:
            heads, kv_heads, head_size = (
                config.num_attention_heads,
                config.num_key_value_heads,
                config.head_dim,
            )
            self.mixer = attention = Attention(
                heads, CacheSpec(kv_heads, head_size), cos_sin, head_size**-0.5
            )
            attention.load_scales(source)
            out_name, size, bias = "o_proj", heads * head_size, False
            inputs = {"q_proj": size, "k_proj": kv_heads * head_size, "v_proj": kv_heads * head_size}
        else:
            self.mixer = _squared_relu
            out_name, size, bias = "down_proj", config.intermediate_size, config.mlp_bias
            inputs = {"up_proj": size}
        self.in_proj = load_linear(source, hidden, inputs, bias)
        self.out_proj = load_linear(source, size, {out_name: hidden}, bias)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.out_proj(self.mixer(self.in_proj(x, self.norm), batch), residual=x)


class NemotronH(SupportsLoRA):
    def __init__(self, config: ModelConfig, source: Source, context: int) -> None:
        if unknown := set(config.layers_block_type) - {*MAMBA_TYPES, *ATTENTION_TYPES, "mlp"}:
            raise ConfigError(f"Nemotron-H with layers of type {min(unknown)} is not supported")
        if config.mlp_hidden_act != "relu2":
            raise ConfigError(f"Nemotron-H with mlp_hidden_act {config.mlp_hidden_act} is not supported")
        decoder = source / ("backbone" if "backbone.norm_f.weight" in source else "model")
        self.vocabulary = Vocabulary(
            source,
            config.vocab_size,
            config.hidden_size,
            embedding=f"{decoder.prefix}embeddings",
            head="lm_head",
            tied=config.tie_word_embeddings,
        )
        cos_sin = identity_rope_table(config.head_dim, context, source.device)
        self.blocks = [
            NemotronHBlock(config, decoder / "layers" / index, layer_type, cos_sin)
            for index, layer_type in enumerate(config.layers_block_type)
        ]
        self.norm = load_rms_norm(decoder / "norm_f", config.hidden_size, config.layer_norm_epsilon)
        self.attentions = [block.mixer for block in self.blocks if isinstance(block.mixer, Attention)]
        self.recurrent_layers = [block.mixer for block in self.blocks if isinstance(block.mixer, Mamba2)]
        source.skip_modules("mtp")  # the multi-token prediction head

    def forward(self, batch: Batch) -> Tensor:
        x = self.vocabulary.embed(batch.ids)
        for block in self.blocks:
            x = block(x, batch)
        return batch.keep_wanted(x)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.vocabulary.head(hidden, norm=self.norm)


def _load_mamba(config: ModelConfig, source: Source) -> Mamba2:
    return Mamba2(
        source,
        num_heads=config.mamba_num_heads,
        head_size=config.mamba_head_dim,
        num_groups=config.n_groups,
        state_size=config.ssm_state_size,
        conv_width=config.conv_kernel,
        conv_bias=config.use_conv_bias,
        activation=config.mamba_hidden_act,
        dt_limits=config.time_step_limit,
        eps=config.layer_norm_epsilon,
    )


def _squared_relu(x: Tensor, batch: Batch) -> Tensor:
    return x.relu_().square_()
