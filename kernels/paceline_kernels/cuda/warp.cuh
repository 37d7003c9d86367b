// Sums within a warp.

constexpr unsigned WARP = 0xffffffff;  // the mask of all its lanes

// Return the sum over each group of LANES neighbouring lanes.
template <int LANES> DEVICE float sum_over_lanes(float value) {
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(WARP, value, distance);
    return value;
}
