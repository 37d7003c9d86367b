"""Mamba, FalconMamba and Mamba-2: stacks of state space layers, with no attention and no MLP.

Nemotron-H has the same frame, with further kinds of mixer.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from paceline.config import ConfigError
from paceline.layers.attention.paged import Attention
from paceline.layers.batch import Batch
from paceline.layers.embedding import Vocabulary
from paceline.layers.linear import Linear, load_linear, load_row_parallel_linear
from paceline.layers.norm import load_rms_norm
from paceline.layers.recurrent.base import RecurrentLayer
from paceline.layers.recurrent.mamba1 import Mamba1
from paceline.layers.recurrent.mamba2 import Mamba2
from paceline.models.interfaces import SupportsLoRA, SupportsParallelism
from paceline.weights.model_config import ModelConfig
from paceline.weights.source import Source
from paceline_kernels import ops
from paceline_kernels.norm import Norm


class Mixer(Protocol):
    def __call__(self, x: Tensor, norm: Norm, batch: Batch) -> Tensor:
        """Apply the layer to `norm(x)`, add the result to `x` in place, and return that."""


@dataclass(frozen=True)
class SequenceMixer:
    """Attention or a recurrent layer, between its two projections."""

    in_proj: Linear
    layer: Callable[[Tensor, Batch], Tensor]
    out_proj: Linear

    def __call__(self, x: Tensor, norm: Norm, batch: Batch) -> Tensor:
        return self.out_proj(self.layer(self.in_proj(x, norm), batch), residual=x)


class MixerStack(SupportsLoRA):
    """A decoder in which every block is one norm and one mixer."""

    def __init__(self, config: ModelConfig, source: Source, context: int) -> None:
        self.config, hidden, eps = config, config.hidden_size, config.layer_norm_epsilon
        candidates = source / "backbone", source / "model", source  # the last is saved without its LM head
        decoder = next((each for each in candidates if "norm_f.weight" in each), candidates[0])
        self.vocabulary = Vocabulary(
            source,
            config.vocab_size,
            hidden,
            embedding=f"{decoder.prefix}embeddings",
            head="lm_head",
            tied=config.tie_word_embeddings,
        )
        layers, indices = decoder / "layers", source.shard.stage_layers(config.num_hidden_layers)
        layers.skip_modules(*(index for index in range(config.num_hidden_layers) if index not in indices))
        self.norms = [load_rms_norm(layers / index / "norm", hidden, eps) for index in indices]
        self.mixers = [self.load_mixer(layers / index / "mixer", index) for index in indices]
        self.norm = load_rms_norm(decoder / "norm_f", hidden, eps)
        stateful = [mixer.layer for mixer in self.mixers if isinstance(mixer, SequenceMixer)]
        self.attentions = [layer for layer in stateful if isinstance(layer, Attention)]
        self.recurrent_layers = [layer for layer in stateful if isinstance(layer, RecurrentLayer)]
        if not stateful:
            raise ConfigError(
                f"layers {indices[0]} to {indices[-1]} have no state or KV cache, which a stage needs; "
                "lower pipeline_parallel_size"
            )
        self._is_last_stage = source.shard.is_last_stage

    def load_mixer(self, source: Source, index: int) -> Mixer:
        raise NotImplementedError

    def with_projections(self, source: Source, layer: Mamba1 | Mamba2) -> Mixer:
        hidden, bias = self.config.hidden_size, self.config.use_bias
        return SequenceMixer(
            load_linear(source, hidden, {"in_proj": layer.input_size}, bias),
            layer,
            load_row_parallel_linear(source, "out_proj", layer.output_size, hidden, bias),
        )

    def forward(self, batch: Batch) -> Tensor:
        return self.forward_stage(batch, None)

    def forward_stage(self, batch: Batch, hidden: Tensor | None) -> Tensor:
        x = self.vocabulary.embed(batch.ids) if hidden is None else hidden
        for norm, mixer in zip(self.norms, self.mixers, strict=True):
            x = mixer(x, norm, batch)
        return batch.keep_wanted(x) if self._is_last_stage else x

    def final_norm(self, hidden: Tensor) -> Tensor:
        return ops.rms_norm(hidden, self.norm)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.vocabulary.head(hidden, norm=self.norm)


class Mamba(MixerStack, SupportsParallelism):
    def load_mixer(self, source: Source, index: int) -> Mixer:
        config = self.config
        layer = Mamba1(
            source,
            channels=config.intermediate_size,
            state_size=config.state_size,
            dt_rank=config.time_step_rank,
            conv_width=config.conv_kernel,
            conv_bias=config.use_conv_bias,
            activation=config.hidden_act,
            norms=self.scan_norms(source),
        )
        return self.with_projections(source, layer)

    def scan_norms(self, source: Source) -> list[Norm]:
        return []


class FalconMamba(Mamba, SupportsParallelism):
    def scan_norms(self, source: Source) -> list[Norm]:
        """Return the norms of dt, B and C, which have no weights."""
        config = self.config
        sizes = config.time_step_rank, config.state_size, config.state_size
        return [Norm(source.empty(size).fill_(1), config.mixer_rms_eps) for size in sizes]


class Mamba2Stack(MixerStack, SupportsParallelism):
    def load_mixer(self, source: Source, index: int) -> Mixer:
        config = self.config
        layer = Mamba2(
            source,
            num_heads=config.num_heads,
            head_size=config.head_dim,
            num_groups=config.n_groups,
            state_size=config.state_size,
            conv_width=config.conv_kernel,
            conv_bias=config.use_conv_bias,
            activation=config.hidden_act,
            dt_limits=config.time_step_limit,
            eps=config.layer_norm_epsilon,
        )
        return self.with_projections(source, layer)
