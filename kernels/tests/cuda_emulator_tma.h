// The twin of tma.cuh. A load lands only when a thread waits for it, and a store reads its box only then.

struct Phases {
    int arrivals, pending, bytes, ended;
    std::vector<std::function<int()>> loads;  // each returns its bytes

    bool has_ended(int parity) {
        if (ended % 2 == parity && pending == 0) settle();
        return ended % 2 != parity;
    }
    void settle() {
        for (auto &load : std::exchange(loads, {})) bytes -= load();
        if (bytes == 0) pending = arrivals, ended++;
    }
    void arrive(int expected_bytes) {
        if (pending == 0) settle();
        require(pending > 0, "an mbarrier has too many arrivals, or expects the wrong number of bytes");
        bytes += expected_bytes, pending--;
    }
};
static std::map<const void *, Phases> mbarriers;

struct Mbarrier {
    unsigned long long state;
    void init(int arrivals) { mbarriers[this] = {arrivals, arrivals}; }
    void arrive() { arrive_expect_tx(0); }
    // The others run next, so that a buffer which is released too soon is overwritten.
    void arrive_expect_tx(int bytes) { mbarriers.at(this).arrive(bytes), yield_until([] { return true; }); }
    void wait(int parity) {
        auto has_ended = [&phases = mbarriers.at(this), parity] { return phases.has_ended(parity); };
        if (!has_ended()) yield_until(has_ended);
    }
};
inline void mbarrier_init_fence() {}
inline void fence_proxy_async() {}

// As cuda_emulator.py's `encode` writes it: with four dimensions, and strides in bytes.
struct TensorMap {
    char *address;
    long rank, is_swizzled, is_bfloat16, shape[4], strides[4], box[4];

    long box_bytes() const { return box[0] * box[1] * box[2] * box[3] * strides[3]; }

    // Return a function that calls `visit` with each element's place in the box, and in the tensor if it has one.
    auto for_box(const void *start, std::vector<long> at, auto visit) const {
        require(at.size() == rank, "a box has the wrong number of coordinates");
        require(size_t(start) % (is_swizzled ? 1024 : 128) == 0, "a box is misaligned in shared memory");
        require(at.back() * strides[3] % 16 == 0, "a box is misaligned in its tensor");
        at.insert(at.begin(), 4 - at.size(), 0);
        return [=, *this] {
            for (long i = 0; i * strides[3] < box_bytes(); i++) {
                char *in_box = (char *)start + i * strides[3], *in_tensor = address;
                for (long d = 3, rest = i; d >= 0 && in_tensor; rest /= box[d--]) {
                    const long index = at[d] + rest % box[d];
                    in_tensor = index >= 0 && index < shape[d] ? in_tensor + index * strides[d] : nullptr;
                }
                visit(is_swizzled ? swizzled(in_box, box[3] * strides[3]) : in_box, in_tensor, strides[3]);
            }
            return box_bytes();
        };
    }
};
inline void prefetch_tensor_map(const TensorMap &) {}

void tma_load(void *target, const TensorMap &map, Mbarrier &barrier, auto... at) {
    memset(target, 0xff, map.box_bytes());  // it may also land at once
    mbarriers.at(&barrier).loads.push_back(map.for_box(target, {at...}, [](char *in_box, char *in_tensor, long size) {
        in_tensor ? memcpy(in_box, in_tensor, size) : memset(in_box, 0, size);
    }));
}

template <typename Half> void add_to(char *target, char *source) { *(Half *)target = *(Half *)target + *(Half *)source; }

static Queue stores[1024];
template <bool ADD = false> void tma_store(const void *source, const TensorMap &map, auto... at) {
    auto add = map.is_bfloat16 ? add_to<bfloat16> : add_to<float16>;
    stores[running].open.push_back(map.for_box(source, {at...}, [add](char *in_box, char *in_tensor, long size) {
        if (in_tensor && ADD) add(in_tensor, in_box);
        else if (in_tensor) memcpy(in_tensor, in_box, size);
    }));
}
inline void tma_store_commit() { stores[running].commit(); }
template <int PENDING> void tma_store_wait() { stores[running].wait(PENDING); }
