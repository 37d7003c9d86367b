"""Llama and Mistral. Most other families subclass this block and this model, and override a method or two."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from paceline.config import ConfigError
from paceline.layers.attention.paged import Attention, CacheSpec
from paceline.layers.batch import Batch
from paceline.layers.embedding import Vocabulary
from paceline.layers.linear import Linear, load_linear, load_row_parallel_linear
from paceline.layers.mlp import FeedForward, load_mlp
from paceline.layers.norm import load_rms_norm
from paceline.layers.rope import cos_sin_table, identity_rope_table, rotary_dim
from paceline.models.interfaces import SupportsLoRA, SupportsParallelism
from paceline.weights.model_config import ModelConfig, declares, layer_configs
from paceline.weights.shards import Dim, local_size
from paceline.weights.source import Source
from paceline_kernels import ops
from paceline_kernels.norm import Norm

# Where checkpoints keep the decoder. All but the first are those of multimodal models.
DECODER_PREFIXES = ("model", "model.language_model", "language_model.model", "model.text_model")

BlockForward = Callable[[Tensor, Batch, bool], Tensor]  # a block, or what stands in for it during one step


class LlamaBlock:
    """One decoder layer: pre-norm attention, and then a pre-norm MLP."""

    has_qk_norm = False  # whether each query and key head has an RMSNorm
    has_kv_cache = True  # False in a hybrid's recurrent blocks, which have no `attention`

    def __init__(
        self, config: ModelConfig, source: Source, index: int, cos_sin: Tensor, window: int | None
    ) -> None:
        self.config = config
        self.source = source
        self.index = index
        self.hidden_size = config.hidden_size
        self.attention_norm = self.load_norm("input_layernorm")
        self.load_attention(cos_sin, window)
        self.mlp_norm = self.load_norm("post_attention_layernorm")
        self.mlp = self.load_mlp()
        self.adjust()

    def __call__(self, x: Tensor, batch: Batch, last: bool) -> Tensor:
        """Update the hidden states `x` in place. The model's `last` block returns only the wanted tokens'."""
        attn_output = self.attention(self.qkv_proj(x, norm=self.attention_norm), batch)
        if last:  # no later layer reads the other tokens
            x, attn_output = batch.keep_wanted(x), batch.keep_wanted(attn_output)
        return self.after_attention(x, attn_output)

    def after_attention(self, x: Tensor, attn_output: Tensor) -> Tensor:
        """Add the attention's output projection to `x`, and then the MLP's output."""
        x = self.o_proj(attn_output, residual=x)
        return self.mlp(x, norm=self.mlp_norm, residual=x)

    def adjust(self) -> None:
        """A hook that runs after loading, for a subclass to load more or to change what was loaded."""

    def has_bias(self, part: str) -> bool:
        """Return whether the projections of `part` have a bias. It is "qkv", "output" or "mlp"."""
        return getattr(self.config, "mlp_bias" if part == "mlp" else "attention_bias", False)

    def load_norm(self, name: str, size: int | None = None) -> Norm:
        return load_rms_norm(self.source / name, size or self.hidden_size, self.config.rms_norm_eps)

    def load_attention(self, cos_sin: Tensor, window: int | None) -> None:
        """Set `qkv_proj`, `attention` and `o_proj`."""
        config, source, head_size = self.config, self.source / "self_attn", cos_sin.shape[1]
        heads = source.shard.split(config.num_attention_heads)
        kv_heads = source.shard.split(config.num_key_value_heads)
        if (rotary_size := rotary_dim(config, head_size)) % 2:
            raise ConfigError(f"head_dim times partial_rotary_factor is {rotary_size}, and must be even")
        self.qkv_proj = self.load_qkv_proj(heads * head_size, kv_heads * head_size)
        self.attention = Attention(
            heads=local_size(heads),
            spec=CacheSpec(local_size(kv_heads), head_size, window),
            cos_sin=cos_sin,
            scale=head_size**-0.5,
            query_norm=self.load_norm("self_attn.q_norm", head_size) if self.has_qk_norm else None,
            key_norm=self.load_norm("self_attn.k_norm", head_size) if self.has_qk_norm else None,
            rotary_dim=rotary_size,
        )
        self.o_proj = load_row_parallel_linear(
            source,
            "o_proj",
            config.num_attention_heads * head_size,
            self.hidden_size,
            self.has_bias("output"),
        )
        self.attention.load_scales(source)

    def load_qkv_proj(self, q_size: Dim, kv_size: Dim) -> Linear:
        outputs = {"q_proj": q_size, "k_proj": kv_size, "v_proj": kv_size}
        return load_linear(self.source / "self_attn", self.hidden_size, outputs, self.has_bias("qkv"))

    def load_mlp(self) -> FeedForward:
        config = self.config
        has_gemmas_name = declares(type(config), "hidden_activation") and config.hidden_activation
        activation = config.hidden_activation if has_gemmas_name else config.hidden_act
        return load_mlp(
            self.source / "mlp", self.hidden_size, config.intermediate_size, activation, self.has_bias("mlp")
        )


class Llama(SupportsLoRA, SupportsParallelism):
    block = LlamaBlock
    allows_partial_rotary = False  # whether transformers' model heeds `partial_rotary_factor`

    def __init__(self, config: ModelConfig, source: Source, context: int) -> None:
        self.config = config
        self.decoder = decoder = _find_decoder(source)
        configs, layer_types, windows = layer_configs(config), self.layer_types(), self.windows()
        if unknown := set(layer_types) - windows.keys():
            raise ConfigError(
                f"layer_types has {min(unknown)}, which is not supported for {config.model_type}"
            )
        self.rope_tables = self._make_rope_tables(
            dict(zip(layer_types, configs, strict=True)), source, context
        )
        self.vocabulary = Vocabulary(
            source,
            config.vocab_size,
            config.hidden_size,
            embedding=f"{decoder.prefix}embed_tokens",
            head="language_model.lm_head" if decoder.prefix.startswith("language_model") else "lm_head",
            tied=config.tie_word_embeddings,
        )
        layers, stage_layers = decoder / "layers", source.shard.stage_layers(len(layer_types))
        self.blocks = [
            self.block(
                configs[index], layers / index, index, self.rope_tables[layer_type], windows[layer_type]
            )
            for index, layer_type in enumerate(layer_types)
            if index in stage_layers
        ]
        layers.skip_modules(*(index for index in range(len(layer_types)) if index not in stage_layers))
        self.norm = self.load_final_norm(decoder / "norm")
        self.attentions = [block.attention for block in self.blocks if block.has_kv_cache]
        self._is_last_stage = source.shard.is_last_stage
        self._aux_buffers: list[tuple[int, Tensor]] = []  # a block's index, and where its input is copied

    def layer_types(self) -> list[str]:
        """Return each layer's type of attention."""
        default_type = "sliding_attention" if self.windows().get("sliding_attention") else "full_attention"
        return getattr(self.config, "layer_types", None) or [default_type] * self.config.num_hidden_layers

    def windows(self) -> dict[str, int | None]:
        """Return the sliding window of each layer type that the family implements."""
        is_used = getattr(self.config, "use_sliding_window", True)
        window = getattr(self.config, "sliding_window", None) if is_used else None
        return {"sliding_attention": window, "full_attention": None}

    def uses_rope(self) -> bool:
        """Return whether attention rotates at all. In some hybrids only the recurrent layers know order."""
        return True

    def skip_mtp_layers(self, count: int) -> None:
        """Allow the multi-token prediction (MTP) layers, numbered after the blocks, to go unused."""
        first = self.config.num_hidden_layers
        (self.decoder / "layers").skip_modules(*range(first, first + count))

    def load_final_norm(self, source: Source) -> Norm:
        return load_rms_norm(source, self.config.hidden_size, self.config.rms_norm_eps)

    def embed_tokens(self, ids: Tensor) -> Tensor:
        return self.vocabulary.embed(ids)

    def embed(self, batch: Batch) -> Tensor:
        """Return the first block's input for text. Subclasses scale it."""
        return self.embed_tokens(batch.ids)

    def record_aux_hidden_states(self, layers: Sequence[int], out: Tensor) -> None:
        self._aux_buffers = [(layer, out[:, column]) for column, layer in enumerate(layers)]

    def forward(self, batch: Batch) -> Tensor:
        return self.forward_stage(batch, None)

    def forward_stage(self, batch: Batch, hidden: Tensor | None) -> Tensor:
        x = self.embed(batch) if hidden is None else hidden
        if hidden is None and batch.images:
            x = batch.images.merge_into(x)
        num_blocks = len(self.blocks)
        records_output = any(layer == num_blocks for layer, _ in self._aux_buffers)
        for index, block in enumerate(self.blocks_for_step(x, batch)):
            self._record_aux(index, x)
            x = block(x, batch, self._is_last_stage and index == num_blocks - 1 and not records_output)
        if not records_output:
            return x
        self._record_aux(num_blocks, x)
        return batch.keep_wanted(x)

    def blocks_for_step(self, x: Tensor, batch: Batch) -> Sequence[BlockForward]:
        """Return the blocks that will run on `x`. A subclass binds to them any further inputs of the step."""
        return self.blocks

    def final_norm(self, hidden: Tensor) -> Tensor:
        return ops.rms_norm(hidden, self.norm)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.vocabulary.head(hidden, norm=self.norm)

    def _record_aux(self, index: int, x: Tensor) -> None:
        for layer, buffer in self._aux_buffers:
            if layer == index:
                buffer[: len(x)] = x

    def _make_rope_tables(
        self, configs: dict[str, ModelConfig], source: Source, context: int
    ) -> dict[str, Tensor]:
        """Return each layer type's table. They are one tensor, unless the config gives each its own RoPE."""
        if not self.uses_rope():
            head_size = self.config.hidden_size // self.config.num_attention_heads
            return dict.fromkeys(configs, identity_rope_table(head_size, context, source.device))
        make = partial(
            cos_sin_table, source=source, context=context, allow_partial_rotary=self.allows_partial_rotary
        )
        if configs.keys() & self.config.rope_parameters.keys():
            return {layer_type: make(config, layer_type=layer_type) for layer_type, config in configs.items()}
        return dict.fromkeys(configs, make(self.config))


def _find_decoder(source: Source) -> Source:
    """A decoder that was saved without its LM head has no prefix."""
    candidates = [*(source / prefix for prefix in DECODER_PREFIXES), source]
    return next((each for each in candidates if "norm.weight" in each), candidates[0])
