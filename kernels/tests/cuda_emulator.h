// Runs a CUDA kernel on a CPU, in the place of cuda/'s headers and CUDA's built-ins. Blocks run one
// after another, and their threads are coroutines that take turns at each barrier and each exchange within a warp.
#include <ucontext.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <utility>
#include <vector>

#define DEVICE inline
#define __global__
#define __grid_constant__
#define __shared__ static
#define __launch_bounds__(...)
using std::max, std::min;

struct Index { unsigned x, y; };
static Index threadIdx, blockIdx, gridDim;

static ucontext_t scheduler, threads[1024];
static std::function<bool()> may_run[1024];  // empty once a thread has ended
static unsigned num_threads, running;
static const char *fault;

inline void yield_until(std::function<bool()> condition) {
    may_run[running] = std::move(condition);
    swapcontext(&threads[running], &scheduler);
}
inline void require(bool condition, const char *otherwise) {
    if (!condition && !fault) fault = otherwise;
}

struct Barrier { unsigned arrived, generation; };
static Barrier block_barriers[16], warp_barriers[32];
inline void arrive_at(Barrier &barrier, unsigned count) {
    if (++barrier.arrived == count) barrier = {0, barrier.generation + 1};
}
inline void wait_at(Barrier &barrier, unsigned count) {
    const unsigned generation = barrier.generation;
    arrive_at(barrier, count);
    if (barrier.generation == generation) yield_until([&barrier, generation] { return barrier.generation != generation; });
}
inline void named_barrier_sync(int id, int threads) { wait_at(block_barriers[id], threads); }
inline void named_barrier_arrive(int id, int threads) { arrive_at(block_barriers[id], threads); }
inline void __syncthreads() { named_barrier_sync(0, num_threads); }
inline void __syncwarp() { wait_at(warp_barriers[running / 32], 32); }

// Call `read` with the values of all the lanes of this warp.
template <typename T, typename Read> auto across_warp(T own, Read read) {
    static T values[1024];
    values[running] = own;
    __syncwarp();
    auto result = read(values + running / 32 * 32);
    __syncwarp();
    return result;
}
template <typename T> T __shfl_xor_sync(unsigned, T value, int mask) {
    return across_warp(value, [&](T *lanes) { return lanes[threadIdx.x % 32 ^ mask]; });
}
template <typename T> T __shfl_sync(unsigned, T value, int lane, int width = 32) {
    return across_warp(value, [&](T *lanes) { return lanes[threadIdx.x % 32 / width * width + lane]; });
}
template <typename T> T __shfl_up_sync(unsigned, T value, int distance) {
    return across_warp(value, [&](T *lanes) { return lanes[max(int(threadIdx.x % 32) - distance, 0)]; });
}
inline int __reduce_max_sync(unsigned, int value) {
    return across_warp(value, [](int *lanes) { return *std::max_element(lanes, lanes + 32); });
}
inline bool __any_sync(unsigned, bool value) { return __reduce_max_sync(0, value); }
inline bool elect_one() { return __syncwarp(), threadIdx.x % 32 == 0; }
template <int COUNT> void setmaxnreg_decrease() {}
template <int COUNT> void setmaxnreg_increase() {}

struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
template <typename T> void __stcg(T *target, T value) { *target = value; }
template <typename T> T __ldcg(const T *source) { return *source; }
inline int atomicAdd(int *target, int value) { return std::exchange(*target, *target + value); }
#define __expf expf
#define exp2_approx exp2f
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

struct e4m3 {
    static constexpr unsigned MANTISSA_BITS = 3;
    unsigned char bits;
    operator float() const {
        const float magnitude = (bits & 127) == 127 ? NAN : std::bit_cast<float>((bits & 127) << 20) * 0x1p120f;
        return bits & 128 ? -magnitude : magnitude;
    }
    static unsigned code(float value) {
        const unsigned word = std::bit_cast<unsigned>(fminf(fabsf(value), 448));
        const unsigned normal = ((word + 0x7ffff + (word >> 20 & 1)) >> 20) - (120 << 3);
        const unsigned magnitude = fabsf(value) < 0x1p-6f ? rintf(fabsf(value) * 512) : normal;
        return value != value ? 127 : std::signbit(value) << 7 | magnitude;
    }
    static unsigned short pack(float low, float high) { return code(low) | code(high) << 8; }
    static unsigned widen(unsigned short pair) { return float16::pack(e4m3(pair & 255), e4m3(pair >> 8)); }
};

inline unsigned repeat_half(unsigned pair, int upper) { return (pair >> 16 * upper & 0xffff) * 0x10001; }
inline unsigned and_or(unsigned a, unsigned b, unsigned c) { return a & b | c; }

inline void pdl_launch_next() {}
inline void pdl_wait() {}
inline bool count_arrival(int *counter, int expected) { return (*counter = (*counter + 1) % expected) == 0; }

alignas(1024) static char emulated_shared_memory[227 << 10];
inline void *dynamic_shared_memory() { return emulated_shared_memory; }

