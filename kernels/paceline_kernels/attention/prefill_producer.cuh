// The producer: one thread that takes work and starts every load.

constexpr int BOXES = BLOCK_N / BOX_KEYS;  // a box is the part of a tile that lies in one page

struct TileRows { int of_box[BOXES]; };  // where each box starts in the tensor of keys, and in that of values

// Past the context the block table names others' blocks, so the last box is repeated. The mask hides it.
DEVICE TileRows find_rows(const Work &work, const Context &context, int tile) {
    TileRows rows;
#pragma unroll
    for (int box = 0; box < BOXES; box++) {
        const unsigned key = min(work.first_key + tile * BLOCK_N + box * BOX_KEYS, context.last_key & -BOX_KEYS);
        const int block = context.blocks[key / BLOCK_SIZE];
        rows.of_box[box] = block * BLOCK_ROWS + work.kv_head() * BLOCK_SIZE + key % BLOCK_SIZE;
    }
    return rows;
}

template <typename CachedTile>
DEVICE void load_tile(CachedTile &tile, const TensorMap &map, Pipeline<NUM_STAGES> &pipe, Cursor<NUM_STAGES> at,
                      const TileRows &rows, int first_column = 0) {
    pipe.wait_until_empty(at);
    Mbarrier &full = pipe.full[at.stage];
    full.arrive_expect_tx(sizeof(tile));
#pragma unroll
    for (int box = 0; box < BOXES; box++)
#pragma unroll
        for (int panel = 0; panel < CachedTile::PANELS; panel++)
            tma_load(tile.panels[panel][box * BOX_KEYS], map, full, rows.of_box[box],
                     first_column + panel * 128 / CACHE_BYTES);
}

// A box of queries is a whole job's, so a short job also loads tokens that it will not store.
DEVICE void load_queries(QueryTile &tile, const TensorMap &map, Mbarrier &full, const Work &work) {
    full.arrive_expect_tx(JOB_TOKENS * GROUP_SIZE * HEAD_SIZE * 2);
#pragma unroll
    for (int panel = 0; panel < QueryTile::PANELS; panel++)
        tma_load(tile.panels[panel], map, full, work.first_token, work.kv_head() * GROUP_SIZE, panel * 64);
}

DEVICE void produce(Shared &shared, const Step &step, const TensorMap &queries, const TensorMap &keys,
                    const TensorMap &values, int *counters) {
    prefetch_tensor_map(queries), prefetch_tensor_map(keys), prefetch_tensor_map(values);
    Cursor<1> job;
    Cursor<NUM_STAGES> at;
    Context context;
    Work work = step.find_work(blockIdx.x, context);
    pdl_wait();
    for (; work.num_tokens; work = step.find_work(gridDim.x + atomicAdd(counters + WORK_COUNTER, 1), context)) {
        if (work.num_tiles == 0) continue;
        // In the order of use: the keys run one tile ahead of the values.
        TileRows rows = find_rows(work, context, 0);
        load_tile(shared.keys[at.stage], keys, shared.key_pipe, at, rows);
        shared.query_pipe.wait_until_empty(job), job.advance();
        shared.work = work;
        load_queries(shared.queries, queries, shared.query_pipe.full[0], work);
#pragma unroll 1
        for (int next = 1; next <= work.num_tiles; next++, at.advance()) {
            const TileRows next_rows = find_rows(work, context, next);
            if (next < work.num_tiles)
                load_tile(shared.keys[at.next().stage], keys, shared.key_pipe, at.next(), next_rows);
            load_tile(shared.values.cached[at.stage], values, shared.cached_value_pipe, at, rows, work.first_column());
            rows = next_rows;
        }
    }
    shared.query_pipe.wait_until_empty(job);
    shared.work.num_tokens = 0;
    shared.query_pipe.full[0].arrive();
    if (count_arrival(counters + END_COUNTER, gridDim.x)) counters[WORK_COUNTER] = 0;
}
