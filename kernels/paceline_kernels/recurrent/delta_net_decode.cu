// Gated DeltaNet for the tail of each run, for heads of 128. It does what decode.py's kernel does, on the
// pages that state.py describes, and reads the same things before `pdl_wait`.
//
// One block holds one value head's state in registers, for one sequence at a time. A thread has ROWS rows of
// COLUMNS columns, so eight neighbouring lanes share a row and a product with the state needs no barrier.
// For everything that is a vector, thread c owns channel c.

#include "../cuda/warp.cuh"

constexpr int SIZE = 128, ROWS = 8, COLUMNS = 16, EARLIER = CONV_WIDTH - 1, HISTORY_LEN = EARLIER + TAIL;
enum { QUERY, KEY, VALUE };
using Half = qkv_t;

struct alignas(16) Ring {
    int cursor, padding[3];
    float log_decays[RING_LEN];
    Half keys[RING_LEN][SIZE], deltas[RING_LEN][SIZE], history[HISTORY_LEN][3][SIZE];
};

// What the tail's tokens bring, after the convolution.
struct Tail {
    alignas(16) float mixed[TAIL][3][SIZE];
    float log_decays[TAIL], betas[TAIL], results[TAIL][SIZE], squares[TAIL][THREADS / 32];
};

// A thread's columns are four runs of four, so that eight lanes read 128 neighbouring bytes of a row.
DEVICE int first_row() { return threadIdx.x / 8 * ROWS; }
DEVICE int first_column() { return threadIdx.x % 8 * 4; }

template <typename T> DEVICE void load_columns(float (&values)[COLUMNS], const T *row) {
#pragma unroll
    for (int run = 0; run < COLUMNS / 4; run++) {
        const auto four = *reinterpret_cast<const Vector<T, 4> *>(row + first_column() + 32 * run);
#pragma unroll
        for (int i = 0; i < 4; i++) values[4 * run + i] = four.at[i];
    }
}

struct State {
    float at[ROWS][COLUMNS];

    DEVICE void load(const float *page) {
        page += first_row() * SIZE;
#pragma unroll
        for (int row = 0; row < ROWS; row++) load_columns(at[row], page + row * SIZE);
    }

    DEVICE void store(float *page) const {
        page += first_row() * SIZE + first_column();
#pragma unroll
        for (int i = 0; i < ROWS * COLUMNS; i += 4) {
            const float *four = &at[i / COLUMNS][i % COLUMNS];
            float *target = page + i / COLUMNS * SIZE + i % COLUMNS / 4 * 32;
            __stcg(reinterpret_cast<float4 *>(target), {four[0], four[1], four[2], four[3]});
        }
    }

    DEVICE void scale(float factor) {
#pragma unroll
        for (int i = 0; i < ROWS * COLUMNS; i++) at[i / COLUMNS][i % COLUMNS] *= factor;
    }

    DEVICE void add_to_row(int row, float delta, const float (&key)[COLUMNS]) {
#pragma unroll
        for (int column = 0; column < COLUMNS; column++) at[row][column] += delta * key[column];
    }

    // Return element `threadIdx.x` of the product. Each exchange halves the rows that a lane still sums.
    DEVICE float times(const float (&vector)[COLUMNS]) const {
        float sums[ROWS] = {};
#pragma unroll
        for (int i = 0; i < ROWS * COLUMNS; i++) sums[i % ROWS] += at[i % ROWS][i / ROWS] * vector[i / ROWS];
#pragma unroll
        for (int half = ROWS / 2; half > 0; half /= 2) {
            const bool upper = threadIdx.x & half;
#pragma unroll
            for (int row = 0; row < ROWS / 2; row++) {
                if (row >= half) continue;
                const float kept = upper ? sums[row + half] : sums[row];
                sums[row] = kept + __shfl_xor_sync(WARP, upper ? sums[row] : sums[row + half], half);
            }
        }
        return sums[0];
    }

    // Add the ring's first `count` tokens, each with the decay since.
    DEVICE void replay(const Ring &ring, int count) {
        float log_decay = 0;
#pragma unroll
        for (int entry = 0; entry < RING_LEN; entry++) log_decay += entry < count ? ring.log_decays[entry] : 0;
        scale(__expf(log_decay));
        log_decay = 0;
#pragma unroll 1
        for (int entry = count - 1; entry >= 0; log_decay += ring.log_decays[entry--]) {
            float key[COLUMNS];
            load_columns(key, ring.keys[entry]);
            const auto deltas = *reinterpret_cast<const Vector<Half, ROWS> *>(ring.deltas[entry] + first_row());
#pragma unroll
            for (int row = 0; row < ROWS; row++) add_to_row(row, deltas.at[row] * __expf(log_decay), key);
        }
    }
};

