/* Sums, maximums and minimums of x (outer, n, inner), a chunk at a time, into out (outer, chunks,
 * inner). The two ways of reading x give the same bits. */
#include "reductions.cuh"

struct Reduction {
    void *out;
    const void *x;
    Index outer, n, inner, outer_stride, stride, inner_stride, chunks;
    Index kind, integers, by_columns;
    double divisor;
};

DEVICE real divided(real x, double divisor) {
    return divisor == 1 ? x : (real)(x / divisor);
}

DEVICE Index divided(Index x, double) {
    return x;
}

template <class Op> DEVICE void reduce(const Reduction &r) {
    typedef typename Op::Value T;
    Index outer = r.by_columns ? blockIdx.x : grid_warp();
    Index first =
        r.by_columns ? pop_index(outer, ceil_div(r.inner, WARP)) * WARP : pop_index(outer, r.inner);
    Index chunk = pop_index(outer, r.chunks);
    if (outer >= r.outer) return;

    const T *x = (const T *)r.x + outer * r.outer_stride;
    T *out = (T *)r.out + (outer * r.chunks + chunk) * r.inner;
    auto term = [&](Index i, Index column) { return x[i * r.stride + column * r.inner_stride]; };
    auto store = [&](Index column, T result) { out[column] = divided(result, r.divisor); };
    if (r.by_columns) {
        reduce_chunk_of_columns<Op>(chunk, r.n, first, r.inner, term, store);
    } else {
        T result = reduce_chunk<Op>(chunk, r.n, [&](Index i) { return term(i, first); });
        if (lane_id() == 0) store(first, result);
    }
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
