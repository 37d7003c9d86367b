// GEMM and embedding look-up, on weights in packing.py's layout.
//
// First each row of the input is staged: normalised, and quantised to int16 if the weights are integers. Then a
// task multiplies one panel of BLOCK_N outputs by a block of rows that fits in L2, BLOCK_M rows at a time, with
// the accumulators in registers. Its epilogue adds the bias, and the activation or the residual. A vector
// lane owns one output and sums over K in order, which makes the result batch-invariant.
#include <stdlib.h>

#include "team.h"
#include "vector.h"

enum { FLOAT32, BFLOAT16, FLOAT16, INT8, INT4, FP8, TABLE };  // TABLE: 4-bit indices into `levels`
enum { BLOCK_N = 2 * LANES, BLOCK_M = 6, LINE = sizeof(Floats) };
enum { L2_BLOCK_BYTES = 192 << 10 };  // of inputs, which stay in L2 while the weights pass
enum { PREFETCH_BYTES = 2048 };       // how far ahead a task of one tile prefetches

const long panel_width = BLOCK_N;

typedef struct {
    const char *panels;
    const float *levels;
    long format, outputs, inputs, panel_bytes, group, scale_format, has_offsets;
} PackedWeight;

typedef struct {
    const PackedWeight *weight;
    const float *x, *bias, *norm_weight;
    float *out;
    long rows, activation, add_residual;
    double eps;
} LinearArgs;

typedef struct {
    LinearArgs call;
    // For each row: its inputs, as int16 if the weights are integers; the sum of each group; and last, its scale.
    float *staged;
    long stride, sums_at, groups, panels, blocks;
} Gemm;

INLINE int is_integer(long format) { return format == INT8 || format == INT4; }
INLINE int is_nibble(long format) { return format == INT4 || format == TABLE; }
INLINE int lines_of(long format) { return format == FLOAT32 ? 2 : 1; }

// Load one input's weights for the panel's outputs.
INLINE void load_weights(Floats w[2], const char *from, int format) {
    if (format == FLOAT32) w[0] = load(from), w[1] = load(from + LINE);
    if (format == FLOAT16) w[0] = load_halves(from), w[1] = load_halves(from + LINE / 2);
    if (format == BFLOAT16) {
        Bits pairs = (Bits)load(from);
        w[0] = (Floats)(pairs << 16), w[1] = (Floats)(pairs & 0xFFFF0000);
    }
}

// Quantise one row of activations, and return its scale.
static float quantize_to_int16(int16_t *restrict out, const float *restrict x, long size) {
    int32_t absmax_bits = 0;  // magnitudes order as their bits do, with NaN on top
    for (long i = 0; i < size; i++) {
        int32_t bits;
        memcpy(&bits, x + i, 4);
        absmax_bits = (bits & INT32_MAX) > absmax_bits ? bits & INT32_MAX : absmax_bits;
    }
    float absmax;
    memcpy(&absmax, &absmax_bits, 4);
    float inverse = absmax > 1e-30f ? INT16_MAX / absmax : 0;
    for (long i = 0; i < size; i++) out[i] = (int32_t)(x[i] * inverse + copysignf(0.5f, x[i]));
    return absmax / INT16_MAX;
}

static void stage_row(const void *job, long row) {
    const Gemm *p = job;
    const PackedWeight *weight = p->call.weight;
    long inputs = weight->inputs, padded = p->groups * weight->group;
    const float *x = p->call.x + row * inputs;
    float normed[inputs], *staged = p->staged + row * p->stride, *sums = staged + p->sums_at;
    if (p->call.norm_weight) rms_norm(normed, x, p->call.norm_weight, inputs, p->call.eps), x = normed;
    if (!is_integer(weight->format)) {
        memcpy(staged, x, 4 * inputs), memset(staged + inputs, 0, 4 * (padded - inputs));
        return;
    }
    int16_t *quantized = (int16_t *)staged;
    staged[p->stride - 1] = quantize_to_int16(quantized, x, inputs);
    memset(quantized + inputs, 0, 2 * (padded - inputs));
    if (weight->format == INT8 && !weight->has_offsets) return;
    for (long group = 0; group < p->groups; group++) {
        int32_t sum = 0;
        for (long i = 0; i < weight->group; i++) sum += quantized[group * weight->group + i];
        sums[group] = sum;
    }
    // One shift and mask of a word of nibbles leaves inputs i and i + 4 as a pair.
    for (int16_t *r = quantized; weight->format == INT4 && r < quantized + padded; r += 8)
        memcpy(r, (int16_t[]){r[0], r[4], r[1], r[5], r[2], r[6], r[3], r[7]}, 16);
}

