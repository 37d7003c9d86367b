// RoPE with the cache write, and causal attention over the paged cache.
#include <stdatomic.h>
#include <stdlib.h>

#include "team.h"
#include "vector.h"

enum { SPAN = 16 };  // keys that stay in L1 while a task's queries pass; a multiple of LANES
enum { AHEAD = 2 * SPAN };  // how far ahead keys and values are fetched
enum { RUN_TOKENS = 8 };  // the most tokens of one row that a task takes

typedef struct {
    char *cache;
    const float *scales;  // of the keys and the values if the cache is FP8; NULL if it is float32
    const int32_t *rows, *positions, *block_table;
    long table_width, parts, kv_heads, block_size, head_size, heads, tokens;
} Paged;

// A position's key (part 0) or value (the last part). A latent cache has one part, which is both.
INLINE void *entry_at(const Paged *p, long token, long part, long kv_head, long position) {
    const int32_t *blocks = p->block_table + p->rows[token] * p->table_width;
    long block = blocks[position >> __builtin_ctzl(p->block_size)], slot = position & (p->block_size - 1);
    long line = ((block * p->parts + part) * p->kv_heads + kv_head) * p->block_size + slot;
    return p->cache + line * p->head_size * (p->scales ? 1 : 4);
}

typedef union {
    float value;
    uint32_t bits;
} Word;

enum { FP8_REBIAS = (127 - 7) << 3 };  // e4m3's exponent, counted as float32's

// The nearest e4m3 number, ties to even.
INLINE uint8_t to_fp8(float x) {
    Word size = {fminf(fabsf(x), 448)};
    uint32_t normal = ((size.bits + 0x7FFFF + (size.bits >> 20 & 1)) >> 20) - FP8_REBIAS;
    return (x < 0) << 7 | (size.value < 0x1p-6f ? (uint32_t)rintf(size.value * 512) : normal);
}

static const float *from_fp8(float *restrict out, const uint8_t *codes, long size, float scale) {
    for (long i = 0; i < size; i++) {
        int32_t code = codes[i] & 127;
        float magnitude = code < 8 ? code * 0x1p-9f : (Word){.bits = (code + FP8_REBIAS) << 20}.value;
        out[i] = magnitude * (codes[i] & 128 ? -scale : scale);
    }
    return out;
}

static void write_entry(const Paged *p, long token, long part, long kv_head, const float *x) {
    uint8_t *entry = entry_at(p, token, part, kv_head, p->positions[token]);
    if (p->scales)
        for (long i = 0; i < p->head_size; i++) entry[i] = to_fp8(x[i] / p->scales[part]);
    else
        memcpy(entry, x, 4 * p->head_size);
}

typedef struct {
    Paged paged;
    const float *qkv, *cos_sin, *query_gain, *key_gain;
    float *queries;
    long per_token;
    double query_eps, key_eps;
} Rope;

static void rotate(float *out, const float *x, const float *cos, long size, const float *gain, float eps) {
    float normed[size];
    if (gain) rms_norm(normed, x, gain, size, eps), x = normed;
    const float *sin = cos + size / 2, *high = x + size / 2;
    for (long i = 0; i < size / 2; i++) out[i] = x[i] * cos[i] - high[i] * sin[i];
    for (long i = 0; i < size / 2; i++) out[size / 2 + i] = high[i] * cos[i] + x[i] * sin[i];
}

static void rope_token(const void *job, long token) {
    const Rope *call = job;
    const Paged *p = &call->paged;
    long size = p->head_size;
    const float *x = call->qkv + token * (p->heads + 2 * p->kv_heads) * size;
    const float *cos = call->cos_sin + (call->per_token ? token : p->positions[token]) * size;
    float *queries = call->queries + token * p->heads * size;
    for (long head = 0; head < p->heads; head++, x += size)
        rotate(queries + head * size, x, cos, size, call->query_gain, call->query_eps);
    for (long head = 0; head < p->kv_heads; head++, x += size) {
        float key[size];
        rotate(key, x, cos, size, call->key_gain, call->key_eps);
        write_entry(p, token, 0, head, key);
        write_entry(p, token, 1, head, x + p->kv_heads * size);
    }
}

