// SIMD types and operations at the host's widest vector width. Only this file knows an instruction set.
//
// The library is compiled without contraction or reassociation, so each sum is rounded as it is written.
// That is why a token's result cannot depend on the tile, thread or batch that it falls in.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512BW__)
#include <immintrin.h>
#define LANES 16
#define X86(name) _mm512_##name
typedef __m512i IntVector;
typedef __m256i HalfVector;
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include <immintrin.h>
#define LANES 8
#define X86(name) _mm256_##name
typedef __m256i IntVector;
typedef __m128i HalfVector;
#else
#define LANES 4
#endif
#ifdef __aarch64__
#include <arm_neon.h>
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#ifdef X86  // Stop the compiler from reassociating integer sums, which would need more registers than there are.
#define IN_ORDER(sum) __asm__("" : "+v"(sum))
#else
#define IN_ORDER(sum) (void)0
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));

INLINE long min(long a, long b) { return a < b ? a : b; }
INLINE long max(long a, long b) { return a > b ? a : b; }
INLINE long ceil_div(long a, long b) { return (a + b - 1) / b; }

INLINE Floats load(const void *from) {
    Floats v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE void store(void *to, Floats v) { memcpy(to, &v, sizeof v); }
INLINE Floats splat(float x) { return x - (Floats){0}; }
INLINE Floats to_floats(Ints v) { return __builtin_convertvector(v, Floats); }

INLINE Floats select_lanes(Ints mask, Floats yes, Floats no) {
    return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no));
}

INLINE Floats maximum(Floats a, Floats b) { return select_lanes(a > b, a, b); }

INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(X86)
    return X86(fmadd_ps)(a, b, c);
#elif defined(__aarch64__)
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
}

// Load LANES finite float16 values.
INLINE Floats load_halves(const void *from) {
#if defined(X86)
    HalfVector halves;
    memcpy(&halves, from, sizeof halves);
    return X86(cvtph_ps)(halves);
#elif defined(__aarch64__)
    return vcvt_f32_f16(vld1_f16(from));
#else
    const int16_t *h = from;
    return (Floats)((Bits){h[0], h[1], h[2], h[3]} << 13 & 0x8FFFE000) * 0x1p112f;
#endif
}

// Load 2 * LANES int8 values, as a pair of int16 in each lane.
INLINE Ints load_pairs(const void *from) {
#if defined(X86)
    HalfVector bytes;
    memcpy(&bytes, from, sizeof bytes);
    return (Ints)X86(cvtepi8_epi16)(bytes);
#else
    typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
    int8_t bytes __attribute__((vector_size(2 * LANES)));
    memcpy(&bytes, from, sizeof bytes);
    return (Ints) __builtin_convertvector(bytes, Shorts);
#endif
}

// Load 2 * LANES finite FP8 (E4M3) values, divided by 256: their bits are read as float16, whose bias is larger.
INLINE void load_fp8(Floats values[2], const void *from) {
    Bits halves = (Bits)load_pairs(from) << 7 & 0xBF80BF80;
    values[0] = load_halves(&halves), values[1] = load_halves((const char *)&halves + sizeof halves / 2);
}

// Index a table of 16 entries by the lowest four bits of each lane.
INLINE Floats look_up(const float *table, Bits indices) {
#if LANES == 16
    return _mm512_permutexvar_ps((IntVector)indices, load(table));
#elif LANES == 8
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(load(table), (IntVector)indices),
                            _mm256_permutevar8x32_ps(load(table + 8), (IntVector)indices), (Floats)(indices << 28));
#else
    return (Floats){table[indices[0] & 15], table[indices[1] & 15], table[indices[2] & 15], table[indices[3] & 15]};
#endif
}

// In each lane, add the dot product of two pairs of int16.
INLINE Ints add_dot_pairs(Ints sums, Ints a, Ints b) {
#if LANES == 16 && defined(__AVX512VNNI__)
    return (Ints)_mm512_dpwssd_epi32((IntVector)sums, (IntVector)a, (IntVector)b);
#elif defined(X86)
    return sums + (Ints)X86(madd_epi16)((IntVector)a, (IntVector)b);
#elif defined(__aarch64__)
    int16x8_t p = (int16x8_t)a, q = (int16x8_t)b;
    return sums + vpaddq_s32(vmull_s16(vget_low_s16(p), vget_low_s16(q)), vmull_high_s16(p, q));
#else
    return sums + (a >> 16) * (b >> 16) + ((Ints)((Bits)a << 16) >> 16) * ((Ints)((Bits)b << 16) >> 16);
#endif
}

