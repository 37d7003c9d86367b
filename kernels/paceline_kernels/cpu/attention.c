// RoPE with the cache write, and causal attention over the paged KV cache.
//
// RoPE has one task for each token. Attention has one for each KV head and run of tokens of a sequence, so the
// run's queries share every key that is loaded. A task makes three passes: scores, BLOCK_N keys at a time; an
// exact softmax over each query's scores; and the weighted values, again BLOCK_N at a time. The first and last
// are GEMMs on BLOCK_M queries, in which a vector lane owns one output and sums in order, as in linear.c.
#include <stdatomic.h>
#include <stdlib.h>

#include "team.h"
#include "vector.h"

enum { BLOCK_N = 2 * LANES };  // keys that stay in L1 while a task's queries pass
enum { BLOCK_M = 6, VALUE_VECTORS = LANES == 16 ? 4 : 2 };  // a tile of outputs that fits in registers
enum { PREFETCH_KEYS = 32 };  // how far ahead: blocks are scattered, so the hardware prefetcher cannot follow
enum { MAX_RUN_TOKENS = 16, RUN_QUERIES = 48 };  // a run ends at whichever it reaches first

typedef struct {
    char *cache;  // [blocks, parts, KV heads, block size, head size]
    const float *scales;  // of the keys and the values if the cache is FP8; NULL if it is float32
    const int32_t *request_slots, *positions, *block_table;
    long table_stride, num_parts, num_kv_heads, block_size, head_size, num_heads, num_tokens;
} PagedCache;

// The address of a position's key (part 0) or value (the last part). An MLA cache has one part, which is both.
INLINE void *entry_at(const PagedCache *p, long token, long part, long kv_head, long position) {
    const int32_t *blocks = p->block_table + p->request_slots[token] * p->table_stride;
    long block = blocks[position >> __builtin_ctzl(p->block_size)], slot = position & (p->block_size - 1);
    long cache_row = ((block * p->num_parts + part) * p->num_kv_heads + kv_head) * p->block_size + slot;
    return p->cache + cache_row * p->head_size * (p->scales ? 1 : 4);
}

typedef union {
    float value;
    uint32_t bits;
} FloatBits;

enum { FP8_REBIAS = (127 - 7) << 3 };  // the difference between float32's exponent bias and E4M3's

// Round to the nearest E4M3 number, ties to even.
INLINE uint8_t to_fp8(float x) {
    FloatBits size = {fminf(fabsf(x), 448)};
    uint32_t normal = ((size.bits + 0x7FFFF + (size.bits >> 20 & 1)) >> 20) - FP8_REBIAS;
    return (x < 0) << 7 | (size.value < 0x1p-6f ? (uint32_t)rintf(size.value * 512) : normal);
}

static const float *from_fp8(float *restrict out, const uint8_t *codes, long size, float scale) {
    for (long i = 0; i < size; i++) {
        int32_t code = codes[i] & 127;
        float magnitude = code < 8 ? code * 0x1p-9f : (FloatBits){.bits = (code + FP8_REBIAS) << 20}.value;
        out[i] = magnitude * (codes[i] & 128 ? -scale : scale);
    }
    return out;
}

static void write_entry(const PagedCache *p, long token, long part, long kv_head, const float *x) {
    uint8_t *entry = entry_at(p, token, part, kv_head, p->positions[token]);
    if (p->scales)
        for (long i = 0; i < p->head_size; i++) entry[i] = to_fp8(x[i] / p->scales[part]);
    else
        memcpy(entry, x, 4 * p->head_size);
}

typedef struct {
    PagedCache paged;
    const float *qkv, *cos_sin, *query_norm_weight, *key_norm_weight, *query_scales;
    float *queries;
    long per_token, rotary_dim, interleaved, normalize_values, keys_as_values, gated;
    double query_eps, key_eps;
} RopeArgs;