int rope_and_cache(const Rope *call) {
    run_tasks(rope_token, call, call->paged.tokens, call->paged.tokens > 4);
    return 0;
}

typedef struct {
    Paged paged;
    const float *queries, *sinks;
    float *out;
    long window, chunk_size;
    double scale, soft_cap;
} Attention;

typedef struct {
    Attention call;
    const int32_t *run_starts;
    atomic_int *failed;
} Runs;

INLINE Floats dot_each(const float *query, const float *const keys[LANES], const long size) {
    Floats sums[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) sums[i] = splat(0);
    long d = 0;
    _Pragma("GCC unroll 1") for (; d + LANES <= size; d += LANES)
        UNROLLED for (int i = 0; i < LANES; i++)
            sums[i] = multiply_add(load(query + d), load(keys[i] + d), sums[i]);
    Floats dots = sum_each(sums);
    for (; d < size; d++)
        for (int i = 0; i < LANES; i++) dots[i] += query[d] * keys[i][d];
    return dots;
}

INLINE Floats capped(Floats scores, float cap) {
    Floats small = exponential((Floats)((Bits)(scores * (2 / cap)) | 0x80000000));
    Floats size = cap * (1 - small) / (1 + small);
    return choose(scores < 0, -size, size);
}

// Turn scores[from, to) into weights, and return their sum with the sink's. Both ends are padded with zeros.
static float soften(float *scores, long from, long to, float sink) {
    long first = from / LANES * LANES, end = ceil_div(to, LANES) * LANES;
    for (long i = first; i < from; i++) scores[i] = -INFINITY;
    for (long i = to; i < end; i++) scores[i] = -INFINITY;
    Floats peaks = splat(sink), mass = {0};
    for (long i = first; i < end; i += LANES) peaks = greater(load(scores + i), peaks);
    float peak = highest_lane(peaks);
    for (long i = first; i < end; i += LANES) {
        Floats weights = exponential(load(scores + i) - peak);
        store(scores + i, weights), mass += weights;
    }
    return sum_lanes(mass) + exponential(splat(sink - peak))[0];
}

INLINE void add_vectors(float *out, const float *weights, const float *const *values, long count, long d,
                        const int vectors) {
    Floats sums[8];
    UNROLLED for (int v = 0; v < vectors; v++) sums[v] = load(out + d + v * LANES);
    for (long i = 0; i < count; i++)
        UNROLLED for (int v = 0; v < vectors; v++)
            sums[v] = multiply_add(splat(weights[i]), load(values[i] + d + v * LANES), sums[v]);
    UNROLLED for (int v = 0; v < vectors; v++) store(out + d + v * LANES, sums[v]);
}

INLINE void add_values(float *out, const float *weights, const float *const *values, long count, long size) {
    long d = 0;
    for (; d + 8 * LANES <= size; d += 8 * LANES) add_vectors(out, weights, values, count, d, 8);
    for (; d + 4 * LANES <= size; d += 4 * LANES) add_vectors(out, weights, values, count, d, 4);
    for (; d + LANES <= size; d += LANES) add_vectors(out, weights, values, count, d, 1);
    for (; d < size; d++)
        for (long i = 0; i < count; i++) out[d] += weights[i] * values[i][d];
}

// Pages lie scattered, so the hardware cannot foresee the next. Each query fetches `share` of a coming span.
INLINE void fetch_share(const float *const span[SPAN], long query, long share, long size) {
    for (long i = query * share; i < least((query + 1) * share, SPAN); i++)
        for (long d = 0; d < size; d += 16) __builtin_prefetch(span[i] + d);
}

// The first position that a query at `position` attends to.
INLINE long first_visible(const Attention *call, long position) {
    return most(position + 1 - call->window, position - position % call->chunk_size);
}

