// Gated DeltaNet between its projections: the convolution, the gates, the delta rule and the gated norm.
//
// One task takes one value head of one sequence, token by token, on a copy of the state that stays in the core's
// cache. A row of the state depends on no other row, so LANES rows at a time go through both passes of a token:
// their products with the key, then their update and their products with the query. Replaying a token costs a CPU
// as much as writing the state does, so every run moves the checkpoint up to its tail.
#include "team.h"
#include "vector.h"

enum { CURSOR_BYTES = 16 };
static const float L2_NORM_EPS = 1e-6f;

typedef struct {
    const float *first;
    long stride;
} Rows;

typedef struct {
    char *pages;
    long block_stride, page_stride, pages_per_block, first;  // the strides are in bytes
} Paged;

typedef struct {
    Rows qkv, z, b, a;
    float *out;
    const float *conv_weight, *a_log, *dt_bias, *norm_weight;
    long key_heads, value_heads, key_size, value_size, conv_width, max_decode_len, ring_len, history_len;
    Paged checkpoints, rings;
    const int32_t *query_start_loc, *request_slots, *positions, *block_table, *snapshot_positions;
    long num_seqs, slot_stride, state_stride, num_snapshots;
    double eps;
} DeltaNetArgs;

// One value head's pages, as recurrent/state.py describes them.
typedef struct {
    float *checkpoint;
    int32_t *cursor;
    float *log_decays, *keys, *deltas, *history;
} Pages;

INLINE long padded(long size) { return ceil_div(size, LANES) * LANES; }
INLINE long head_channels(const DeltaNetArgs *call) { return 2 * call->key_size + call->value_size; }

static char *find_page(const Paged *paged, const int32_t *blocks, long head) {
    long page = paged->first + head, block = blocks[page / paged->pages_per_block];
    return paged->pages + block * paged->block_stride + page % paged->pages_per_block * paged->page_stride;
}

// State 0 of a slot is the live one, and its snapshots follow.
static Pages find_pages(const DeltaNetArgs *call, long slot, long state, long head) {
    const int32_t *blocks = call->block_table + slot * call->slot_stride + state * call->state_stride;
    char *ring = find_page(&call->rings, blocks, head);
    float *log_decays = (float *)(ring + CURSOR_BYTES), *keys = log_decays + call->ring_len;
    float *deltas = keys + call->ring_len * call->key_size, *history = deltas + call->ring_len * call->value_size;
    float *checkpoint = (float *)find_page(&call->checkpoints, blocks, head);
    return (Pages){checkpoint, (int32_t *)ring, log_decays, keys, deltas, history};
}

// The column of qkv at which a value head's query (part 0), key (1) or value (2) starts.
INLINE long part_column(const DeltaNetArgs *call, long head, long part) {
    long key_head = head / (call->value_heads / call->key_heads);
    return part * call->key_heads * call->key_size + (part == 2 ? head * call->value_size : key_head * call->key_size);
}

INLINE Floats silu(Floats x) {
    Floats small = exp_nonpositive((Floats)((Bits)x | 0x80000000));
    return x * select_lanes(x < 0, small, splat(1)) / (1 + small);
}

