// A persistent, warp-specialised GEMM for Hopper, on operands that are both FP8 or both 16-bit floats.
//
// A block computes tiles of BLOCK_N outputs for BLOCK_M tokens. One thread, the producer, loads them by TMA into
// a ring of NUM_STAGES stages, each with 128 bytes of K. Each consumer warpgroup takes 64 outputs, as the left
// operand of wgmma, so that a thread needs the scales of only two. If a scale covers one stage (BLOCK_SCALED),
// each product starts from zero, and is scaled and added in float32 while the tensor cores serve another
// warpgroup. The blocks of a cluster have the same tokens, and each loads a part of them for all.

#include "../cuda/warp.cuh"
#include "activation.cuh"

constexpr bool IS_FP8 = sizeof(x_t) == 1, GATED = ACTIVATION != NO_ACTIVATION && ACTIVATION != RELU2;
constexpr int CONSUMERS = BLOCK_N / 64, BLOCK_K = 128 / sizeof(x_t), SUMS = BLOCK_M / 2;
constexpr int PART_M = BLOCK_M <= 192 ? BLOCK_M : BLOCK_M / 2;  // the tokens whose product fits beside the sums
constexpr int OUT_BYTES = GATED ? 64 : 128;                     // a consumer's share of a row of the output
constexpr bool MOVES_REGISTERS = CONSUMERS > 1 && BLOCK_M >= 128;