// The next address to prefetch. It advances by `pace` bytes for each vector of weights that is used.
typedef struct {
    const char *next;
    long pace;
} Prefetcher;

INLINE void prefetch_next(Prefetcher *prefetcher) {
    __builtin_prefetch(prefetcher->next);
    prefetcher->next += prefetcher->pace;
}

INLINE void float_tile(Floats totals[][2], const Gemm *p, const float *x, const char *w, Prefetcher prefetcher,
                       const int rows, const int format) {
    const int lines = lines_of(format);
    Floats sums[BLOCK_M][2] = {0}, weights[2];
    const float *end = x + p->call.weight->inputs;
    _Pragma("GCC unroll 2") for (; x < end; x++, w += lines * LINE) {
        __builtin_prefetch(prefetcher.next), prefetcher.next += lines * prefetcher.pace;
        load_weights(weights, w, format);
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int v = 0; v < 2; v++)
                sums[r][v] = multiply_add(splat(x[r * p->stride]), weights[v], sums[r][v]);
    }
    UNROLLED for (int r = 0; r < rows; r++) totals[r][0] = sums[r][0], totals[r][1] = sums[r][1];
}

// Load the unscaled weights of one of eight inputs, or of a pair if they are integers. INT4's are 8 too high.
INLINE void load_levels(Floats levels[2], const char *w, const float *table, int step, const int format) {
    if (format == FP8) load_fp8(levels, w + step * BLOCK_N);
    UNROLLED for (int v = 0; v < 2; v++) {
        if (format == INT8) levels[v] = (Floats)load_pairs(w + step * LINE + v * LINE / 2);
        if (format == INT4) levels[v] = (Floats)((Bits)load(w + v * LINE) >> 4 * step & 0x000F000F);
        if (format == TABLE) levels[v] = look_up(table, (Bits)load(w + v * LINE) >> 4 * step);
    }
}

// Accumulate each group with the unscaled weights, and apply its scale once.
INLINE void quantized_tile(Floats totals[][2], const Gemm *p, const float *x, const char *w, Prefetcher prefetcher,
                         const int rows, const int format) {
    const PackedWeight *weight = p->call.weight;
    const int integer = is_integer(format), steps = integer ? 4 : 8, lines = is_nibble(format) ? 2 : 4;
    const float *row_scales = x + p->stride - 1, *input_sums = x + p->sums_at;
    memset(totals, 0, rows * sizeof *totals);
    for (long group = 0; group < p->groups; group++) {
        Floats sums[BLOCK_M][2] = {0}, levels[2], scales[2];
        Ints exact[BLOCK_M][2] = {0};
        for (long left = weight->group; left; left -= 8, x += steps, w += lines * LINE) {
            UNROLLED for (int line = 0; line < lines; line++) prefetch_next(&prefetcher);
            UNROLLED for (int step = 0; step < steps; step++) {
                load_levels(levels, w, weight->levels, step, format);
                UNROLLED for (int r = 0; r < rows; r++)
                    UNROLLED for (int v = 0; v < 2; v++) {
                        const float *input = x + r * p->stride + step;
                        Ints pair = *(const int32_t *)input + (Ints){0};
                        if (integer) exact[r][v] = add_dot_pairs(exact[r][v], pair, (Ints)levels[v]);
                        else sums[r][v] = multiply_add(splat(*input), levels[v], sums[r][v]);
                        if (integer && rows > 2) IN_ORDER(exact[r][v]);
                    }
            }
        }
        load_weights(scales, w, weight->scale_format);
        for (int line = lines_of(weight->scale_format); line--; w += LINE) prefetch_next(&prefetcher);
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int v = 0; v < 2; v++) {
                if (format == INT4) exact[r][v] -= 8 * (int32_t)input_sums[r * p->stride + group];
                totals[r][v] = multiply_add(integer ? to_floats(exact[r][v]) : sums[r][v], scales[v], totals[r][v]);
            }
        if (!integer || !weight->has_offsets) continue;
        UNROLLED for (int v = 0; v < 2; v++, w += LINE) {
            prefetch_next(&prefetcher);
            UNROLLED for (int r = 0; r < rows; r++)
                totals[r][v] = multiply_add(splat(input_sums[r * p->stride + group]), load(w), totals[r][v]);
        }
    }
    for (int r = 0; r < rows; r++)
        for (int v = 0; v < 2; v++) totals[r][v] *= integer ? row_scales[r * p->stride] : format == FP8 ? 256 : 1;
}

