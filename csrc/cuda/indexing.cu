/* Kernels that make, check or follow indices. */
#include "reductions.cuh"
#include "view.cuh"

KERNEL arange_kernel(const Status *status, Index *out, Index n, Index start, Index step) {
    if (status->fault) return;
    Index i = grid_thread();
    if (i < n) out[i] = start + (unsigned long long)i * step;
}

/* Indices must lie in [low, limit), or equal `ignored` if `has_ignored`. */
struct Check {
    View<Index> indices;
    Index low, limit, ignored, has_ignored;

    /* The first of position(0) to position(count - 1) that holds a bad index, or else the size. */
    template <class Position> DEVICE Index first_bad(Index count, Position position) const {
        const Index size = indices.size();
        return row_reduce<Min<Index>>(count, [&](Index i) {
            if (position(i) >= size) return size;
            Index index = indices.at(position(i));
            return (index >= low && index < limit) || (has_ignored && index == ignored)
                       ? size
                       : position(i);
        });
    }
};

/* Where the indices are too many for one block, each block of this kernel writes the first bad
 * position in its chunk. check_indices_kernel then looks only at those. */
KERNEL find_suspects_kernel(const Status *status, BY_VALUE Check check, Index *candidates,
                            Index chunk) {
    if (status->fault) return;
    Index first = check.first_bad(chunk, [&](Index i) { return blockIdx.x * chunk + i; });
    if (threadIdx.x == 0) candidates[blockIdx.x] = first;
}

/* One block reports the first bad index as `fault`, before any kernel follows these indices. */
KERNEL check_indices_kernel(Status *status, BY_VALUE Check check, const Index *candidates,
                            Index count, Index fault) {
    if (status->fault) return;
    Index first = check.first_bad(count, [&](Index i) { return candidates ? candidates[i] : i; });
    if (threadIdx.x == 0 && first < check.indices.size())
        *status = {fault, check.indices.at(first), check.limit};
}

KERNEL embedding_kernel(const Status *status, pk_floats out, const Index *ids, pk_floats table,
                        Index n, Index width) {
    if (status->fault) return;
    Index row = grid_thread(), column = pop_index(row, width);
    if (row < n) pk_set(out, row * width + column, pk_get(table, ids[row] * width + column));
}

/* Each warp owns 32 columns of the table rows whose number is the same modulo `owners`, a power of
 * two. It reads all the ids, 32 at a time, and adds the rows that it owns in order, with no
 * atomics. */
KERNEL embedding_grad_kernel(const Status *status, real *dtable, const Index *ids, pk_floats g,
                             Index n, Index width, Index owners) {
    if (status->fault) return;
    Index owner = grid_warp();
    const Index column = pop_index(owner, ceil_div(width, WARP)) * WARP + lane_id();
    if (owner >= owners) return;
    for (Index start = 0; start < n; start += WARP) {
        Index i = start + lane_id();
        unsigned own = __ballot_sync(ALL_LANES, i < n && (ids[i] & (owners - 1)) == owner);
        for (; own && column < width; own &= own - 1) {
            i = start + __ffs(own) - 1;
            dtable[ids[i] * width + column] += pk_get(g, i * width + column);
        }
    }
}

/* The kernels below take floats, which may be narrow, or int64s. Each operand is a pk_floats and
 * its layout, and these say what its elements are. */
struct Floats {
    static DEVICE real get(pk_floats x, Index i) { return pk_get(x, i); }
    static DEVICE void set(pk_floats x, Index i, real value) { pk_set(x, i, value); }
};

struct Integers { /* unsigned, so that an overflow wraps */
    static DEVICE unsigned long long get(pk_floats x, Index i) { return ((Index *)x.data)[i]; }
    static DEVICE void set(pk_floats x, Index i, Index value) { ((Index *)x.data)[i] = value; }
};

struct Elements {
    pk_floats data;
    Index shape[3], strides[3];

    DEVICE Index offset(Index outer, Index j, Index inner) const {
        return outer * strides[0] + (j < 0 ? j + shape[1] : j) * strides[1] + inner * strides[2];
    }
};

template <class As>
DEVICE void gather(pk_floats out, const View<Index> &indices, const Elements &x) {
    Index outer = grid_thread();
    const Index inner = pop_index(outer, indices.shape[2]), j = pop_index(outer, indices.shape[1]);
    if (outer >= indices.shape[0]) return;
    As::set(out, grid_thread(),
            As::get(x.data, x.offset(outer, indices.at(outer, j, inner), inner)));
}

KERNEL gather_kernel(const Status *status, pk_floats out, BY_VALUE View<Index> indices,
                     BY_VALUE Elements x) {
    if (status->fault) return;
    gather<Floats>(out, indices, x);
}

KERNEL gather_integers_kernel(const Status *status, pk_floats out, BY_VALUE View<Index> indices,
                              BY_VALUE Elements x) {
    if (status->fault) return;
    gather<Integers>(out, indices, x);
}

/* As in embedding_grad, with one thread for each owner of a column. */
template <class As>
DEVICE void scatter(const Elements &out, const View<Index> &indices, const Elements &x,
                    Index owners, bool adds) {
    Index outer = grid_thread();
    const Index inner = pop_index(outer, x.shape[2]), owner = pop_index(outer, owners);
    if (outer >= x.shape[0]) return;
    for (Index j = 0; j < x.shape[1]; j++) {
        Index index = indices.at(outer, j, inner);
        if (index < 0) index += out.shape[1];
        if ((index & (owners - 1)) != owner) continue;
        const Index to = out.offset(outer, index, inner);
        const auto value = As::get(x.data, x.offset(outer, j, inner));
        As::set(out.data, to, adds ? As::get(out.data, to) + value : value);
    }
}

KERNEL scatter_kernel(const Status *status, BY_VALUE Elements out, BY_VALUE View<Index> indices,
                      BY_VALUE Elements x, Index owners, Index adds) {
    if (status->fault) return;
    scatter<Floats>(out, indices, x, owners, adds);
}

KERNEL scatter_integers_kernel(const Status *status, BY_VALUE Elements out,
                               BY_VALUE View<Index> indices, BY_VALUE Elements x, Index owners,
                               Index adds) {
    if (status->fault) return;
    scatter<Integers>(out, indices, x, owners, adds);
}
