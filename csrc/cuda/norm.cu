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

static_assert(PK_NORM_BLOCK_ROWS == WARPS * PK_NORM_GROUP_ROWS, "a warp has one group of rows");

/* A block sums WARP columns of a block of rows. sums is (blocks, 2, n): dweight's, then dbias's. */
KERNEL norm_block_sums_kernel(const Status *status, real *sums, pk_floats g, pk_floats x,
                              const real *stats, Index rows, Index n) {
    if (status->fault) return;
    __shared__ real of_group[2][WARPS][WARP];
    Index block = blockIdx.x;
    const Index column = pop_index(block, ceil_div(n, WARP)) * WARP + lane_id();
    const Index first = block * PK_NORM_BLOCK_ROWS + warp_id() * PK_NORM_GROUP_ROWS;
    real products = 0, grads = 0;
    PK_UNROLL
    for (int i = 0; i < PK_NORM_GROUP_ROWS; i++) {
        /* Every load is inside the tensors, so that none waits for a branch. */
        const Index row = imin(first + i, rows - 1), at = row * n + imin(column, n - 1);
        const real grad = pk_get(g, at);
        const real normalised = (pk_get(x, at) - stats[2 * row]) * stats[2 * row + 1];
        if (first + i < rows) products = pk_fma(grad, normalised, products), grads += grad;
    }
    of_group[0][warp_id()][lane_id()] = products;
    of_group[1][warp_id()][lane_id()] = grads;
    __syncthreads();
    if (warp_id() >= 2 || column >= n) return;
    real sum = 0;
    for (int group = 0; group < WARPS; group++) sum += of_group[warp_id()][group][lane_id()];
    sums[(2 * block + warp_id()) * n + column] = sum;
}

/* A block has WARP of the 2 * n columns. All its warps load their terms, and the first adds them.
 */
KERNEL norm_add_blocks_kernel(const Status *status, pk_floats dweight, pk_floats dbias,
                              const real *sums, Index blocks, Index n) {
    if (status->fault) return;
    constexpr int STAGED = 8 * WARPS;
    __shared__ real terms[STAGED][WARP];
    const Index i = (Index)blockIdx.x * WARP + lane_id();
    double total = 0;
    for (Index start = 0; start < blocks; start += STAGED) {
        const int count = imin(blocks - start, STAGED);
        PK_UNROLL
        for (int turn = 0; turn < STAGED / WARPS; turn++) {
            const int own = turn * WARPS + warp_id();
            terms[own][lane_id()] = own < count && i < 2 * n ? sums[2 * (start + own) * n + i] : 0;
        }
        __syncthreads();
        if (warp_id() == 0)
            for (int block = 0; block < count; block++) total += terms[block][lane_id()];
        __syncthreads();
    }
    const pk_floats out = i < n ? dweight : dbias;
    if (warp_id() == 0 && i < 2 * n && out.data) pk_set(out, i < n ? i : i - n, (real)total);
}