// One run of tokens, for the query heads that share one KV head.
static void attend(const void *job, long index) {
    const Runs *runs = job;
    const Attention *call = &runs->call;
    const Paged *p = &call->paged;
    long run = index / p->kv_heads, kv_head = index % p->kv_heads, size = p->head_size;
    long group = p->heads / p->kv_heads;
    long token = runs->run_starts[run], tokens = runs->run_starts[run + 1] - token, count = tokens * group;
    long low = first_visible(call, p->positions[token]), high = p->positions[token] + tokens;
    // Spans start at fixed positions, so that a key meets the same lane in any run.
    long origin = low / SPAN * SPAN, width = ceil_div(high - origin, SPAN) * SPAN;

    // Places outside [low, high) may be unwritten or freed, so they repeat the nearest key and get no weight.
    long floats = (count + (p->scales ? 2 * size : 0)) * width;  // scores, then what FP8 widens to
    const float **keys = malloc((2 * width + AHEAD) * sizeof *keys + floats * sizeof(float));
    if (!keys) {
        *runs->failed = 1;
        return;
    }
    const float **values = keys + width;
    float *scores = (float *)(values + width + AHEAD), mass[count];
    long to_value = entry_at(p, token, p->parts - 1, 0, low) - entry_at(p, token, 0, 0, low);
    for (long i = 0; i < width; i++) {
        keys[i] = entry_at(p, token, 0, kv_head, least(most(origin + i, low), high - 1));
        values[i] = (const float *)((const char *)keys[i] + to_value);
        if (!p->scales) continue;
        float *widened = scores + count * width + 2 * i * size;
        keys[i] = from_fp8(widened, (const uint8_t *)keys[i], size, p->scales[0]);
        values[i] = from_fp8(widened + size, (const uint8_t *)values[i], size, p->scales[1]);
    }
    for (long i = 0; i < AHEAD; i++) values[width + i] = values[width - 1];
    struct { long at, from, to; } views[count];  // each query's offset, and the keys that it sees
    for (long q = 0; q < count; q++) {
        long own = token + q / group, end = p->positions[own] + 1;
        views[q].at = (own * p->heads + kv_head * group + q % group) * size;
        views[q].from = first_visible(call, end - 1) - origin, views[q].to = end - origin;
        memset(call->out + views[q].at, 0, 4 * size);
    }

    long share = ceil_div(SPAN, count);
    for (long span = 0; span < width; span += SPAN)
        for (long q = 0; q < count; q++) {
            fetch_share(keys + span + AHEAD, q, share, size);
            const float *query = call->queries + views[q].at;
            for (long i = span; i < span + SPAN; i += LANES) {
                Floats dots = dot_each(query, keys + i, size) * (float)call->scale;
                store(scores + q * width + i, call->soft_cap ? capped(dots, call->soft_cap) : dots);
            }
        }
    for (long q = 0; q < count; q++) {
        float sink = call->sinks ? call->sinks[kv_head * group + q % group] : -INFINITY;
        mass[q] = soften(scores + q * width, views[q].from, views[q].to, sink);
    }
    for (long span = 0; span < width; span += SPAN)
        for (long q = 0; q < count; q++) {
            fetch_share(values + span + AHEAD, q, share, size);
            long from = most(span, views[q].from), to = least(span + SPAN, views[q].to);
            add_values(call->out + views[q].at, scores + q * width + from, values + from, to - from, size);
        }
    for (long q = 0; q < count; q++)
        for (long d = 0; d < size; d++) call->out[views[q].at + d] /= mass[q];
    free(keys);
}

int paged_attention(const Attention *call) {
    const Paged *p = &call->paged;
    int32_t starts[p->tokens + 1];
    long runs = 0;
    for (long t = 0; t < p->tokens; t++) {
        int follows = t && p->rows[t] == p->rows[t - 1] && p->positions[t] == p->positions[t - 1] + 1;
        if (!follows || t - starts[runs - 1] == RUN_TOKENS) starts[runs++] = t;
    }
    starts[runs] = p->tokens;
    atomic_int failed = 0;
    run_tasks(attend, &(Runs){*call, starts, &failed}, runs * p->kv_heads, 1);
    return failed;
}
