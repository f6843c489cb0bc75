/* Elementwise programs. */
#include "interpreter.cuh"

/* A thread has one column in each quarter of a row, so that a warp's accesses coalesce. */
template <class T> DEVICE void map(const Mapping &mapping, Index threads) {
    Index row = grid_thread(), quarter = ceil_div(mapping.shape[0], MAP_PACK);
    if (row >= threads) return;
    Index column = pop_index(row, quarter);
    run_program<T>(mapping, row, column, quarter);
}

KERNEL map_kernel(const Status *status, BY_VALUE Mapping mapping, Index threads) {
    if (status->fault) return;
    map<real>(mapping, threads);
}

KERNEL map_integers_kernel(const Status *status, BY_VALUE Mapping mapping, Index threads) {
    if (status->fault) return;
    map<Index>(mapping, threads);
}
