// A persistent, warp-specialised GEMM for Hopper, on operands that are both block FP8 or both 16-bit floats.
//
// A block computes tiles of BLOCK_N outputs for BLOCK_M tokens. One thread, the producer, loads them by TMA into
// a ring of NUM_STAGES stages, each with 128 bytes of K. Each consumer warpgroup takes 64 outputs, as the left
// operand of wgmma, so that a thread needs the scales of only two. In FP8 a scale covers one stage, so
// each product starts from zero, and is scaled and added in float32 while the tensor cores serve another
// warpgroup.
// With split-K a block has one tile and a part of K, and the last consumer to arrive adds the parts.

#include "../cuda/warp.cuh"
#include "activation.cuh"

constexpr bool IS_FP8 = sizeof(x_t) == 1, GATED = ACTIVATION != NO_ACTIVATION && ACTIVATION != RELU2;
constexpr int CONSUMERS = (BLOCK_N + 63) / 64, BLOCK_K = 128 / sizeof(x_t), SUMS = BLOCK_M / 2;
constexpr int OUT_BYTES = GATED ? 64 : 128;                     // a consumer's share of a row of the output
constexpr int LAST_WARPS = (BLOCK_N - 1) % 64 / 16 + 1;         // those of the last consumer that have outputs
constexpr bool MOVES_REGISTERS = THREADS % 128 == 0;            // from a whole warpgroup around the producer
static_assert(BLOCK_M <= 128);                                  // a consumer's thread fetches one token's scale

struct Stage { char weights[BLOCK_N][128], tokens[BLOCK_M][128]; };
struct Shared {
    Stage stages[NUM_STAGES];
    char out[CONSUMERS][2][STORE_M * OUT_BYTES];
    float token_scales[CONSUMERS][IS_FP8 ? BLOCK_M : 2];
    int is_last[4];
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
    unsigned rows_left, columns, place;  // in tiles, from the current group on
    int group_token = 0, token, output;  // where that group and the current tile start

    DEVICE Tiles(unsigned m, unsigned n)
        : rows_left((m - 1) / BLOCK_M + 1), columns((n - 1) / BLOCK_N + 1), place(blockIdx.x / SPLIT_K) {
        locate();
    }
    DEVICE bool remain() const { return rows_left > 0; }
    DEVICE void advance() { place += gridDim.x / SPLIT_K, locate(); }
    DEVICE unsigned height() const { return rows_left < GROUP_M ? rows_left : GROUP_M; }
    DEVICE void locate() {
#pragma unroll 1
        for (; remain() && place >= height() * columns; group_token += GROUP_M * BLOCK_M)
            place -= height() * columns, rows_left -= height();
        if (!remain()) return;
        const unsigned column = rows_left >= GROUP_M ? place / GROUP_M : place / rows_left;  // a constant divides faster
        token = group_token + (place - column * height()) * BLOCK_M;
        output = column * BLOCK_N;
    }
};

