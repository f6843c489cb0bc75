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

    DEVICE pk_bits key(Index outer, Index j, Index inner) const {
        const pk_sort_order order = pk_sort_order_of(descending, nan_first);
        const pk_bits bits = x.at(outer, j, inner);
        return integers ? pk_integer_key(bits, order) : pk_float_key(bits, order);
    }

    /* How many positions a run holds. It is at most 0 for a run past the end of the line. */
    DEVICE Index length(Index run, Index width) const {
        return imin(imin(width, k), x.shape[1] - run * width);
    }
};

/* The runs of SORT_TILE. An element's place is the count of those in its tile that go before it. */
KERNEL sort_tiles_kernel(const Status *status, BY_VALUE View<Index> runs, BY_VALUE Sort s) {
    if (status->fault) return;
    Index outer = grid_thread();
    const Index inner = pop_index(outer, s.x.shape[2]), j = pop_index(outer, s.x.shape[1]);
    if (outer >= s.x.shape[0]) return;
    const Index run = j / SORT_TILE, stop = imin((run + 1) * SORT_TILE, s.x.shape[1]);
    const pk_bits key = s.key(outer, j, inner);
    Index place = 0;
    for (Index other = run * SORT_TILE; other < stop && place < s.k; other++) {
        const pk_bits other_key = s.key(outer, other, inner);
        place += other_key < key || (other_key == key && other < j);
    }
    if (place < s.k) runs.at(outer, run * imin(SORT_TILE, s.k) + place, inner) = j;
}

/* Merges pairs of runs of `width`. An element finds by bisection how many of the other run go
 * before it. */
KERNEL merge_runs_kernel(const Status *status, BY_VALUE View<Index> merged,
                         BY_VALUE View<Index> runs, BY_VALUE Sort s, Index width) {
    if (status->fault) return;
    Index outer = grid_thread();
    const Index inner = pop_index(outer, runs.shape[2]), slot = pop_index(outer, runs.shape[1]);
    const Index pitch = imin(width, s.k), run = slot / pitch, other = run ^ 1;
    if (outer >= runs.shape[0] || slot % pitch >= s.length(run, width)) return;
    const Index j = runs.at(outer, slot, inner);
    const pk_bits key = s.key(outer, j, inner);
    Index before = 0;
    for (Index stop = s.length(other, width); before < stop;) {
        const Index middle = (before + stop) / 2;
        const pk_bits other_key =
            s.key(outer, runs.at(outer, other * pitch + middle, inner), inner);
        if (other_key < key || (other_key == key && other < run))
            before = middle + 1;
        else
            stop = middle;
    }
    const Index place = slot % pitch + before;
    if (place < s.k) merged.at(outer, run / 2 * imin(2 * width, s.k) + place, inner) = j;
}
