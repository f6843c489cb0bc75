/* Reductions over a warp, a block, a row and a column, each in a fixed order. */
#ifndef PK_FOLDS_CUH
#define PK_FOLDS_CUH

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
    static DEVICE T none() { return 0; }
    static DEVICE T join(T a, T b) { return a + b; }
};

template <class T> struct Max {
    typedef T Value;
    static DEVICE T none() { return lowest<T>(); }
    static DEVICE T join(T a, T b) { return a > b || a != a ? a : b; }
};

template <class T> struct Min {
    typedef T Value;
    static DEVICE T none() { return highest<T>(); }
    static DEVICE T join(T a, T b) { return a < b || a != a ? a : b; }
};

/* Every lane of each aligned group of `width` gets the group's result. */
template <class Fold, class T> DEVICE T warp_fold(T value, int width = WARP) {
    PK_UNROLL
    for (int distance = width / 2; distance; distance /= 2)
        value = Fold::join(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

/* Every thread gets the result. */
template <class Fold, class T> DEVICE T block_fold(T value) {
    __shared__ T of_warp[WARPS];
    value = warp_fold<Fold>(value);
    if (blockDim.x == WARP) return value;
    __syncthreads(); /* the last call's results may still be being read */
    if (lane_id() == 0) of_warp[warp_id()] = value;
    __syncthreads();
    value = of_warp[0];
    for (int warp = 1; warp < blockDim.x / WARP; warp++) value = Fold::join(value, of_warp[warp]);
    return value;
}

/* A block works on one row, and its warps take turns at spans of it. A short row gets only the
 * warps that have a span, so which thread has an element never depends on the row's length. */
constexpr int SPAN = 256;

template <class Visit> DEVICE void each_in_row(Index n, Visit visit) {
    for (Index start = warp_id() * SPAN; start < n; start += WARPS * SPAN) {
        PK_UNROLL
        for (int turn = 0; turn < SPAN / WARP; turn++) {
            Index i = start + turn * WARP + lane_id();
            if (i < n) visit(i);
        }
    }
}

template <class Fold, class Term> DEVICE typename Fold::Value row_fold(Index n, Term term) {
    typename Fold::Value result = Fold::none();
    each_in_row(n, [&](Index i) { result = Fold::join(result, term(i)); });
    return block_fold<Fold>(result);
}

/* A long reduction is cut into chunks, whose results another launch reduces. Within a chunk, term i
 * goes to partial result i % 32, and warp_fold joins those. The next two keep that one order. */
constexpr int CHUNK = 1024;

/* By a warp, for terms that are neighbours in memory. */
template <class Fold, class Term>
DEVICE typename Fold::Value fold_chunk(Index chunk, Index n, Term term) {
    typename Fold::Value result = Fold::none();
    Index stop = lesser(n, (chunk + 1) * CHUNK);
    for (Index i = chunk * CHUNK + lane_id(); i < stop; i += WARP)
        result = Fold::join(result, term(i));
    return warp_fold<Fold>(result);
}

template <class T> DEVICE auto &shared_square() {
    __shared__ T square[WARP][WARP + 1];
    return square;
}

/* By a block, for up to 32 columns that are neighbours in memory: store(column, result) follows
 * term(i, column). */
template <class Fold, class Term, class Store>
DEVICE void fold_chunk_of_columns(Index chunk, Index n, Index first, Index columns, Term term,
                                  Store store) {
    auto &partial = shared_square<typename Fold::Value>();
    Index stop = first + lane_id() < columns ? lesser(n, (chunk + 1) * CHUNK) : 0;
    for (int part = warp_id(); part < WARP; part += WARPS) {
        typename Fold::Value result = Fold::none();
        for (Index i = chunk * CHUNK + part; i < stop; i += WARP)
            result = Fold::join(result, term(i, first + lane_id()));
        partial[part][lane_id()] = result;
    }
    __syncthreads();
    for (int column = warp_id(); column < lesser(WARP, columns - first); column += WARPS) {
        typename Fold::Value result = warp_fold<Fold>(partial[lane_id()][column]);
        if (lane_id() == 0) store(first + column, result);
    }
}

#endif
