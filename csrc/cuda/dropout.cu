/* Counter-based dropout. The key is read from device memory, so a replay draws new masks. */
#include "common.cuh"
#include "dropout.h"

KERNEL dropout_kernel(const Status *status, real *y, const real *x, const Index *key, Index n,
                      double p, Index stream) {
    if (status->fault) return;
    const pk_dropout dropout = pk_dropout_prepare(key[0], key[1], stream, p);
    PK_UNROLL
    for (int turn = 0; turn < DROPOUT_PER_THREAD; turn++) {
        Index i = ((Index)blockIdx.x * DROPOUT_PER_THREAD + turn) * THREADS + threadIdx.x;
        if (i < n) y[i] = x[i] * pk_dropout_factor(dropout, (unsigned)i, (unsigned)(i >> 32));
    }
}
