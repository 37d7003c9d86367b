// The records of repack.py, and their dequantisation. It needs `Half` and `Repacked.format_constants`.

enum { INT4, FP4, FP8 };
constexpr int TILE = 64, BITS = LEVELS == FP8 ? 8 : 4, PAIRS_PER_WORD = 16 / BITS;

struct alignas(BITS * 2) Codes { unsigned words[BITS / 2]; };

// A thread's share of 32 inputs. Each scale or offset is a pair too: those of the thread's two outputs.
struct Share {
    Codes codes;
    unsigned scales[2], offsets[2];  // of each 16 inputs
};

struct alignas(16) Record {
    Codes codes[2][128];  // [half of the inputs][thread]
    unsigned by_group[1 + HAS_OFFSETS][GROUPS][TILE / 2];

    DEVICE Share share(int half, int thread) const {
        auto load = [&](int table, int run) { return by_group[table][(2 * half + run) * GROUPS / 4][thread / 4]; };
        return {codes[half][thread], {load(0, 0), load(0, 1)}, {load(HAS_OFFSETS, 0), load(HAS_OFFSETS, 1)}};
    }
};

// Return a pair's levels. A float's lack the correction of the exponent, which is in the scale.
DEVICE unsigned decode_pair(unsigned word, int index) {
    if constexpr (LEVELS == INT4) {  // the code becomes the low bits of a float's mantissa
        constexpr unsigned BASE = Half::ONE + (Half::MANTISSA_BITS << Half::MANTISSA_BITS);
        return Half::subtract(and_or(word >> 4 * index, 0x000f000f, BASE * 0x10001), (BASE + 8) * 0x10001);
    } else {
        constexpr int LOWEST_BIT = Half::MANTISSA_BITS - (LEVELS == FP4 ? 1 : 3);
        constexpr unsigned MAGNITUDES = ((1 << BITS - 1) - 1 << LOWEST_BIT) * 0x10001;
        const int shift = LOWEST_BIT - (BITS - 1) * index;
        return and_or(word << index, 0x80008000, (shift >= 0 ? word << shift : word >> -shift) & MAGNITUDES);
    }
}

// Make the left operands of two matrix products. In each, pair i belongs to the thread's output i % 2, and to
// the run of eight inputs i / 2.
DEVICE void dequantize(unsigned (&weights)[2][4], const Share &share) {
#pragma unroll
    for (int i = 0; i < 8; i++) {
        const unsigned levels = decode_pair(share.codes.words[i / PAIRS_PER_WORD], i % PAIRS_PER_WORD);
        const unsigned scale = repeat_half(share.scales[i / 4], i % 2);
        const unsigned offset = repeat_half(share.offsets[i / 4], i % 2);
        weights[i / 4][i % 4] = HAS_OFFSETS ? Half::fma(levels, scale, offset) : Half::multiply(levels, scale);
    }
}
