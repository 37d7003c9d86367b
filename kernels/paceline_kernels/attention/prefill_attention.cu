// Paged prefill attention for Hopper, warp-specialised as FlashAttention-3 is.
//
// One block stays on each multiprocessor and takes work, a job of one KV head, until none is left. Its BLOCK_M
// rows are the job's (token, query head) pairs. The first warpgroup is the producer: one thread brings queries,
// keys and values into shared memory by TMA, BLOCK_N keys to a tile. Each other warpgroup consumes them for 64
// rows. It computes one tile's softmax while the tensor cores multiply the tile before by its values, and the
// consumers take turns to start their products, so that one's softmax also overlaps another's products.
//
// Over an FP8 cache the scores are FP8 products, and the values are widened to float16: see prefill_fp8.cuh.

using Half = out_t;
constexpr int CONSUMERS = BLOCK_M / 64, CONSUMER_WARPS = 4 * CONSUMERS, WIDENING_WARPS = FP8 ? 3 : 0;
static_assert(THREADS == 128 * (1 + CONSUMERS));

// The producer hands the consumers the registers that it can spare. Those that the sums, the scores, the weights
// and the indices leave over hold queries.
constexpr int PRODUCER_REGISTERS = CONSUMERS == 3 ? 32 : FP8 ? 56 : 40;
constexpr int CONSUMER_REGISTERS = (65536 / THREADS / 8 * 8 * (1 + CONSUMERS) - PRODUCER_REGISTERS) / CONSUMERS;
constexpr int INDEX_REGISTERS = 32;
constexpr int QUERY_REGISTERS = CONSUMER_REGISTERS - VALUE_SIZE / 2 - BLOCK_N * 3 / 4 - INDEX_REGISTERS;

#include "../cuda/warp.cuh"
#include "prefill_work.cuh"
#include "prefill_shared.cuh"
#include "prefill_producer.cuh"
#include "prefill_softmax.cuh"
#include "prefill_fp8.cuh"
#include "prefill_output.cuh"
#include "prefill_consumer.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1) prefill_attention(PARAMETERS) {
    Shared &shared = *reinterpret_cast<Shared *>(dynamic_shared_memory());
    // The shuffle tells the compiler that a warp's lanes agree, so that it uses uniform registers.
    const int warp = __shfl_sync(WARP, int(threadIdx.x / 32), 0, 32);
    if (threadIdx.x == 0) shared.init();
    __syncthreads();
    pdl_launch_next();

    if (warp < 4) {
        setmaxnreg_decrease<PRODUCER_REGISTERS>();
        if (warp == 0 && elect_one()) {
            const Step step = {jobs, num_jobs, request_slots, positions, lookahead, block_table, table_stride};
            produce(shared, step, queries, keys, values, counters);
        }
        if constexpr (FP8)
            if (warp > 0) widen_values(shared, warp - 1);
    } else {
        setmaxnreg_increase<CONSUMER_REGISTERS>();
        pdl_wait();
        const Scoring scoring = {scale * (CACHE_SCALES ? cache_scales[0] : 1), soft_cap, lookahead};
        const float value_scale = CACHE_SCALES ? cache_scales[1] : 1;
        consume(shared, warp - 4, scoring, {out, value_scale, sinks, partials, counters + FIRST_SPLIT_COUNTER});
    }
}
