"""Gated DeltaNet, the linear attention of Qwen3.5 and Qwen3-Next, between its projections."""

from collections.abc import Sequence

from torch import Tensor

from paceline.config import ConfigError
from paceline.layers.batch import Batch
from paceline.layers.norm import load_rms_norm
from paceline.layers.recurrent.base import RecurrentLayer, StatePart, checkpoints_and_rings
from paceline.weights.model_config import ModelConfig
from paceline.weights.shards import concatenated, local_size
from paceline.weights.source import Source
from paceline_kernels import ops
from paceline_kernels.recurrent.reference import DeltaNetWeights
from paceline_kernels.recurrent.state import DeltaNetShape, Paged, StatePages


class GatedDeltaNet(RecurrentLayer):
    """A causal convolution, the gated delta rule and a gated RMSNorm. Tensor parallelism splits the heads."""

    def __init__(self, config: ModelConfig, source: Source) -> None:
        if config.hidden_act not in ("silu", "swish"):
            raise ConfigError(f"Gated DeltaNet with hidden_act {config.hidden_act} is not supported")
        key_size, value_size = config.linear_key_head_dim, config.linear_value_head_dim
        conv_width = config.linear_conv_kernel_dim
        self.key_heads = source.shard.split(config.linear_num_key_heads)
        self.value_heads = source.shard.split(config.linear_num_value_heads)
        keys, values = self.key_heads * key_size, self.value_heads * value_size
        self.qkv_size, self.z_size = concatenated(keys, keys, values), values
        self.shape = DeltaNetShape(
            local_size(self.key_heads), local_size(self.value_heads), key_size, value_size, conv_width
        )

        def load_float32(name: str) -> Tensor:
            return source.fill(source.empty(self.value_heads).float(), name, self.value_heads)

        self._weights = DeltaNetWeights(
            conv_weight=source.tensor("conv1d.weight", self.qkv_size, 1, conv_width).squeeze(1),
            a_log=load_float32("A_log"),
            dt_bias=load_float32("dt_bias"),
            norm=load_rms_norm(source / "norm", value_size, config.rms_norm_eps),
        )
        self._dtype, self._batch_invariant = source.dtype, source.config.batch_invariant

    def plan_state(self, max_decode_len: int) -> Sequence[StatePart]:
        self.shape = self.shape._replace(max_decode_len=max_decode_len)
        return checkpoints_and_rings(self.shape, self._dtype)

    def bind_state(self, parts: Sequence[Paged]) -> None:
        self._pages = StatePages(*parts)

    def __call__(self, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, batch: Batch) -> Tensor:
        assert batch.recurrent
        return ops.gated_delta_net(
            qkv, z, b, a, self._weights, self.shape, self._pages, batch.recurrent, self._batch_invariant
        )
