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
KERNEL find_candidates_kernel(const Status *status, BY_VALUE Check check, Index *candidates,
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

/* out[outer, indices[outer, j, inner], inner] takes x[outer, j, inner], or adds it, in the order of
 * j. One thread does all that is done to an element of out, so there are no atomics. */
struct Scatter {
    Elements out, x;
    View<Index> indices;
    Index adds;

    DEVICE Index target(Index outer, Index j, Index inner) const {
        const Index index = indices.at(outer, j, inner);
        return index < 0 ? index + out.shape[1] : index;
    }
};

/* For short lines. Each has `owners` threads, a power of two. A thread reads all of the line's
 * indices, and takes those that equal its own number modulo `owners`. */
template <class As> DEVICE void scatter(const Scatter &s, Index owners) {
    Index outer = grid_thread();
    const Index inner = pop_index(outer, s.x.shape[2]), owner = pop_index(outer, owners);
    if (outer >= s.x.shape[0]) return;
    for (Index j = 0; j < s.x.shape[1]; j++) {
        const Index target = s.target(outer, j, inner);
        if ((target & (owners - 1)) != owner) continue;
        const Index to = s.out.offset(outer, target, inner);
        const auto value = As::get(s.x.data, s.x.offset(outer, j, inner));
        As::set(s.out.data, to, s.adds ? As::get(s.out.data, to) + value : value);
    }
}

KERNEL scatter_kernel(const Status *status, BY_VALUE Scatter s, Index owners) {
    if (status->fault) return;
    scatter<Floats>(s, owners);
}

KERNEL scatter_integers_kernel(const Status *status, BY_VALUE Scatter s, Index owners) {
    if (status->fault) return;
    scatter<Integers>(s, owners);
}

/* For long lines. `order` has each line's positions after a stable sort by target, so those of one
 * target are a run in the order of j. There is a thread for each slot of `order`, and the first of
 * a run takes all of it. */
template <class As> DEVICE void scatter_runs(const Scatter &s, const View<Index> &order) {
    Index outer = grid_thread();
    const Index n = s.x.shape[1];
    const Index inner = pop_index(outer, s.x.shape[2]), first = pop_index(outer, n);
    if (outer >= s.x.shape[0]) return;
    auto position = [&](Index slot) { return order.at(outer, slot, inner); };
    auto target_at = [&](Index slot) { return s.target(outer, position(slot), inner); };
    auto value_at = [&](Index slot) {
        return As::get(s.x.data, s.x.offset(outer, position(slot), inner));
    };
    const Index target = target_at(first);
    if (first > 0 && target_at(first - 1) == target) return;

    /* The run's end is found first, by steps that double and then halve, so that no load of a long
     * sum waits for a comparison. */
    auto in_run = [&](Index slot) { return slot < n && target_at(slot) == target; };
    Index last = first, step = 1;
    for (; in_run(last + step); step *= 2) last += step;
    while (step /= 2)
        if (in_run(last + step)) last += step;

    const Index to = s.out.offset(outer, target, inner);
    if (!s.adds) return As::set(s.out.data, to, value_at(last));
    auto total = As::get(s.out.data, to);
    for (Index slot = first; slot <= last; slot++) total += value_at(slot);
    As::set(s.out.data, to, total);
}

KERNEL scatter_runs_kernel(const Status *status, BY_VALUE Scatter s, BY_VALUE View<Index> order) {
    if (status->fault) return;
    scatter_runs<Floats>(s, order);
}

KERNEL scatter_runs_integers_kernel(const Status *status, BY_VALUE Scatter s,
                                    BY_VALUE View<Index> order) {
    if (status->fault) return;
    scatter_runs<Integers>(s, order);
}