// A constant row count and format let the compiler keep a tile's sums in registers.
#define TILE(n)                                                                                         \
    static void tile_##n(Floats y[][2], const Gemm *p, const float *x, const char *w, Prefetcher a) {   \
        switch (p->call.weight->format) {                                                                \
            case FLOAT32: float_tile(y, p, x, w, a, n, FLOAT32); break;                                 \
            case BFLOAT16: float_tile(y, p, x, w, a, n, BFLOAT16); break;                               \
            case FLOAT16: float_tile(y, p, x, w, a, n, FLOAT16); break;                                 \
            case INT8: quantized_tile(y, p, x, w, a, n, INT8); break;                                   \
            case INT4: quantized_tile(y, p, x, w, a, n, INT4); break;                                   \
            case FP8: quantized_tile(y, p, x, w, a, n, FP8); break;                                     \
            case TABLE: quantized_tile(y, p, x, w, a, n, TABLE);                                        \
        }                                                                                               \
    }
TILE(1) TILE(2) TILE(3) TILE(4) TILE(5) TILE(6)
static __typeof__(tile_1) *const tiles[BLOCK_M] = {tile_1, tile_2, tile_3, tile_4, tile_5, tile_6};

enum { NO_ACTIVATION, SILU, GELU_TANH, CLAMPED_SILU, RELU2 };

INLINE Floats gate_pairs(Floats gate, Floats up, long activation) {
    Floats logit = gate, limit = splat(7);
    if (activation == GELU_TANH) logit = 1.5957691216f * gate * (1 + 0.044715f * gate * gate);
    if (activation == CLAMPED_SILU) {
        gate = select_lanes(gate > limit, limit, gate), logit = 1.702f * gate;
        up = select_lanes(up > limit, limit, maximum(-limit, up)) + 1;
    }
    Floats small = exp_nonpositive((Floats)((Bits)logit | 0x80000000));
    return select_lanes(logit < 0, gate * small, gate) / (1 + small) * up;
}

INLINE void epilogue(const LinearArgs *call, Floats y[2], long row, long first) {
    long width = call->weight->outputs, count = min(width - first, BLOCK_N);
    float *values = (float *)y;
    if (call->bias)
        for (long i = 0; i < count; i++) values[i] += call->bias[first + i];
    if (call->activation == RELU2) {
        for (int half = 0; half < 2; half++) y[half] *= maximum(splat(0), y[half]);
    } else if (call->activation) {
        y[0] = gate_pairs(SHUFFLE(y[0], y[1], ALTERNATE, 0), SHUFFLE(y[0], y[1], ALTERNATE, 1), call->activation);
        width /= 2, first /= 2, count /= 2;
    }
    float *out = call->out + row * width + first;
    long i = 0;
    for (; i + LANES <= count; i += LANES)
        store(out + i, call->add_residual ? load(out + i) + y[i / LANES] : y[i / LANES]);
    for (; i < count; i++) out[i] = call->add_residual ? out[i] + values[i] : values[i];
}

