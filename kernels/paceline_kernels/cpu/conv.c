// The causal depthwise convolution of LFM2 and the Mambas, with its history in the pool.
//
// One task takes one page of channels of one sequence, token by token. It keeps the last inputs in a window, each at
// its position modulo the convolution's width, and so reads the history once and writes only what outlives the run.
#include "recurrent.h"
#include "team.h"

enum { PAGE_CHANNELS = 128 };  // as in recurrent/conv.py

typedef struct {
    Rows x, input_gate, output_gate;  // a gate's `first` may be NULL
    float *out;
    const float *weight, *bias;
    long channels, taps, history_len, activate;
    Paged history;
    Batch batch;
} ConvArgs;

static void convolve_page(const void *job, long index) {
    const ConvArgs *call = job;
    long num_pages = ceil_div(call->channels, PAGE_CHANNELS), page = index % num_pages, taps = call->taps;
    long column = page * PAGE_CHANNELS, count = min(PAGE_CHANNELS, call->channels - column);
    Run run = find_run(&call->batch, index / num_pages);
    float(*live)[PAGE_CHANNELS] = find_page(&call->history, &call->batch, run.slot, 0, page);

    _Alignas(64) float weights[taps][PAGE_CHANNELS], window[taps][PAGE_CHANNELS], sums[PAGE_CHANNELS] = {0};
    for (long i = 0; i < count; i++)
        for (long tap = 0; tap < taps; tap++) weights[tap][i] = call->weight[(column + i) * taps + tap];
    memset(window, 0, sizeof window);
    for (long each = max(run.first - taps + 1, 0); each < run.first; each++)
        memcpy(window[each % taps], live[each % call->history_len], 4 * count);

    for (long position = run.first, token = run.start; position < run.end; position++, token++) {
        float *input = window[position % taps];
        memcpy(input, row_of(call->x, token) + column, 4 * count);
        if (call->input_gate.first)
            for (long i = 0; i < count; i++) input[i] *= row_of(call->input_gate, token)[column + i];
        for (long i = 0; i < count; i++) sums[i] = call->bias ? call->bias[column + i] : 0;
        for (long tap = 0; tap < taps; tap++) {
            const float *inputs = window[(position + 1 + tap) % taps];
            for (long i = 0; i < count; i++) sums[i] += inputs[i] * weights[tap][i];
        }
        if (call->activate)
            for (long i = 0; i < count; i += LANES) store(sums + i, silu(load(sums + i)));
        if (call->output_gate.first)
            for (long i = 0; i < count; i++) sums[i] *= row_of(call->output_gate, token)[column + i];
        memcpy(call->out + token * call->channels + column, sums, 4 * count);

        if (position >= run.end - call->history_len) memcpy(live[position % call->history_len], input, 4 * count);
        long state = snapshot_at(&call->batch, run.slot, position + 1);
        if (!state) continue;
        float(*snapshot)[PAGE_CHANNELS] = find_page(&call->history, &call->batch, run.slot, state, page);
        for (long each = max(position + 2 - taps, 0); each <= position; each++)
            memcpy(snapshot[each % call->history_len], window[each % taps], 4 * count);
    }
}

int causal_conv(const ConvArgs *call) {
    run_tasks(convolve_page, call, count_runs(&call->batch) * ceil_div(call->channels, PAGE_CHANNELS), 1);
    return 0;
}
