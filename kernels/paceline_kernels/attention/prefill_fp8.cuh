// Attention over an FP8 cache.
//
// The keys go to the tensor cores as they are, so each row of queries is scaled and rounded to FP8. That alone
// errs by 4%, so a second product adds what the rounding lost, which leaves about bfloat16's precision.
// The values are widened to float16, because an FP8 wgmma can neither transpose them nor keep a long sum exact.

constexpr float FP8_MAX = 448;

// Replace a row of queries with its two terms, the smallest first, and return its scale. Four lanes share the row.
DEVICE float quantize_queries(QueryTile &tile, int row) {
    constexpr int PIECES = HEAD_SIZE / 32;
    const int quad_lane = threadIdx.x % 4;
    Vector<Half, 8> pieces[PIECES];
    float largest = 1e-20f;
#pragma unroll
    for (int piece = 0; piece < PIECES; piece++) {
        pieces[piece] = tile.at<Vector<Half, 8>>(row, 64 * piece + 16 * quad_lane);
#pragma unroll
        for (int i = 0; i < 8; i++) largest = fmaxf(largest, fabsf(pieces[piece].at[i]));
    }
    largest = max_over_quad(largest);
    __syncwarp();
    const float factor = __fdividef(FP8_MAX, largest);
#pragma unroll
    for (int piece = 0; piece < PIECES; piece++) {
        Vector<unsigned short, 4> rounded, remainder;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float a = pieces[piece].at[2 * i] * factor, b = pieces[piece].at[2 * i + 1] * factor;
            rounded.at[i] = e4m3::pack(a, b);
            const auto kept = __builtin_bit_cast(Vector<float16, 2>, e4m3::widen(rounded.at[i]));
            remainder.at[i] = e4m3::pack(a - kept.at[0], b - kept.at[1]);
        }
        const int byte = 32 * piece + 8 * quad_lane;
        tile.at<decltype(remainder)>(row, byte) = remainder;
        tile.at<decltype(rounded)>(row, HEAD_SIZE + byte) = rounded;
    }
    return largest * (1 / FP8_MAX);
}

// Eight neighbouring lanes take eight rows, which the swizzle spreads over all the banks.
DEVICE void widen_tile(CachedValueTile &cached, ValueTile &wide, int warp) {
    const int lane = threadIdx.x % 32;
#pragma unroll 1
    for (int row = 8 * warp + lane % 8; row < BLOCK_N; row += 8 * WIDENING_WARPS) {
        Vector<unsigned short, 8> pairs[VALUE_SIZE / 64];
#pragma unroll
        for (int i = 0; i < VALUE_SIZE / 64; i++)
            pairs[i] = cached.at<Vector<unsigned short, 8>>(row, 64 * i + lane / 8 * 16);
#pragma unroll
        for (int i = 0; i < VALUE_SIZE / 32; i++) {
            Vector<unsigned, 4> halves;
#pragma unroll
            for (int j = 0; j < 4; j++) halves.at[j] = e4m3::widen(pairs[i / 2].at[i % 2 * 4 + j]);
            wide.at<Vector<unsigned, 4>>(row, i / 2 * 128 + lane / 8 * 32 + i % 2 * 16) = halves;
        }
    }
}

// The role of the producer's three other warps.
DEVICE void widen_values(Shared &shared, int warp) {
    Cursor<NUM_STAGES> at;
    for (Cursor<1> job;; job.advance()) {
        shared.query_pipe.wait_until_full(job);
        if (shared.work.num_tokens == 0) return;
        const int num_tiles = shared.work.num_tiles;
        __syncwarp();
        shared.query_pipe.release(job);
        for (int tile = 0; tile < num_tiles; tile++, at.advance()) {
            shared.cached_value_pipe.wait_until_full(at);
            shared.widened_value_pipe.wait_until_empty(at);
            widen_tile(shared.values.cached[at.stage], shared.values.wide(at.stage), warp);
            fence_proxy_async();
            __syncwarp();
            shared.cached_value_pipe.release(at);
            if (threadIdx.x % 32 == 0) shared.widened_value_pipe.full[at.stage].arrive();
        }
    }
}
