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

struct e4m3 {
    static constexpr unsigned MANTISSA_BITS = 3;
    unsigned char bits;
    // A value that is too large becomes 448.
    static DEVICE unsigned short pack(float low, float high) {
        unsigned short pair;
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
        return pair;
    }
    // Return two of them as two float16.
    static DEVICE unsigned widen(unsigned short pair) {
        unsigned halves;
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
        return halves;
    }
};

DEVICE float exp2_approx(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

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

// Move four matrices of [8, 8] 16-bit elements between a warp and shared memory. Lane 8 i + r points to row r of
// matrix i. Word i of lane 4 g + q is its row g, columns 2 q and 2 q + 1, or that of its transpose.
#define LDMATRIX(TRANS)                                                                                       \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" TRANS ".shared.b16 {%0, %1, %2, %3}, [%4];"                  \
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])                             \
                 : "r"(shared_address(row)) : "memory")
#define STMATRIX(TRANS)                                                                                       \
    asm volatile("stmatrix.sync.aligned.m8n8.x4" TRANS ".shared.b16 [%4], {%0, %1, %2, %3};"                  \
                 ::"r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(shared_address(row)) : "memory")
template <bool TRANSPOSED = false> DEVICE void ldmatrix(unsigned (&words)[4], const void *row) {
    if constexpr (TRANSPOSED) LDMATRIX(".trans");
    else LDMATRIX("");
}
template <bool TRANSPOSED = false> DEVICE void stmatrix(void *row, const unsigned (&words)[4]) {
    if constexpr (TRANSPOSED) STMATRIX(".trans");
    else STMATRIX("");
}

// Barrier `id`, from 1 to 15, opens when `threads` threads have come. Those that only arrive do not wait.
DEVICE void named_barrier_sync(int id, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
DEVICE void named_barrier_arrive(int id, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Set the registers of each thread in a warpgroup, to a multiple of 8. An increase waits for others' decreases.
template <int COUNT> DEVICE void setmaxnreg_decrease() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEVICE void setmaxnreg_increase() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// Return true in one lane of a whole warp, always the same one.
DEVICE bool elect_one() {
    int elected;
    asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.b32 %0, 1, 0, one; }" : "=r"(elected));
    return elected;
}