static void rotate(const RopeArgs *call, float *out, const float *x, const float *cos, const float *norm_weight,
                   float eps) {
    long size = call->paged.head_size, pairs = call->rotary_dim / 2;
    float normed[size];
    if (norm_weight) rms_norm(normed, x, norm_weight, size, eps), x = normed;
    const float *sin = cos + size / 2, *high = x + pairs;
    if (call->interleaved) {
        for (long i = 0; i < pairs; i++) out[2 * i] = x[2 * i] * cos[i] - x[2 * i + 1] * sin[i];
        for (long i = 0; i < pairs; i++) out[2 * i + 1] = x[2 * i + 1] * cos[i] + x[2 * i] * sin[i];
    } else {
        for (long i = 0; i < pairs; i++) out[i] = x[i] * cos[i] - high[i] * sin[i];
        for (long i = 0; i < pairs; i++) out[pairs + i] = high[i] * cos[i] + x[i] * sin[i];
    }
    for (long i = 2 * pairs; i < size; i++) out[i] = x[i];
}

static void rope_token(const void *job, long token) {
    const RopeArgs *call = job;
    const PagedCache *p = &call->paged;
    long size = p->head_size, to_value = call->keys_as_values ? 0 : p->num_kv_heads * size;
    long query_stride = call->gated ? 2 * size : size;
    const float *x = call->qkv + token * (p->num_heads * query_stride + p->num_kv_heads * size + to_value);
    const float *cos = call->cos_sin + (call->per_token ? token : p->positions[token]) * size;
    float *queries = call->queries + token * p->num_heads * size;
    for (long head = 0; head < p->num_heads; head++, x += query_stride)
        rotate(call, queries + head * size, x, cos, call->query_norm_weight, call->query_eps);
    if (call->query_scales)
        for (long i = 0; i < p->num_heads * size; i++) queries[i] *= call->query_scales[p->positions[token]];
    for (long head = 0; head < p->num_kv_heads; head++, x += size) {
        float key[size], ones[size], normed_value[size];
        const float *value = x + to_value;
        rotate(call, key, x, cos, call->key_norm_weight, call->key_eps);
        if (call->normalize_values) {
            for (long i = 0; i < size; i++) ones[i] = 1;
            rms_norm(normed_value, value, ones, size, call->key_eps), value = normed_value;
        }
        write_entry(p, token, 0, head, key);
        write_entry(p, token, 1, head, value);
    }
}

int rope_and_cache(const RopeArgs *call) {
    run_tasks(rope_token, call, call->paged.num_tokens, call->paged.num_tokens > 4);
    return 0;
}

typedef struct {
    PagedCache paged;
    const float *queries, *sinks;
    const int32_t *lookahead;
    const float *bias;  // [buckets, heads], or NULL: T5's relative position bias
    const int32_t *buckets;  // by a key's distance from its query
    float *out;
    long window, chunk_size;
    double scale, soft_cap;
} AttentionArgs;

typedef struct {
    AttentionArgs call;
    const int32_t *run_starts;
    atomic_int *failed;
} AttentionJob;

// Copy BLOCK_N keys so that each has a lane, and each of their dimensions two vectors.
static void transpose_keys(Floats transposed[][2], const float *const *keys, long size) {
    for (int v = 0; v < 2; v++, keys += LANES) {
        long d = 0;
        for (; d + LANES <= size; d += LANES) {
            Floats square[LANES];
            UNROLLED for (int i = 0; i < LANES; i++)
                square[i] = load(keys[i] + d), __builtin_prefetch(keys[i + PREFETCH_KEYS] + d);
            transpose(square);
            UNROLLED for (int i = 0; i < LANES; i++) transposed[d + i][v] = square[i];
        }
        for (; d < size; d++)
            for (int i = 0; i < LANES; i++) transposed[d][v][i] = keys[i][d];
    }
}

INLINE Floats apply_soft_cap(Floats scores, float cap) {
    Floats small = exp_nonpositive((Floats)((Bits)(scores * (2 / cap)) | 0x80000000));
    Floats size = cap * (1 - small) / (1 + small);
    return select_lanes(scores < 0, -size, size);
}

// One query of a task.
typedef struct {
    const float *vector;
    float *scores, *out;
    long from, to;  // the keys that it sees
} Query;

INLINE void score_tile(const AttentionArgs *call, const Query *queries, Floats keys[][2], long tile, const int rows) {
    Floats sums[BLOCK_M][2] = {0};
    for (long d = 0; d < call->paged.head_size; d++)
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int v = 0; v < 2; v++)
                sums[r][v] = multiply_add(splat(queries[r].vector[d]), keys[d][v], sums[r][v]);
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < 2; v++)
            store(queries[r].scores + tile + v * LANES, sums[r][v] * (float)call->scale);
}

