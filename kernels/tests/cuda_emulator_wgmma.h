// The twin of wgmma.cuh. A product reads shared memory and its sums only when it is awaited.

static Queue products[1024];
inline void wgmma_fence() {}
inline void wgmma_commit() { products[running].commit(); }
template <int PENDING> void wgmma_wait() { products[running].wait(PENDING), __syncwarp(); }
inline void pin_registers(auto &) {}
inline void wgmma_begin(auto &) {}
inline void wgmma_end(auto &) { wgmma_wait<0>(); }

inline unsigned wgmma_address(const void *pointer) { return ((const char *)pointer - emulated_shared_memory) / 16; }

template <typename T> float operand_at(unsigned address, int row, int column) {
    return *reinterpret_cast<T *>(swizzled(emulated_shared_memory + 16 * address + 128 * row + column * sizeof(T)));
}

template <int N, typename T, int PANEL_BYTES> void queue_product(float *sums, auto two_rows, unsigned right, bool accumulate) {
    products[running].open.push_back([=] {
        constexpr int K = 32 / sizeof(T);
        const auto rows = two_rows();
        if (!accumulate) std::fill_n(sums, N / 2, 0);
        for (int i = 0; i < N / 4; i++)
            for (int k = 0, column = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2; k < K; k++) {
                const float value = PANEL_BYTES ? operand_at<T>(right + column / 64 * PANEL_BYTES / 16, k, column % 64)
                                                : operand_at<T>(right, column, k);
                for (int row = 0; row < 2; row++) sums[i / 2 * 4 + 2 * row + i % 2] += rows.at[row * K + k] * value;
            }
    });
}

template <int N, typename T, int PANEL_BYTES = 0>
void wgmma(float *sums, unsigned left, unsigned right, bool accumulate = true) {
    auto two_rows = [=] {
        constexpr int K = 32 / sizeof(T);
        const int first_row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
        Vector<float, 2 * K> rows;
        for (int i = 0; i < 2 * K; i++) rows.at[i] = operand_at<T>(left, first_row + i / K * 8, i % K);
        return rows;
    };
    queue_product<N, T, PANEL_BYTES>(sums, two_rows, right, accumulate);
}
template <int N, typename T, int PANEL_BYTES = 0>
void wgmma(float *sums, const unsigned (&left)[4], unsigned right, bool accumulate = true) {
    queue_product<N, T, PANEL_BYTES>(sums, [rows = own_two_rows<T>(left)] { return rows; }, right, accumulate);
}
