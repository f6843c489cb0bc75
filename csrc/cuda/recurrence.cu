/* One time step of an LSTM or a GRU, with a thread for each unit of each row. The host puts a
 * matrix product between the steps. Every operand is (batch, n) or (batch, gates * n). */
#include "common.cuh"

#define EACH_UNIT(j, begin, end) for (Index j = (begin) + grid_thread() % n; j < (end); j += n)
#include "cells.h"

/* A row of an optional operand. */
template <class T> DEVICE T *row_of(T *data, Index row, Index width) {
    return data ? data + row * width : nullptr;
}

KERNEL cell_kernel(const Status *status, Index batch, Index n, const unsigned char *mask,
                   real *gates, real *extra, real *h, real *c, const real *products,
                   const real *inputs, const real *previous) {
    const Index row = grid_thread() / n, at = row * (c ? 4 : 3) * n;
    if (status->fault || row >= batch) return;
    pk_cell(n, mask && !mask[row], gates + at, row_of(extra, row, n), h + row * n,
            row_of(c, row, n), products + at, inputs + at, previous + row * n);
}

KERNEL cell_grad_kernel(const Status *status, Index batch, Index n, const unsigned char *mask,
                        real *dinputs, real *dproducts, real *direct, real *dh, real *dc,
                        const real *g, const real *gates, const real *extra, const real *previous) {
    const Index row = grid_thread() / n, at = row * n, width = (dc ? 4 : 3) * n;
    if (status->fault || row >= batch) return;
    pk_cell_grad(n, mask && !mask[row], dinputs + row * width, row_of(dproducts, row, width),
                 direct + at, dh + at, row_of(dc, row, n), g + at, gates + row * width, extra + at,
                 previous + at);
}
