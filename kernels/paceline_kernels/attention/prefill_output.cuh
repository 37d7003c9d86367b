// The end of a job: merge its splits, add the sinks, and store its rows. Each warp does so for itself.

struct Output {
    Half *rows;
    float value_scale;
    const sinks_t *sinks;
    float *partials;
    int *split_counters;
};

// A split's result for one warp, as it lies in the registers.
struct Partial {
    float4 sums[SUMS / 4][32];
    float4 softmax[32];
};

// Store this split. If it is the job's last to arrive, replace it with all of them, merged, and return true.
DEVICE bool merge_splits(float (&sums)[SUMS], Softmax &softmax, const Work &work, int warp, const Output &output) {
    constexpr int SPLIT_STRIDE = WORKS_PER_JOB * CONSUMER_WARPS;
    const int lane = threadIdx.x % 32, first = (work.index - work.split * WORKS_PER_JOB) * CONSUMER_WARPS + warp;
    Partial *partials = reinterpret_cast<Partial *>(output.partials) + first;
    auto &[row_max, row_sum, rescale] = softmax;

    Partial &own = partials[work.split * SPLIT_STRIDE];
#pragma unroll
    for (int i = 0; i < SUMS; i += 4)
        __stcg(&own.sums[i / 4][lane], float4{sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
    __stcg(&own.softmax[lane], float4{row_max[0], row_max[1], row_sum[0], row_sum[1]});
    __syncwarp();
    if (!__any_sync(WARP, lane == 0 && count_arrival(output.split_counters + first, work.num_splits))) return false;
    __syncwarp();

    // Its own part is read back like the others, so that the order of the sum does not depend on who is last.
    softmax = {};
#pragma unroll 1
    for (int split = 0; split < work.num_splits; split++) {
        const Partial &part = partials[split * SPLIT_STRIDE];
        const float4 state = __ldcg(&part.softmax[lane]);
        const float maxima[2] = {state.x, state.y}, totals[2] = {state.z, state.w};
        float weights[2];
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const float new_max = fmaxf(row_max[r], maxima[r]);
            rescale[r] = split ? exp2_approx(row_max[r] - new_max) : 0, weights[r] = exp2_approx(maxima[r] - new_max);
            row_max[r] = new_max, row_sum[r] = row_sum[r] * rescale[r] + totals[r] * weights[r];
        }
#pragma unroll
        for (int i = 0; i < SUMS; i += 4) {
            const float4 loaded = __ldcg(&part.sums[i / 4][lane]);
            const float added[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
            for (int j = 0; j < 4; j++) sums[i + j] = sums[i + j] * rescale[j / 2] + added[j] * weights[j / 2];
        }
    }
    return true;
}

// Swap word i of the quad's lane q with word q of its lane i.
DEVICE void transpose_in_quad(unsigned (&words)[4]) {
#pragma unroll
    for (int bit = 1; bit <= 2; bit++)
#pragma unroll
        for (int low = 0; low < 4; low++) {
            if (low & bit) continue;
            const bool is_upper = threadIdx.x & bit;
            const unsigned received = __shfl_xor_sync(WARP, is_upper ? words[low] : words[low | bit], bit);
            words[low] = is_upper ? received : words[low];
            words[low | bit] = is_upper ? words[low | bit] : received;
        }
}

DEVICE void store_rows(const float (&sums)[SUMS], const Softmax &softmax, const Work &work, int first_row,
                       const Output &output) {
#pragma unroll
    for (int r = 0; r < 2; r++) {
        const int row = first_row + 8 * r, token = row / GROUP_SIZE;
        const int head = work.kv_head() * GROUP_SIZE + row % GROUP_SIZE;
        float total = sum_over_lanes<4>(softmax.row_sum[r]);
        if (SINKS) total += exp2_approx(float(output.sinks[head]) * LOG2_E - softmax.row_max[r]);
        const float factor = __fdividef(output.value_scale, total);
        const long long out_row = (work.first_token + token) * (NUM_KV_HEADS * GROUP_SIZE) + head;
        Half *target = output.rows + out_row * (VALUE_PARTS * VALUE_SIZE) + work.first_column() + threadIdx.x % 4 * 8;
#pragma unroll
        for (int column = 0; column < VALUE_SIZE; column += 32) {
            Vector<unsigned, 4> words;
#pragma unroll
            for (int j = 0; j < 4; j++) {
                const int i = column / 2 + 4 * j + 2 * r;
                words.at[j] = Half::pack(sums[i] * factor, sums[i + 1] * factor);
            }
            transpose_in_quad(words.at);
            if (token < work.num_tokens) *reinterpret_cast<decltype(words) *>(target + column) = words;
        }
    }
}
