// Mamba-2's selective scan, the bare delta rule, and the gated norm. recurrent/mamba2.py has the formulas.
//
// A task of the scan takes one head of one sequence, token by token, on a copy of the state that stays in the core's
// cache. One pass over LANES rows at a time updates them and multiplies them by C. As in delta_net.c, every run moves
// the checkpoint up to its tail. A task of the norm takes one group of one token.
#include "matrix_state.h"
#include "team.h"

typedef struct {
    Rows xbc, dt;
    float *out;
    const float *a_log, *dt_bias, *d;
    const float *beta;  // [tokens, heads] for the bare delta rule, which takes none of those three; otherwise NULL
    States states;
    double min_dt, max_dt;
} ScanArgs;

static void scan_head(const void *job, long index) {
    const ScanArgs *call = job;
    const States *states = &call->states;
    Run run = find_run(&states->batch, index / states->value_heads);
    long head = index % states->value_heads, tail = max(run.first, run.end - states->max_decode_len);
    long key_size = states->key_size, value_size = states->value_size;
    long width = padded(key_size), height = padded(value_size);
    // A row of xbc is every head's x, then every group's B (the key), then every group's C (the query).
    long group = head / (states->value_heads / states->key_heads), values_width = states->value_heads * value_size;
    long key_column = values_width + group * key_size, query_column = key_column + states->key_heads * key_size;
    Pages live = find_pages(states, run.slot, 0, head);

    _Alignas(64) float state[height * width], key[width], query[width], value[height], deltas[height], results[height];
    memset(key, 0, sizeof key), memset(query, 0, sizeof query);
    memset(value, 0, sizeof value), memset(deltas, 0, sizeof deltas);
    load_state(states, live, run.first, state);

    for (long position = run.first, token = run.start; position < run.end; position++, token++) {
        if (position == tail) store_checkpoint(states, live, state, tail);
        const float *xbc = row_of(call->xbc, token), *x = xbc + head * value_size;
        memcpy(key, xbc + key_column, 4 * key_size), memcpy(query, xbc + query_column, 4 * key_size);
        float dt = row_of(call->dt, token)[head], log_decay = dt;
        if (call->beta) {
            float beta = call->beta[token * states->value_heads + head];
            memcpy(value, x, 4 * value_size);
            apply_delta_rule(states, state, expf(log_decay), beta, query, key, value, deltas, results);
        } else {
            float step = fminf(fmaxf(softplus(dt + call->dt_bias[head]), call->min_dt), call->max_dt);
            log_decay = -expf(call->a_log[head]) * step;
            float decay = expf(log_decay);
            for (long v = 0; v < value_size; v++) deltas[v] = step * x[v];
            for (long v = 0; v < height; v += LANES)
                store(results + v, advance_rows(state + v * width, width, decay, deltas + v, key, query));
            for (long v = 0; v < value_size; v++) results[v] += call->d[head] * x[v];
        }
        memcpy(call->out + token * values_width + head * value_size, results, 4 * value_size);

        if (position >= tail) store_ring_entry(states, live, position - tail, log_decay, key, deltas);
        long snapshot = snapshot_at(&states->batch, run.slot, position + 1);
        if (snapshot) store_checkpoint(states, find_pages(states, run.slot, snapshot, head), state, position + 1);
    }
}

int selective_scan(const ScanArgs *call) {
    long num_runs = count_runs(&call->states.batch);
    if (!states_are_current(&call->states, num_runs)) return 2;
    run_tasks(scan_head, call, num_runs * call->states.value_heads, 1);
    return 0;
}

typedef struct {
    float *y;
    Rows z;
    const float *weight;
    long num_tokens, num_groups, group_size;
    double eps;
} GatedNormArgs;

static void norm_group(const void *job, long index) {
    const GatedNormArgs *call = job;
    long size = call->group_size, column = index % call->num_groups * size;
    float *y = call->y + index * size;
    _Alignas(64) float gates[padded(size)];
    memset(gates, 0, sizeof gates);
    memcpy(gates, row_of(call->z, index / call->num_groups) + column, 4 * size);
    for (long i = 0; i < size; i += LANES) store(gates + i, silu(load(gates + i)));
    for (long i = 0; i < size; i++) gates[i] *= y[i];
    rms_norm(y, gates, call->weight + column, size, call->eps);
}

int gated_group_norm(const GatedNormArgs *call) {
    run_tasks(norm_group, call, call->num_tokens * call->num_groups, call->num_tokens > 4);
    return 0;
}