// Multiply one panel by one block of rows. Each of its tiles prefetches a part of the next panel.
static void gemm_task(const void *job, long index) {
    const Gemm *p = job;
    long block = index / p->panels, panel = index % p->panels, bytes = p->call.weight->panel_bytes;
    long row = p->call.rows * block / p->blocks, end = p->call.rows * (block + 1) / p->blocks;
    long count = ceil_div(end - row, BLOCK_M);
    const char *w = p->call.weight->panels + panel * bytes;
    for (long tile = 0; tile < count; tile++) {
        long rows = ceil_div(end - row, count - tile);
        long distance = count == 1 ? PREFETCH_BYTES : bytes + bytes * tile / count;
        Prefetcher prefetcher = {w + distance, ceil_div(LINE, count)};
        Floats totals[BLOCK_M][2];
        tiles[rows - 1](totals, p, p->staged + row * p->stride, w, prefetcher);
        for (long r = 0; r < rows; r++) epilogue(&p->call, totals[r], row++, panel * BLOCK_N);
    }
}

// Like every kernel, return 0, or 1 when memory runs out, or 2 for an index out of range.
int linear(const LinearArgs *call) {
    const PackedWeight *weight = call->weight;
    Gemm p = {.call = *call};
    p.groups = ceil_div(weight->inputs, weight->group), p.panels = ceil_div(weight->outputs, BLOCK_N);
    p.sums_at = p.groups * weight->group / (is_integer(weight->format) ? 2 : 1);
    p.stride = ceil_div(p.sums_at + (weight->format < INT8 ? 0 : p.groups), 32) * 32 + 16;  // staggers cache sets
    p.blocks = ceil_div(call->rows, max(L2_BLOCK_BYTES / (4 * p.stride * BLOCK_M), 8) * BLOCK_M);
    if (!(p.staged = aligned_alloc(64, 4 * p.stride * max(call->rows, 1)))) return 1;
    run_tasks(stage_row, &p, call->rows, call->rows > 4);
    run_tasks(gemm_task, &p, p.blocks * p.panels, call->rows * weight->outputs * weight->inputs > 1 << 16);
    free(p.staged);
    return 0;
}

typedef struct {
    const PackedWeight *weight;
    const int32_t *ids;
    float *out;
    long count;
} EmbedArgs;

static float level_at(const PackedWeight *weight, const char *group, long k, long column) {
    if (weight->format == INT8) return (int8_t)group[k / 2 * LINE + 2 * column + k % 2];
    if (is_nibble(weight->format))
        return weight->levels[((const uint32_t *)group)[k / 8 * BLOCK_N + column] >> k % 8 * 4 & 15];
    Floats line[2];
    load_fp8(line, group + k * BLOCK_N);
    return 256 * line[column / LANES][column % LANES];
}

static float weight_at(const char *line, long format, long column) {
    Floats values[2] = {0};
    load_weights(values, line, format);
    return values[column / LANES][column % LANES];
}

static void embed_token(const void *job, long index) {
    const EmbedArgs *call = job;
    const PackedWeight *weight = call->weight;
    long id = call->ids[index], column = id % BLOCK_N, format = weight->format, size = weight->group;
    long group_bytes = weight->panel_bytes / ceil_div(weight->inputs, size);
    const char *panel = weight->panels + id / BLOCK_N * weight->panel_bytes;
    float *out = call->out + index * weight->inputs;
    for (long k = 0; k < weight->inputs; k++) {
        if (format < INT8) {
            out[k] = weight_at(panel + k * lines_of(format) * LINE, format, column);
            continue;
        }
        const char *group = panel + k / size * group_bytes;
        const char *scales = group + size * BLOCK_N / (1 + is_nibble(format));
        out[k] = level_at(weight, group, k % size, column) * weight_at(scales, weight->scale_format, column);
        if (weight->has_offsets) out[k] += weight_at(group + group_bytes - 2 * LINE, FLOAT32, column);
    }
}

int embed(const EmbedArgs *call) {
    for (long i = 0; i < call->count; i++)
        if (call->ids[i] < 0 || call->ids[i] >= call->weight->outputs) return 2;
    run_tasks(embed_token, call, call->count, call->count > 4);
    return 0;
}
