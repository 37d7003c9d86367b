"""Tensor-parallel linear layers, which wrap one rank's part of a layer in a collective.

A column-parallel layer that feeds a row-parallel one, as in attention and the MLP, needs no collective and
so no wrapper: it is an ordinary layer with fewer outputs.
"""

from dataclasses import dataclass

from torch import Tensor

from paceline.layers.collectives import all_gather, all_reduce
from paceline.layers.linear.base import Linear, UnfusedLinear
from paceline.weights.shards import Shard
from paceline_kernels.activation import Activation
from paceline_kernels.norm import Norm


@dataclass(frozen=True)
class RowParallelLinear(UnfusedLinear):
    """Each rank multiplies its part of the inputs, and an all-reduce sums the results."""

    layer: Linear
    shard: Shard

    def project(self, x: Tensor, norm: Norm | None) -> Tensor:
        return all_reduce(self.layer(x, norm), self.shard)


@dataclass(frozen=True)
class ColumnParallelLinear(UnfusedLinear):
    """Each rank computes some of the outputs, and an all-gather gives every rank all of them: the LM head."""

    layer: Linear
    shard: Shard
    outputs: int  # of all ranks together

    def project(self, x: Tensor, norm: Norm | None) -> Tensor:
        return all_gather(self.layer(x, norm), self.shard, self.outputs)


@dataclass(frozen=True)
class AllGatherInputLinear:
    """All-gathers its input first. A row-parallel act-order matrix needs inputs that other ranks computed."""

    layer: Linear
    shard: Shard

    def __call__(
        self,
        x: Tensor,
        norm: Norm | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        whole_input = all_gather(x, self.shard, x.shape[1] * self.shard.tp_size)
        return self.layer(whole_input, norm, activation, residual)
