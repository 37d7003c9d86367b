// wgmma, a warpgroup's asynchronous matrix product. Its groups are committed and awaited as copies are.

// It must precede a group's first product, and follow any write to that group's registers.
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keep the compiler from computing these registers later, or reading them sooner.
DEVICE void pin_registers(float &value) { asm volatile("" : "+f"(value)); }
DEVICE void pin_registers(unsigned &value) { asm volatile("" : "+r"(value)); }
template <typename T, int N> DEVICE void pin_registers(T (&values)[N]) {
#pragma unroll
    for (int i = 0; i < N; i++) pin_registers(values[i]);
}
template <typename Operands> DEVICE void wgmma_begin(Operands &operands) { pin_registers(operands), wgmma_fence(); }
template <typename Sums> DEVICE void wgmma_end(Sums &sums) { wgmma_wait<0>(), pin_registers(sums); }

// wgmma addresses shared memory in pieces of 16 bytes.
DEVICE unsigned wgmma_address(const void *pointer) { return shared_address(pointer) % (1 << 18) / 16; }

DEVICE unsigned long long wgmma_descriptor(unsigned address, unsigned panel_bytes = 0) {
    constexpr unsigned long long SWIZZLE_128 = 1ull << 62, EIGHT_ROWS_APART = 1024ull / 16 << 32;
    return SWIZZLE_128 | EIGHT_ROWS_APART | (address + (panel_bytes / 16 << 16));
}

// Add left [64, K] times right [N, K], transposed, to the sums, or overwrite them. K is 32 bytes of type T.
// sums[4 j + 2 r + c] of lane 4 g + q is of row 8 r + g of its warp's 16, and of column 8 j + 2 q + c.
//
// An operand in shared memory is a `wgmma_address`. It has rows of 128 bytes, in which piece i of 16 bytes lies
// at i ^ (row % 8), and its first row is aligned to 1,024 bytes: adding 2 to the address gives the next K.
// With PANEL_BYTES, a 16-bit `right` is [K, N] instead (MN-major), in panels of 64 columns that lie so far
// apart: adding 128 gives the next K.
//
// `left` may be registers: word 2 h + r of lane 4 g + q is of row 8 r + g, from its byte 16 h + 4 q.
// wgmma_asm.py writes the two macros' cases, one for each N.
template <int N, typename T, int PANEL_BYTES = 0>
DEVICE void wgmma(float *sums, unsigned left, unsigned right, bool accumulate = true) {
    static_assert(N % 8 == 0 && N <= 256 && (sizeof(T) == 2 || !PANEL_BYTES));
    const unsigned long long a = wgmma_descriptor(left), b = wgmma_descriptor(right, PANEL_BYTES);
    WGMMA_FROM_SHARED("l"(a), "l"(b), "r"(int(accumulate)), "n"(int(PANEL_BYTES > 0)))
}
template <int N, typename T, int PANEL_BYTES = 0>
DEVICE void wgmma(float *sums, const unsigned (&left)[4], unsigned right, bool accumulate = true) {
    static_assert(N % 8 == 0 && N <= 256 && (sizeof(T) == 2 || !PANEL_BYTES));
    const unsigned long long b = wgmma_descriptor(right, PANEL_BYTES);
    WGMMA_FROM_REGISTERS("r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(b), "r"(int(accumulate)),
                         "n"(int(PANEL_BYTES > 0)))
}
