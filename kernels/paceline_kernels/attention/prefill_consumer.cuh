// A consumer: a warpgroup that attends for 64 rows of each job.

template <bool IS_FP8> struct Operands { using Key = Half; using Value = Half; };
template <> struct Operands<true> { using Key = e4m3; using Value = float16; };
using Key = Operands<FP8 != 0>::Key;
using Value = Operands<FP8 != 0>::Value;

// A wgmma takes 32 bytes of each query and key, or 16 keys' weights and values.
constexpr int KEY_STEPS = CACHE_BYTES * HEAD_SIZE / 32, QUERY_STEPS = KEY_STEPS * (FP8 ? 2 : 1);
constexpr int VALUE_STEPS = BLOCK_N / 16;

// Named barriers: for each consumer, one that gives it its turn, and one for its own four warps.
constexpr int TURN_BARRIERS = 1, WARPGROUP_BARRIERS = TURN_BARRIERS + CONSUMERS;
DEVICE void wait_for_turn(int consumer) { named_barrier_sync(TURN_BARRIERS + consumer, 256); }
DEVICE void pass_turn(int consumer) {
    named_barrier_arrive(TURN_BARRIERS + (consumer == CONSUMERS - 1 ? 0 : consumer + 1), 256);
}

// The left operand of the scores. What of it fits in registers spares shared memory's bandwidth.
constexpr int HELD_STEPS = QUERY_REGISTERS / 4 < QUERY_STEPS ? QUERY_REGISTERS / 4 : QUERY_STEPS;
struct Queries {
    unsigned words[HELD_STEPS ? HELD_STEPS : 1][4];
    unsigned address;

    DEVICE Queries(QueryTile &tile, int warp) : address(wgmma_address(tile.panels[0][warp / 4 * 64])) {
        const int lane = threadIdx.x % 32;
#pragma unroll
        for (int step = 0; step < HELD_STEPS; step++)
            ldmatrix(words[step], &tile.at<char>(16 * warp + lane % 16, 32 * step + lane / 16 * 16));
    }

    DEVICE void start_scores(float (&scores)[SCORES], KeyTile (&keys)[NUM_STAGES], unsigned stage) {
        // The quotient is zero. Without it the compiler would keep every step's descriptor in registers.
        const unsigned query_address = address + stage / 256, key_address = wgmma_address(&keys[stage]);
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < QUERY_STEPS; step++) {
            const unsigned right = key_address + KeyTile::step_offset(step % KEY_STEPS);
            if (step < HELD_STEPS) wgmma<BLOCK_N, Key>(scores, words[step], right, step > 0);
            else wgmma<BLOCK_N, Key>(scores, query_address + QueryTile::step_offset(step), right, step > 0);
        }
        wgmma_commit();
    }
};

// The scores' layout is also that of wgmma's left operand.
DEVICE void pack_weights(unsigned (&weights)[VALUE_STEPS][4], const float (&scores)[SCORES]) {
#pragma unroll
    for (int i = 0; i < SCORES / 2; i++) weights[i / 4][i % 4] = Value::pack(scores[2 * i], scores[2 * i + 1]);
    pin_registers(weights);
}

DEVICE void start_sums(float (&sums)[SUMS], const unsigned (&weights)[VALUE_STEPS][4], ValueTile &values) {
    const unsigned address = wgmma_address(&values);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < VALUE_STEPS; step++)
        wgmma<VALUE_SIZE, Value, ValueTile::PANEL_BYTES>(sums, weights[step], address + 128 * step);
    wgmma_commit();
}

DEVICE void consume(Shared &shared, int warp, const Scoring &scoring, const Output &output) {
    const int consumer = warp / 4, first_row = 16 * warp + threadIdx.x % 32 / 4;
    Cursor<NUM_STAGES> at;
    if (consumer == CONSUMERS - 1) pass_turn(consumer);
    for (Cursor<1> job;; job.advance()) {
        shared.query_pipe.wait_until_full(job);
        const Work work = shared.work;
        if (work.num_tokens == 0) break;

        float scales[2] = {scoring.scale, scoring.scale};
        if constexpr (FP8) {
#pragma unroll
            for (int r = 0; r < 2; r++) scales[r] *= quantize_queries(shared.queries, first_row + 8 * r);
            fence_proxy_async();
            named_barrier_sync(WARPGROUP_BARRIERS + consumer, 128);
        }
        Queries queries(shared.queries, warp);

        float scores[SCORES], sums[SUMS] = {};
        unsigned weights[VALUE_STEPS][4];
        Softmax softmax;
        auto weigh = [&](int tile) {
            pin_registers(scores);
            shared.key_pipe.release(at);
            if (tile == (HELD_STEPS == QUERY_STEPS ? 0 : work.num_tiles - 1)) shared.query_pipe.release(job);
            if (SOFT_CAP) cap_scores(scores, scales, scoring.soft_cap);
            mask_scores(scores, work.first_key + tile * BLOCK_N, work, first_row, scoring.lookahead);
            if (SOFT_CAP) softmax.step(scores, {scoring.soft_cap * LOG2_E, scoring.soft_cap * LOG2_E});
            else softmax.step(scores, scales);
            pin_registers(scores);
            // Left to itself, ptxas waits for the sums before the softmax. This wait is a branch, which that one
            // cannot pass, and it seems to need the softmax's totals, though they are never negative.
            Cursor<NUM_STAGES> next = at.next();
            next.phase ^= __any_sync(WARP, softmax.row_sum[0] + softmax.row_sum[1] < 0);
            if (tile + 1 < work.num_tiles) shared.key_pipe.wait_until_full(next);
        };

        shared.key_pipe.wait_until_full(at);
        queries.start_scores(scores, shared.keys, at.stage);
        wgmma_wait<0>();
        weigh(0);
        pack_weights(weights, scores);
        pin_registers(sums);
#pragma unroll 1
        for (int tile = 1; tile < work.num_tiles; tile++) {
            const Cursor<NUM_STAGES> before = at;
            at.advance();
            wait_for_turn(consumer);
            queries.start_scores(scores, shared.keys, at.stage);
            shared.value_pipe().wait_until_full(before);
            start_sums(sums, weights, shared.values.wide(before.stage));
            pass_turn(consumer);
            wgmma_wait<1>();
            weigh(tile);
            wgmma_end(sums);
            shared.value_pipe().release(before);
            pack_weights(weights, scores);
            softmax.rescale_sums(sums);
            pin_registers(sums);
        }
        shared.value_pipe().wait_until_full(at);
        start_sums(sums, weights, shared.values.wide(at.stage));
        wgmma_end(sums);
        shared.value_pipe().release(at);
        at.advance();

        if (work.num_splits == 1 || merge_splits(sums, softmax, work, warp, output))
            store_rows(sums, softmax, work, first_row, output);
    }
    if (consumer == 0) wait_for_turn(consumer);  // which leaves no barrier half open
}
