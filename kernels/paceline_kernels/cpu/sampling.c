// The sampler of sampling/sample.py, with the noise of sampling/noise.py. One task samples one row of logits.
//
// A token's gap is how far its scaled logit lies below the largest. Min-p, top-k and top-p each set a limit on
// the gap, which bisection finds without a sort. The Gumbel-max trick then draws among the tokens within it.
#include <stdlib.h>

#include "team.h"
#include "vector.h"

typedef struct {  // the first columns of a request slot's state, as slots.py lays them out
    int32_t num_tokens, num_computed;
    float temperature;
    int32_t top_k;
    float top_p, min_p;
    uint32_t seed_low, seed_high;
} SlotState;

typedef struct {
    const float *logits;
    const int32_t *state, *request_slots;
    int32_t *tokens;
    long state_width, count, vocab_size;
} SampleArgs;

static float max_of(const float *x, long size) {
    Floats maxima = splat(-INFINITY);
    long i = 0;
    for (; i + LANES <= size; i += LANES) maxima = maximum(load(x + i), maxima);
    float max_logit = max_lane(maxima);
    for (; i < size; i++) max_logit = x[i] > max_logit ? x[i] : max_logit;
    return max_logit;
}

static int32_t index_of(float value, const float *x, long size) {
    int32_t first = size - 1;  // no early exit, so that the compiler vectorises it
    for (int32_t i = 0; i < size; i++) {
        int32_t place = x[i] == value ? i : INT32_MAX;
        first = place < first ? place : first;
    }
    return first;
}

// Sum the unnormalised probabilities of the tokens within `gap`. Without `probs`, count those tokens.
static float mass_within(float gap, const float *gaps, const float *probs, long size) {
    Floats sums = {0};
    for (long i = 0; i < size; i += LANES)
        sums += select_lanes(load(gaps + i) <= gap, probs ? load(probs + i) : splat(1), splat(0));
    return sum_lanes(sums);
}

// Return the smallest gap, up to `limit`, whose tokens have `mass`. Gaps are ordered as their bits are.
static float gap_for_mass(float mass, float limit, const float *gaps, const float *probs, long size) {
    union { float gap; uint32_t bits; } low = {0}, high = {fabsf(limit)}, middle;
    while (low.bits < high.bits) {
        middle.bits = (low.bits + high.bits) / 2;
        if (mass_within(middle.gap, gaps, probs, size) >= mass) high = middle;
        else low.bits = middle.bits + 1;
    }
    return high.gap;
}

INLINE uint32_t hash(uint32_t bits) {
    bits = (bits ^ bits >> 16) * 0x7FEB352D;
    bits = (bits ^ bits >> 15) * 0x846CA68B;
    return bits ^ bits >> 16;
}

// Return the sampled token, or -1 when memory runs out.
static int32_t gumbel_max(const float *logits, long vocab_size, float max_logit, const SlotState *state) {
    long size = ceil_div(vocab_size, LANES) * LANES;
    float *gaps = malloc(2 * size * sizeof(float));
    if (!gaps) return -1;
    float *probs = gaps + size, limit = -logf(state->min_p);
    for (long i = 0; i < vocab_size; i++) gaps[i] = (max_logit - logits[i]) / state->temperature;
    for (long i = vocab_size; i < size; i++) gaps[i] = INFINITY;
    for (long i = 0; i < size; i += LANES) store(probs + i, exp_nonpositive(-load(gaps + i)));
    if (state->top_k > 0 && state->top_k < vocab_size) limit = gap_for_mass(state->top_k, limit, gaps, 0, size);
    if (state->top_p < 1) {
        float nucleus = state->top_p * mass_within(limit, gaps, probs, size);
        limit = gap_for_mass(nucleus, limit, gaps, probs, size);
    }

    uint32_t first = hash(state->seed_low ^ hash(state->num_tokens));
    uint32_t second = hash(state->seed_high + hash(first + state->num_tokens));
    int32_t winner = 0;
    float best = -INFINITY, bar = 0;
    for (uint32_t id = 0; id < vocab_size; id++) {
        if (!(gaps[id] <= limit)) continue;
        float uniform = (hash(hash(id ^ first) + second) + 0.5f) * 0x1p-32f;
        if (probs[id] <= uniform * bar) continue;  // its noise is below -log(uniform), so it cannot win
        float score = -logf(-log1pf(-fminf(uniform, 1 - 0x1p-24f))) - gaps[id];
        if (score > best) winner = id, best = score, bar = 0.999f * expf(score);
    }
    free(gaps);
    return winner;
}

INLINE const SlotState *state_at(const SampleArgs *call, long index) {
    return (const SlotState *)(call->state + call->request_slots[index] * call->state_width);
}

static void sample_row(const void *job, long index) {
    const SampleArgs *call = job;
    const SlotState *state = state_at(call, index);
    long size = call->vocab_size;
    const float *logits = call->logits + index * size;
    float max_logit = max_of(logits, size);
    call->tokens[index] =
        state->temperature > 0 ? gumbel_max(logits, size, max_logit, state) : index_of(max_logit, logits, size);
}

int sample(const SampleArgs *call) {
    long passes = 0;  // over a row of logits, roughly
    for (long i = 0; i < call->count; i++) passes += state_at(call, i)->temperature > 0 ? 16 : 1;
    run_tasks(sample_row, call, call->count, passes * call->vocab_size > 1 << 21);
    for (long i = 0; i < call->count; i++)
        if (call->tokens[i] < 0) return 1;
    return 0;
}
