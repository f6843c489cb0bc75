/* Reductions over a warp, a block and a row. The last two are for results that are the same in
 * any order: sums of floats are in sums.cuh. */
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
    static DEVICE T identity() { return -(T)0; } /* adding +0 would change a -0 */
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

/* The largest value that is not NaN, if the first is not. */
struct MaxNumber : Max<real> {
    static DEVICE real combine(real max, real x) { return x > max ? x : max; }
};

/* By halves. Every lane of each aligned group of `width` gets the group's result. */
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
 * with only the warps that have a span. */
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

#endif
