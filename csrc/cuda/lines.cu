/* Prefix scans and sorts along the middle axis of (outer, n, inner). A line is one (outer, inner)
 * pair. */
#include "sort_keys.h"
#include "view.cuh"

/* One thread takes a line in order, so the results have the bits of the CPU's. */
template <class Carry, class T>
DEVICE void cumulate(T *out, const View<T> &x, const View<T> &weights, Index kind, bool reverse) {
    Index outer = grid_thread();
    const Index n = x.shape[1], inner = pop_index(outer, x.shape[2]);
    if (outer >= x.shape[0]) return;
    Carry carry = 0;
    for (Index step = 0; step < n; step++) {
        const Index j = reverse ? n - 1 - step : step;
        const Carry value = x.at(outer, j, inner);
        if (step && weights.data) carry *= weights.at(outer, reverse ? j : j - 1, inner);
        carry = step == 0 ? value : kind == PK_CUMULATE_PRODUCT ? carry * value : carry + value;
        out[(outer * n + j) * x.shape[2] + inner] = (T)carry;
    }
}

KERNEL cumulate_kernel(const Status *status, real *out, BY_VALUE View<real> x,
                       BY_VALUE View<real> weights, Index kind, Index reverse) {
    if (status->fault) return;
    cumulate<double>(out, x, weights, kind, reverse);
}

KERNEL cumulate_integers_kernel(const Status *status, Index *out, BY_VALUE View<Index> x,
                                BY_VALUE View<Index> weights, Index kind, Index reverse) {
    if (status->fault) return;
    cumulate<unsigned long long>(out, x, weights, kind, reverse);
}

/* A merge sort of positions, in which every element works out its own place. A run is the sorted
 * positions of `width` neighbouring elements, of which only the first k are kept. The runs of a
 * line lie along the middle axis of a tensor, min(width, k) apart. */
struct Sort {
    View<pk_bits> x;
    Index k, integers, descending, nan_first;
    Index end; /* is added to a negative integer, for indices that count from the end */

    DEVICE pk_bits key(Index outer, Index j, Index inner) const {
        const pk_sort_order order = pk_sort_order_of(descending, nan_first);
        const pk_bits bits = x.at(outer, j, inner);
        if (!integers) return pk_float_key(bits, order);
        return pk_integer_key((Index)bits < 0 ? bits + end : bits, order);
    }

    /* How many positions a run holds. It is at most 0 for a run past the end of the line. */
    DEVICE Index length(Index run, Index width) const {
        return imin(imin(width, k), x.shape[1] - run * width);
    }
};

/* How many of a sorted run's keys go before `key`. Equal ones do if their run is the earlier. */
template <class Count, class KeyAt>
DEVICE Count count_before(pk_bits key, Count length, bool is_earlier, KeyAt key_at) {
    Count before = 0;
    for (Count stop = length; before < stop;) {
        const Count middle = (before + stop) / 2;
        const pk_bits other = key_at(middle);
        if (other < key || (other == key && is_earlier))
            before = middle + 1;
        else
            stop = middle;
    }
    return before;
}

/* Makes the runs of `width`, a power of two up to SORT_TILE, by merges in shared memory. A block
 * takes as many runs as fill its tile, of one line or of several. A thread keeps its elements in
 * registers, and follows their slots in the tile from merge to merge. */
KERNEL sort_tiles_kernel(const Status *status, BY_VALUE View<Index> runs, BY_VALUE Sort s,
                         Index width) {
    if (status->fault) return;
    constexpr int EACH = SORT_TILE / THREADS;
    __shared__ pk_bits sorted[SORT_TILE];
    struct Element {
        Index outer, inner, run;
        pk_bits key;
        int slot, length; /* the length is that of its run before any is dropped */
        bool kept;
    } own[EACH];
    const int mask = width - 1, k = imin(s.k, width);
    PK_UNROLL
    for (int i = 0; i < EACH; i++) {
        Element &e = own[i];
        e.slot = threadIdx.x + i * THREADS;
        e.outer = ((Index)blockIdx.x * SORT_TILE + e.slot) / width;
        e.inner = pop_index(e.outer, s.x.shape[2]);
        e.run = pop_index(e.outer, ceil_div(s.x.shape[1], width));
        e.length = imin(s.x.shape[1] - e.run * width, width);
        e.kept = e.outer < s.x.shape[0] && (e.slot & mask) < e.length;
        e.key = e.kept ? s.key(e.outer, e.run * width + (e.slot & mask), e.inner) : 0;
    }
    for (int half = 1; half < width; half *= 2) {
        __syncthreads();
        PK_UNROLL
        for (int i = 0; i < EACH; i++)
            if (own[i].kept) sorted[own[i].slot] = own[i].key;
        __syncthreads();
        PK_UNROLL
        for (int i = 0; i < EACH; i++) {
            Element &e = own[i];
            if (!e.kept) continue;
            const int first = e.slot & -half, other = first ^ half;
            const int length = imin(imin(half, k), e.length - (other & mask));
            const int before = count_before(e.key, length, other < first,
                                            [&](int j) { return sorted[other + j]; });
            const int place = e.slot - first + before;
            e.slot = (first & ~half) + place;
            e.kept = place < k;
        }
    }
    PK_UNROLL
    for (int i = 0; i < EACH; i++) {
        const Element &e = own[i];
        const Index j = e.run * width + ((threadIdx.x + i * THREADS) & mask);
        if (e.kept) runs.at(e.outer, e.run * k + (e.slot & mask), e.inner) = j;
    }
}

/* Merges pairs of runs of `width`, with a thread for each element. */
KERNEL merge_runs_kernel(const Status *status, BY_VALUE View<Index> merged,
                         BY_VALUE View<Index> runs, BY_VALUE Sort s, Index width) {
    if (status->fault) return;
    Index outer = grid_thread();
    const Index inner = pop_index(outer, runs.shape[2]), slot = pop_index(outer, runs.shape[1]);
    const Index pitch = imin(width, s.k), run = slot / pitch, other = run ^ 1;
    if (outer >= runs.shape[0] || slot % pitch >= s.length(run, width)) return;
    const Index j = runs.at(outer, slot, inner);
    const Index before =
        count_before(s.key(outer, j, inner), s.length(other, width), other < run, [&](Index i) {
            return s.key(outer, runs.at(outer, other * pitch + i, inner), inner);
        });
    const Index place = slot % pitch + before;
    if (place < s.k) merged.at(outer, run / 2 * imin(2 * width, s.k) + place, inner) = j;
}
