/* An elementwise program. Beside those of elementwise.cuh, its form has the macro SPREAD. */
#include "elementwise.cuh"

/* It reads every input before it writes, so an output may be an input. */
template <int N> DEVICE void map(const Mapping &mapping, const Run<N> &run) {
    Registers<N> registers;
    registers.load(mapping, run);
    registers.compute(mapping);
    registers.store(mapping, run);
}

/* A thread has one run of a row. Where no access is wide, its columns are SPREAD over the row, so
 * that those of a warp coalesce. */
KERNEL map_kernel(const Status *status, BY_VALUE Mapping mapping, Index columns, Index threads) {
    if (status->fault || grid_thread() >= threads) return;
    Position first(mapping, grid_thread());
    Index &column = first.at[0];
    if (SPREAD) {
        const Index spacing = mapping.axes[0].extent;
        int count = 1;
        PK_UNROLL
        for (int j = 1; j < MAP_PACK; j++) count += column + j * spacing < columns;
        map<MAP_PACK>(mapping, {first, spacing, count});
    } else if ((column *= MAP_PACK) + MAP_PACK <= columns) {
        map<MAP_PACK>(mapping, {first, 1, MAP_PACK});
    } else {
#pragma unroll 1
        for (; column < columns; column++) map<1>(mapping, {first, 1, 1});
    }
}
