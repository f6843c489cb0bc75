/* Layer norm and RMS norm. stats is (rows, 2): the mean, and 1 / sqrt(variance + eps). */
#include "row_scalars.h"
#include "sums.cuh"

/* A block's sum of a row by chunks, where add(sum, i) gives the sum with term i added. */
template <class Add> DEVICE double sum_of_row(Index n, Add add) {
    __shared__ double of_chunk[THREADS / PK_SUM_LANES];
    const int chunks = blockDim.x / PK_SUM_LANES, own = threadIdx.x / PK_SUM_LANES;
    double total = 0;
    for (Index first = 0; first < n; first += chunks * PK_NORM_CHUNK) {
        const Index start = first + own * PK_NORM_CHUNK;
        const double sum = sum_of_chunk<real>(start, imin(start + PK_NORM_CHUNK, n), add);
        if (threadIdx.x % PK_SUM_LANES == 0) of_chunk[own] = sum;
        __syncthreads();
        for (int chunk = 0; chunk < chunks; chunk++) total += of_chunk[chunk];
        __syncthreads();
    }
    return total;
}

KERNEL norm_kernel(const Status *status, pk_floats y, real *stats, pk_floats x, pk_floats weight,
                   pk_floats bias, Index n, double eps, Index center) {
    if (status->fault) return;
    const Index row = blockIdx.x;
    x = pk_floats_from(x, row * n);
    auto add_value = [&](real sum, Index i) { return sum + pk_get(x, i); };
    const real mean = center ? pk_norm_mean(sum_of_row(n, add_value), n) : 0;
    auto centered = [&](Index i) { return pk_get(x, i) - mean; };
    auto add_square = [&](real sum, Index i) { return pk_fma(centered(i), centered(i), sum); };
    const real rstd = pk_norm_rstd(sum_of_row(n, add_square), n, eps);
    each_in_row(n, [&](Index i) {
        real v = centered(i) * rstd;
        if (weight.data) v *= pk_get(weight, i);
        if (bias.data) v += pk_get(bias, i);
        pk_set(y, row * n + i, v);
    });
    if (threadIdx.x == 0) {
        stats[2 * row] = mean;
        stats[2 * row + 1] = rstd;
    }
}

KERNEL norm_grad_kernel(const Status *status, pk_floats dx, pk_floats g, pk_floats x,
                        pk_floats weight, const real *stats, pk_floats addend, Index n,
                        Index center) {
    if (status->fault) return;
    const Index row = blockIdx.x, first = row * n;
    const real mean = stats[2 * row], rstd = stats[2 * row + 1];
    auto centered = [&](Index i) { return pk_get(x, first + i) - mean; };
    auto weighted = [&](Index i) {
        return weight.data ? pk_get(g, first + i) * pk_get(weight, i) : pk_get(g, first + i);
    };
    auto add_value = [&](real sum, Index i) { return sum + weighted(i); };
    auto add_product = [&](real sum, Index i) { return pk_fma(weighted(i), centered(i), sum); };
    const double sum = center ? sum_of_row(n, add_value) : 0, dot = sum_of_row(n, add_product);
    const pk_norm_slopes s = pk_layer_norm_slopes(sum, dot, n, rstd, center);
    each_in_row(n, [&](Index i) {
        real v = pk_fma(centered(i) * rstd, -s.slope, weighted(i) - s.shift) * rstd;
        if (addend.data) v = pk_as_stored(dx, v) + pk_get(addend, first + i);
        pk_set(dx, first + i, v);
    });
}

/* A thread sums one column of a block of rows. sums is (blocks, 2, n): dweight's, then dbias's. */
KERNEL norm_block_sums_kernel(const Status *status, real *sums, pk_floats g, pk_floats x,
                              const real *stats, Index rows, Index n) {
    if (status->fault) return;
    Index block = grid_thread();
    const Index column = pop_index(block, n), start = block * PK_NORM_BLOCK_ROWS;
    const Index stop = imin(start + PK_NORM_BLOCK_ROWS, rows);
    if (start >= rows) return;
    real dweight = 0, dbias = 0;
    for (Index first = start; first < stop; first += PK_NORM_GROUP_ROWS) {
        real products = 0, grads = 0;
        for (Index row = first; row < imin(first + PK_NORM_GROUP_ROWS, stop); row++) {
            const real grad = pk_get(g, row * n + column),
                       centered = pk_get(x, row * n + column) - stats[2 * row];
            products = pk_fma(grad, centered * stats[2 * row + 1], products);
            grads += grad;
        }
        dweight += products, dbias += grads;
    }
    sums[2 * block * n + column] = dweight;
    sums[(2 * block + 1) * n + column] = dbias;
}

KERNEL norm_add_blocks_kernel(const Status *status, pk_floats dweight, pk_floats dbias,
                              const real *sums, Index blocks, Index n) {
    if (status->fault) return;
    const Index i = grid_thread();
    const pk_floats out = i < n ? dweight : dbias;
    if (i >= 2 * n || !out.data) return;
    double total = 0;
    for (Index block = 0; block < blocks; block++) total += sums[2 * block * n + i];
    pk_set(out, i % n, (real)total);
}