// Turn scores[from, to) into unnormalised softmax weights, and the rest of `width` into zeros.
// Return their sum, with the sink's.
static float softmax_weights(float *scores, long from, long to, long width, float sink) {
    long first = from / LANES * LANES, end = ceil_div(to, LANES) * LANES;
    memset(scores, 0, 4 * first), memset(scores + end, 0, 4 * (width - end));
    for (long i = first; i < from; i++) scores[i] = -INFINITY;
    for (long i = to; i < end; i++) scores[i] = -INFINITY;
    Floats maxima = splat(sink), row_sum = {0};
    for (long i = first; i < end; i += LANES) maxima = maximum(load(scores + i), maxima);
    float row_max = max_lane(maxima);
    for (long i = first; i < end; i += LANES) {
        Floats weights = exp_nonpositive(load(scores + i) - row_max);
        store(scores + i, weights), row_sum += weights;
    }
    return sum_lanes(row_sum) + exp_nonpositive(splat(sink - row_max))[0];
}

INLINE void add_vectors(const Query *queries, const float *const *values, long tile, long d, int prefetch,
                        const int rows, const int vectors) {
    Floats sums[BLOCK_M][VALUE_VECTORS], value[VALUE_VECTORS];
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = load(queries[r].out + d + v * LANES);
    _Pragma("GCC unroll 1") for (long i = tile; i < tile + BLOCK_N; i++) {
        UNROLLED for (int v = 0; v < vectors; v++) {
            value[v] = load(values[i] + d + v * LANES);
            if (prefetch) __builtin_prefetch(values[i + PREFETCH_KEYS] + d + v * LANES);
        }
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int v = 0; v < vectors; v++)
                sums[r][v] = multiply_add(splat(queries[r].scores[i]), value[v], sums[r][v]);
    }
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < vectors; v++) store(queries[r].out + d + v * LANES, sums[r][v]);
}

INLINE void value_tile(const Query *queries, const float *const *values, long tile, long size, int prefetch,
                       const int rows) {
    long d = 0;
    for (; d + VALUE_VECTORS * LANES <= size; d += VALUE_VECTORS * LANES)
        add_vectors(queries, values, tile, d, prefetch, rows, VALUE_VECTORS);
    for (; d + LANES <= size; d += LANES) add_vectors(queries, values, tile, d, prefetch, rows, 1);
    for (; d < size; d++)
        for (int r = 0; r < rows; r++)
            for (long i = tile; i < tile + BLOCK_N; i++) queries[r].out[d] += queries[r].scores[i] * values[i][d];
}

// Call a tile's function with a constant row count, which lets the compiler keep its sums in registers.
#define WITH_ROWS(rows, function, ...)            \
    switch (rows) {                               \
        case 1: function(__VA_ARGS__, 1); break;  \
        case 2: function(__VA_ARGS__, 2); break;  \
        case 3: function(__VA_ARGS__, 3); break;  \
        case 4: function(__VA_ARGS__, 4); break;  \
        case 5: function(__VA_ARGS__, 5); break;  \
        default: function(__VA_ARGS__, BLOCK_M);  \
    }

static void compute_scores(const AttentionArgs *call, const Query *queries, long count, const float *const *keys,
                           long width) {
    Floats transposed[call->paged.head_size][2];
    for (long tile = 0; tile < width; tile += BLOCK_N) {
        transpose_keys(transposed, keys + tile, call->paged.head_size);
        for (long q = 0; q < count; q += BLOCK_M) WITH_ROWS(count - q, score_tile, call, queries + q, transposed, tile)
    }
}

// A key that a query does not see has a weight of zero, which leaves its sums as they are.
static void add_values(const Query *queries, long count, const float *const *values, long width, long size) {
    for (long tile = 0; tile < width; tile += BLOCK_N)
        for (long q = 0; q < count; q += BLOCK_M)
            WITH_ROWS(count - q, value_tile, queries + q, values, tile, size, q == 0)
}

// The first position that a query at `position` attends to.
INLINE long first_visible(const AttentionArgs *call, long position) {
    return max(position + 1 - call->window, position - position % call->chunk_size);
}

// The position after the last that a token attends to.
INLINE long visible_end(const AttentionArgs *call, long token) {
    return call->paged.positions[token] + 1 + (call->lookahead ? call->lookahead[token] : 0);
}

