/* Sums, maximums and minimums of x (outer, n, inner), by halves. One launch folds each n values to
 * `partials`, a power of two: partial j is the fold of values j, j + partials and so on. */
#include "reductions.cuh"

struct Reduction {
    pk_floats out, x; /* or integers */
    Index outer, n, inner, outer_stride, stride, inner_stride, partials;
    Index kind, integers;
    Index by_columns; /* out is (outer, partials, inner), and else (outer, inner, partials) */
    Index threads;    /* for each partial: 1 or WARP */
    double divisor;
};

DEVICE void load(real &value, pk_floats x, Index i) {
    value = pk_get(x, i);
}

DEVICE void load(Index &value, pk_floats x, Index i) {
    value = ((const Index *)x.data)[i];
}

DEVICE void store(const Reduction &r, Index i, real value) {
    pk_set(r.out, i, (r.n == 0 && r.kind == PK_REDUCE_SUM ? 0 : value) / (real)r.divisor);
}

DEVICE void store(const Reduction &r, Index i, Index value) {
    ((Index *)r.out.data)[i] = value;
}

template <class Op> DEVICE void reduce(const Reduction &r) {
    const Index at = grid_thread() / r.threads, lane = grid_thread() % r.threads;
    Index outer = at;
    const Index fastest = pop_index(outer, r.by_columns ? r.inner : r.partials);
    const Index next = pop_index(outer, r.by_columns ? r.partials : r.inner);
    const Index column = r.by_columns ? fastest : next, j = r.by_columns ? next : fastest;
    if (outer >= r.outer) return;

    const Index line = outer * r.outer_stride + column * r.inner_stride;
    typename Op::Value v[REDUCE_RADIX];
    PK_UNROLL
    for (int k = 0; k < REDUCE_RADIX; k++) {
        const Index i = (k * r.threads + lane) * r.partials + j;
        v[k] = Op::identity();
        if (i < r.n) load(v[k], r.x, line + i * r.stride);
    }
    PK_UNROLL
    for (int half = REDUCE_RADIX / 2; half; half /= 2) {
        PK_UNROLL
        for (int k = 0; k < half; k++) v[k] = Op::combine(v[k], v[k + half]);
    }
    if (r.threads > 1) v[0] = warp_reduce<Op>(v[0]);
    if (lane == 0) store(r, at, v[0]);
}

template <class T> DEVICE void reduce_as(const Reduction &r) {
    switch (r.kind) {
    case PK_REDUCE_SUM: reduce<Sum<T>>(r); break;
    case PK_REDUCE_MAX: reduce<Max<T>>(r); break;
    case PK_REDUCE_MIN: reduce<Min<T>>(r); break;
    }
}

KERNEL reduce_kernel(const Status *status, BY_VALUE Reduction r) {
    if (status->fault) return;
    r.integers ? reduce_as<Index>(r) : reduce_as<real>(r);
}
