// Runs a CUDA kernel on a CPU, in the place of ptx.cuh and CUDA's built-ins. Blocks run one after another, and
// a block's threads are coroutines that take turns at each barrier and each exchange within a warp.
#include <ucontext.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <utility>
#include <vector>

#define DEVICE inline
#define __global__
#define __shared__ static
#define __launch_bounds__(...)
using std::max, std::min;

struct Index { unsigned x, y; };
static Index threadIdx, blockIdx, gridDim;

struct Barrier { unsigned arrived, generation; };
static ucontext_t scheduler, threads[1024];
static Barrier block_barrier, warp_barriers[32];
static unsigned num_threads, num_running;

inline void wait_at(Barrier &barrier, unsigned count) {
    unsigned generation = barrier.generation;
    if (++barrier.arrived == count) barrier = {0, generation + 1};
    while (barrier.generation == generation) swapcontext(&threads[threadIdx.x], &scheduler);
}
inline void __syncthreads() { wait_at(block_barrier, num_threads); }
inline void __syncwarp() { wait_at(warp_barriers[threadIdx.x / 32], 32); }

// Call `read` with the values of all the lanes of this warp.
template <typename T, typename Read> auto across_warp(T own, Read read) {
    static T values[1024];
    values[threadIdx.x] = own;
    __syncwarp();
    auto result = read(values + threadIdx.x / 32 * 32);
    __syncwarp();
    return result;
}
template <typename T> T __shfl_xor_sync(unsigned, T value, int mask) {
    return across_warp(value, [&](T *lanes) { return lanes[threadIdx.x % 32 ^ mask]; });
}
template <typename T> T __shfl_sync(unsigned, T value, int lane, int width) {
    return across_warp(value, [&](T *lanes) { return lanes[threadIdx.x % 32 / width * width + lane]; });
}

struct alignas(16) float4 { float x, y, z, w; };
template <typename T> void __stcg(T *target, T value) { *target = value; }
#define __expf expf
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __fdividef(float a, float b) { return a / b; }

struct bfloat16 {
    unsigned short bits;
    bfloat16() = default;
    bfloat16(float value) {
        unsigned word = std::bit_cast<unsigned>(value);
        bits = value != value ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
    }
    operator float() const { return std::bit_cast<float>(unsigned(bits) << 16); }
};
struct float16 {
    unsigned short bits;
    float16() = default;
    float16(float value) : bits(std::bit_cast<unsigned short>(_Float16(value))) {}
    operator float() const { return std::bit_cast<_Float16>(bits); }
};

inline void pdl_launch_next() {}
inline void pdl_wait() {}
inline void prefetch_to_l2(const void *, unsigned) {}

// A copy lands as late as it may, so that a missing wait shows.
static std::vector<std::pair<void *, const void *>> copies[1024];
inline void copy_async(void *target, const void *source) { copies[threadIdx.x].push_back({target, source}); }
inline void wait_for_copies() {
    for (auto [target, source] : std::exchange(copies[threadIdx.x], {})) memcpy(target, source, 16);
}

static std::function<void()> kernel_call;
static bool finished[1024];
static void run_thread() { kernel_call(), finished[threadIdx.x] = true, num_running--; }

template <typename... Parameters>
void emulate(void (*kernel)(Parameters...), Index grid, unsigned block_size, void **values) {
    kernel_call = [&] {
        [&]<size_t... I>(std::index_sequence<I...>) {
            kernel(*static_cast<Parameters *>(values[I])...);
        }(std::index_sequence_for<Parameters...>());
    };
    constexpr size_t STACK_BYTES = 64 << 10;
    static std::vector<char> stacks(block_size * STACK_BYTES);
    gridDim = grid, num_threads = block_size;
    for (unsigned block = 0; block < grid.x * grid.y; block++) {
        blockIdx = {block % grid.x, block / grid.x};
        for (unsigned thread = 0; thread < block_size; thread++) {
            getcontext(&threads[thread]);
            threads[thread].uc_stack = {&stacks[thread * STACK_BYTES], 0, STACK_BYTES};
            threads[thread].uc_link = &scheduler;
            makecontext(&threads[thread], run_thread, 0);
            finished[thread] = false;
        }
        for (num_running = block_size; num_running;)
            for (threadIdx.x = 0; threadIdx.x < block_size; threadIdx.x++)
                if (!finished[threadIdx.x]) swapcontext(&scheduler, &threads[threadIdx.x]);
    }
}
