// The state that Gated DeltaNet and Mamba-2 keep for each head: a checkpoint and a ring, as in recurrent/state.py.
//
// A kernel works on a copy of the matrix, whose rows and columns are padded with zeros to whole vectors.
#pragma once

#include "recurrent.h"

enum { CURSOR_BYTES = 16 };
static const float L2_NORM_EPS = 1e-6f;

typedef struct {
    long key_heads, value_heads, key_size, value_size, conv_width, max_decode_len, ring_len, history_len;
    Paged checkpoints, rings;
    Batch batch;
} States;

// One value head's pages.
typedef struct {
    float *checkpoint;
    int32_t *cursor;
    float *log_decays, *keys, *deltas, *history;
} Pages;

INLINE Pages find_pages(const States *states, long slot, long state, long head) {
    char *ring = find_page(&states->rings, &states->batch, slot, state, head);
    float *log_decays = (float *)(ring + CURSOR_BYTES), *keys = log_decays + states->ring_len;
    float *deltas = keys + states->ring_len * states->key_size;
    float *history = deltas + states->ring_len * states->value_size;
    float *checkpoint = find_page(&states->checkpoints, &states->batch, slot, state, head);
    return (Pages){checkpoint, (int32_t *)ring, log_decays, keys, deltas, history};
}

// Whether every run's state, with its ring, reaches the run's first position.
INLINE int states_are_current(const States *states, long num_runs) {
    for (long seq = 0; seq < num_runs; seq++) {
        Run run = find_run(&states->batch, seq);
        for (long head = 0; run.first && head < states->value_heads; head++) {
            long replayed = run.first - *find_pages(states, run.slot, 0, head).cursor;
            if (replayed < 0 || replayed > states->ring_len) return 0;
        }
    }
    return 1;
}

// Decay LANES rows of the state, add the outer product of their deltas and the key, and multiply them by the query.
INLINE Floats advance_rows(float *rows, long width, float decay, const float *deltas, const float *key,
                           const float *query) {
    Floats sums[LANES];
    for (int row = 0; row < LANES; row++, rows += width) {
        Floats delta = splat(deltas[row]), sum = {0};
        for (long i = 0; i < width; i += LANES) {
            Floats updated = multiply_add(delta, load(key + i), load(rows + i) * decay);
            store(rows + i, updated);
            if (query) sum = multiply_add(updated, load(query + i), sum);
        }
        sums[row] = sum;
    }
    return sum_each(sums);
}

INLINE void scale_to_length(float *x, long size, float length) {
    Floats squares = {0};
    for (long i = 0; i < size; i += LANES) squares = multiply_add(load(x + i), load(x + i), squares);
    float scale = length / sqrtf(sum_lanes(squares) + L2_NORM_EPS);
    for (long i = 0; i < size; i++) x[i] *= scale;
}

INLINE Floats multiply_rows(const float *rows, long width, const float *key) {
    Floats sums[LANES];
    UNROLLED for (int row = 0; row < LANES; row++) sums[row] = splat(0);
    for (long i = 0; i < width; i += LANES)
        UNROLLED for (int row = 0; row < LANES; row++)
            sums[row] = multiply_add(load(rows + row * width + i), load(key + i), sums[row]);
    return sum_each(sums);
}

// Add one token by the gated delta rule, and write its `deltas` and `results`. The query and key are scaled in place.
INLINE void apply_delta_rule(const States *states, float *state, float decay, float beta, float *query, float *key,
                             const float *value, float *deltas, float *results) {
    long width = padded(states->key_size), height = padded(states->value_size);
    scale_to_length(query, width, 1 / sqrtf(states->key_size)), scale_to_length(key, width, 1);
    for (long v = 0; v < height; v += LANES) {
        store(deltas + v, beta * (load(value + v) - decay * multiply_rows(state + v * width, width, key)));
        store(results + v, advance_rows(state + v * width, width, decay, deltas + v, key, query));
    }
}

// Fill `state` with the matrix after `position` tokens: the checkpoint, with the ring replayed onto it.
INLINE void load_state(const States *states, Pages live, long position, float *state) {
    long key_size = states->key_size, value_size = states->value_size;
    long width = padded(key_size), height = padded(value_size), cursor = position ? *live.cursor : 0;
    if (!cursor || width > key_size || height > value_size) memset(state, 0, 4 * height * width);
    for (long v = 0; cursor && v < value_size; v++)
        memcpy(state + v * width, live.checkpoint + v * key_size, 4 * key_size);
    _Alignas(64) float key[width], deltas[height];
    memset(key, 0, sizeof key), memset(deltas, 0, sizeof deltas);
    for (long entry = 0; entry < position - cursor; entry++) {
        float decay = expf(live.log_decays[entry]);
        memcpy(key, live.keys + entry * key_size, 4 * key_size);
        memcpy(deltas, live.deltas + entry * value_size, 4 * value_size);
        for (long v = 0; v < height; v += LANES) advance_rows(state + v * width, width, decay, deltas + v, key, NULL);
    }
}

INLINE void store_checkpoint(const States *states, Pages target, const float *state, long position) {
    long size = states->key_size;
    for (long v = 0; v < states->value_size; v++)
        memcpy(target.checkpoint + v * size, state + v * padded(size), 4 * size);
    *target.cursor = position;
}

INLINE void store_ring_entry(const States *states, Pages live, long entry, float log_decay, const float *key,
                             const float *deltas) {
    live.log_decays[entry] = log_decay;
    memcpy(live.keys + entry * states->key_size, key, 4 * states->key_size);
    memcpy(live.deltas + entry * states->value_size, deltas, 4 * states->value_size);
}