DEVICE float inverse_length(const float (&vector)[COLUMNS]) {
    float squares = 0;
#pragma unroll
    for (int column = 0; column < COLUMNS; column++) squares += vector[column] * vector[column];
    return rsqrtf(sum_over_lanes<8>(squares) + 1e-6f);
}

DEVICE float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }
DEVICE float softplus(float x) { return fmaxf(x, 0) + log1pf(__expf(-fabsf(x))); }

extern "C" __global__ void __launch_bounds__(THREADS, 2) delta_net_decode(PARAMETERS) {
    __shared__ Ring ring;  // a copy, so that the page may be overwritten at any time
    __shared__ Tail tokens;
    pdl_launch_next();
    const int head = blockIdx.x, channel = threadIdx.x, out_column = head * SIZE + channel;
    const int key_column = head / (VALUE_HEADS / KEY_HEADS) * SIZE + channel;
    const int columns[3] = {key_column, KEY_HEADS * SIZE + key_column, 2 * KEY_HEADS * SIZE + out_column};

    // `state` is 0 for a request's live state, and 1 + i for its snapshot i.
    auto block_of = [&](int slot, int state, int index) -> long long {
        return block_table[slot * SLOT_STRIDE + state * STATE_STRIDE + index];
    };
    auto find_checkpoint = [&](int slot, int state) {
        const unsigned page = first_checkpoint + head;
        return checkpoints + block_of(slot, state, page / CHECKPOINTS_PER_BLOCK) * CHECKPOINT_BLOCK_STRIDE +
               page % CHECKPOINTS_PER_BLOCK * CHECKPOINT_STRIDE;
    };
    auto find_ring = [&](int slot, int state) {
        const unsigned page = first_ring + head;
        const long long block = block_of(slot, state, page / RINGS_PER_BLOCK);
        return reinterpret_cast<Ring *>(rings + block * RING_BLOCK_STRIDE + page % RINGS_PER_BLOCK * RING_STRIDE);
    };

    const int num_real_tokens = query_start_loc[num_seqs];
    for (int seq = blockIdx.y; seq < num_seqs; seq += gridDim.y) {
        const int start = query_start_loc[seq], length = query_start_loc[seq + 1] - start;
        if (length == 0) break;  // only padding sequences are empty, and they come last
        const int slot = request_slots[start], first = positions[start], end = first + length;
        const int tail = max(first, end - TAIL), count = end - tail;
        const long long tail_token = start + tail - first;
        float *checkpoint = find_checkpoint(slot, 0);
        Ring *page = find_ring(slot, 0);
        int snapshots[NUM_SNAPSHOTS + 1];
#pragma unroll
        for (int each = 0; each < NUM_SNAPSHOTS; each++)
            snapshots[each] = snapshot_positions[slot * NUM_SNAPSHOTS + each];

#pragma unroll
        for (int byte = 0; byte < sizeof(Ring); byte += 16 * THREADS)
            if (const int own = byte + 16 * channel; own < sizeof(Ring))
                copy_async(reinterpret_cast<char *>(&ring) + own, reinterpret_cast<char *>(page) + own);
        State state;
        state.load(checkpoint);
        Vector<conv_weight_t, CONV_WIDTH> taps[3];
#pragma unroll
        for (int part = 0; part < 3; part++)
            taps[part] = reinterpret_cast<const Vector<conv_weight_t, CONV_WIDTH> *>(conv_weight)[columns[part]];
        const float decay_rate = -__expf(a_log[head]), bias = dt_bias[head], gamma = norm_weight[channel];
        commit_copies();
        wait_for_copies<0>();
        __syncthreads();
        // The chunked kernels have advanced a longer run's checkpoint to its tail.
        int cursor = tail > first ? tail : first > 0 ? ring.cursor : 0;
        if (cursor == 0) state = {};
        state.replay(ring, tail - cursor);
        pdl_wait();

        auto input_at = [&](int position, int part) {
            Half input = {};
            if (position >= first && position < end)
                input = qkv[(tail_token + position - tail) * QKV_STRIDE + columns[part]];
            if (position >= 0 && position < first) input = ring.history[position % HISTORY_LEN][part][channel];
            return input;
        };
        Half inputs[HISTORY_LEN][3], gates[TAIL];
#pragma unroll
        for (int i = 0; i < 3 * HISTORY_LEN; i++) inputs[i / 3][i % 3] = input_at(tail - EARLIER + i / 3, i % 3);
#pragma unroll
        for (int token = 0; token < TAIL; token++)
            gates[token] = z[(tail_token + min(token, count - 1)) * Z_STRIDE + out_column];
        if (channel < count) {
            const long long token = tail_token + channel;
            const float raw_beta = b[token * B_STRIDE + head], raw_decay = a[token * A_STRIDE + head];
            tokens.betas[channel] = sigmoid(raw_beta);
            tokens.log_decays[channel] = decay_rate * softplus(raw_decay + bias);
        }
#pragma unroll
        for (int i = 0; i < 3 * TAIL; i++) {
            float total = 0;
#pragma unroll
            for (int tap = 0; tap < CONV_WIDTH; tap++) total += inputs[i / 3 + tap][i % 3] * taps[i % 3].at[tap];
            tokens.mixed[i / 3][i % 3][channel] = total * sigmoid(total);
        }
#pragma unroll
        for (int i = 0; i < 3 * HISTORY_LEN; i++)
            if (const int position = tail - EARLIER + i / 3; position >= first && position < end)
                page->history[position % HISTORY_LEN][i % 3][channel] = inputs[i / 3][i % 3];
        if (end - cursor > RING_LEN) {
            state.store(checkpoint);
            cursor = tail;
        }
        page->cursor = cursor;
        __syncthreads();

#pragma unroll 1
        for (int token = 0; token < count; token++) {
            float vector[COLUMNS];
            load_columns(vector, tokens.mixed[token][KEY]);
            const float key_scale = inverse_length(vector);
#pragma unroll
            for (int column = 0; column < COLUMNS; column++) vector[column] = Half(vector[column] * key_scale);
            state.scale(__expf(tokens.log_decays[token]));
            const Half delta = tokens.betas[token] * (tokens.mixed[token][VALUE][channel] - state.times(vector));
#pragma unroll
            for (int row = 0; row < ROWS; row++) state.add_to_row(row, __shfl_sync(WARP, float(delta), row, 8), vector);

            load_columns(vector, tokens.mixed[token][QUERY]);
            const float result = state.times(vector) * inverse_length(vector) * rsqrtf(SIZE);
            tokens.results[token][channel] = result;
            tokens.squares[token][channel / 32] = sum_over_lanes<32>(result * result);

            const int entry = tail + token - cursor;
            page->log_decays[entry] = tokens.log_decays[token];
            page->keys[entry][channel] = tokens.mixed[token][KEY][channel] * key_scale;
            page->deltas[entry][channel] = delta;
            int snapshot = 0;
#pragma unroll
            for (int each = 0; each < NUM_SNAPSHOTS; each++)
                if (snapshots[each] == tail + token + 1) snapshot = 1 + each;
            if (snapshot) state.store(find_checkpoint(slot, snapshot));
        }
        __syncthreads();

#pragma unroll
        for (int token = 0; token < TAIL; token++) {
            if (token >= count) break;
            const float *squares = tokens.squares[token], gate = gates[token];
            const float inverse_rms = rsqrtf((squares[0] + squares[1] + squares[2] + squares[3]) / SIZE + eps);
            out[(tail_token + token) * VALUE_HEADS * SIZE + out_column] =
                tokens.results[token][channel] * inverse_rms * gamma * gate * sigmoid(gate);
        }
        // Each snapshot that the run passed gets an empty ring, and its convolution's inputs.
#pragma unroll
        for (int each = 0; each < NUM_SNAPSHOTS; each++) {
            if (snapshots[each] <= first || snapshots[each] > end) continue;
            Ring *snapshot = find_ring(slot, 1 + each);
            snapshot->cursor = snapshots[each];
#pragma unroll 1
            for (int position = max(snapshots[each] - EARLIER, 0); position < snapshots[each]; position++)
#pragma unroll
                for (int part = 0; part < 3; part++)
                    snapshot->history[position % HISTORY_LEN][part][channel] = input_at(position, part);
        }
        __syncthreads();
    }

    for (long long token = num_real_tokens + blockIdx.y; token < num_tokens; token += gridDim.y) {
        pdl_wait();
        out[token * VALUE_HEADS * SIZE + out_column] = 0.0f;
    }
}
