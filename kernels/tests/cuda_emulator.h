// Runs a CUDA kernel on a CPU, in the place of ptx.cuh and CUDA's built-ins. Blocks run one after another, and
// a block's threads are coroutines that take turns at each barrier and each exchange within a warp.
#include <ucontext.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <deque>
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
template <typename T> T __shfl_up_sync(unsigned, T value, int distance) {
    return across_warp(value, [&](T *lanes) { return lanes[max(int(threadIdx.x % 32) - distance, 0)]; });
}
inline int __reduce_max_sync(unsigned, int value) {
    return across_warp(value, [](int *lanes) { return *std::max_element(lanes, lanes + 32); });
}

struct alignas(16) float4 { float x, y, z, w; };
template <typename T> void __stcg(T *target, T value) { *target = value; }
template <typename T> T __ldcg(const T *source) { return *source; }
#define __expf expf
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __fdividef(float a, float b) { return a / b; }

template <typename T, int N> struct alignas(sizeof(T) * N) Vector { T at[N]; };

template <int MANTISSA, unsigned ONE_BITS> struct HalfType {
    static constexpr unsigned MANTISSA_BITS = MANTISSA, ONE = ONE_BITS;
    unsigned short bits;
    HalfType() = default;
    HalfType(float value) {
        unsigned word = std::bit_cast<unsigned>(value);
        if (MANTISSA == 10) bits = std::bit_cast<unsigned short>(_Float16(value));
        else bits = value != value ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
    }
    operator float() const {
        return MANTISSA == 10 ? float(std::bit_cast<_Float16>(bits)) : std::bit_cast<float>(unsigned(bits) << 16);
    }
    static float part(unsigned pair, int upper) { return std::bit_cast<HalfType>((unsigned short)(pair >> 16 * upper)); }
    static unsigned pack(float low, float high) { return HalfType(low).bits | HalfType(high).bits << 16; }
    static unsigned fma(unsigned a, unsigned b, unsigned c) {
        return pack(part(a, 0) * part(b, 0) + part(c, 0), part(a, 1) * part(b, 1) + part(c, 1));
    }
    static unsigned multiply(unsigned a, unsigned b) { return fma(a, b, 0); }
    static unsigned subtract(unsigned a, unsigned b) { return fma(a, ONE * 0x10001, b ^ 0x80008000); }
};
using bfloat16 = HalfType<7, 0x3f80>;
using float16 = HalfType<10, 0x3c00>;
inline unsigned repeat_half(unsigned pair, int upper) { return (pair >> 16 * upper & 0xffff) * 0x10001; }
inline unsigned and_or(unsigned a, unsigned b, unsigned c) { return a & b | c; }

inline void pdl_launch_next() {}
inline void pdl_wait() {}
inline bool count_arrival(int *counter, int expected) { return (*counter = (*counter + 1) % expected) == 0; }

alignas(1024) static char shared_memory[227 << 10];
inline void *dynamic_shared_memory() { return shared_memory; }

// Asynchronous work is done as late as it may be, so that a missing wait shows.
struct Queue {
    std::vector<std::function<void()>> open;
    std::deque<decltype(open)> groups;
    void commit() { groups.push_back(std::exchange(open, {})); }
    void wait(size_t pending) {
        for (; groups.size() > pending; groups.pop_front())
            for (auto &work : groups.front()) work();
    }
};
static Queue copies[1024], products[1024];

inline void copy_async(void *target, const void *source, bool wanted = true) {
    if (!wanted) return;
    memset(target, 0xff, 16);  // it may also land at once
    copies[threadIdx.x].open.push_back([=] { memcpy(target, source, 16); });
}
inline void commit_copies() { copies[threadIdx.x].commit(); }
template <int PENDING> void wait_for_copies() { copies[threadIdx.x].wait(PENDING); }

inline unsigned wgmma_address(const void *pointer) { return (static_cast<const char *>(pointer) - shared_memory) / 16; }
inline void wgmma_commit() { products[threadIdx.x].commit(); }
template <int PENDING> void wgmma_wait() { products[threadIdx.x].wait(PENDING); }
inline void wgmma_begin(auto &) {}
inline void wgmma_end(auto &) { wgmma_wait<0>(); }

// Lane 4 g + q holds the rows g and g + 8 of its warp's 16, and of every eight columns 2 q and 2 q + 1.
template <typename Half> Vector<float, 32> own_two_rows(const unsigned (&left)[4]) {
    return across_warp(&left[0], [&](const unsigned **lanes) {
        Vector<float, 32> values;
        for (int i = 0; i < 32; i++)
            values.at[i] = Half::part(lanes[threadIdx.x % 32 / 4 * 4 + i % 8 / 2][i % 16 / 8 * 2 + i / 16], i % 2);
        return values;
    });
}

template <typename Half> void mma(float (&sums)[4], const unsigned (&left)[4], unsigned right_0, unsigned right_1) {
    const auto rows = own_two_rows<Half>(left);
    across_warp(Vector<unsigned, 2>{right_0, right_1}, [&](Vector<unsigned, 2> *lanes) {
        for (int i = 0; i < 4; i++)
            for (int k = 0, column = threadIdx.x % 4 * 2 + i % 2; k < 16; k++)
                sums[i] += rows.at[i / 2 * 16 + k] * Half::part(lanes[4 * column + k % 8 / 2].at[k / 8], k % 2);
        return 0;
    });
}

template <int N, typename Half> void wgmma(float *sums, const unsigned (&left)[4], unsigned right) {
    const unsigned lane = threadIdx.x % 32;
    const auto rows = own_two_rows<Half>(left);
    products[threadIdx.x].open.push_back([=] {
        for (int i = 0; i < N / 2; i++)
            for (int k = 0, column = i / 4 * 8 + lane % 4 * 2 + i % 2; k < 16; k++) {
                const size_t address = size_t(shared_memory) + 16 * right + column * 128 + 2 * k;
                sums[i] += rows.at[i % 4 / 2 * 16 + k] * *reinterpret_cast<Half *>(address ^ address >> 3 & 0x70);
            }
    });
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