#if LANES == 16
#define EACH_LANE(f, x) f(0, x), f(1, x), f(2, x), f(3, x), f(4, x), f(5, x), f(6, x), f(7, x), \
                        f(8, x), f(9, x), f(10, x), f(11, x), f(12, x), f(13, x), f(14, x), f(15, x)
#elif LANES == 8
#define EACH_LANE(f, x) f(0, x), f(1, x), f(2, x), f(3, x), f(4, x), f(5, x), f(6, x), f(7, x)
#else
#define EACH_LANE(f, x) f(0, x), f(1, x), f(2, x), f(3, x)
#endif
#ifdef __clang__
#define SHUFFLE(a, b, f, x) __builtin_shufflevector(a, b, EACH_LANE(f, x))
#else
#define SHUFFLE(a, b, f, x) __builtin_shuffle(a, b, (Ints){EACH_LANE(f, x)})
#endif
#define COUNTING(lane, first) (lane + first)
#define ALTERNATE(lane, first) (2 * lane + first)
// The same, but within each 128 bits, where shuffles are cheapest.
#define ALTERNATE_NEAR(lane, first) (lane / 4 * 4 + lane % 2 * 2 + (lane & 2 ? LANES : 0) + first)
#define ALTERNATE_FOURS(lane, first) (lane / 4 * 8 + lane % 4 + 4 * first)
#define LANE_NUMBERS ((Ints){EACH_LANE(COUNTING, 0)})

// Lane i of the result is the sum of v[i]'s lanes. Overwrites v.
INLINE Floats sum_each(Floats v[LANES]) {
    UNROLLED for (int left = LANES / 2; left; left /= 2)
        UNROLLED for (int i = 0; i < left; i++) {
            Floats a = v[2 * i], b = v[2 * i + 1];
            v[i] = left >= LANES / 4 ? SHUFFLE(a, b, ALTERNATE_NEAR, 0) + SHUFFLE(a, b, ALTERNATE_NEAR, 1)
                                     : SHUFFLE(a, b, ALTERNATE_FOURS, 0) + SHUFFLE(a, b, ALTERNATE_FOURS, 1);
        }
    return v[0];
}

// Transpose a square of LANES vectors. Each round moves one bit of a lane's number into its vector's number.
INLINE void transpose(Floats v[LANES]) {
    UNROLLED for (int bit = 1; bit < LANES; bit *= 2) {
        Floats next[LANES];
        UNROLLED for (int i = 0; i < LANES / 2; i++) {
            Floats a = v[2 * i], b = v[2 * i + 1];
            next[i] = bit < 4 ? SHUFFLE(a, b, ALTERNATE_NEAR, 0) : SHUFFLE(a, b, ALTERNATE_FOURS, 0);
            next[i + LANES / 2] = bit < 4 ? SHUFFLE(a, b, ALTERNATE_NEAR, 1) : SHUFFLE(a, b, ALTERNATE_FOURS, 1);
        }
        UNROLLED for (int i = 0; i < LANES; i++) v[i] = next[i];
    }
}

INLINE float sum_lanes(Floats v) {
    float sum = 0;
    for (int i = 0; i < LANES; i++) sum += v[i];
    return sum;
}

INLINE float max_lane(Floats v) {
    float largest = v[0];
    for (int i = 1; i < LANES; i++) largest = v[i] > largest ? v[i] : largest;
    return largest;
}

// e^x for x <= 0, as 2^n e^r with |r| <= ln(2) / 2. Zero where the result would be subnormal.
INLINE Floats exp_nonpositive(Floats x) {
    Floats shifted = multiply_add(x, splat(1.44269504f), splat(0x1.8p23f)), n = shifted - 0x1.8p23f;
    Floats r = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), x));
    const float taylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    Floats series = splat(1.f / 5040);
    UNROLLED for (int i = 0; i < 7; i++) series = multiply_add(series, r, splat(taylor[i]));
    return select_lanes(x < -87.f, splat(0), series * (Floats)(((Bits)shifted + 127) << 23));
}

INLINE void rms_norm(float *out, const float *x, const float *weight, long size, float eps) {
    Floats squares = {0};
    long i = 0;
    for (; i + LANES <= size; i += LANES) squares = multiply_add(load(x + i), load(x + i), squares);
    float sum = sum_lanes(squares);
    for (; i < size; i++) sum += x[i] * x[i];
    float scale = 1 / sqrtf(sum / size + eps);
    for (i = 0; i < size; i++) out[i] = x[i] * scale * weight[i];
}