// One task: a run of tokens, for the query heads that share one KV head.
static void attend(const void *job, long index) {
    const AttentionJob *runs = job;
    const AttentionArgs *call = &runs->call;
    const PagedCache *p = &call->paged;
    long run = index / p->num_kv_heads, kv_head = index % p->num_kv_heads, size = p->head_size;
    long group_size = p->num_heads / p->num_kv_heads;
    long token = runs->run_starts[run], tokens = runs->run_starts[run + 1] - token, count = tokens * group_size;
    long low = first_visible(call, p->positions[token]), high = visible_end(call, token + tokens - 1);
    // Tiles start at fixed positions, so that a key meets the same lane in any run.
    long origin = low / BLOCK_N * BLOCK_N, width = ceil_div(high - origin, BLOCK_N) * BLOCK_N;

    // Positions outside [low, high) may be unwritten or freed, so they repeat the nearest key and get no weight.
    long stride = width + 16;  // of the scores; staggers cache sets
    long floats = count * stride + (p->scales ? 2 * size * width : 0);  // scores, then dequantised FP8 keys and values
    long bytes = (2 * width + PREFETCH_KEYS) * sizeof(float *) + floats * sizeof(float);
    const float **keys = aligned_alloc(64, ceil_div(bytes, 64) * 64);
    if (!keys) {
        *runs->failed = 1;
        return;
    }
    const float **values = keys + width;
    float *scores = (float *)(values + width + PREFETCH_KEYS), row_sum[count];
    long to_value = entry_at(p, token, p->num_parts - 1, 0, low) - entry_at(p, token, 0, 0, low);
    for (long i = 0; i < width; i++) {
        keys[i] = entry_at(p, token, 0, kv_head, min(max(origin + i, low), high - 1));
        values[i] = (const float *)((const char *)keys[i] + to_value);
        if (!p->scales) continue;
        float *dequantized = scores + count * stride + 2 * i * size;
        keys[i] = from_fp8(dequantized, (const uint8_t *)keys[i], size, p->scales[0]);
        values[i] = from_fp8(dequantized + size, (const uint8_t *)values[i], size, p->scales[1]);
    }
    for (long i = 0; i < PREFETCH_KEYS; i++) values[width + i] = values[width - 1];
    Query queries[count];
    for (long q = 0; q < count; q++) {
        long own = token + q / group_size, at = (own * p->num_heads + kv_head * group_size + q % group_size) * size;
        queries[q] = (Query){call->queries + at, scores + q * stride, call->out + at,
                             first_visible(call, p->positions[own]) - origin, visible_end(call, own) - origin};
        memset(queries[q].out, 0, 4 * size);
    }

    compute_scores(call, queries, count, keys, width);
    for (long q = 0; q < count; q++) {
        long head = kv_head * group_size + q % group_size, from = queries[q].from, to = queries[q].to;
        float *row = queries[q].scores;
        if (call->soft_cap)
            for (long i = 0; i < to; i += LANES) store(row + i, apply_soft_cap(load(row + i), call->soft_cap));
        if (call->bias)  // the last key is the query's own
            for (long i = from; i < to; i++) row[i] += call->bias[call->buckets[to - 1 - i] * p->num_heads + head];
        row_sum[q] = softmax_weights(row, from, to, width, call->sinks ? call->sinks[head] : -INFINITY);
    }
    add_values(queries, count, values, width, size);
    for (long q = 0; q < count; q++)
        for (long d = 0; d < size; d++) queries[q].out[d] /= row_sum[q];
    free(keys);
}

int paged_attention(const AttentionArgs *call) {
    const PagedCache *p = &call->paged;
    int32_t starts[p->num_tokens + 1];
    long runs = 0, run_tokens = min(ceil_div(RUN_QUERIES * p->num_kv_heads, p->num_heads), MAX_RUN_TOKENS);
    for (long t = 0; t < p->num_tokens; t++) {
        int follows = t && p->request_slots[t] == p->request_slots[t - 1] &&
                      p->positions[t] == p->positions[t - 1] + 1;
        if (!follows || t - starts[runs - 1] == run_tokens) starts[runs++] = t;
    }
    starts[runs] = p->num_tokens;
    atomic_int failed = 0;
    run_tasks(attend, &(AttentionJob){*call, starts, &failed}, runs * p->num_kv_heads, 1);
    return failed;
}
