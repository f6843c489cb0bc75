/* Reductions over a warp, a block, a row and a column, each in a fixed order. */
#ifndef PK_REDUCTIONS_CUH
#define PK_REDUCTIONS_CUH

#include "common.cuh"

template <class T> DEVICE T highest() {
    return (T)PK_INF;
}
template <> DEVICE Index highest<Index>() {
    return 0x7fffffffffffffff;
}

template <class T> DEVICE T lowest() {
    return -highest<T>() - 1;
}

template <class T> struct Sum {
    typedef T Value;
    static DEVICE T identity() { return 0; }
    static DEVICE T combine(T a, T b) { return a + b; }
};

template <class T> struct Max {
    typedef T Value;
    static DEVICE T identity() { return lowest<T>(); }
    static DEVICE T combine(T a, T b) { return a > b || a != a ? a : b; }
};

template <class T> struct Min {
    typedef T Value;
    static DEVICE T identity() { return highest<T>(); }
    static DEVICE T combine(T a, T b) { return a < b || a != a ? a : b; }
};

/* Every lane of each aligned group of `width` gets the group's result. */
template <class Op, class T> DEVICE T warp_reduce(T value, int width = WARP) {
    PK_UNROLL
    for (int distance = width / 2; distance; distance /= 2)
        value = Op::combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

/* Every thread gets the result. */
template <class Op, class T> DEVICE T block_reduce(T value) {
    __shared__ T of_warp[WARPS];
    value = warp_reduce<Op>(value);
    if (blockDim.x == WARP) return value;
    __syncthreads(); /* the last call's results may still be being read */
    if (lane_id() == 0) of_warp[warp_id()] = value;
    __syncthreads();
    value = of_warp[0];
    for (int warp = 1; warp < blockDim.x / WARP; warp++) value = Op::combine(value, of_warp[warp]);
    return value;
}

/* Visits a row with one block, whose warps take spans of ROW_SPAN in turn. A short row is launched
 * with only the warps that have a span, so the thread that has an element never depends on the
 * length of the row. */
template <class Visit> DEVICE void each_in_row(Index n, Visit visit) {
    for (Index start = warp_id() * ROW_SPAN; start < n; start += WARPS * ROW_SPAN) {
        PK_UNROLL
        for (int i_in_span = 0; i_in_span < ROW_SPAN / WARP; i_in_span++) {
            Index i = start + i_in_span * WARP + lane_id();
            if (i < n) visit(i);
        }
    }
}

template <class Op, class Term> DEVICE typename Op::Value row_reduce(Index n, Term term) {
    typename Op::Value result = Op::identity();
    each_in_row(n, [&](Index i) { result = Op::combine(result, term(i)); });
    return block_reduce<Op>(result);
}

/* A long reduction is cut into chunks of REDUCE_CHUNK, whose results another launch reduces. Within
 * a chunk, term i goes to partial result i % 32, and warp_reduce combines those. Both functions
 * below use that order, and so give the same bits. */

/* One warp reduces a chunk whose terms are adjacent in memory. */
template <class Op, class Term>
DEVICE typename Op::Value reduce_chunk(Index chunk, Index n, Term term) {
    typename Op::Value result = Op::identity();
    Index stop = imin(n, (chunk + 1) * REDUCE_CHUNK);
    for (Index i = chunk * REDUCE_CHUNK + lane_id(); i < stop; i += WARP)
        result = Op::combine(result, term(i));
    return warp_reduce<Op>(result);
}

template <class T> DEVICE auto &shared_partials() {
    __shared__ T partials[WARP][WARP + 1];
    return partials;
}

/* One block reduces a chunk of each of up to 32 columns that are adjacent in memory. It reads
 * term(i, column), and then calls store(column, result). */
template <class Op, class Term, class Store>
DEVICE void reduce_chunk_of_columns(Index chunk, Index n, Index first, Index columns, Term term,
                                    Store store) {
    auto &partial = shared_partials<typename Op::Value>();
    Index stop = first + lane_id() < columns ? imin(n, (chunk + 1) * REDUCE_CHUNK) : 0;
    for (int part = warp_id(); part < WARP; part += WARPS) {
        typename Op::Value result = Op::identity();
        for (Index i = chunk * REDUCE_CHUNK + part; i < stop; i += WARP)
            result = Op::combine(result, term(i, first + lane_id()));
        partial[part][lane_id()] = result;
    }
    __syncthreads();
    for (int column = warp_id(); column < imin(WARP, columns - first); column += WARPS) {
        typename Op::Value result = warp_reduce<Op>(partial[lane_id()][column]);
        if (lane_id() == 0) store(first + column, result);
    }
}

#endif
