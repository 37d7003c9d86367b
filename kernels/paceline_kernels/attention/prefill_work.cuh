// What a block works on: one job, for one KV head. jobs.py describes the list of jobs.
//
// Values that are too wide for the registers are cut into VALUE_PARTS of VALUE_SIZE, each a work of its own.

constexpr int JOB_TOKENS = BLOCK_M / GROUP_SIZE, WORKS_PER_JOB = NUM_KV_HEADS * VALUE_PARTS;

// The counters in the workspace: of the work taken, of the blocks that have ended, and of each warp's splits.
constexpr int WORK_COUNTER = 0, END_COUNTER = 1, FIRST_SPLIT_COUNTER = 2;

struct Work {
    int index;  // counts jobs, then KV heads, then parts of the values
    int first_token, num_tokens, first_position;  // no tokens means that the list has ended
    int split, num_splits;
    int first_key, num_tiles;

    DEVICE int kv_head() const { return index / VALUE_PARTS % NUM_KV_HEADS; }
    DEVICE int first_column() const { return index % VALUE_PARTS * VALUE_SIZE; }
};

// Return the earliest key that the token at this position sees.
DEVICE int first_visible(int position) {
    const int in_window = WINDOW ? max(position - WINDOW + 1, 0) : 0;
    return CHUNK_SIZE ? max(in_window, position - position % max(CHUNK_SIZE, 1)) : in_window;
}

// The pages of a sequence.
struct Context {
    const int *blocks;
    int last_key;
};

// The step's metadata, which may be read before `pdl_wait`.
struct Step {
    const int *jobs;
    int num_jobs;
    const int *request_slots, *positions, *lookahead, *block_table;
    int table_stride;

    // Padding follows all the real jobs, so it ends the list. A split may be left with no tiles.
    DEVICE Work find_work(int index, Context &context) const {
        if (index >= num_jobs * WORKS_PER_JOB) return {};
        const int *job = jobs + index / WORKS_PER_JOB * 4;
        const int first_token = job[0], num_tokens = job[1], split = job[2], planned_splits = job[3];
        if (num_tokens == 0) return {};

        const int position = positions[first_token];
        context.blocks = block_table + request_slots[first_token] * table_stride;
        context.last_key = position + num_tokens - 1 + (LOOKAHEAD ? lookahead[first_token + num_tokens - 1] : 0);
        const int first_key = first_visible(position) / BOX_KEYS * BOX_KEYS;
        const int num_tiles = (context.last_key - first_key) / BLOCK_N + 1;
        // The planner knows of no window, so it may have cut a short context into too many parts.
        const int num_splits = min(planned_splits, (num_tiles + MIN_SPLIT_TILES - 1) / MIN_SPLIT_TILES);
        const int start = split * num_tiles / num_splits, end = (split + 1) * num_tiles / num_splits;
        return {index, first_token, num_tokens, position, split, num_splits, first_key + start * BLOCK_N,
                split < num_splits ? end - start : 0};
    }
};
