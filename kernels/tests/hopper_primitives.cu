// One warpgroup multiplies a [64, K] by b, where K is 128 bytes. b is [N, K], or [K, N] if TRANSPOSED.

struct Shared {
    char a[64][128], b[256][128], out[N / 64][64][128];
    Mbarrier full;
};

extern "C" __global__ void __launch_bounds__(THREADS) hopper_primitives(PARAMETERS) {
    Shared &shared = *reinterpret_cast<Shared *>(dynamic_shared_memory());
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, row = 16 * warp + lane % 16;
    if (threadIdx.x == 0) shared.full.init(1), mbarrier_init_fence(), prefetch_tensor_map(a);
    __syncthreads();
    pdl_wait();
    if (warp == 0 && elect_one()) {
        shared.full.arrive_expect_tx((64 + N) * 128);
        tma_load(shared.a, a, shared.full, 1, 2, 0, 0);
        for (int i = 0; i < N; i += 64) tma_load(shared.b[i], b, shared.full, TRANSPOSED ? 0 : i, TRANSPOSED ? i : 0);
    }
    shared.full.wait(0);

    constexpr int PANEL_BYTES = TRANSPOSED ? 64 * 128 : 0;
    float sums[N / 2];
    unsigned lefts[4][4];
#pragma unroll
    for (int k = 0; k < 4; k++) ldmatrix(lefts[k], &shared.a[row][((2 * k + lane / 16) ^ row % 8) * 16]);
    wgmma_begin(lefts);
#pragma unroll
    for (int k = 0; k < 4; k++) {
        const unsigned right = wgmma_address(shared.b) + k * (TRANSPOSED ? 128 : 2);
        if (k % 2) wgmma<N, a_t, PANEL_BYTES>(sums, lefts[k], right);
        else wgmma<N, a_t, PANEL_BYTES>(sums, wgmma_address(shared.a) + 2 * k, right, k > 0);
    }
    wgmma_commit();
    wgmma_end(sums);

#pragma unroll
    for (int j = 0; j < N / 16; j++) {
        unsigned words[4];
#pragma unroll
        for (int i = 0; i < 4; i++) words[i] = out_t::pack(sums[8 * j + 2 * i], sums[8 * j + 2 * i + 1]);
        stmatrix(&shared.out[j / 4][row][((j % 4 * 2 + lane / 16) ^ row % 8) * 16], words);
    }
    fence_proxy_async();
    if (warp > 0) return named_barrier_arrive(1, THREADS);
    named_barrier_sync(1, THREADS);
    if (!elect_one()) return;
    for (int i = 0; i < N / 64; i++) tma_store(shared.out[i], out, 1, 0, 64 * i);
    tma_store_commit();
    tma_store_wait<0>();
}
