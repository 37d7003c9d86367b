"""What joins the parts of a layer that several workers have split."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.layers.linear.base import Linear, Unfused
from paceline.weights.shards import Shard
from paceline_kernels.activation import Activation
from paceline_kernels.norm import Norm


def carried(x: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    """Where the backend can send it from: gloo's tensors pass through the host."""
    return x.contiguous() if dist.get_backend(group) == "nccl" else x.cpu().contiguous()


def all_reduce(x: Tensor, shard: Shard) -> Tensor:
    total = carried(x, shard.group)
    dist.all_reduce(total, group=shard.group)
    return total.to(x.device)


def all_gather(x: Tensor, shard: Shard, width: int) -> Tensor:
    """Each rank's columns side by side, less those that `Shard.covering` made overlap."""
    (rows, part), own = x.shape, carried(x, shard.group)
    with torch.inference_mode(False):  # gloo's threads may write only to ordinary tensors
        gathered = torch.empty(shard.ranks * rows, part, dtype=own.dtype, device=own.device)
    dist.all_gather_into_tensor(gathered, own, group=shard.group)
    parts = enumerate(gathered.to(x.device).chunk(shard.ranks))
    return torch.cat([each[:, max((rank + 1) * part - width, 0) :] for rank, each in parts], 1)


@dataclass(frozen=True)
class RowParallelLinear(Unfused):
    """A linear layer or a mixture, of whose result each rank computes one term."""

    layer: Callable[[Tensor, Norm | None], Tensor]
    shard: Shard

    def product(self, x: Tensor, norm: Norm | None) -> Tensor:
        return all_reduce(self.layer(x, norm), self.shard)


@dataclass(frozen=True)
class ColumnParallelLinear(Unfused):
    """A linear layer of which each rank computes some outputs, and needs all."""

    layer: Linear
    shard: Shard
    outputs: int

    def product(self, x: Tensor, norm: Norm | None) -> Tensor:
        return all_gather(self.layer(x, norm), self.shard, self.outputs)


@dataclass(frozen=True)
class GatheredInputs:
    """A linear layer that needs some inputs of every rank."""

    layer: Linear
    shard: Shard

    def __call__(
        self,
        x: Tensor,
        norm: Norm | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        return self.layer(
            all_gather(x, self.shard, x.shape[1] * self.shard.ranks), norm, activation, residual
        )
