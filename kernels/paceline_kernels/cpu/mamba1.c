// The selective scan of the first Mamba. recurrent/mamba1.py has the formulas, and the rows of a page.
//
// One task takes one page of channels of one sequence, token by token. The channels lie along the vectors, so each of
// the state's rows is one exponential and two multiply-adds a vector.
#include "recurrent.h"
#include "team.h"

enum { PAGE_CHANNELS = 64 };  // as in recurrent/mamba1.py

typedef float Row[PAGE_CHANNELS];

// What one token adds to a state: three rows of a page.
typedef struct {
    Row step, delta, key;
} Entry;

typedef struct {
    Rows x, z, dt, b, c;
    float *out;
    const float *decay_rates, *dt_bias, *d;  // the first is -exp(A_log), as [state size, channels]
    long channels, state_size, max_decode_len;
    Paged pages;
    Batch batch;
} Mamba1Args;

INLINE int32_t *cursor_of(Row *page, long state_size) { return (int32_t *)page[state_size]; }

INLINE void advance(Row *state, Row *rates, long state_size, const Entry *entry) {
    for (long n = 0; n < state_size; n++)
        for (long i = 0; i < PAGE_CHANNELS; i += LANES) {
            Floats decayed = load(state[n] + i) * exp_nonpositive(load(rates[n] + i) * load(entry->step + i));
            store(state[n] + i, multiply_add(splat(entry->key[n]), load(entry->delta + i), decayed));
        }
}

static void store_state(Row *page, Row *state, long state_size, long position) {
    memcpy(page, state, state_size * sizeof(Row));
    *cursor_of(page, state_size) = position;
}

static void scan_page(const void *job, long index) {
    const Mamba1Args *call = job;
    long num_pages = ceil_div(call->channels, PAGE_CHANNELS), page = index % num_pages, size = call->state_size;
    long column = page * PAGE_CHANNELS, count = min(PAGE_CHANNELS, call->channels - column);
    Run run = find_run(&call->batch, index / num_pages);
    long tail = max(run.first, run.end - call->max_decode_len);
    Row *live = find_page(&call->pages, &call->batch, run.slot, 0, page);
    Entry *entries = (Entry *)(live + size + 1), entry = {0};

    _Alignas(64) Row state[size], rates[size], sums, gates = {0};
    memset(state, 0, sizeof state), memset(rates, 0, sizeof rates);
    for (long n = 0; n < size; n++) memcpy(rates[n], call->decay_rates + n * call->channels + column, 4 * count);
    long cursor = run.first ? *cursor_of(live, size) : 0;
    if (cursor) memcpy(state, live, sizeof state);
    for (long each = 0; each < run.first - cursor; each++) advance(state, rates, size, entries + each);

    for (long position = run.first, token = run.start; position < run.end; position++, token++) {
        if (position == tail) store_state(live, state, size, tail);
        const float *x = row_of(call->x, token) + column, *dt = row_of(call->dt, token) + column;
        for (long i = 0; i < count; i++) entry.step[i] = softplus(dt[i] + call->dt_bias[column + i]);
        for (long i = 0; i < count; i++) entry.delta[i] = entry.step[i] * x[i];
        memcpy(entry.key, row_of(call->b, token), 4 * size);
        advance(state, rates, size, &entry);

        memset(sums, 0, sizeof sums);
        for (long n = 0; n < size; n++) {
            float query = row_of(call->c, token)[n];
            for (long i = 0; i < PAGE_CHANNELS; i++) sums[i] += state[n][i] * query;
        }
        memcpy(gates, row_of(call->z, token) + column, 4 * count);
        for (long i = 0; i < count; i += LANES) store(gates + i, silu(load(gates + i)));
        float *out = call->out + token * call->channels + column;
        for (long i = 0; i < count; i++) out[i] = (sums[i] + call->d[column + i] * x[i]) * gates[i];

        if (position >= tail) entries[position - tail] = entry;
        long snapshot = snapshot_at(&call->batch, run.slot, position + 1);
        if (snapshot)
            store_state(find_page(&call->pages, &call->batch, run.slot, snapshot, page), state, size, position + 1);
    }
}

int mamba1_scan(const Mamba1Args *call) {
    long num_runs = count_runs(&call->batch), num_pages = ceil_div(call->channels, PAGE_CHANNELS);
    for (long index = 0; index < num_runs * num_pages; index++) {
        Run run = find_run(&call->batch, index / num_pages);
        Row *live = find_page(&call->pages, &call->batch, run.slot, 0, index % num_pages);
        long replayed = run.first ? run.first - *cursor_of(live, call->state_size) : 0;
        if (replayed < 0 || replayed > call->max_decode_len) return 2;  // the state is not of this position
    }
    run_tasks(scan_page, call, num_runs * num_pages, 1);
    return 0;
}