DEVICE void produce(Shared &shared, const TensorMap &x, const TensorMap &weight, Tiles tiles, int first_step, int num_steps) {
    auto column = [&](int step) { return (first_step + step) * BLOCK_K; };
    auto load_weights = [&](int stage, int step) {
        Mbarrier &full = shared.full[stage];
        full.arrive_expect_tx(sizeof(Stage));
        if (GATED) tma_load(shared.stages[stage].weights, weight, full, tiles.output / 16, 0, 0, column(step));
        else tma_load(shared.stages[stage].weights, weight, full, tiles.output, column(step));
    };
    int preloaded = min(NUM_STAGES, num_steps);
    for (int step = 0; step < preloaded; step++) load_weights(step, step);
    pdl_wait();

    Ring ring;
    for (; tiles.remain(); tiles.advance(), preloaded = 0)
#pragma unroll 1
        for (int step = 0; step < num_steps; step++, ring.advance()) {
            shared.empty[ring.stage].wait(ring.parity ^ 1);
            if (step >= preloaded) load_weights(ring.stage, step);
            tma_load(shared.stages[ring.stage].tokens, x, shared.full[ring.stage], tiles.token, column(step));
        }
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
        if (thread % 32 == 0) shared.empty[stage].arrive();
    }

    DEVICE void start_product(float (&product)[SUMS], bool accumulate) {
        const unsigned stage = wgmma_address(shared.stages) + ring.stage * (sizeof(Stage) / 16);
        const unsigned weights = stage + 64 * 8 * group, tokens = stage + 8 * BLOCK_N;
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < 4; i++) wgmma<BLOCK_M, x_t>(product, weights + 2 * i, tokens + 2 * i, accumulate || i > 0);
        wgmma_commit();
    }

    DEVICE void multiply(int num_steps) {
#pragma unroll 1
        for (int step = 0, previous; step < num_steps; step++, previous = ring.stage, ring.advance()) {
            shared.full[ring.stage].wait(ring.parity);
            start_product(sums, step > 0);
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
            float product[SUMS];
            start_product(product, false);
            wgmma_end(product);
            release(ring.stage);
#pragma unroll
            for (int i = 0; i < SUMS; i++) sums[i] += product[i] * scales[i / 2 % 2];
            pin_registers(sums);
        }
    }

    // Store this part of the sums. Return whether it is the last, and if so take the total.
    DEVICE bool add_parts(float4 *partials, int *arrivals, int split) {
        const int slot = blockIdx.x / SPLIT_K * CONSUMERS + group;
        auto part = [&](int of_split, int i) { return partials + (slot * SPLIT_K + of_split) * SUMS * 32 + i * 32 + thread; };
#pragma unroll
        for (int i = 0; i < SUMS; i += 4) __stcg(part(split, i), {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
        sync();
        if (thread == 0) shared.is_last[group] = count_arrival(arrivals + slot, SPLIT_K);
        sync();
        if (!shared.is_last[group]) return false;
#pragma unroll
        for (int i = 0; i < SUMS; i++) sums[i] = 0;
#pragma unroll
        for (int other = 0; other < SPLIT_K; other++)
#pragma unroll
            for (int i = 0; i < SUMS; i += 4) {
                const float4 four = __ldcg(part(other, i));
                sums[i] += four.x, sums[i + 1] += four.y, sums[i + 2] += four.z, sums[i + 3] += four.w;
            }
        return true;
    }

    // Finish this thread's four sums among the tokens from 8 j. Each word is an output's pair of tokens.
    DEVICE void finish(unsigned *words, int j, const float (&biases)[2]) const {
        const float2 scales = reinterpret_cast<const float2 *>(shared.token_scales[group])[IS_FP8 ? 4 * j + thread % 4 : 0];
        float y[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            y[i] = sums[4 * j + i];
            if (IS_FP8) y[i] *= i % 2 ? scales.y : scales.x;
            if (HAS_BIAS) y[i] += biases[i / 2];
            if (ACTIVATION == RELU2) y[i] *= fmaxf(y[i], 0);
        }
        if (GATED) words[0] = out_t::pack(apply_gate(y[0], y[2]), apply_gate(y[1], y[3]));
        else words[0] = out_t::pack(y[0], y[1]), words[1] = out_t::pack(y[2], y[3]);
    }

    // Transpose STORE_M tokens at a time into one of two buffers, while TMA stores the other.
    DEVICE void store(const TensorMap &out, int token, int output, const float (&biases)[2]) {
        constexpr int WORDS = GATED ? 1 : 2, AT_ONCE = 32 / WORDS;  // the tokens of one stmatrix
        const int matrix = thread % 32 / 8, row = matrix / WORDS * 8 + thread % 8;
        const int warps = group == CONSUMERS - 1 ? LAST_WARPS : 4, row_bytes = warps * OUT_BYTES / 4;
        const int plain = row * row_bytes + (thread / 32 * WORDS + matrix % WORDS) * 16;
        const int offset = plain ^ (plain / 8 & (row_bytes - 16));
#pragma unroll
        for (int first = 0; first < BLOCK_M; first += STORE_M) {
            char *buffer = shared.out[group][first / STORE_M % 2];
            unsigned words[STORE_M / AT_ONCE][4];
#pragma unroll
            for (int j = 0; j < STORE_M / 8; j++) finish(&words[j * WORDS / 4][j * WORDS % 4], first / 8 + j, biases);
#pragma unroll
            for (int i = 0; i < STORE_M / AT_ONCE; i++)
                if (LAST_WARPS == 4 || thread / 32 < warps) stmatrix<true>(buffer + i * AT_ONCE * row_bytes + offset, words[i]);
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
    const unsigned all_steps = (k - 1) / BLOCK_K + 1, split = blockIdx.x % SPLIT_K;
    const int first_step = split * all_steps / SPLIT_K, num_steps = (split + 1) * all_steps / SPLIT_K - first_step;
    pdl_launch_next();
    if (threadIdx.x == 0) {
        prefetch_tensor_map(weight), prefetch_tensor_map(x), prefetch_tensor_map(out);
        for (int stage = 0; stage < NUM_STAGES; stage++)
            shared.full[stage].init(1), shared.empty[stage].init(4 * CONSUMERS);
        mbarrier_init_fence();
    }
    __syncthreads();

    if (warp >= 4 * CONSUMERS) {
        if constexpr (MOVES_REGISTERS) setmaxnreg_decrease<CONSUMERS == 2 ? 40 : 32>();
        if (warp == 4 * CONSUMERS && elect_one()) produce(shared, x, weight, Tiles(m, n), first_step, num_steps);
    } else {
        if constexpr (MOVES_REGISTERS) setmaxnreg_increase<CONSUMERS == 2 ? 232 : 160>();
        const int thread = threadIdx.x % 128;
        Consumer consumer{shared, warp / 4, thread};
        Tiles tiles(m, n);
        auto own_output = [&](int r) { return min(tiles.output + consumer.own_output(r), n - 1); };
        // Scales are fetched four steps before their use, and stay in their own type so that nothing waits.
        const int num_scales = all_steps;
        weight_scales_t next_scales[2];
        auto fetch_scales = [&](int step) {
#pragma unroll
            for (int r = 0; r < (IS_FP8 ? 2 : 0); r++)
                next_scales[r] = weight_scales[own_output(r) * num_scales + min(first_step + step + thread % 4, num_scales - 1)];
        };
        fetch_scales(0);
        pdl_wait();

        while (tiles.remain()) {
            float token_scale;
            bias_t biases[2];
            if (IS_FP8) token_scale = x_scales[min(tiles.token + thread, m - 1)];
            if (HAS_BIAS) biases[0] = bias[own_output(0)], biases[1] = bias[own_output(1)];

            if constexpr (IS_FP8) {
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
            if (SPLIT_K > 1 && !consumer.add_parts(reinterpret_cast<float4 *>(partials), arrivals, split)) break;

            if (IS_FP8 && thread < BLOCK_M) shared.token_scales[consumer.group][thread] = token_scale;
            if (thread == 0) tma_store_wait<0>();
            consumer.sync();
            const int token = tiles.token, output = tiles.output;
            tiles.advance(), fetch_scales(0);  // the epilogue hides this fetch
            consumer.store(LAST_WARPS < 4 && warp / 4 == CONSUMERS - 1 ? last_out : out, token, output, {biases[0], biases[1]});
        }
        if (thread == 0) tma_store_wait<0>();
    }
}
