"""An EAGLE-3 draft head: one Llama block that reads a token's features and the next token's embedding.

For a token that the target model has run, the features are three of its auxiliary hidden states, projected
to one by `fc`. For a draft token they are the block's own output. EAGLE-3.1 normalises each hidden state
before `fc` (`fc_norm`), and takes the block's output after the final norm (`norm_output`).
"""

import torch
from torch import Tensor

from paceline.config import ConfigError
from paceline.layers.batch import Batch
from paceline.layers.linear import Linear, load_linear
from paceline.layers.norm import load_rms_norm
from paceline.layers.rope import cos_sin_table
from paceline.models.draft_head import CacheWriter, check_head_fits, load_draft_vocabulary
from paceline.models.interfaces import SupportsAuxHiddenStates
from paceline.models.llama import LlamaBlock
from paceline.weights.model_config import ModelConfig
from paceline.weights.shards import Dim
from paceline.weights.source import Source
from paceline_kernels import ops
from paceline_kernels.attention.rope import PagedTokens


class Eagle3Block(LlamaBlock):
    def load_qkv_proj(self, q_size: Dim, kv_size: Dim) -> Linear:
        outputs = {"q_proj": q_size, "k_proj": kv_size, "v_proj": kv_size}
        return load_linear(self.source / "self_attn", 2 * self.hidden_size, outputs, self.has_bias("qkv"))

    def adjust(self) -> None:
        self.feature_norm = self.load_norm("hidden_norm")


class Eagle3Qwen3Block(Eagle3Block):
    has_qk_norm = True


BLOCKS = {"llama": Eagle3Block, "qwen3": Eagle3Qwen3Block}  # by model type


class Eagle3:
    def __init__(
        self, config: ModelConfig, source: Source, target: SupportsAuxHiddenStates, context: int
    ) -> None:
        options = vars(config) | (getattr(config, "eagle_config", None) or {})
        if config.model_type not in BLOCKS or config.num_hidden_layers != 1:
            raise ConfigError(f"{source.config.model} is not an EAGLE-3 head of one Llama or Qwen3 layer")
        if not options.get("use_aux_hidden_state", True):
            raise ConfigError("an EAGLE-3 head with use_aux_hidden_state false is not supported")
        self.hidden_size, eps = config.hidden_size, config.rms_norm_eps
        self.aux_layer_ids = aux_hidden_state_layers(config, target.config.num_hidden_layers)
        check_head_fits(config, source, target.config, self.aux_layer_ids)

        num_aux, aux_size = len(self.aux_layer_ids), target.config.hidden_size
        self.input_norm = None
        if options.get("norm_before_fc"):
            self.input_norm = load_rms_norm(source / "input_norm", num_aux * aux_size, eps)
        self.fc_norms = [
            load_rms_norm(source / "fc_norm" / index, aux_size, eps)
            for index in range(num_aux if options.get("fc_norm") else 0)
        ]
        self.fc = load_linear(source, num_aux * aux_size, {"fc": self.hidden_size})
        layer = source / ("midlayer" if "midlayer.hidden_norm.weight" in source else "layers.0")
        self.block = BLOCKS[config.model_type](config, layer, 0, cos_sin_table(config, source, context), None)
        self.norm = load_rms_norm(source / "norm", self.hidden_size, eps)
        self.vocabulary = load_draft_vocabulary(config, source, target)
        self.attentions = [self.block.attention]
        self._cache_writer = CacheWriter(self.block, 2 * self.hidden_size)
        self._norm_before_residual = options.get("norm_before_residual")
        self._norm_output = options.get("norm_output")

    def compute_features(self, aux_hidden_states: Tensor) -> Tensor:
        x = ops.rms_norm(aux_hidden_states, self.input_norm) if self.input_norm else aux_hidden_states
        if self.fc_norms:
            parts = zip(x.chunk(len(self.fc_norms), dim=1), self.fc_norms, strict=True)
            x = torch.cat([ops.rms_norm(part.contiguous(), norm) for part, norm in parts], 1)
        return self.fc(x)

    def write_cache(self, next_ids: Tensor, features: Tensor, tokens: PagedTokens) -> None:
        self._cache_writer(torch.cat(self._normalized_inputs(next_ids, features), 1), tokens)

    def forward(self, features: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        block, (embedded, normed) = self.block, self._normalized_inputs(batch.ids, features)
        attn_output = block.attention(block.qkv_proj(torch.cat([embedded, normed], 1)), batch)
        x = block.after_attention(normed if self._norm_before_residual else features, attn_output)
        output = ops.rms_norm(x, self.norm)
        return output, output if self._norm_output else x

    def _normalized_inputs(self, next_ids: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        embedded = ops.rms_norm(self.vocabulary.embed(next_ids), self.block.attention_norm)
        return embedded, ops.rms_norm(features, self.block.feature_norm)


def aux_hidden_state_layers(config: ModelConfig, num_target_layers: int) -> list[int]:
    """Return the target's blocks whose inputs the head reads.

    The `speculators` library lists those blocks at the config's top level. Heads trained for SGLang list,
    under `eagle_config`, the blocks whose outputs they read: each is one less.
    """
    key = "eagle_aux_hidden_state_layer_ids"
    if output_layers := (getattr(config, "eagle_config", None) or {}).get(key):
        return [layer + 1 for layer in output_layers]
    return getattr(config, key, None) or [2, num_target_layers // 2, num_target_layers - 3]
