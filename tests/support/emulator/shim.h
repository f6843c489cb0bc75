/* The part of CUDA C++ that csrc/cuda uses, for a host compiler. */
#include <cstring>
#include <math.h>

#include "emulator.h"

#define __CUDACC__
#define __global__
#define __device__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define __shared__ static /* one block runs at a time */

#define __syncthreads block_barrier
#define __ffs __builtin_ffs

struct alignas(8) uint2 {
    unsigned x, y;
};
struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

/* A host would load a misaligned vector all the same. */
#define __builtin_assume_aligned checked_alignment
inline void *checked_alignment(const void *address, size_t alignment) {
    if ((uintptr_t)address % alignment) kernel_fault("misaligned address");
    return (void *)address;
}

template <class T> void __stwb(T *address, T value) {
    *address = value;
}

template <class T> T __umul64hi(T a, T b) {
    return (unsigned __int128)a * b >> 64;
}

template <class T> T __shfl_xor_sync(unsigned, T value, int distance) {
    uint64_t word = 0;
    memcpy(&word, &value, sizeof value);
    memcpy(&value, warp_exchange(word) + (threadIdx.x % 32 ^ distance), sizeof value);
    return value;
}

inline unsigned __ballot_sync(unsigned, bool vote) {
    const uint64_t *votes = warp_exchange(vote);
    unsigned ballot = 0;
    for (int lane = 0; lane < 32; lane++) ballot |= unsigned(votes[lane]) << lane;
    return ballot;
}

template <class T> T next_argument(const char *&cursor) {
    static_assert(sizeof(T) % 8 == 0 && alignof(T) == 8, "the host packs with no padding");
    T value;
    memcpy(&value, cursor, sizeof value);
    cursor += sizeof value;
    return value;
}

template <auto KERNEL, class... Arguments> EmulatedKernel describe(void (*)(Arguments...)) {
    struct Call {
        Call(const Arguments &...arguments) { KERNEL(arguments...); }
    };
    /* Braces, unlike parentheses, evaluate from left to right. */
    return {[](const char *cursor) { Call{next_argument<Arguments>(cursor)...}; },
            (sizeof(Arguments) + ...)};
}

#define EXPORT(name)                                                                               \
    extern "C" __attribute__((visibility("default"))) const EmulatedKernel emulated_##name =       \
        describe<name>(name);
