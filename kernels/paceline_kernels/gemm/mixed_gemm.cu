// A mixed-input GEMM for Hopper: repacked weights of 4 or 8 bits, times activations of 16. With NUM_EXPERTS it
// is a MoE layer's grouped GEMM.
//
// A block computes BLOCK_N outputs for BLOCK_M tokens. wgmma takes only its left operand from registers, so it
// computes the transpose: each warpgroup dequantises its TILES tiles of 64 outputs there, while the tensor
// cores work on the 32 inputs before. The tokens are the right operand, in shared memory. Records and tokens
// pass through NUM_STAGES stages of BLOCK_K inputs. With split-K, the last block to arrive adds the parts.

using Half = x_t;
#include "../cuda/warp.cuh"
#include "../quant/repacked.cuh"
#include "activation.cuh"
#include "mixed.cuh"

constexpr int ALL_TILES = BLOCK_N / TILE, TILES = ALL_TILES / (THREADS / 128), DEPTH = BLOCK_K / TILE;
constexpr int AHEAD = NUM_STAGES - 2;  // one stage is being read, and a wgmma may still read the one before
constexpr int WGMMA_N = BLOCK_M < 64 ? BLOCK_M : 64, PRODUCTS = TILES * BLOCK_M / WGMMA_N, SUMS = BLOCK_M / 2;
constexpr int ROWS_AT_ONCE = THREADS / 8, ROW_PASSES = (BLOCK_M + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE;

struct Shared {
    // A token's 64 inputs are eight pieces of 16 bytes, of which piece i lies at i ^ (token % 8).
    float4 tokens[NUM_STAGES][DEPTH][BLOCK_M][8];
    Record records[NUM_STAGES][ALL_TILES][DEPTH];
    int out_rows[BLOCK_M], is_last;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) mixed_gemm(PARAMETERS) {
    Shared &shared = *reinterpret_cast<Shared *>(dynamic_shared_memory());
    const int thread = threadIdx.x, own_tile = thread / 128 * TILES;
    const int split = blockIdx.x % split_k, first_tile = blockIdx.x / split_k * ALL_TILES;
    const int n_tiles = (n + TILE - 1) / TILE, k_tiles = k / TILE;
    const int first_k_tile = split * k_tiles / split_k, own_k_tiles = (split + 1) * k_tiles / split_k - first_k_tile;
    pdl_launch_next();

    Rows rows = {0, int(blockIdx.y) * BLOCK_M, num_tokens - int(blockIdx.y) * BLOCK_M};
    if (NUM_EXPERTS) {
        pdl_wait();
        rows = find_expert_rows(expert_counts, blockIdx.y);
        if (rows.count == 0) return;
    }

    // A tile of outputs past the matrix's edge repeats the last one, and is not stored.
    const char *next_records[TILES];
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
        const long long n_tile = rows.expert * n_tiles + min(first_tile + own_tile + tile, n_tiles - 1);
        next_records[tile] = reinterpret_cast<const char *>(records) + thread % 128 * 16 +
                             (n_tile * k_tiles + first_k_tile) * sizeof(Record);
    }
    // Both kinds of copy take the next `depth` tiles of inputs, up to DEPTH.
    auto copy_records = [&](int stage, int depth) {
        constexpr int BYTES = DEPTH * sizeof(Record);
        const int bytes_left = min(depth, DEPTH) * int(sizeof(Record)) - thread % 128 * 16;
#pragma unroll
        for (int tile = 0; tile < TILES; next_records[tile++] += BYTES) {
            char *target = reinterpret_cast<char *>(shared.records[stage][own_tile + tile]) + thread % 128 * 16;
#pragma unroll
            for (int byte = 0; byte < BYTES; byte += 128 * 16)
                copy_async(target + byte, next_records[tile] + byte, byte < bytes_left);
        }
    };
    int out_rows[ROW_PASSES];
#pragma unroll
    for (int pass = 0; pass < ROW_PASSES; pass++) {
        const int row = pass * ROWS_AT_ONCE + thread / 8, index = rows.first + row;
        if (row >= min(rows.count, BLOCK_M)) out_rows[pass] = -1;
        else out_rows[pass] = NUM_EXPERTS ? expert_pairs[rows.expert * num_tokens + index] : index;
    }
#pragma unroll 1
    for (int stage = 0; stage < AHEAD; stage++) copy_records(stage, own_k_tiles - stage * DEPTH);
    pdl_wait();

    // A row with no token is left as it is. What it holds reaches only its own sums, which are not stored.
    const Half *next_inputs[ROW_PASSES];
#pragma unroll
    for (int pass = 0; pass < ROW_PASSES; pass++) {
        if (const int row = pass * ROWS_AT_ONCE + thread / 8; row < BLOCK_M) shared.out_rows[row] = out_rows[pass];
        const long long x_row = out_rows[pass] / PAIRS_PER_INPUT;
        next_inputs[pass] = x + x_row * k + first_k_tile * TILE + thread % 8 * 8;
    }
    auto copy_tokens = [&](int stage, int depth) {
        float4 *target = &shared.tokens[stage][0][0][0] + (thread ^ thread / 8 % 8);
#pragma unroll
        for (int pass = 0; pass < ROW_PASSES; next_inputs[pass++] += BLOCK_K)
#pragma unroll
            for (int i = 0; i < DEPTH; i++)
                copy_async(target + i * BLOCK_M * 8 + pass * THREADS, next_inputs[pass] + i * TILE,
                           out_rows[pass] >= 0 && i < depth);
        commit_copies();
    };
#pragma unroll 1
    for (int stage = 0; stage < AHEAD; stage++) copy_tokens(stage, own_k_tiles - stage * DEPTH);

    // sums[tile][4 j + 2 output + t] is of token 8 j + 2 (thread % 4) + t.
    float sums[TILES][SUMS] = {};
    unsigned weights[2][TILES][2][4];
#pragma unroll 1
    for (int left = own_k_tiles, stage = 0, free_stage = AHEAD; left > 0; left -= DEPTH) {
        wait_for_copies<AHEAD - 1>();
        __syncthreads();
        copy_records(free_stage, left - AHEAD * DEPTH);
        copy_tokens(free_stage, left - AHEAD * DEPTH);
        const Record *record = shared.records[stage][own_tile];
        unsigned tokens = wgmma_address(shared.tokens[stage]);
        int depth = 0;
#pragma unroll 1  // unrolled, ptxas makes every wgmma wait
        do {
#pragma unroll
            for (int half = 0; half < 2; half++) {
#pragma unroll
                for (int tile = 0; tile < TILES; tile++)
                    dequantize(weights[half][tile], record[tile * DEPTH].share(half, thread % 128));
                wgmma_begin(weights[half]);
#pragma unroll
                for (int i = 0; i < 2 * PRODUCTS; i++) {
                    const int run = i / PRODUCTS, tile = i % TILES, row = i % PRODUCTS / TILES * WGMMA_N;
                    wgmma<WGMMA_N, Half>(&sums[tile][row / 2], weights[half][tile][run],
                                         tokens + 8 * row + 4 * half + 2 * run);
                }
                wgmma_commit();
                wgmma_wait<1>();
            }
            record++, tokens += 8 * BLOCK_M;
        } while (++depth < min(left, DEPTH));
        stage = stage + 1 == NUM_STAGES ? 0 : stage + 1;
        free_stage = free_stage + 1 == NUM_STAGES ? 0 : free_stage + 1;
    }
    wgmma_end(sums);

    if (split_k > 1) {
        constexpr int VECTORS = TILES * SUMS / 4;
        const int first_block = blockIdx.y * gridDim.x + blockIdx.x - split;
        float4 *parts = reinterpret_cast<float4 *>(partials) + first_block * VECTORS * THREADS + thread;
        auto four_sums = [&](int i) { return &sums[i / (SUMS / 4)][i % (SUMS / 4) * 4]; };
#pragma unroll
        for (int i = 0; i < VECTORS; i++) {
            const float *four = four_sums(i);
            __stcg(parts + (split * VECTORS + i) * THREADS, {four[0], four[1], four[2], four[3]});
        }
        __syncthreads();
        if (thread == 0) shared.is_last = count_arrival(arrivals + first_block, split_k);
        __syncthreads();
        if (!shared.is_last) return;
#pragma unroll
        for (int i = 0; i < TILES * SUMS; i++) sums[i / SUMS][i % SUMS] = 0;
#pragma unroll(VECTORS <= 4 ? 4 : VECTORS <= 8 ? 2 : 1)
        for (int other = 0; other < split_k; other++)
#pragma unroll
            for (int i = 0; i < VECTORS; i++) {
                const float4 part = __ldcg(parts + (other * VECTORS + i) * THREADS);
                float *four = four_sums(i);
                four[0] += part.x, four[1] += part.y, four[2] += part.z, four[3] += part.w;
            }
    }

#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
        const int output = (first_tile + own_tile + tile) * TILE + thread % 128 / 4 * 2;
        if (output >= n) break;
        const Epilogue epilogue(row_scales, bias, rows.expert, n, output);
        auto row_of = [&](int i) { return shared.out_rows[i / 2 * 8 + thread % 4 * 2 + i % 2]; };
        Vector<Half, 2> residuals[SUMS / 2];
#pragma unroll
        for (int i = 0; i < SUMS / 2; i++) residuals[i] = epilogue.load_residual(out, max(row_of(i), 0));
#pragma unroll
        for (int i = 0; i < SUMS / 2; i++) {
            const float *own = &sums[tile][i / 2 * 4 + i % 2];
            if (row_of(i) >= 0) epilogue.store(out, row_of(i), own[0], own[2], residuals[i]);
        }
    }
}
