/* The orders of sums.h, for a block of threads. */
#ifndef PK_SUMS_CUH
#define PK_SUMS_CUH

#include "reductions.cuh"

constexpr int SUM_TILE = 1024, TERMS_AT_ONCE = SUM_TILE / THREADS;
static_assert(SUM_TILE % PK_SUM_LANES == 0 && WARP % PK_SUM_LANES == 0, "lanes must line up");

struct SumTile {
    double terms[SUM_TILE], total;
};

DEVICE SumTile &shared_sum_tile() {
    __shared__ SumTile tile;
    return tile;
}

/* The whole block reads and computes a tile of terms at a time, and a thread for each of the sum's
 * lanes adds them. Every thread gets the result. */
template <int LANES, class Term> DEVICE double sum_of_tiles(Index n, Term term) {
    SumTile &tile = shared_sum_tile();
    double sum = 0;
    for (Index start = 0; start < n; start += SUM_TILE) {
        const int count = imin(n - start, SUM_TILE);
        for (int first = threadIdx.x; first < count; first += TERMS_AT_ONCE * blockDim.x) {
            /* A term past the end repeats the last, so that no load waits for a branch. */
            double terms[TERMS_AT_ONCE];
            PK_UNROLL
            for (int j = 0; j < TERMS_AT_ONCE; j++)
                terms[j] = term(start + (int)imin(first + j * (int)blockDim.x, count - 1));
            PK_UNROLL
            for (int j = 0; j < TERMS_AT_ONCE; j++)
                if (first + j * blockDim.x < count) tile.terms[first + j * blockDim.x] = terms[j];
        }
        __syncthreads();
        if (threadIdx.x < LANES)
            for (int i = threadIdx.x; i < count; i += LANES) sum += tile.terms[i];
        __syncthreads();
    }
    if (n == 0) return 0; /* with no barrier above, the last sum's total may still be being read */
    if (warp_id() == 0) sum = warp_reduce<Sum<double>>(sum, LANES);
    if (threadIdx.x == 0) tile.total = sum;
    __syncthreads();
    return tile.total;
}

template <class Term> DEVICE double sum_in_order(Index n, Term term) {
    return sum_of_tiles<1>(n, term);
}

template <class Term> DEVICE double sum_by_lanes(Index n, Term term) {
    return sum_of_tiles<PK_SUM_LANES>(n, term);
}

/* Each run of PK_SUM_LANES threads sums a chunk of its own, which may be empty, in lanes of type
 * Lane. add(sum, i) gives the sum with term i added. */
template <class Lane, class Add> DEVICE double sum_of_chunk(Index start, Index stop, Add add) {
    Lane sum = 0;
    for (Index i = start + threadIdx.x % PK_SUM_LANES; i < stop; i += PK_SUM_LANES)
        sum = add(sum, i);
    return warp_reduce<Sum<double>>((double)sum, PK_SUM_LANES);
}

#endif
