/* Dropout, and the random numbers that it draws. The key is read from device memory, so a replay
 * draws new ones. */
#include "common.cuh"
#include "dropout.h"

/* visit(i) for each of this thread's elements below n. */
template <class Visit> DEVICE void each_element(Index n, Visit visit) {
    PK_UNROLL
    for (int turn = 0; turn < DROPOUT_PER_THREAD; turn++) {
        Index i = ((Index)blockIdx.x * DROPOUT_PER_THREAD + turn) * THREADS + threadIdx.x;
        if (i < n) visit(i);
    }
}

KERNEL dropout_kernel(const Status *status, pk_floats y, pk_floats x, const Index *key, Index n,
                      double p, Index stream) {
    if (status->fault) return;
    const pk_dropout dropout = pk_dropout_prepare(key[0], key[1], stream, p);
    each_element(n, [&](Index i) {
        pk_set(y, i, pk_get(x, i) * pk_dropout_factor(dropout, (unsigned)i, (unsigned)(i >> 32)));
    });
}

KERNEL random_bits_kernel(const Status *status, Index *out, const Index *key, Index n,
                          Index stream) {
    if (status->fault) return;
    const pk_random random = pk_random_prepare(key[0], key[1], stream);
    each_element(
        n, [&](Index i) { out[i] = pk_random_draw(random, (unsigned)i, (unsigned)(i >> 32)); });
}
