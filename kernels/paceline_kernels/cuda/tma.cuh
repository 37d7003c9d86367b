// TMA, which copies boxes of a tensor to and from shared memory, and the mbarriers that await it.

// A barrier in shared memory. A phase ends when all arrivals have come, and all the bytes that they expect.
struct Mbarrier {
    unsigned long long state;

    // `mbarrier_init_fence` and `__syncthreads` must follow.
    DEVICE void init(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    }
    DEVICE void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }
    DEVICE void arrive_expect_tx(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                     ::"r"(shared_address(this)), "r"(bytes) : "memory");
    }
    // Wait until the phase of this parity has ended. The first is 0, so a new barrier lets 1 pass.
    DEVICE void wait(int parity) {
        asm volatile("{ .reg .pred ended; RETRY: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1; "
                     "@!ended bra RETRY; }" ::"r"(shared_address(this)), "r"(parity) : "memory");
    }
};
DEVICE void mbarrier_init_fence() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Order this thread's ordinary accesses to shared memory before those of TMA and wgmma.
DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// tensor_map.py makes it, and says how a box lies in shared memory.
struct alignas(64) TensorMap { unsigned long long opaque[16]; };

DEVICE void prefetch_tensor_map(const TensorMap &map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// A box starts at the coordinates `at`, in PyTorch's order. PTX takes the innermost first.
#define TMA_OF_RANK(RANK, BEFORE, COORDINATES, AFTER)                                                         \
    if constexpr (sizeof...(at) == RANK)                                                                      \
        asm volatile(BEFORE(#RANK "d") "[%0, {" COORDINATES "}]" AFTER ";"                                    \
                     ::"l"(&map), "r"(box), "r"(mbarrier), "r"(c[0]), "r"(c[1]), "r"(c[2]), "r"(c[3]) : "memory")
#define TMA(BEFORE, AFTER)                                                                                    \
    static_assert(sizeof...(at) >= 2);                                                                        \
    const int c[4] = {int(at)...};                                                                            \
    TMA_OF_RANK(2, BEFORE, "%4, %3", AFTER);                                                                  \
    TMA_OF_RANK(3, BEFORE, "%5, %4, %3", AFTER);                                                              \
    TMA_OF_RANK(4, BEFORE, "%6, %5, %4, %3", AFTER)
#define TMA_LOAD(RANK) "cp.async.bulk.tensor." RANK ".shared::cluster.global.mbarrier::complete_tx::bytes [%1], "
#define TMA_ADD(RANK) "cp.reduce.async.bulk.tensor." RANK ".global.shared::cta.add.bulk_group "
#define TMA_STORE(RANK) "cp.async.bulk.tensor." RANK ".global.shared::cta.bulk_group "

// Start to load a box. What lies outside the tensor becomes zero, and counts among the barrier's bytes.
template <typename... At> DEVICE void tma_load(void *target, const TensorMap &map, Mbarrier &barrier, At... at) {
    const unsigned box = shared_address(target), mbarrier = shared_address(&barrier);
    TMA(TMA_LOAD, ", [%2]");
}
// Start to store, or to ADD, what of a box lies inside the tensor. Its writers must have called `fence_proxy_async`.
template <bool ADD = false, typename... At> DEVICE void tma_store(const void *source, const TensorMap &map, At... at) {
    const unsigned box = shared_address(source), mbarrier = 0;
    if constexpr (ADD) { TMA(TMA_ADD, ", [%1]"); }
    else { TMA(TMA_STORE, ", [%1]"); }
}
DEVICE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
// Wait until all but this thread's latest PENDING groups have read their boxes. A block may not end sooner.
template <int PENDING> DEVICE void tma_store_wait() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}
