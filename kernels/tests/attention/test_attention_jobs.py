"""The planner's jobs cover every token once, within the bounds that buffers are sized by."""

import numpy as np
import pytest

from paceline_kernels.attention.jobs import AttentionTile, JobPlanner

DECODE_TILE = AttentionTile(16, 32, 1, 3, split_programs=256, min_split_keys=32)
PREFILL_TILE = AttentionTile(64, 32, 4, 3, tma=True)


@pytest.mark.parametrize("max_decode_len", [1, 2, 4, 9, 33])
@pytest.mark.parametrize(("num_kv_heads", "group_size"), [(8, 4), (1, 7), (32, 1), (1, 71)])
def test_decode_jobs(num_kv_heads, group_size, max_decode_len):
    planner = JobPlanner.create(num_kv_heads, group_size, DECODE_TILE, PREFILL_TILE, None, max_decode_len)
    tile, random = planner.decode_tile, np.random.default_rng(0)
    assert tile.decode_tokens * group_size <= tile.block_m
    for num_seqs in (0, 1, 3, 40, 300):
        query_lens = random.integers(1, max_decode_len + 1, num_seqs)
        seq_lens = query_lens + random.lognormal(6, 2, num_seqs).astype(int)
        jobs = planner.decode_jobs(query_lens.cumsum() - query_lens, query_lens, seq_lens)
        starts, lens, split, num_splits = jobs.T

        sequence = np.arange(num_seqs).repeat(query_lens)
        covered = [start + i for start, length in jobs[split == 0, :2] for i in range(length)]
        assert sorted(covered) == list(range(query_lens.sum()))
        assert (sequence[starts] == sequence[starts + lens - 1]).all() and (lens <= tile.decode_tokens).all()
        assert split.tolist() == [i for count in num_splits[split == 0] for i in range(count)]
        assert len(jobs) <= planner.max_decode_jobs(query_lens.sum())
        assert (num_splits[2 * tile.split_programs // num_kv_heads :] == 1).all()
        if max_decode_len * group_size <= PREFILL_TILE.block_m:  # each context is read once
            assert (split == 0).sum() == num_seqs


def cuda_planner(num_kv_heads, group_size):
    tile = AttentionTile(128, 128, 12, 3, split_programs=4 * 132, min_split_keys=1024, cuda=True)
    return JobPlanner.create(num_kv_heads, group_size, DECODE_TILE, tile)


@pytest.mark.parametrize(("num_kv_heads", "group_size"), [(8, 4), (1, 7), (32, 1)])
def test_prefill_jobs(num_kv_heads, group_size):
    planner, random = cuda_planner(num_kv_heads, group_size), np.random.default_rng(0)
    for num_seqs in (0, *[1, 2, 3, 9, 100] * 5):
        query_lens = random.integers(2, 400, num_seqs, np.int32)
        seq_lens = query_lens + random.lognormal(9, 2, num_seqs).astype(np.int32)
        jobs = planner.prefill_jobs(query_lens.cumsum() - query_lens, query_lens, seq_lens)
        _, _, split, num_splits = jobs.T

        covered = [start + i for start, length in jobs[split == 0, :2] for i in range(length)]
        assert sorted(covered) == list(range(query_lens.sum()))
        assert split.tolist() == [i for count in num_splits[split == 0] for i in range(count)]
        assert (num_splits[planner.max_prefill_splits :] == 1).all()


@pytest.mark.parametrize(
    ("query_len", "seq_len", "num_splits"),
    [(128, 30000, 4), (128, 1500, 1), (2048, 30000, 1), (8192, 8192, 1)],
)
def test_prefill_is_split_only_to_fill_the_gpu(query_len, seq_len, num_splits):
    jobs = cuda_planner(8, 4).prefill_jobs(*np.int32([[0], [query_len], [seq_len]]))
    assert jobs[:, 3].max() == num_splits


def test_drafts_do_not_change_the_batch_invariant_tile():
    planner = JobPlanner.create(8, 4, PREFILL_TILE, PREFILL_TILE, max_decode_len=33)
    assert planner.decode_tile._replace(decode_tokens=1) == PREFILL_TILE