// Asynchronous work is done as late as it may be, so that a missing wait shows.
struct Queue {
    std::vector<std::function<void()>> open;
    std::deque<decltype(open)> groups;
    void commit() { groups.push_back(std::exchange(open, {})); }
    bool is_idle() const { return open.empty() && std::ranges::all_of(groups, &decltype(open)::empty); }
    void wait(size_t pending) {
        for (; groups.size() > pending; groups.pop_front())
            for (auto &work : groups.front()) work();
    }
};
static Queue copies[1024];

inline void copy_async(void *target, const void *source, bool wanted = true) {
    if (!wanted) return;
    memset(target, 0xff, 16);  // it may also land at once
    copies[running].open.push_back([=] { memcpy(target, source, 16); });
}
inline void commit_copies() { copies[running].commit(); }
template <int PENDING> void wait_for_copies() { copies[running].wait(PENDING); }

// Where a byte of shared memory lies when its rows are swizzled.
inline char *swizzled(const char *at, int row_bytes = 128) {
    return reinterpret_cast<char *>(size_t(at) ^ size_t(at) >> 3 & row_bytes - 16);
}

// Call `visit` with each of the eight elements that ldmatrix or stmatrix gives this lane.
template <bool TRANSPOSED> void visit_matrices(const void *row, auto visit) {
    across_warp((unsigned short *)row, [&](unsigned short **rows) {
        for (int i = 0, g = threadIdx.x % 32 / 4; i < 8; i++) {
            const int column = threadIdx.x % 4 * 2 + i % 2;
            visit(i, TRANSPOSED ? rows[i / 2 * 8 + column][g] : rows[i / 2 * 8 + g][column]);
        }
        return 0;
    });
}
template <bool TRANSPOSED = false> void ldmatrix(unsigned (&words)[4], const void *row) {
    visit_matrices<TRANSPOSED>(row, [&](int i, unsigned short &element) { ((unsigned short *)words)[i] = element; });
}
template <bool TRANSPOSED = false> void stmatrix(void *row, const unsigned (&words)[4]) {
    visit_matrices<TRANSPOSED>(row, [&](int i, unsigned short &element) { element = ((unsigned short *)words)[i]; });
}

// Lane 4 g + q holds the rows g and g + 8 of its warp's 16, and of every 16 bytes those from 4 q to 4 q + 3.
template <typename T> Vector<float, 64 / sizeof(T)> own_two_rows(const unsigned (&left)[4]) {
    return across_warp(&left[0], [&](const unsigned **lanes) {
        Vector<float, 64 / sizeof(T)> values;
        for (int byte = 0; byte < 64; byte += sizeof(T)) {
            const unsigned &word = lanes[threadIdx.x % 32 / 4 * 4 + byte % 16 / 4][byte % 32 / 16 * 2 + byte / 32];
            values.at[byte / sizeof(T)] = reinterpret_cast<const T *>(&word)[byte % 4 / sizeof(T)];
        }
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

#include "cuda_emulator_tma.h"
#include "cuda_emulator_wgmma.h"

static std::function<void()> kernel_call;
static void run_thread() { kernel_call(), may_run[running] = nullptr; }

static void run_block(unsigned block) {
    constexpr size_t STACK_BYTES = 64 << 10;
    static char *stacks = new char[num_threads * STACK_BYTES];
    memset(block_barriers, 0, sizeof(block_barriers)), memset(warp_barriers, 0, sizeof(warp_barriers));
    for (unsigned thread = 0; thread < num_threads; thread++) {
        getcontext(&threads[thread]);
        threads[thread].uc_stack = {&stacks[thread * STACK_BYTES], 0, STACK_BYTES};
        threads[thread].uc_link = &scheduler;
        makecontext(&threads[thread], run_thread, 0);
        may_run[thread] = [] { return true; };
    }
    for (bool progress = true; std::exchange(progress, false);)
        for (running = 0; running < num_threads; running++)
            if (may_run[running] && may_run[running]()) {
                threadIdx.x = running, blockIdx = {block % gridDim.x, block / gridDim.x};
                progress = true, swapcontext(&scheduler, &threads[running]);
            }
    for (unsigned thread = 0; thread < num_threads; thread++) {
        require(!may_run[thread], "deadlock");
        require(std::exchange(stores[thread], {}).is_idle(), "a block ended before its TMA stores");
    }
}

// Return what went wrong, if anything.
template <typename... Parameters>
const char *emulate(void (*kernel)(Parameters...), Index grid, unsigned block_size, void **values) {
    kernel_call = [&] {
        [&]<size_t... I>(std::index_sequence<I...>) {
            kernel(*static_cast<Parameters *>(values[I])...);
        }(std::index_sequence_for<Parameters...>());
    };
    gridDim = grid, num_threads = block_size, fault = nullptr;
    for (unsigned block = 0; block < grid.x * grid.y && !fault; block++) run_block(block);
    return fault;
}
