/* Elementwise programs. */
#include "interpreter.cuh"

/* A thread has one column in each quarter of a row, so neighbouring threads touch neighbours. */
template <class T> DEVICE void map(const Mapping &mapping, Index threads) {
    Index row = grid_thread(), quarter = ceil_div(mapping.shape[0], PACK);
    if (row >= threads) return;
    Index column = peel(row, quarter);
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
