// Gated DeltaNet between its projections: the convolution, the gates, the delta rule and the gated norm.
//
// One task takes one value head of one sequence, token by token, on a copy of the state that stays in the core's
// cache. A row of the state depends on no other row, so LANES rows at a time go through both passes of a token:
// their products with the key, then their update and their products with the query. Replaying a token costs a CPU
// as much as writing the state does, so every run moves the checkpoint up to its tail.
#include "matrix_state.h"
#include "team.h"

typedef struct {
    Rows qkv, z, b, a;
    float *out;
    const float *conv_weight, *a_log, *dt_bias, *norm_weight;
    States states;
    double eps;
} DeltaNetArgs;

INLINE long head_channels(const States *states) { return 2 * states->key_size + states->value_size; }

// The column of qkv at which a value head's query (part 0), key (1) or value (2) starts.
INLINE long part_column(const States *states, long head, long part) {
    long key_head = head / (states->value_heads / states->key_heads);
    long within_part = part == 2 ? head * states->value_size : key_head * states->key_size;
    return part * states->key_heads * states->key_size + within_part;
}

// Store the state after `position` tokens, and the window of the convolution's inputs that ends there.
static void store_state(const States *states, Pages target, const float *state, const float *window,
                        long position) {
    long channels = head_channels(states);
    store_checkpoint(states, target, state, position);
    for (long each = max(position - states->conv_width + 1, 0); each < position; each++)
        memcpy(target.history + each % states->history_len * channels, window + each % states->conv_width * channels,
               4 * channels);
}

static void run_head(const void *job, long index) {
    const DeltaNetArgs *call = job;
    const States *states = &call->states;
    Run run = find_run(&states->batch, index / states->value_heads);
    long head = index % states->value_heads, slot = run.slot, first = run.first, end = run.end;
    long tail = max(first, end - states->max_decode_len);
    long key_size = states->key_size, value_size = states->value_size, taps = states->conv_width;
    long channels = head_channels(states);
    long width = padded(key_size), height = padded(value_size), sizes[] = {key_size, key_size, value_size};
    Pages live = find_pages(states, slot, 0, head);

    // These are padded with zeros to whole vectors.
    _Alignas(64) float state[height * width], mixed[2 * width + height], deltas[height], results[height], gates[height];
    float *query = mixed, *key = mixed + width, *value = mixed + 2 * width;
    memset(gates, 0, sizeof gates);
    load_state(states, live, first, state);

    // The window holds each of the convolution's last inputs at its position modulo `taps`.
    float weights[taps][channels], window[taps][channels];
    memset(window, 0, sizeof window);
    for (long each = max(first - taps + 1, 0); each < first; each++)
        memcpy(window[each % taps], live.history + each % states->history_len * channels, 4 * channels);
    for (long part = 0; part < 3; part++) {
        const float *weight = call->conv_weight + part_column(states, head, part) * taps;
        for (long i = 0; i < sizes[part]; i++)
            for (long tap = 0; tap < taps; tap++) weights[tap][part * key_size + i] = weight[i * taps + tap];
    }

    for (long position = first, token = run.start; position < end; position++, token++) {
        if (position == tail) store_state(states, live, state, window[0], tail);
        memset(mixed, 0, sizeof mixed);
        for (long part = 0; part < 3; part++) {
            long offset = part * key_size;
            const float *input = row_of(call->qkv, token) + part_column(states, head, part);
            memcpy(window[position % taps] + offset, input, 4 * sizes[part]);
            for (long tap = 0; tap < taps; tap++) {
                const float *inputs = window[(position + 1 + tap) % taps] + offset, *weight = weights[tap] + offset;
                for (long i = 0; i < sizes[part]; i++) mixed[part * width + i] += inputs[i] * weight[i];
            }
        }
        for (long i = 0; i < 2 * width + height; i += LANES) store(mixed + i, silu(load(mixed + i)));
        float step = row_of(call->a, token)[head] + call->dt_bias[head];
        float log_decay = -expf(call->a_log[head]) * softplus(step);
        float decay = expf(log_decay), beta = 1 / (1 + expf(-row_of(call->b, token)[head]));
        apply_delta_rule(states, state, decay, beta, query, key, value, deltas, results);
        rms_norm(results, results, call->norm_weight, value_size, call->eps);
        memcpy(gates, row_of(call->z, token) + head * value_size, 4 * value_size);
        for (long v = 0; v < height; v += LANES) store(results + v, load(results + v) * silu(load(gates + v)));
        memcpy(call->out + (token * states->value_heads + head) * value_size, results, 4 * value_size);

        if (position >= tail) {
            store_ring_entry(states, live, position - tail, log_decay, key, deltas);
            memcpy(live.history + position % states->history_len * channels, window[position % taps], 4 * channels);
        }
        long snapshot = snapshot_at(&states->batch, slot, position + 1);
        if (snapshot) store_state(states, find_pages(states, slot, snapshot, head), state, window[0], position + 1);
    }
}

int gated_delta_net(const DeltaNetArgs *call) {
    long num_runs = count_runs(&call->states.batch);
    if (!states_are_current(&call->states, num_runs)) return 2;
    run_tasks(run_head, call, num_runs * call->states.value_heads, 1);
    return 0;
}
