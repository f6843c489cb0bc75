/* The Walsh-Hadamard transform of rows whose length is a power of two. */
#include "common.cuh"

/* Pair number `pair`, among those that are `half` apart. */
DEVICE void butterfly(real *x, Index pair, Index half, real scale) {
    real *low = x + 2 * pair - (pair & (half - 1));
    real a = low[0], b = low[half];
    low[0] = (a + b) * scale;
    low[half] = (a - b) * scale;
}

/* The stages below n, for an n of at most HADAMARD_CHUNK, in shared memory. */
KERNEL hadamard_kernel(const Status *status, real *y, const real *x, Index size, Index n,
                       double scale) {
    if (status->fault) return;
    __shared__ real chunk[HADAMARD_CHUNK];
    const Index start = (Index)blockIdx.x * HADAMARD_CHUNK;
    const int count = imin(size - start, HADAMARD_CHUNK);
    for (int i = threadIdx.x; i < count; i += THREADS) chunk[i] = x[start + i];
    __syncthreads();
    for (int half = 1; half < n; half *= 2) {
        for (int pair = threadIdx.x; pair < count / 2; pair += THREADS)
            butterfly(chunk, pair, half, 1);
        __syncthreads();
    }
    for (int i = threadIdx.x; i < count; i += THREADS) y[start + i] = chunk[i] * (real)scale;
}

/* One of the stages of a longer row. */
KERNEL hadamard_stage_kernel(const Status *status, real *y, Index pairs, Index half, double scale) {
    if (status->fault) return;
    if (grid_thread() < pairs) butterfly(y, grid_thread(), half, scale);
}
