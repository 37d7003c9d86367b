// The instructions that CUDA C++ has no name for. With these, no kernel needs the CUDA toolkit's headers.

#define DEVICE __device__ __forceinline__

struct bfloat16 {
    unsigned short bits;
    bfloat16() = default;
    DEVICE bfloat16(float value) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
    DEVICE operator float() const { return __uint_as_float(unsigned(bits) << 16); }
};

struct float16 {
    unsigned short bits;
    float16() = default;
    DEVICE float16(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
    DEVICE operator float() const {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
        return value;
    }
};

// Programmatic dependent launch. language.py's `pdl_wait` says what a kernel may do before it waits.
DEVICE void pdl_launch_next() { asm volatile("griddepcontrol.launch_dependents;"); }
DEVICE void pdl_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

DEVICE unsigned shared_address(const void *pointer) { return unsigned(__cvta_generic_to_shared(pointer)); }

// Start to copy 16 bytes from global to shared memory.
DEVICE void copy_async(void *target, const void *source) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(target)), "l"(source) : "memory");
}
DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

DEVICE void prefetch_to_l2(const void *start, unsigned bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
}
