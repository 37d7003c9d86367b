// Dequantise a repacked matrix for cuBLAS. A warpgroup takes one record, and stores its rows through shared memory.

using Half = out_t;
#include "repacked.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) dequantize_repacked(PARAMETERS) {
    __shared__ Vector<Half, 8> tile[TILE][TILE / 8 + 1];  // padded, to spread the rows over the banks
    const Record &record = reinterpret_cast<const Record *>(records)[blockIdx.y * gridDim.x + blockIdx.x];
    const int thread = threadIdx.x, first_row = thread / 4 * 2;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        unsigned weights[2][4];
        dequantize(weights, record.share(half, thread));
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const auto pair = reinterpret_cast<const Vector<Half, 2> &>(weights[i / 4][i % 4]);
            const float factor = row_scales[blockIdx.y * TILE + first_row + i % 2];
            auto *run = reinterpret_cast<unsigned *>(&tile[first_row + i % 2][4 * half + i / 2]);
            run[thread % 4] = Half::pack(pair.at[0] * factor, pair.at[1] * factor);
        }
    }
    __syncthreads();
    pdl_launch_next();
    pdl_wait();
#pragma unroll
    for (int row = thread / 8; row < TILE; row += THREADS / 8)
        if (const long long output = blockIdx.y * TILE + row; output < n)
            reinterpret_cast<float4 *>(out + (output * gridDim.x + blockIdx.x) * TILE)[thread % 8] =
                reinterpret_cast<const float4 &>(tile[row][thread % 8]);
}
