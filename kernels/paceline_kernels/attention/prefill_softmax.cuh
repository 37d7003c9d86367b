// The online softmax, in base 2 and in wgmma's layout. A quad of lanes shares two rows, r = 0 and 1, that lie
// eight apart. Element 4 j + 2 r + c of the quad's lane q is of column 8 j + 2 q + c.

constexpr int SCORES = BLOCK_N / 2, SUMS = VALUE_SIZE / 2;  // of one thread
constexpr float LOG2_E = 1.44269504f, NO_SCORE = -1e30f;  // finite, so that no infinities are subtracted
// A row keeps its old maximum until a score exceeds it by this much, so its sums are seldom rescaled.
constexpr float MAX_SLACK = 8;

DEVICE int row_of(int element) { return element / 2 % 2; }

DEVICE float max_over_quad(float value) {
    value = fmaxf(value, __shfl_xor_sync(WARP, value, 1));
    return fmaxf(value, __shfl_xor_sync(WARP, value, 2));
}

struct Scoring {
    float scale, soft_cap;  // the scale leads to base 2
    const int *lookahead;
};

// Hide the keys that a row may not see. Only the tiles at a context's two ends have any.
DEVICE void mask_scores(float (&scores)[SCORES], int first_key, const Work &work, int first_row, const int *lookahead) {
    const int last_position = work.first_position + work.num_tokens - 1;
    const bool is_early = (WINDOW || CHUNK_SIZE) && first_key < first_visible(last_position);
    if (!is_early && first_key + BLOCK_N - 1 <= work.first_position) return;
    const int own_key = first_key + threadIdx.x % 4 * 2;
    int first[2], last[2];
#pragma unroll
    for (int r = 0; r < 2; r++) {
        const int token = min((first_row + 8 * r) / GROUP_SIZE, work.num_tokens - 1);
        first[r] = first_visible(work.first_position + token) - own_key;
        last[r] = work.first_position + token + (LOOKAHEAD ? lookahead[work.first_token + token] : 0) - own_key;
    }
#pragma unroll
    for (int i = 0; i < SCORES; i++) {
        const int key = i / 4 * 8 + i % 2;
        if (key > last[row_of(i)] || (WINDOW || CHUNK_SIZE) && key < first[row_of(i)])
            scores[i] = __builtin_bit_cast(float, 0xff800000);  // -inf
    }
}

// Replace each score with the tanh of its share of the cap.
DEVICE void cap_scores(float (&scores)[SCORES], const float (&scales)[2], float soft_cap) {
    const float factor = __fdividef(2, soft_cap);
#pragma unroll
    for (int i = 0; i < SCORES; i++)
        scores[i] = 1 - __fdividef(2, exp2_approx(scores[i] * (scales[row_of(i)] * factor)) + 1);
}

struct Softmax {
    float row_max[2] = {NO_SCORE, NO_SCORE};
    float row_sum[2] = {};  // over this lane's columns
    float rescale[2];  // what the last step asks of the sums before it

    // Turn the scores into weights.
    DEVICE void step(float (&scores)[SCORES], const float (&scales)[2]) {
        float maxima[4], totals[4];  // two chains for each row hide the instructions' latency
#pragma unroll
        for (int i = 0; i < SCORES; i++) maxima[i % 4] = i < 4 ? scores[i] : fmaxf(maxima[i % 4], scores[i]);
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const float tile_max = max_over_quad(fmaxf(maxima[2 * r], maxima[2 * r + 1])) * scales[r];
            const float new_max = tile_max > row_max[r] + MAX_SLACK ? tile_max : row_max[r];
            rescale[r] = exp2_approx(row_max[r] - new_max);
            row_max[r] = new_max;
        }
#pragma unroll
        for (int i = 0; i < SCORES; i++) {
            scores[i] = exp2_approx(scores[i] * scales[row_of(i)] - row_max[row_of(i)]);
            totals[i % 4] = i < 4 ? scores[i] : totals[i % 4] + scores[i];
        }
#pragma unroll
        for (int r = 0; r < 2; r++) row_sum[r] = row_sum[r] * rescale[r] + (totals[2 * r] + totals[2 * r + 1]);
    }

    DEVICE void rescale_sums(float (&sums)[SUMS]) const {
        if (!__any_sync(WARP, fminf(rescale[0], rescale[1]) < 1)) return;
#pragma unroll
        for (int i = 0; i < SUMS; i++) sums[i] *= rescale[row_of(i)];
    }
};
