"""Each tensor-parallel rank's part of a matrix, with no second process. worker/test_parallel.py runs them."""

import pytest
import torch
from safetensors.torch import load_file
from tiny_checkpoints import QUANTIZED, config_of

from paceline.weights.loader import open_checkpoint
from paceline.weights.quantization.sharding import ShardedActOrderWeight
from paceline.weights.shards import Shard, concatenated, shard_tensor
from paceline.weights.source import Source
from paceline_kernels.quant.layout import dequantize


def rank_of(tp_rank, tp_size):
    return Shard(tp_rank, tp_size, tp_group="a process group")


def test_a_rank_takes_its_own_heads_from_a_fused_matrix():
    """Four ranks, four query heads and two KV heads of two rows each: neighbours share a KV head."""
    rows = []
    for rank in range(4):
        queries, keys = (rank_of(rank, 4).split(heads) * 2 for heads in (4, 2))
        rows.append(shard_tensor(torch.arange(16), [concatenated(queries, keys, keys)]).tolist())
    assert rows == [
        [0, 1, 8, 9, 12, 13],
        [2, 3, 8, 9, 12, 13],
        [4, 5, 10, 11, 14, 15],
        [6, 7, 10, 11, 14, 15],
    ]


@pytest.mark.slow
@pytest.mark.parametrize("folder", sorted(QUANTIZED.iterdir()), ids=lambda folder: folder.name)
def test_the_shards_of_a_quantised_matrix_add_up_to_it(folder):
    config = config_of(folder)
    checkpoint, expected = open_checkpoint(config), load_file(folder / "expected.safetensors")
    whole, *ranks = (
        Source(checkpoint, config, torch.device("cpu"), torch.float32, shard=shard)
        for shard in (Shard(), rank_of(0, 2), rank_of(1, 2))
    )
    shapes = {
        name.removesuffix(".shape"): shape.tolist()
        for name, shape in expected.items()
        if name.endswith(".shape")
    }
    assert shapes
    for layer, (*stack, rows, columns) in shapes.items():
        matrix = whole.dequantized(layer, *stack, rows, columns)
        first, second = (
            source.dequantized(layer, *stack, source.shard.split_with_overlap(rows), columns)
            for source in ranks
        )
        assert torch.equal(first, matrix[..., : (rows + 1) // 2, :])
        assert torch.equal(second, matrix[..., rows // 2 :, :])
        if columns % 32:
            continue
        total = torch.zeros_like(matrix)
        for source, half in zip(ranks, torch.arange(columns).chunk(2), strict=True):
            part = source.matrix(layer, *stack, rows, source.shard.split(columns))
            checkpoint.wait()
            total[..., part.order if isinstance(part, ShardedActOrderWeight) else half] += dequantize(part)
        assert torch.equal(total, matrix)
