/* Batched matrix products, with an elementwise epilogue whose register 0 is the product. A result
 * is one chain of fused multiply-adds in the order of k, so its bits depend on no size here.
 *
 * Beside those of elementwise.cuh, the form has these macros:
 *
 *   ROWS, COLUMNS    the size of a block's tile
 *   MR, NR           the size of a thread's micro-tile
 *   DEPTH            the inner indices in a panel
 *   A_FORM, B_FORM   the fields of each factor's FactorForm
 *   ACCUMULATES      whether the chains start from the values in the first output
 *   WIDE_START       whether the loads of those are wide
 *   RUNS_AT_ONCE     the runs whose inputs the epilogue loads together
 *   RESIDENT         the blocks that must fit in a multiprocessor's registers */
#include "elementwise.cuh"
#include "gemm.cuh"

typedef MicroTile<ROWS, COLUMNS, MR, NR, DEPTH> Results;
constexpr int BLOCK = Results::BLOCK, RUN = Results::RUN, RUNS = Results::RUNS;
constexpr int MOST_RUNS_AT_ONCE = RUNS < 4 ? RUNS : 4;

/* The results that a block computes: where they start, and how many of them exist. */
struct Window {
    Position origin;
    int rows, columns;

    DEVICE Window(const Mapping &mapping, Index m, Index n) : origin(mapping, blockIdx.x) {
        columns = imin(n - (origin.at[0] *= COLUMNS), COLUMNS);
        rows = imin(m - (origin.at[1] *= ROWS), ROWS);
    }

    DEVICE Run<RUN> run(const Results &tile, unsigned number) const {
        const int row = tile.row(number * RUN / NR), column = tile.column(number * RUN % NR);
        Run<RUN> run = {origin, 1, row < rows ? columns - column : 0};
        run.first.at[0] += column;
        run.first.at[1] += row;
        return run;
    }
};

/* A copy of the program for each result would be slow to compile and to fetch. So a loop takes a
 * few runs at a time from the front of the sums, and moves the rest up: registers have no index. */
DEVICE void epilogue(const Mapping &mapping, const Window &window, Results &tile) {
    const int at_once = RUNS_AT_ONCE < MOST_RUNS_AT_ONCE ? RUNS_AT_ONCE : MOST_RUNS_AT_ONCE;
#pragma unroll 1
    for (int first = 0; first < RUNS; first += at_once) {
        Registers<RUN> registers[MOST_RUNS_AT_ONCE];
        PK_UNROLL
        for (int n = 0; n < at_once; n++) registers[n].load(mapping, window.run(tile, first + n));
        PK_UNROLL
        for (int n = 0; n < at_once; n++) {
            PK_UNROLL
            for (int j = 0; j < RUN; j++) registers[n].at[0][j] = tile.sums[n][j];
            registers[n].compute(mapping);
            registers[n].store(mapping, window.run(tile, first + n));
        }
        PK_UNROLL
        for (int n = 0; n + at_once < RUNS; n++) {
            PK_UNROLL
            for (int j = 0; j < RUN; j++) tile.sums[n][j] = tile.sums[n + at_once][j];
        }
    }
}

#define MATMUL_KERNEL extern "C" __global__ void __launch_bounds__(BLOCK, RESIDENT)

/* The axes of `mapping` are (n, m, batch axes...), those of a (k, m, ...) and of b (n, k, ...). */
MATMUL_KERNEL matmul_kernel(const Status *status, BY_VALUE Mapping mapping, BY_VALUE Operand a,
                            BY_VALUE Operand b, Index m, Index n, Index inner) {
    if (status->fault) return;
    const Window window(mapping, m, n);
    const Position &origin = window.origin;
    Results::Rows rows({A_FORM}, a.data, origin.offset(a, 1), window.rows, a.strides[1],
                       a.strides[0]);
    Results::Columns columns({B_FORM}, b.data, origin.offset(b, 2) + origin.at[0] * b.strides[0],
                             window.columns, b.strides[0], b.strides[1]);
    Results tile;
    const bool has_results = tile.top < window.rows && tile.left < window.columns;
    if (ACCUMULATES) {
        PK_UNROLL
        for (int n = 0; n < RUNS; n++)
            window.run(tile, n).load(tile.sums[n], mapping.outs[0], PK_REAL, WIDE_START, false);
    }
    __shared__ Results::Panels panels[2];
    tile.multiply(panels, rows, columns, inner, has_results);
    if (has_results) epilogue(mapping, window, tile);
}