static void scale_to_length(float *x, long size, float length) {
    Floats squares = {0};
    for (long i = 0; i < size; i += LANES) squares = multiply_add(load(x + i), load(x + i), squares);
    float scale = length / sqrtf(sum_lanes(squares) + L2_NORM_EPS);
    for (long i = 0; i < size; i++) x[i] *= scale;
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

INLINE Floats multiply_rows(const float *rows, long width, const float *key) {
    Floats sums[LANES];
    UNROLLED for (int row = 0; row < LANES; row++) sums[row] = splat(0);
    for (long i = 0; i < width; i += LANES)
        UNROLLED for (int row = 0; row < LANES; row++)
            sums[row] = multiply_add(load(rows + row * width + i), load(key + i), sums[row]);
    return sum_each(sums);
}

// Store the state after `position` tokens, and the window of the convolution's inputs that ends there.
static void store_state(const DeltaNetArgs *call, Pages target, const float *state, const float *window,
                        long position) {
    long size = call->key_size, channels = head_channels(call);
    for (long v = 0; v < call->value_size; v++)
        memcpy(target.checkpoint + v * size, state + v * padded(size), 4 * size);
    *target.cursor = position;
    for (long each = max(position - call->conv_width + 1, 0); each < position; each++)
        memcpy(target.history + each % call->history_len * channels, window + each % call->conv_width * channels,
               4 * channels);
}

static void run_head(const void *job, long index) {
    const DeltaNetArgs *call = job;
    long seq = index / call->value_heads, head = index % call->value_heads;
    long start = call->query_start_loc[seq], stop = call->query_start_loc[seq + 1];
    long slot = call->request_slots[start], first = call->positions[start], end = first + stop - start;
    long tail = max(first, end - call->max_decode_len);
    long key_size = call->key_size, value_size = call->value_size, taps = call->conv_width;
    long channels = head_channels(call);
    long width = padded(key_size), height = padded(value_size), sizes[] = {key_size, key_size, value_size};
    Pages live = find_pages(call, slot, 0, head);

    // These are padded with zeros to whole vectors.
    _Alignas(64) float state[height * width], mixed[2 * width + height], deltas[height], results[height], gates[height];
    float *query = mixed, *key = mixed + width, *value = mixed + 2 * width;
    memset(mixed, 0, sizeof mixed), memset(deltas, 0, sizeof deltas), memset(gates, 0, sizeof gates);
    long cursor = first ? *live.cursor : 0;
    if (!cursor || width > key_size || height > value_size) memset(state, 0, sizeof state);
    for (long v = 0; cursor && v < value_size; v++)
        memcpy(state + v * width, live.checkpoint + v * key_size, 4 * key_size);
    for (long entry = 0; entry < first - cursor; entry++) {
        float decay = expf(live.log_decays[entry]);
        memcpy(key, live.keys + entry * key_size, 4 * key_size);
        memcpy(deltas, live.deltas + entry * value_size, 4 * value_size);
        for (long v = 0; v < height; v += LANES) advance_rows(state + v * width, width, decay, deltas + v, key, NULL);
    }

    // The window holds each of the convolution's last inputs at its position modulo `taps`.
    float weights[taps][channels], window[taps][channels];
    memset(window, 0, sizeof window);
    for (long each = max(first - taps + 1, 0); each < first; each++)
        memcpy(window[each % taps], live.history + each % call->history_len * channels, 4 * channels);
    for (long part = 0; part < 3; part++) {
        const float *weight = call->conv_weight + part_column(call, head, part) * taps;
        for (long i = 0; i < sizes[part]; i++)
            for (long tap = 0; tap < taps; tap++) weights[tap][part * key_size + i] = weight[i * taps + tap];
    }

    for (long position = first, token = start; position < end; position++, token++) {
        if (position == tail) store_state(call, live, state, window[0], tail);
        memset(mixed, 0, sizeof mixed);
        for (long part = 0; part < 3; part++) {
            long offset = part * key_size;
            const float *input = call->qkv.first + token * call->qkv.stride + part_column(call, head, part);
            memcpy(window[position % taps] + offset, input, 4 * sizes[part]);
            for (long tap = 0; tap < taps; tap++) {
                const float *inputs = window[(position + 1 + tap) % taps] + offset, *weight = weights[tap] + offset;
                for (long i = 0; i < sizes[part]; i++) mixed[part * width + i] += inputs[i] * weight[i];
            }
        }
        for (long i = 0; i < 2 * width + height; i += LANES) store(mixed + i, silu(load(mixed + i)));
        scale_to_length(query, width, 1 / sqrtf(key_size)), scale_to_length(key, width, 1);
        float step = call->a.first[token * call->a.stride + head] + call->dt_bias[head];
        float log_decay = -expf(call->a_log[head]) * (fmaxf(step, 0) + log1pf(expf(-fabsf(step))));
        float decay = expf(log_decay), beta = 1 / (1 + expf(-call->b.first[token * call->b.stride + head]));

        for (long v = 0; v < height; v += LANES) {
            store(deltas + v, beta * (load(value + v) - decay * multiply_rows(state + v * width, width, key)));
            store(results + v, advance_rows(state + v * width, width, decay, deltas + v, key, query));
        }
        rms_norm(results, results, call->norm_weight, value_size, call->eps);
        memcpy(gates, call->z.first + token * call->z.stride + head * value_size, 4 * value_size);
        for (long v = 0; v < height; v += LANES) store(results + v, load(results + v) * silu(load(gates + v)));
        memcpy(call->out + (token * call->value_heads + head) * value_size, results, 4 * value_size);

        if (position >= tail) {
            live.log_decays[position - tail] = log_decay;
            memcpy(live.keys + (position - tail) * key_size, key, 4 * key_size);
            memcpy(live.deltas + (position - tail) * value_size, deltas, 4 * value_size);
            memcpy(live.history + position % call->history_len * channels, window[position % taps], 4 * channels);
        }
        for (long each = 0; each < call->num_snapshots; each++)
            if (call->snapshot_positions[slot * call->num_snapshots + each] == position + 1)
                store_state(call, find_pages(call, slot, 1 + each, head), state, window[0], position + 1);
    }
}

int gated_delta_net(const DeltaNetArgs *call) {
    long num_seqs = 0;
    for (; num_seqs < call->num_seqs; num_seqs++) {
        long start = call->query_start_loc[num_seqs];
        if (start == call->query_start_loc[num_seqs + 1]) break;  // only padding follows
        long first = call->positions[start];
        for (long head = 0; first && head < call->value_heads; head++) {
            long replayed = first - *find_pages(call, call->request_slots[start], 0, head).cursor;
            if (replayed < 0 || replayed > call->ring_len) return 2;  // the state is not of this position
        }
    }
    run_tasks(run_head, call, num_seqs * call->value_heads, 1);
    return 0;
}
