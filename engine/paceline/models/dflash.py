"""A DFlash draft head: a few Qwen3 blocks that draft a whole block of tokens in one pass.

Its input is a sequence's newest token, followed by one mask token for each draft. These attend to each other
in both directions, and to the context, whose keys and values every block projects from the same features:
several of the target's hidden states, fused by `fc`. The output at each mask token predicts that very token.
"""

from typing import Annotated

import msgspec
from torch import Tensor

from paceline.config import ConfigError
from paceline.layers.batch import Batch
from paceline.layers.linear import load_linear
from paceline.layers.norm import load_rms_norm
from paceline.layers.rope import cos_sin_table
from paceline.models.draft_head import CacheWriter, check_head_fits, load_draft_vocabulary
from paceline.models.interfaces import SupportsAuxHiddenStates
from paceline.models.llama import LlamaBlock
from paceline.weights.model_config import ModelConfig
from paceline.weights.source import Source
from paceline_kernels import ops
from paceline_kernels.attention.rope import PagedTokens

UNSUPPORTED = ("sample_from_anchor", "attention_value_scale", "context_window", "use_swa", "draft_residual")


class DFlashOptions(msgspec.Struct, frozen=True):
    """A head's own settings, from the top level of its config or from `dflash_config`."""

    mask_token_id: int
    block_size: Annotated[int, msgspec.Meta(ge=2)] = 16  # the newest token and its drafts
    target_layer_ids: list[int] = []  # in the authors' layout: the blocks whose outputs the head reads
    aux_hidden_state_layer_ids: list[int] = []  # in that of `speculators`: those whose inputs it reads
    input_embedding_scale: float = 1.0
    output_multiplier: float = 1.0
    # Three trainers' names for one setting. By default, only a block with a sliding window is causal.
    is_causal: bool | None = None
    causal: bool | None = None
    sliding_window_non_causal: bool = False

    @classmethod
    def read(cls, config: ModelConfig, name: str) -> "DFlashOptions":
        try:
            fields = vars(config) | (getattr(config, "dflash_config", None) or {})
            options = msgspec.convert({key: value for key, value in fields.items() if value is not None}, cls)
        except (msgspec.ValidationError, TypeError) as error:
            raise ConfigError(f"{name} is not a DFlash head: {error}") from None
        if not options.aux_layer_ids:
            raise ConfigError(f"{name} is not a DFlash head: its config has no target_layer_ids")
        if unsupported := next(filter(fields.get, UNSUPPORTED), None):
            raise ConfigError(f"a DFlash head with {unsupported} is not supported")
        return options

    @property
    def aux_layer_ids(self) -> list[int]:
        return self.aux_hidden_state_layer_ids or [layer + 1 for layer in self.target_layer_ids]

    def is_block_causal(self, window: int | None) -> bool:
        stated = self.causal if self.is_causal is None else self.is_causal
        return bool(window and not self.sliding_window_non_causal) if stated is None else stated


class DFlashBlock(LlamaBlock):
    has_qk_norm = True

    def draft(self, x: Tensor, batch: Batch, lookahead: Tensor | None) -> Tensor:
        """Run the block, where each token also sees the `lookahead` tokens after it."""
        qkv = self.qkv_proj(x, norm=self.attention_norm)
        return self.after_attention(x, self.attention.attend_ahead(qkv, batch, lookahead))


class DFlash:
    def __init__(
        self, config: ModelConfig, source: Source, target: SupportsAuxHiddenStates, context: int
    ) -> None:
        options, name = DFlashOptions.read(config, source.config.model), source.config.model
        self.hidden_size, eps = config.hidden_size, config.rms_norm_eps
        self.aux_layer_ids, self._mask_token_id = options.aux_layer_ids, options.mask_token_id
        check_head_fits(config, source, target.config, self.aux_layer_ids)
        if self._mask_token_id not in range(target.config.vocab_size):
            raise ConfigError(f"mask_token_id of {name} is not one of the model's tokens")
        self._embedding_scale = options.input_embedding_scale
        self._output_scale = options.output_multiplier

        self.fc = load_linear(
            source, len(self.aux_layer_ids) * target.config.hidden_size, {"fc": self.hidden_size}
        )
        self.hidden_norm = load_rms_norm(source / "hidden_norm", self.hidden_size, eps)
        types = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
        windows = [config.sliding_window if each == "sliding_attention" else None for each in types]
        cos_sin = cos_sin_table(config, source, context)
        self.blocks = [
            DFlashBlock(config, source / "layers" / index, index, cos_sin, window)
            for index, window in enumerate(windows)
        ]
        self._is_causal = list(map(options.is_block_causal, windows))
        self.norm = load_rms_norm(source / "norm", self.hidden_size, eps)
        self.vocabulary = load_draft_vocabulary(config, source, target)
        self.attentions = [block.attention for block in self.blocks]
        self._cache_writers = [CacheWriter(block, self.hidden_size) for block in self.blocks]

    def compute_features(self, aux_hidden_states: Tensor) -> Tensor:
        return ops.rms_norm(self.fc(aux_hidden_states), self.hidden_norm)

    def write_cache(self, features: Tensor, tokens: PagedTokens) -> None:
        for write in self._cache_writers:
            write(features, tokens)

    def forward(self, batch: Batch, is_draft: Tensor, lookahead: Tensor) -> Tensor:
        """Return the LM head's input. `lookahead` counts the tokens that follow each in its block."""
        x = (
            self.vocabulary.embed(batch.ids.masked_fill(is_draft, self._mask_token_id))
            * self._embedding_scale
        )
        for block, is_causal in zip(self.blocks, self._is_causal, strict=True):
            x = block.draft(x, batch, None if is_causal else lookahead)
        return ops.rms_norm(x, self.norm) * self._output_scale
