// What the mixed-input GEMM and GEMV share: finding an expert's rows, and the epilogue.

struct Rows { int expert, first, count; };

// Tiles of rows are numbered expert after expert. Each lane counts those of a run of experts.
DEVICE Rows find_expert_rows(const int *expert_counts, int tile) {
    constexpr int RUN = NUM_EXPERTS / 32 + (NUM_EXPERTS % 32 > 0 || NUM_EXPERTS == 0);
    const int lane = threadIdx.x % 32;
    int counts[RUN], own_tiles = 0;
#pragma unroll
    for (int i = 0; i < RUN; i++) {
        counts[i] = lane * RUN + i < NUM_EXPERTS ? expert_counts[lane * RUN + i] : 0;
        own_tiles += (counts[i] + BLOCK_M - 1) / BLOCK_M;
    }
    int tiles_so_far = own_tiles;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        const int earlier = __shfl_up_sync(WARP, tiles_so_far, distance);
        if (lane >= distance) tiles_so_far += earlier;
    }
    Rows found = {};
    int first = (tile - tiles_so_far + own_tiles) * BLOCK_M;
#pragma unroll
    for (int i = 0; i < RUN; i++) {
        if (first >= 0 && first < counts[i]) found = {lane * RUN + i, first, counts[i] - first};
        first -= (counts[i] + BLOCK_M - 1) / BLOCK_M * BLOCK_M;
    }
    return {__reduce_max_sync(WARP, found.expert), __reduce_max_sync(WARP, found.first),
            __reduce_max_sync(WARP, found.count)};
}

// Finishes two neighbouring outputs, which under a gated activation become one.
struct Epilogue {
    int n, output;
    float factors[2], biases[2] = {};

    DEVICE Epilogue(const float *row_scales, const bias_t *bias, int expert, int n, int output) : n(n), output(output) {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            factors[i] = row_scales[expert * ((n + TILE - 1) / TILE * TILE) + output + i];
            if (HAS_BIAS) biases[i] = bias[expert * n + output + i];
        }
    }

    DEVICE Vector<Half, 2> load_residual(const Half *out, long long row) const {
        if (!ADD_TO_OUT) return {};
        return *reinterpret_cast<const Vector<Half, 2> *>(out + row * n + output);
    }

    DEVICE void store(Half *out, long long row, float first, float second, Vector<Half, 2> residual) const {
        first = first * factors[0] + biases[0], second = second * factors[1] + biases[1];
        if (ADD_TO_OUT) first += residual.at[0], second += residual.at[1];
        if (ACTIVATION == RELU2) first *= fmaxf(first, 0), second *= fmaxf(second, 0);
        if (ACTIVATION == NO_ACTIVATION || ACTIVATION == RELU2)
            *reinterpret_cast<unsigned *>(out + row * n + output) = Half::pack(first, second);
        else
            out[row * (n / 2) + output / 2] = apply_gate(first, second);
    }
};
