// A linear layer for up to 16 tokens and a 16-bit weight, with the norm before it and the activation or
// residual after it. It is bound by memory, so its aim is that the weights never stop arriving.
//
// One block for each multiprocessor takes tiles of up to 32 outputs in turn. Its warps take turns along K, 64
// inputs at a time, and each streams its own part of the weights through its own ring of NUM_STAGES, with no
// barrier until a tile ends. Two blocks fit a multiprocessor. So the next GEMM's are resident while this one
// runs, and they fill their rings before `pdl_wait`, which keeps the memory busy between the two.

using Half = x_t;
#include "../cuda/warp.cuh"
#include "activation.cuh"

constexpr int WARPS = THREADS / 32, ROWS = 32, COLUMNS = 64, TOKEN_TILES = TOKENS / 8;
using Piece = Vector<unsigned, 4>;  // eight inputs of one row

struct Shared {
    // Piece i of a row lies at i ^ (row % 2 * 4), so that two rows are read at once with no bank conflict.
    Piece weights[WARPS][NUM_STAGES][ROWS][8];
    float sums[WARPS][TOKENS][ROWS], squares[WARPS][TOKENS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Multiply eight inputs by the norm's weight, and add their squares to the total.
DEVICE Piece apply_norm_weight(Piece piece, const Vector<norm_weight_t, 4> (&gammas)[2], float &squares) {
    const auto inputs = __builtin_bit_cast(Vector<Half, 8>, piece);
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
        const float first = inputs.at[i], second = inputs.at[i + 1];
        squares += first * first + second * second;
        piece.at[i / 2] = Half::pack(first * gammas[i / 4].at[i % 4], second * gammas[i / 4].at[i % 4 + 1]);
    }
    return piece;
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) skinny_gemm(PARAMETERS) {
    Shared &shared = *reinterpret_cast<Shared *>(dynamic_shared_memory());
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, group = lane / 4, member = lane % 4;
    const int num_steps = (k + WARPS * COLUMNS - 1) / (WARPS * COLUMNS), rows_apart = gridDim.x * tile_rows;
    pdl_launch_next();

    struct Place { int first_row, step; };
    auto advance = [&](Place &place) {
        if (++place.step == num_steps) place = {place.first_row + rows_apart, 0};
    };
    auto first_column = [&](int step) { return (step * WARPS + warp) * COLUMNS; };
    auto rows_at = [&](Place place) { return first_column(place.step) < k ? min(tile_rows, n - place.first_row) : 0; };
    auto weights_at = [&](Place place, int row) {
        return weight + (long long)(place.first_row + row) * k + first_column(place.step);
    };

    // A row that is not copied keeps what it held, which reaches only its own sums. Those are not stored.
    Place next = {int(blockIdx.x) * tile_rows, 0};
    auto copy_next = [&](int stage) {
        const int row = lane / 8, num_rows = rows_at(next);
        const Half *source = weights_at(next, row) + lane % 8 * 8;
        Piece *target = &shared.weights[warp][stage][row][lane % 8 ^ row % 2 * 4];
#pragma unroll
        for (int down = 0; down < ROWS; down += 4) copy_async(target + 8 * down, source + down * k, row + down < num_rows);
        commit_copies();
        advance(next);
    };
#pragma unroll 1
    for (int stage = 0; stage < NUM_STAGES; stage++) copy_next(stage);
    Place later = next;
#pragma unroll 1
    for (int step = 0; step < prefetch_steps; step++, advance(later))
        if (lane < rows_at(later)) prefetch_l2(weights_at(later, lane));
    pdl_wait();

    int stage = 0;
#pragma unroll 1
    for (int first_row = blockIdx.x * tile_rows; first_row < n; first_row += rows_apart) {
        // A thread finishes two neighbouring outputs of one token, which under a gated activation become one.
        const int token = threadIdx.x / (ROWS / 2), own_row = threadIdx.x % (ROWS / 2) * 2, output = first_row + own_row;
        const bool finishes = token < m && own_row < tile_rows && output < n;
        Vector<Half, 2> biases = {}, residuals = {};
        if (HAS_BIAS && finishes) biases = {bias[output], bias[output + 1]};
        if (ADD_TO_OUT && finishes) residuals = *reinterpret_cast<const Vector<Half, 2> *>(out + token * n + output);

        float sums[TOKEN_TILES][2][4] = {}, squares[TOKEN_TILES] = {};
#pragma unroll 1
        for (int step = 0; step < num_steps; step++, stage = stage + 1 == NUM_STAGES ? 0 : stage + 1) {
            // Inputs may meet the tensor cores in any order that both operands share, so a lane takes whole pieces.
            const bool is_inside = first_column(step) < k;
            Piece inputs[2][TOKEN_TILES] = {};
            Vector<norm_weight_t, 4> gammas[2][2] = {};
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const int column = first_column(step) + 32 * half + 8 * member;
#pragma unroll
                for (int tile = 0; tile < TOKEN_TILES; tile++)
                    if (is_inside && 8 * tile + group < m)
                        inputs[half][tile] = *reinterpret_cast<const Piece *>(x + (8 * tile + group) * k + column);
#pragma unroll
                for (int i = 0; i < 2; i++)
                    if (HAS_NORM && is_inside)
                        gammas[half][i] = reinterpret_cast<const Vector<norm_weight_t, 4> *>(norm_weight + column)[i];
            }
            wait_for_copies<NUM_STAGES - 1>();
            __syncwarp();
            Piece weights[2][ROWS / 8];
#pragma unroll
            for (int i = 0; i < ROWS / 4; i++)
                weights[i % 2][i / 2] = shared.weights[warp][stage][i / 2 * 8 + group][(i ^ group) % 2 * 4 + member];
            __syncwarp();
            copy_next(stage);
            if (!is_inside) continue;
#pragma unroll
            for (int i = 0; i < 2 * TOKEN_TILES; i++) {
                const int half = i % 2, tile = i / 2;
                Piece right = inputs[half][tile];
                if (HAS_NORM) right = apply_norm_weight(right, gammas[half], squares[tile]);
#pragma unroll
                for (int j = 0; j < 4; j++) {
                    const int word = j / 2 * 2;
                    const unsigned *upper = weights[half][j % 2 * 2].at + word, *lower = weights[half][j % 2 * 2 + 1].at + word;
                    mma<Half>(sums[tile][j % 2], {upper[0], lower[0], upper[1], lower[1]}, right.at[word], right.at[word + 1]);
                }
            }
        }

#pragma unroll
        for (int tile = 0; tile < TOKEN_TILES; tile++) {
#pragma unroll
            for (int i = 0; i < 8; i++)
                shared.sums[warp][8 * tile + 2 * member + i % 2][i / 2 * 8 + group] = sums[tile][i / 4][i % 4];
            if (HAS_NORM) shared.squares[warp][8 * tile + group] = sum_over_lanes<4>(squares[tile]);
        }
        __syncthreads();
        if (finishes) {
            float first = 0, second = 0, total_squares = 0;
#pragma unroll
            for (int other = 0; other < WARPS; other++) {
                first += shared.sums[other][token][own_row], second += shared.sums[other][token][own_row + 1];
                if (HAS_NORM) total_squares += shared.squares[other][token];
            }
            const float factor = HAS_NORM ? rsqrtf(total_squares / k + eps) : 1;
            first = first * factor + biases.at[0] + residuals.at[0];
            second = second * factor + biases.at[1] + residuals.at[1];
            if (ACTIVATION == RELU2) first *= fmaxf(first, 0), second *= fmaxf(second, 0);
            if (ACTIVATION == NO_ACTIVATION || ACTIVATION == RELU2)
                *reinterpret_cast<unsigned *>(out + token * n + output) = Half::pack(first, second);
            else
                out[token * (n / 2) + output / 2] = apply_gate(first, second);
        }
        __syncthreads();
    }
}