struct Stage { char weights[BLOCK_N][128], tokens[BLOCK_M][128]; };
struct Shared {
    Stage stages[NUM_STAGES];
    char out[CONSUMERS][2][STORE_M * OUT_BYTES];
    float token_scales[CONSUMERS][BLOCK_M];
    Mbarrier full[NUM_STAGES], empty[NUM_STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

struct Ring {
    int stage = 0, parity = 0;
    DEVICE void advance() {
        if (++stage == NUM_STAGES) stage = 0, parity ^= 1;
    }
};

// This block's tiles. They are numbered down groups of GROUP_M rows, so that running blocks share operands in L2.
struct Tiles {
    static constexpr unsigned GROUP_M = 2048 / BLOCK_M;
    unsigned rows_left, columns, place;  // in clusters' tiles, from the current group on
    int group_token = 0, token, output;  // where that group and the current tile start

    DEVICE Tiles(unsigned m, unsigned n)
        : rows_left((m - 1) / BLOCK_M + 1), columns((n - 1) / (CLUSTER_SIZE * BLOCK_N) + 1),
          place(blockIdx.x / CLUSTER_SIZE) {
        locate();
    }
    DEVICE bool remain() const { return rows_left > 0; }
    DEVICE void advance() { place += gridDim.x / CLUSTER_SIZE, locate(); }
    DEVICE unsigned height() const { return rows_left < GROUP_M ? rows_left : GROUP_M; }
    DEVICE void locate() {
#pragma unroll 1
        for (; remain() && place >= height() * columns; group_token += GROUP_M * BLOCK_M)
            place -= height() * columns, rows_left -= height();
        if (!remain()) return;
        const unsigned column = rows_left >= GROUP_M ? place / GROUP_M : place / rows_left;  // a constant divides faster
        token = group_token + (place - column * height()) * BLOCK_M;
        output = (column * CLUSTER_SIZE + blockIdx.x % CLUSTER_SIZE) * BLOCK_N;
    }
};

DEVICE void produce(Shared &shared, const TensorMap &x, const TensorMap &weight, Tiles tiles, int num_steps) {
    auto load_weights = [&](int stage, int step) {
        Mbarrier &full = shared.full[stage];
        full.arrive_expect_tx(sizeof(Stage));
        if (GATED) tma_load(shared.stages[stage].weights, weight, full, tiles.output / 16, 0, 0, step * BLOCK_K);
        else tma_load(shared.stages[stage].weights, weight, full, tiles.output, step * BLOCK_K);
    };
    // A 16-bit matrix may have been dequantised by the kernel before.
    int preloaded = IS_FP8 ? min(NUM_STAGES, num_steps) : 0;
    for (int step = 0; step < preloaded; step++) load_weights(step, step);
    pdl_wait();

    const int share = blockIdx.x % CLUSTER_SIZE * (BLOCK_M / CLUSTER_SIZE);
    Ring ring;
    for (; tiles.remain(); tiles.advance(), preloaded = 0)
#pragma unroll 1
        for (int step = 0; step < num_steps; step++, ring.advance()) {
            shared.empty[ring.stage].wait(ring.parity ^ 1);
            if (step >= preloaded) load_weights(ring.stage, step);
            tma_load<CLUSTER_SIZE>(shared.stages[ring.stage].tokens[share], x, shared.full[ring.stage],
                                   tiles.token + share, step * BLOCK_K);
        }
    // The other blocks arrive at this one's barriers until they have read their last stage.
    if (CLUSTER_SIZE > 1)
        for (int i = 0; i < NUM_STAGES; i++, ring.advance()) shared.empty[ring.stage].wait(ring.parity ^ 1);
}

struct Consumer {
    Shared &shared;
    const int group, thread;  // which warpgroup, and which of its threads
    Ring ring;
    float sums[SUMS];  // sums[4 j + 2 r + t] is of `own_output(r)`, and of token 8 j + 2 (thread % 4) + t

    // Under a gated activation the weight's rows were loaded so that a thread has a gate and its up value.
    DEVICE int own_output(int r) const {
        return 64 * group + thread / 32 * 16 + (GATED ? thread % 32 / 4 * 2 + r : thread % 32 / 4 + 8 * r);
    }
    DEVICE void sync() const { named_barrier_sync(1 + group, 128); }
    DEVICE void release(int stage) const {
        if (CLUSTER_SIZE > 1 && thread % 32 < CLUSTER_SIZE) shared.empty[stage].arrive_in_block(thread % 32);
        if (CLUSTER_SIZE == 1 && thread % 32 == 0) shared.empty[stage].arrive();
    }

    template <int TOKENS> DEVICE void start_product(float (&product)[TOKENS / 2], int first_token, bool accumulate) {
        const unsigned stage = wgmma_address(shared.stages) + ring.stage * (sizeof(Stage) / 16);
        const unsigned weights = stage + 64 * 8 * group, tokens = stage + 8 * (BLOCK_N + first_token);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < 4; i++) wgmma<TOKENS, x_t>(product, weights + 2 * i, tokens + 2 * i, accumulate || i > 0);
        wgmma_commit();
    }

    DEVICE void multiply(int num_steps) {
#pragma unroll 1
        for (int step = 0, previous; step < num_steps; step++, previous = ring.stage, ring.advance()) {
            shared.full[ring.stage].wait(ring.parity);
            start_product<BLOCK_M>(sums, 0, step > 0);
            wgmma_wait<1>();
            if (step > 0) release(previous);
        }
        wgmma_end(sums);
        release((ring.stage + NUM_STAGES - 1) % NUM_STAGES);
    }

    // Add up to four steps. The four lanes that share two outputs each hold their scales for one step.
    DEVICE void multiply_and_scale(int num_steps, float first_scale, float second_scale) {
#pragma unroll 1
        for (int step = 0; step < num_steps; step++, ring.advance()) {
            const float scales[2] = {__shfl_sync(WARP, first_scale, step, 4), __shfl_sync(WARP, second_scale, step, 4)};
            shared.full[ring.stage].wait(ring.parity);
#pragma unroll
            for (int token = 0; token < BLOCK_M; token += PART_M) {
                float part[PART_M / 2];
                start_product<PART_M>(part, token, false);
                wgmma_end(part);
                if (token + PART_M == BLOCK_M) release(ring.stage);
#pragma unroll
                for (int i = 0; i < PART_M / 2; i++) sums[token / 2 + i] += part[i] * scales[i / 2 % 2];
                pin_registers(sums);
            }
        }
    }

    // Finish this thread's four sums among the tokens from 8 j. Each word is an output's pair of tokens.
    DEVICE void finish(unsigned *words, int j, const float (&factors)[2], const float (&biases)[2]) const {
        const float2 scales = reinterpret_cast<const float2 *>(shared.token_scales[group])[4 * j + thread % 4];
        float y[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            y[i] = sums[4 * j + i];
            if (IS_FP8 && !BLOCK_SCALED) y[i] *= factors[i / 2];
            if (IS_FP8) y[i] *= i % 2 ? scales.y : scales.x;
            if (HAS_BIAS) y[i] += biases[i / 2];
            if (ACTIVATION == RELU2) y[i] *= fmaxf(y[i], 0);
        }
        if (GATED) words[0] = out_t::pack(apply_gate(y[0], y[2]), apply_gate(y[1], y[3]));
        else words[0] = out_t::pack(y[0], y[1]), words[1] = out_t::pack(y[2], y[3]);
    }

    // Transpose STORE_M tokens at a time into one of two buffers, while TMA stores the other.
    DEVICE void store(const TensorMap &out, int token, int output, const float (&factors)[2], const float (&biases)[2]) {
        constexpr int WORDS = GATED ? 1 : 2, AT_ONCE = 32 / WORDS;  // the tokens of one stmatrix
        const int matrix = thread % 32 / 8, row = matrix / WORDS * 8 + thread % 8;
        const int plain = row * OUT_BYTES + (thread / 32 * WORDS + matrix % WORDS) * 16;
        const int offset = plain ^ (plain / 8 & (OUT_BYTES - 16));
#pragma unroll
        for (int first = 0; first < BLOCK_M; first += STORE_M) {
            char *buffer = shared.out[group][first / STORE_M % 2];
            unsigned words[STORE_M / AT_ONCE][4];
#pragma unroll
            for (int j = 0; j < STORE_M / 8; j++) finish(&words[j * WORDS / 4][j * WORDS % 4], first / 8 + j, factors, biases);
#pragma unroll
            for (int i = 0; i < STORE_M / AT_ONCE; i++) stmatrix<true>(buffer + i * AT_ONCE * OUT_BYTES + offset, words[i]);
            fence_proxy_async();
            if (thread == 0) tma_store_wait<0>();
            sync();
            if (thread == 0) {
                tma_store<ADD_TO_OUT>(buffer, out, token + first, (output + 64 * group) / (GATED ? 2 : 1));
                tma_store_commit();
            }
        }
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) tma_gemm(PARAMETERS) {
    Shared &shared = *reinterpret_cast<Shared *>(dynamic_shared_memory());
    const int warp = __shfl_sync(WARP, threadIdx.x / 32, 0);  // the compiler then knows that all lanes agree
    const int num_steps = (k - 1) / BLOCK_K + 1;
    pdl_launch_next();
    if (threadIdx.x == 0) {
        prefetch_tensor_map(weight), prefetch_tensor_map(x), prefetch_tensor_map(out);
        for (int stage = 0; stage < NUM_STAGES; stage++)
            shared.full[stage].init(1), shared.empty[stage].init(4 * CONSUMERS * CLUSTER_SIZE);
        mbarrier_init_fence();
    }
    if (CLUSTER_SIZE > 1) cluster_sync();
    else __syncthreads();

    if (warp >= 4 * CONSUMERS) {
        if constexpr (MOVES_REGISTERS) setmaxnreg_decrease<CONSUMERS == 2 ? 40 : 32>();
        if (warp == 4 * CONSUMERS && elect_one()) produce(shared, x, weight, Tiles(m, n), num_steps);
    } else {
        if constexpr (MOVES_REGISTERS) setmaxnreg_increase<CONSUMERS == 2 ? 232 : 160>();
        const int thread = threadIdx.x % 128;
        Consumer consumer{shared, warp / 4, thread};
        Tiles tiles(m, n);
        auto own_output = [&](int r) { return min(tiles.output + consumer.own_output(r), n - 1); };
        // Scales are fetched four steps before their use, and stay in their own type so that nothing waits.
        const int num_scales = BLOCK_SCALED ? num_steps : 1;
        weight_scales_t next_scales[2];
        auto fetch_scales = [&](int step) {
#pragma unroll
            for (int r = 0; r < (IS_FP8 ? 2 : 0); r++)
                next_scales[r] = weight_scales[own_output(r) * num_scales + min(step + thread % 4, num_scales - 1)];
        };
        fetch_scales(0);
        pdl_wait();

        while (tiles.remain()) {
            constexpr int TOKENS_EACH = (BLOCK_M + 127) / 128;
            float token_scales[TOKENS_EACH];
            bias_t biases[2];
#pragma unroll
            for (int i = 0; i < TOKENS_EACH; i++)
                if (IS_FP8) token_scales[i] = x_scales[min(tiles.token + 128 * i + thread, m - 1)];
            if (HAS_BIAS) biases[0] = bias[own_output(0)], biases[1] = bias[own_output(1)];

            if constexpr (BLOCK_SCALED) {
#pragma unroll
                for (int i = 0; i < SUMS; i++) consumer.sums[i] = 0;
#pragma unroll 1
                for (int step = 0; step < num_steps; step += 4) {
                    const float first_scale = next_scales[0], second_scale = next_scales[1];
                    if (step + 4 < num_steps) fetch_scales(step + 4);
                    consumer.multiply_and_scale(min(num_steps - step, 4), first_scale, second_scale);
                }
            } else {
                consumer.multiply(num_steps);
            }

#pragma unroll
            for (int i = 0; i < TOKENS_EACH; i++)
                if (IS_FP8 && 128 * i + thread < BLOCK_M) shared.token_scales[consumer.group][128 * i + thread] = token_scales[i];
            if (thread == 0) tma_store_wait<0>();
            consumer.sync();
            const int token = tiles.token, output = tiles.output;
            const float factors[2] = {next_scales[0], next_scales[1]};
            tiles.advance(), fetch_scales(0);  // the epilogue hides this fetch
            consumer.store(out, token, output, factors, {biases[0], biases[1]});
        }
        if (thread == 0) tma_store_wait<0>();
    }
}
