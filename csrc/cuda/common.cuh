/* What every CUDA kernel shares. Each .cu file is one module, compiled once for each PK_REAL_BITS;
 * graph/engines/cuda/launches/ chooses its grids and arguments.
 *
 * Grids and blocks have one dimension. Every argument is a multiple of 8 bytes, so that the host
 * packs them with no padding. There are no atomics: every sum has one order, fixed by its length.
 */
#ifndef PK_COMMON_CUH
#define PK_COMMON_CUH

#include "floats.h"
#include "index_math.h"
#include "modes.h"
#include "sums.h"

typedef long long Index;

#define CUDA_CONSTANT(name, value) constexpr int name = value;
#include "cuda_constants.h"
#undef CUDA_CONSTANT

constexpr int WARPS = THREADS / WARP;
constexpr unsigned ALL_LANES = 0xffffffffu;

#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS)
#define DEVICE __device__ __forceinline__

/* A struct argument that is read where it lies, with no copy for each thread. */
#define BY_VALUE const __grid_constant__

/* The first argument of every kernel. Once `fault` is set, every later kernel returns at once. So
 * no kernel uses a bad index or changes lasting state after one, and the host need not check until
 * a pass ends. */
struct Status {
    Index fault; /* zero, or the host's number for the node at fault */
    Index value, limit;
};

DEVICE int lane_id() {
    return threadIdx.x % WARP;
}

DEVICE int warp_id() {
    return threadIdx.x / WARP;
}

DEVICE Index grid_thread() {
    return (Index)blockIdx.x * blockDim.x + threadIdx.x;
}

/* Removes the innermost coordinate from a flat index, and returns it. */
DEVICE Index pop_index(Index &flat, Index extent) {
    Index outer = flat / extent, coordinate = flat - outer * extent;
    flat = outer;
    return coordinate;
}

#endif
