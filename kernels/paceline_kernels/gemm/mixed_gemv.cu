// The mixed-input GEMM for one token, with the RMSNorm before it. With NUM_EXPERTS, for each (token, expert) pair.
//
// A block computes 16 outputs, so that even a small matrix fills the GPU with no sum between blocks. Its warps
// take the tiles of inputs in turn. Codes go straight to registers, AHEAD tiles early, and the first of them
// before `pdl_wait`. The token lies in shared memory, and stands in all eight columns of the tensor cores.

using Half = x_t;
constexpr int BLOCK_M = 1;
#include "../cuda/warp.cuh"
#include "../quant/repacked.cuh"
#include "activation.cuh"
#include "mixed.cuh"

constexpr int WARPS = THREADS / 32, K_TILES = K / TILE, TURNS = (K_TILES + WARPS - 1) / WARPS;
constexpr int AHEAD = 40 / (BITS + GROUPS * (1 + HAS_OFFSETS));  // as many as 40 registers hold
constexpr int THREADS_PER_SM = TURNS > AHEAD ? 512 : 768;  // a longer row needs more registers
constexpr int RUNS = K / 8, PASSES = (RUNS + THREADS - 1) / THREADS;

struct Shared {
    Vector<unsigned, 4> inputs[K / 32][4];  // [32 inputs][lane % 4]: that lane's pair of each run of eight
    float squares[WARPS], sums[WARPS][16];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE void stage_token(Shared &shared, const Half *token, const norm_weight_t *norm_weight, float eps) {
    Vector<Half, 8> runs[PASSES] = {};
    Vector<norm_weight_t, 8> gammas[PASSES] = {};
#pragma unroll
    for (int pass = 0, run = threadIdx.x; pass < PASSES; pass++, run += THREADS) {
        if (run < RUNS) runs[pass] = reinterpret_cast<const Vector<Half, 8> *>(token)[run];
        if (run < RUNS && HAS_NORM) gammas[pass] = reinterpret_cast<const Vector<norm_weight_t, 8> *>(norm_weight)[run];
    }
    float squares = 0;
    if (HAS_NORM) {
#pragma unroll
        for (int i = 0; i < PASSES * 8; i++) squares += runs[i / 8].at[i % 8] * runs[i / 8].at[i % 8];
        shared.squares[threadIdx.x / 32] = sum_over_lanes<32>(squares);
        __syncthreads();
        squares = 0;
#pragma unroll
        for (int warp = 0; warp < WARPS; warp++) squares += shared.squares[warp];
    }
    const float factor = rsqrtf(squares / K + eps);
#pragma unroll
    for (int i = 0; i < PASSES * 4; i++) {
        const int run = i / 4 * THREADS + threadIdx.x;
        const Half *pair = &runs[i / 4].at[i % 4 * 2];
        const norm_weight_t *gamma = &gammas[i / 4].at[i % 4 * 2];
        if (run < RUNS)
            shared.inputs[run / 4][i % 4].at[run % 4] =
                HAS_NORM ? Half::pack(pair[0] * factor * gamma[0], pair[1] * factor * gamma[1])
                         : pair[0].bits | pair[1].bits << 16;
    }
    __syncthreads();
}

extern "C" __global__ void __launch_bounds__(THREADS, THREADS_PER_SM / THREADS) mixed_gemv(PARAMETERS) {
    Shared &shared = *reinterpret_cast<Shared *>(dynamic_shared_memory());
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    pdl_launch_next();
    int expert = 0, row = 0;
    if (NUM_EXPERTS) {
        pdl_wait();
        const Rows rows = find_expert_rows(expert_counts, blockIdx.y);
        if (rows.count == 0) return;
        expert = rows.expert, row = expert_pairs[expert * num_tokens + rows.first];
    }

    // A record is laid out for a warpgroup, and this block has the outputs of one of its warps.
    const long long n_tile = expert * ((n + TILE - 1) / TILE) + blockIdx.x / 4;
    const Record *own_records = reinterpret_cast<const Record *>(records) + n_tile * K_TILES + warp;
    auto is_inside = [&](int turn) { return (turn + 1) * WARPS <= K_TILES || turn * WARPS + warp < K_TILES; };
    Share shares[AHEAD][2];
    auto load = [&](int turn) {
#pragma unroll
        for (int half = 0; half < 2; half++)
            if (turn < TURNS && is_inside(turn))
                shares[turn % AHEAD][half] = own_records[turn * WARPS].share(half, blockIdx.x % 4 * 32 + lane);
    };
#pragma unroll
    for (int turn = 0; turn < AHEAD; turn++) load(turn);
    const int output = blockIdx.x * 16 + lane % 8 * 2;
    const Epilogue epilogue(row_scales, bias, expert, n, min(output, n - 2));
    pdl_wait();
    const Vector<Half, 2> residual = epilogue.load_residual(out, row);
    stage_token(shared, x + row / PAIRS_PER_INPUT * K, norm_weight, eps);

    float sums[4] = {};
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) {
        if (!is_inside(turn)) break;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            unsigned weights[2][4];
            dequantize(weights, shares[turn % AHEAD][half]);
            const Vector<unsigned, 4> inputs = shared.inputs[2 * (turn * WARPS + warp) + half][lane % 4];
            mma<Half>(sums, weights[0], inputs.at[0], inputs.at[1]);
            mma<Half>(sums, weights[1], inputs.at[2], inputs.at[3]);
        }
        load(turn + AHEAD);
    }
    shared.sums[warp][lane / 4 * 2] = sums[0], shared.sums[warp][lane / 4 * 2 + 1] = sums[2];
    __syncthreads();
    if (threadIdx.x >= 8 || output >= n) return;
    float first = 0, second = 0;
#pragma unroll
    for (int other = 0; other < WARPS; other++)
        first += shared.sums[other][2 * lane], second += shared.sums[other][2 * lane + 1];
    epilogue.store(out, row, first, second, residual);
}
