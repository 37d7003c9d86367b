"""All-reduce and all-gather among the tensor-parallel ranks."""

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.weights.shards import Shard


def to_backend_device(x: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    """Return `x` contiguous, on a device that the group's backend can send from: the host, unless NCCL."""
    return x.contiguous() if dist.get_backend(group) == "nccl" else x.cpu().contiguous()


def all_reduce(x: Tensor, shard: Shard) -> Tensor:
    """Return the sum of every rank's `x`. It may overwrite `x`."""
    total = to_backend_device(x, shard.tp_group)
    dist.all_reduce(total, group=shard.tp_group)
    return total.to(x.device)


def all_gather(x: Tensor, shard: Shard, total_columns: int) -> Tensor:
    """Concatenate the columns of every rank's `x`, without the repeats that `split_with_overlap` makes."""
    rows, columns = x.shape
    local = to_backend_device(x, shard.tp_group)
    with torch.inference_mode(False):  # gloo's threads may write only to ordinary tensors
        gathered = torch.empty(shard.tp_size * rows, columns, dtype=local.dtype, device=local.device)
    dist.all_gather_into_tensor(gathered, local, group=shard.tp_group)
    parts = []
    for rank, part in enumerate(gathered.to(x.device).chunk(shard.tp_size)):
        overlap = max((rank + 1) * columns - total_columns, 0)
        parts.append(part[:, overlap:])
    return torch.cat(parts, 1)
