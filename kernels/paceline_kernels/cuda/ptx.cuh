// The instructions that CUDA C++ has no name for. With these, no kernel needs the CUDA toolkit's headers.

#define DEVICE __device__ __forceinline__

template <typename T, int N> struct alignas(sizeof(T) * N) Vector { T at[N]; };

// A 16-bit float. Its static functions work on two of them in a 32-bit word.
#define HALF_TYPE(Name, PTX, MANTISSA, ONE_BITS)                                                              \
    struct Name {                                                                                             \
        static constexpr unsigned MANTISSA_BITS = MANTISSA, ONE = ONE_BITS;                                   \
        unsigned short bits;                                                                                  \
        Name() = default;                                                                                     \
        DEVICE Name(float value) { asm("cvt.rn." PTX ".f32 %0, %1;" : "=h"(bits) : "f"(value)); }             \
        DEVICE operator float() const {                                                                       \
            float value;                                                                                      \
            asm("cvt.f32." PTX " %0, %1;" : "=f"(value) : "h"(bits));                                         \
            return value;                                                                                     \
        }                                                                                                     \
        static DEVICE unsigned pack(float low, float high) {                                                  \
            unsigned pair;                                                                                    \
            asm("cvt.rn." PTX "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));                       \
            return pair;                                                                                      \
        }                                                                                                     \
        static DEVICE unsigned subtract(unsigned a, unsigned b) {                                             \
            asm("sub.rn." PTX "x2 %0, %0, %1;" : "+r"(a) : "r"(b));                                           \
            return a;                                                                                         \
        }                                                                                                     \
        static DEVICE unsigned multiply(unsigned a, unsigned b) {                                             \
            asm("mul.rn." PTX "x2 %0, %0, %1;" : "+r"(a) : "r"(b));                                           \
            return a;                                                                                         \
        }                                                                                                     \
        static DEVICE unsigned fma(unsigned a, unsigned b, unsigned c) {                                      \
            asm("fma.rn." PTX "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));                               \
            return a;                                                                                         \
        }                                                                                                     \
    };
HALF_TYPE(bfloat16, "bf16", 7, 0x3f80)
HALF_TYPE(float16, "f16", 10, 0x3c00)

DEVICE unsigned repeat_half(unsigned pair, int upper) { return __byte_perm(pair, 0, upper ? 0x3232 : 0x1010); }

// (a & b) | c in one instruction, which the compiler does not find when two of them are constants.
DEVICE unsigned and_or(unsigned a, unsigned b, unsigned c) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

// Programmatic dependent launch. language.py's `pdl_wait` says what a kernel may do before it waits.
DEVICE void pdl_launch_next() { asm volatile("griddepcontrol.launch_dependents;"); }
DEVICE void pdl_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Return whether this is the last of `expected` blocks, and if so zero the counter. It sees all their writes.
DEVICE bool count_arrival(int *counter, int expected) {
    int earlier;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(earlier) : "l"(counter), "r"(expected - 1) : "memory");
    return earlier == expected - 1;
}

DEVICE void *dynamic_shared_memory() {
    extern __shared__ __align__(1024) char bytes[];
    return bytes;
}
DEVICE unsigned shared_address(const void *pointer) { return unsigned(__cvta_generic_to_shared(pointer)); }

// Start to copy 16 bytes from global to shared memory. Unless `wanted`, do nothing.
DEVICE void copy_async(void *target, const void *source, bool wanted = true) {
    asm volatile("{ .reg .pred wanted; setp.ne.b32 wanted, %2, 0; @wanted cp.async.cg.shared.global [%0], [%1], 16; }"
                 ::"r"(shared_address(target)), "l"(source), "r"(int(wanted)) : "memory");
}
// Make a group of this thread's copies since the last group.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Wait for all but the latest PENDING groups.
template <int PENDING> DEVICE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Add left [16, 16] times right [16, 8] to the sums, within a warp.
#define MMA(TYPE)                                                                                             \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 "                                        \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                     \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                          \
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right_0), "r"(right_1))
template <typename Half>
DEVICE void mma(float (&sums)[4], const unsigned (&left)[4], unsigned right_0, unsigned right_1) {
    if constexpr (Half::MANTISSA_BITS == 7) MMA("bf16");
    else MMA("f16");
}

// wgmma, a warpgroup's asynchronous matrix product. Its groups are committed and awaited as copies are.
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// The empty statements keep the compiler from computing an operand later, or reading a sum sooner.
template <int TILES> DEVICE void wgmma_begin(unsigned (&lefts)[TILES][2][4]) {
#pragma unroll
    for (int i = 0; i < TILES * 8; i++) asm volatile("" : "+r"(lefts[i / 8][i / 4 % 2][i % 4]));
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
template <int TILES, int SUMS> DEVICE void wgmma_end(float (&sums)[TILES][SUMS]) {
    wgmma_wait<0>();
#pragma unroll
    for (int i = 0; i < TILES * SUMS; i++) asm volatile("" : "+f"(sums[i / SUMS][i % SUMS]));
}

#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS_8(i) SUMS_4(i), SUMS_4(i + 4)
#define SUMS_16(i) SUMS_8(i), SUMS_8(i + 8)
#define FIRST_4 "%0, %1, %2, %3"
#define FIRST_8 FIRST_4 ", %4, %5, %6, %7"
#define FIRST_16 FIRST_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define FIRST_32 FIRST_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define WGMMA_OF(TYPE, WIDTH, OPERANDS, ...)                                                                  \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #WIDTH "k16.f32." TYPE "." TYPE OPERANDS ", 1, 1, 1, 0;" \
                 : __VA_ARGS__ : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(descriptor))
#define WGMMA(WIDTH, ...)                                                                                     \
    if constexpr (N == WIDTH && Half::MANTISSA_BITS == 7) WGMMA_OF("bf16", WIDTH, __VA_ARGS__);               \
    else if constexpr (N == WIDTH) WGMMA_OF("f16", WIDTH, __VA_ARGS__)

// wgmma addresses shared memory in pieces of 16 bytes.
DEVICE unsigned wgmma_address(const void *pointer) { return shared_address(pointer) % (1 << 18) / 16; }

// Add left [64, 16] times right [N, 16], transposed, to the sums. `right` has rows of 128 bytes, in which
// piece i of 16 bytes lies at i ^ (row % 8), and its first row is aligned to 1,024 bytes.
template <int N, typename Half> DEVICE void wgmma(float *sums, const unsigned (&left)[4], unsigned right) {
    constexpr unsigned long long SWIZZLE_128 = 1ull << 62, EIGHT_ROWS_APART = 1024ull / 16 << 32;
    const unsigned long long descriptor = SWIZZLE_128 | EIGHT_ROWS_APART | right;
    WGMMA(8, " {" FIRST_4 "}, {%4, %5, %6, %7}, %8", SUMS_4(0));
    WGMMA(16, " {" FIRST_8 "}, {%8, %9, %10, %11}, %12", SUMS_8(0));
    WGMMA(32, " {" FIRST_16 "}, {%16, %17, %18, %19}, %20", SUMS_16(0));
    WGMMA(64, " {" FIRST_32 "}, {%32, %33, %34, %35}, %36", SUMS_16(0), SUMS_16(16));
}
