// Shared memory: the tiles, and the pipelines that hand them from one role to the next.

// A matrix in the layout of TMA's and wgmma's 128-byte swizzle. It is cut into panels that are 128 bytes wide.
// A panel's row is eight pieces of 16 bytes, of which piece i lies at i ^ (row % 8).
template <int ROWS, int ROW_BYTES> struct alignas(1024) Tile {
    static constexpr int PANELS = (ROW_BYTES + 127) / 128, PANEL_BYTES = ROWS * 128;
    char panels[PANELS][ROWS][128];

    template <typename T> DEVICE T &at(int row, int byte) {
        return *reinterpret_cast<T *>(&panels[byte / 128][row][byte % 128 ^ row % 8 * 16]);
    }
    // Return how far wgmma's step of 32 bytes along the rows lies from the first, in pieces of 16 bytes.
    static DEVICE int step_offset(int step) { return step / 4 * (PANEL_BYTES / 16) + step % 4 * 2; }
};

// A place in a ring of stages. Its phase flips on each lap.
template <int STAGES> struct Cursor {
    int stage = 0, phase = 0;
    DEVICE Cursor next() const { return stage == STAGES - 1 ? Cursor{0, phase ^ 1} : Cursor{stage + 1, phase}; }
    DEVICE void advance() { *this = next(); }
};

template <int STAGES> struct Pipeline {
    Mbarrier full[STAGES], empty[STAGES];

    DEVICE void init(int writers, int reading_warps) {
#pragma unroll
        for (int i = 0; i < STAGES; i++) full[i].init(writers), empty[i].init(reading_warps);
    }
    // On the first lap this passes at once, since a new barrier counts as having completed the phase before.
    DEVICE void wait_until_empty(Cursor<STAGES> at) { empty[at.stage].wait(at.phase ^ 1); }
    DEVICE void wait_until_full(Cursor<STAGES> at) { full[at.stage].wait(at.phase); }
    // Call it once all the warp's lanes have read the stage.
    DEVICE void release(Cursor<STAGES> at) {
        if (threadIdx.x % 32 == 0) empty[at.stage].arrive();
    }
};

constexpr int CACHE_BYTES = FP8 ? 1 : 2;
using QueryTile = Tile<BLOCK_M, 2 * HEAD_SIZE>;
using KeyTile = Tile<BLOCK_N, CACHE_BYTES * HEAD_SIZE>;
using CachedValueTile = Tile<BLOCK_N, CACHE_BYTES * VALUE_SIZE>;
using ValueTile = Tile<BLOCK_N, 2 * VALUE_SIZE>;

template <bool WIDENED> struct ValueTiles {
    ValueTile cached[NUM_STAGES];
    DEVICE ValueTile &wide(int stage) { return cached[stage]; }
};
template <> struct ValueTiles<true> {
    CachedValueTile cached[NUM_STAGES];
    ValueTile widened[NUM_STAGES];
    DEVICE ValueTile &wide(int stage) { return widened[stage]; }
};

struct Shared {
    QueryTile queries;
    KeyTile keys[NUM_STAGES];
    ValueTiles<FP8 != 0> values;
    Work work;  // it travels with the queries
    Pipeline<1> query_pipe;
    Pipeline<NUM_STAGES> key_pipe, cached_value_pipe, widened_value_pipe;

    DEVICE Pipeline<NUM_STAGES> &value_pipe() { return FP8 ? widened_value_pipe : cached_value_pipe; }
    DEVICE void init() {
        query_pipe.init(1, CONSUMER_WARPS + WIDENING_WARPS);
        key_pipe.init(1, CONSUMER_WARPS);
        cached_value_pipe.init(1, FP8 ? WIDENING_WARPS : CONSUMER_WARPS);
        if (FP8) widened_value_pipe.init(WIDENING_WARPS, CONSUMER_WARPS);
        mbarrier_init_fence();
    }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);
