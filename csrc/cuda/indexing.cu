/* Kernels that make, check or follow indices. */
#include "folds.cuh"

KERNEL arange_kernel(const Status *status, Index *out, Index n, Index start, Index step) {
    if (status->fault) return;
    Index i = grid_thread();
    if (i < n) out[i] = start + (unsigned long long)i * step;
}

/* (outer, n, inner), with any strides */
template <class T> struct View {
    const T *data;
    Index shape[3], strides[3];

    DEVICE Index size() const { return shape[0] * shape[1] * shape[2]; }
    DEVICE T at(Index outer, Index j, Index inner) const {
        return data[outer * strides[0] + j * strides[1] + inner * strides[2]];
    }
    DEVICE T at(Index flat) const {
        Index inner = peel(flat, shape[2]), j = peel(flat, shape[1]);
        return at(flat, j, inner);
    }
};

/* Indices must lie in [low, limit), or be `spared`. */
struct Check {
    View<Index> indices;
    Index low, limit, spared, spares;

    /* The first bad one among the places place(0) to place(count - 1), or else the size. */
    template <class Place> DEVICE Index first_bad(Index count, Place place) const {
        const Index none = indices.size();
        return row_fold<Min<Index>>(count, [&](Index i) {
            if (place(i) >= none) return none;
            Index index = indices.at(place(i));
            return (index >= low && index < limit) || (spares && index == spared) ? none : place(i);
        });
    }
};

/* Where the indices are too many for one block, each of these names one place in its piece. */
KERNEL find_suspects_kernel(const Status *status, BY_VALUE Check check, Index *suspects,
                            Index piece) {
    if (status->fault) return;
    Index first = check.first_bad(piece, [&](Index i) { return blockIdx.x * piece + i; });
    if (threadIdx.x == 0) suspects[blockIdx.x] = first;
}

/* One block reports the first bad index as `fault`, before any kernel follows these indices. */
KERNEL check_indices_kernel(Status *status, BY_VALUE Check check, const Index *suspects,
                            Index count, Index fault) {
    if (status->fault) return;
    Index first = check.first_bad(count, [&](Index i) { return suspects ? suspects[i] : i; });
    if (threadIdx.x == 0 && first < check.indices.size())
        *status = {fault, check.indices.at(first), check.limit};
}

KERNEL embedding_kernel(const Status *status, real *out, const Index *ids, const real *table,
                        Index n, Index width) {
    if (status->fault) return;
    Index row = grid_thread(), column = peel(row, width);
    if (row < n) out[row * width + column] = table[ids[row] * width + column];
}

/* Each warp owns 32 columns of the table's rows that are alike modulo `owners`, a power of two. It
 * reads all the ids, 32 at a time, and adds its own in their order. */
KERNEL embedding_grad_kernel(const Status *status, real *dtable, const Index *ids, const real *g,
                             Index n, Index width, Index owners) {
    if (status->fault) return;
    Index owner = grid_warp();
    const Index column = peel(owner, ceil_div(width, WARP)) * WARP + lane_id();
    if (owner >= owners) return;
    for (Index start = 0; start < n; start += WARP) {
        Index i = start + lane_id();
        unsigned own = __ballot_sync(ALL_LANES, i < n && (ids[i] & (owners - 1)) == owner);
        for (; own && column < width; own &= own - 1) {
            i = start + __ffs(own) - 1;
            dtable[ids[i] * width + column] += g[i * width + column];
        }
    }
}

/* It only moves bits, so the float64 module serves int64 too. */
KERNEL gather_kernel(const Status *status, pk_bits *out, BY_VALUE View<Index> indices,
                     BY_VALUE View<pk_bits> x) {
    if (status->fault) return;
    Index outer = grid_thread();
    const Index inner = peel(outer, indices.shape[2]), j = peel(outer, indices.shape[1]);
    if (outer >= indices.shape[0]) return;
    Index index = indices.at(outer, j, inner);
    out[grid_thread()] = x.at(outer, index < 0 ? index + x.shape[1] : index, inner);
}

/* As in embedding_grad, with one thread for each owner of a column. */
KERNEL gather_grad_kernel(const Status *status, real *dx, BY_VALUE View<Index> indices,
                          BY_VALUE View<real> g, Index n, Index owners) {
    if (status->fault) return;
    Index outer = grid_thread();
    const Index inner = peel(outer, g.shape[2]), owner = peel(outer, owners);
    if (outer >= g.shape[0]) return;
    for (Index j = 0; j < g.shape[1]; j++) {
        Index index = indices.at(outer, j, inner);
        if (index < 0) index += n;
        if ((index & (owners - 1)) == owner)
            dx[(outer * n + index) * g.shape[2] + inner] += g.at(outer, j, inner);
    }
}
