// What the recurrent kernels share: a step's sequences, their pages in the pool, and a few functions of vectors.
#pragma once

#include "vector.h"

typedef struct {
    const float *first;
    long stride;
} Rows;

typedef struct {
    char *pages;
    long block_stride, page_stride, pages_per_block, first;  // the strides are in bytes
} Paged;

// The fields of `RecurrentBatch` in recurrent/state.py.
typedef struct {
    const int32_t *query_start_loc, *request_slots, *positions, *block_table, *snapshot_positions;
    long num_seqs, slot_stride, state_stride, num_snapshots;
} Batch;

// One sequence's tokens in the step: they begin at the step's token `start`, and have the positions [first, end).
typedef struct {
    long slot, start, first, end;
} Run;

INLINE Run find_run(const Batch *batch, long seq) {
    long start = batch->query_start_loc[seq], first = batch->positions[start];
    return (Run){batch->request_slots[start], start, first, first + batch->query_start_loc[seq + 1] - start};
}

// The number of sequences before the padding.
INLINE long count_runs(const Batch *batch) {
    long count = 0;
    while (count < batch->num_seqs && batch->query_start_loc[count] < batch->query_start_loc[count + 1]) count++;
    return count;
}

// The number of the slot's state that is to hold a snapshot after `position` tokens, or 0. State 0 is the live one.
INLINE long snapshot_at(const Batch *batch, long slot, long position) {
    for (long each = 0; each < batch->num_snapshots; each++)
        if (batch->snapshot_positions[slot * batch->num_snapshots + each] == position) return 1 + each;
    return 0;
}

INLINE void *find_page(const Paged *paged, const Batch *batch, long slot, long state, long index) {
    const int32_t *blocks = batch->block_table + slot * batch->slot_stride + state * batch->state_stride;
    long page = paged->first + index, block = blocks[page / paged->pages_per_block];
    return paged->pages + block * paged->block_stride + page % paged->pages_per_block * paged->page_stride;
}

INLINE const float *row_of(Rows rows, long token) { return rows.first + token * rows.stride; }
INLINE long padded(long size) { return ceil_div(size, LANES) * LANES; }
INLINE float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

INLINE Floats silu(Floats x) {
    Floats small = exp_nonpositive((Floats)((Bits)x | 0x80000000));
    return x * select_lanes(x < 0, small, splat(1)) / (1 + small);
}
