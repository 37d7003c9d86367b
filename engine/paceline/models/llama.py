"""Llama, whose block and decoder the other families vary by overriding a method."""

from collections.abc import Sequence

from torch import Tensor

from paceline.config import ConfigError
from paceline.layers.attention.paged import Attention, CacheSpec
from paceline.layers.batch import Batch
from paceline.layers.embedding import Vocabulary
from paceline.layers.linear import Linear, load_linear
from paceline.layers.mlp import FeedForward, load_mlp
from paceline.layers.rope import cos_sin_table
from paceline.models.interfaces import SupportsLoRA, SupportsParallelism
from paceline.weights.model_config import ModelConfig
from paceline.weights.source import Source
from paceline_kernels import ops
from paceline_kernels.norm import Norm


class LlamaBlock:
    head_norms = False

    def __init__(
        self, config: ModelConfig, source: Source, index: int, cos_sin: Tensor, window: int | None
    ) -> None:
        self.config, self.source, self.index = config, source, index
        self.hidden, self.share = config.hidden_size, source.shard.share
        self.attention_norm = self.norm("input_layernorm")
        self.load_attention(cos_sin, window)
        self.mlp_norm = self.norm("post_attention_layernorm")
        self.mlp = self.load_mlp()
        self.adjust()

    def __call__(self, x: Tensor, batch: Batch, last: bool) -> Tensor:
        attended = self.attention(self.qkv(x, norm=self.attention_norm), batch)
        if last:  # no later layer reads the other tokens
            x, attended = batch.keep_wanted(x), batch.keep_wanted(attended)
        return self.finish(x, attended)

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        x = self.output(attended, residual=x)
        return self.mlp(x, norm=self.mlp_norm, residual=x)

    def adjust(self) -> None:
        """Add to what was loaded, or change it."""

    def has_bias(self, part: str) -> bool:
        return getattr(self.config, "mlp_bias" if part == "mlp" else "attention_bias", False)

    def norm(self, name: str, size: int | None = None) -> Norm:
        return Norm(self.source.tensor(f"{name}.weight", size or self.hidden), self.config.rms_norm_eps)

    def load_attention(self, cos_sin: Tensor, window: int | None) -> None:
        source, size = self.source / "self_attn", cos_sin.shape[1]
        heads, kv_heads = map(self.share, (self.config.num_attention_heads, self.config.num_key_value_heads))
        norms = (self.norm(f"self_attn.{of}_norm", size) if self.head_norms else None for of in "qk")
        query_norm, key_norm = norms
        spec = CacheSpec(int(kv_heads), size, window)
        self.qkv = self.load_qkv(heads * size, kv_heads * size)
        self.attention = Attention(int(heads), spec, cos_sin, size**-0.5, query_norm, key_norm)
        self.output = load_linear(source, heads * size, {"o_proj": self.hidden}, self.has_bias("output"))
        self.attention.load_scales(source)

    def load_qkv(self, queries: int, keys: int) -> Linear:
        outputs = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        return load_linear(self.source / "self_attn", self.hidden, outputs, self.has_bias("qkv"))

    def load_mlp(self) -> FeedForward:
        config = self.config
        activation = getattr(config, "hidden_activation", None) or config.hidden_act
        return load_mlp(
            self.source / "mlp", self.hidden, config.intermediate_size, activation, self.has_bias("mlp")
        )


class Llama(SupportsLoRA, SupportsParallelism):
    block = LlamaBlock
    rotates_part = False  # whether its block can follow a partial_rotary_factor

    def __init__(self, config: ModelConfig, source: Source, context: int, prefix: str = "model") -> None:
        self.config, hidden = config, config.hidden_size
        window = (
            getattr(config, "sliding_window", None) if getattr(config, "use_sliding_window", True) else None
        )
        every_layer = ["sliding_attention" if window else "full_attention"] * config.num_hidden_layers
        kinds = getattr(config, "layer_types", None) or every_layer
        windows = {"sliding_attention": window, "full_attention": None}
        if unknown := set(kinds) - windows.keys():
            raise ConfigError(
                f"layer_types has {min(unknown)}, which is not supported for {config.model_type}"
            )
        tables = {
            kind: cos_sin_table(config, source, context, kind, self.rotates_part) for kind in set(kinds)
        }

        # A decoder that was saved without its head has no prefix.
        trunk = (
            source if f"{prefix}.norm.weight" not in source and "norm.weight" in source else source / prefix
        )
        self.vocabulary = Vocabulary(
            source,
            config.vocab_size,
            hidden,
            f"{trunk.prefix}embed_tokens",
            "lm_head",
            config.tie_word_embeddings,
        )
        layers, own = trunk / "layers", source.shard.layers(len(kinds))
        self.blocks = [
            self.block(config, layers / index, index, tables[kind], windows[kind])
            for index, kind in enumerate(kinds)
            if index in own
        ]
        layers.skip_all(*(index for index in range(len(kinds)) if index not in own))
        self.norm = self.load_norm(trunk)
        self.attentions = [block.attention for block in self.blocks]
        self._is_last_stage = source.shard.is_last
        self._aux_buffers: list[tuple[int, Tensor]] = []  # a block's index, and where its input is copied

    def load_norm(self, source: Source) -> Norm:
        return Norm(source.tensor("norm.weight", self.config.hidden_size), self.config.rms_norm_eps)

    def embed_tokens(self, ids: Tensor) -> Tensor:
        return self.vocabulary.embed(ids)

    def embed(self, batch: Batch) -> Tensor:
        return self.embed_tokens(batch.ids)

    def record_aux_hidden_states(self, layers: Sequence[int], out: Tensor) -> None:
        self._aux_buffers = [(layer, out[:, column]) for column, layer in enumerate(layers)]

    def forward(self, batch: Batch) -> Tensor:
        return self.forward_stage(batch, None)

    def forward_stage(self, batch: Batch, hidden: Tensor | None) -> Tensor:
        x = self.embed(batch) if hidden is None else hidden
        for index, block in enumerate(self.blocks):
            for layer, buffer in self._aux_buffers:
                if layer == index:
                    buffer[: len(x)] = x
            x = block(x, batch, last=self._is_last_stage and block is self.blocks[-1])
        return x

    def final_norm(self, hidden: Tensor) -> Tensor:
        return ops.rms_norm(hidden, self.norm)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.vocabulary.head(hidden, norm=self.norm)
