/* Batched matrix products, with an elementwise epilogue whose register 0 is the product. A result
 * is one chain of fused multiply-adds in the order of k, so its bits depend on no size here.
 *
 * Beside those of elementwise.cuh, the form has these macros:
 *
 *   ROWS, COLUMNS    the size of a block's tile
 *   MR, NR           the size of a thread's micro-tile
 *   DEPTH            the inner indices in a panel
 *   A_FORM, B_FORM   the fields of each factor's FactorForm
 *   ACCUMULATES      whether the chains start from the first output, which is then WIDE_START or
 * not RUNS_AT_ONCE     the runs whose inputs the epilogue loads together */
#include "elementwise.cuh"
#include "factor.cuh"

constexpr int DOWN = ROWS / MR, ACROSS = COLUMNS / NR, BLOCK = DOWN * ACROSS;

/* A thread's rows and columns come in runs of up to four, which it reads as one vector. */
constexpr int ROW_RUN = MR < 4 ? MR : 4, RUN = NR < 4 ? NR : 4, RUNS = MR * NR / RUN;
constexpr int MOST_RUNS_AT_ONCE = RUNS < 4 ? RUNS : 4;

struct Panels {
    FactorPanel<ROWS, DEPTH> a;
    FactorPanel<COLUMNS, DEPTH> b;
};

struct MicroTile {
    real sums[RUNS][RUN] = {}; /* row by row */
    int top, left;             /* of its first result, in the block's tile */

    /* A warp is 4 x 8 threads. Neighbouring lanes share their columns, and lanes two apart their
     * rows, which lets shared memory serve half a warp's 16-byte loads at once. */
    DEVICE MicroTile() {
        const unsigned warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
        top = (warp / (ACROSS / 8) * 4 + lane / 16 * 2 + lane % 2) * ROW_RUN;
        left = (warp % (ACROSS / 8) * 8 + lane / 2 % 8) * RUN;
    }

    DEVICE int row(unsigned i) const { return top + i / ROW_RUN * (ROW_RUN * DOWN) + i % ROW_RUN; }
    DEVICE int column(unsigned j) const { return left + j / RUN * (RUN * ACROSS); }

    DEVICE void add_products(Panels &panels, int k) {
        Vector<real, ROW_RUN> a[MR / ROW_RUN];
        Vector<real, RUN> b[NR / RUN];
        PK_UNROLL
        for (int i = 0; i < MR; i += ROW_RUN)
            a[i / ROW_RUN] = *(Vector<real, ROW_RUN> *)&panels.a.at[panels.a.offset(k, row(i))];
        PK_UNROLL
        for (int j = 0; j < NR; j += RUN)
            b[j / RUN] = *(Vector<real, RUN> *)&panels.b.at[panels.b.offset(k, column(j))];
        PK_UNROLL
        for (int i = 0; i < MR; i++) {
            PK_UNROLL
            for (int j = 0; j < NR; j++) {
                real &sum = sums[(i * NR + j) / RUN][j % RUN];
                sum = pk_fma(a[i / ROW_RUN].at[i % ROW_RUN], b[j / RUN].at[j % RUN], sum);
            }
        }
    }
};

/* The results that a block computes: where they start, and how many of them exist. */
struct Window {
    Position origin;
    int rows, columns;

    DEVICE Window(const Mapping &mapping, Index m, Index n) : origin(mapping, blockIdx.x) {
        columns = imin(n - (origin.at[0] *= COLUMNS), COLUMNS);
        rows = imin(m - (origin.at[1] *= ROWS), ROWS);
    }

    DEVICE Run<RUN> run(const MicroTile &tile, unsigned number) const {
        const int row = tile.row(number * RUN / NR), column = tile.column(number * RUN % NR);
        Run<RUN> run = {origin, 1, row < rows ? columns - column : 0};
        run.first.at[0] += column;
        run.first.at[1] += row;
        return run;
    }
};

/* The first panel takes the odd inner indices, so the loop's loads need no test of k. With two sets
 * of panels, one barrier in each turn keeps the stores apart from the loads of two turns before. */
template <class A, class B>
DEVICE void multiply(MicroTile &tile, A &a, B &b, Index inner, bool has_results) {
    __shared__ Panels both[2];
    int depth = (inner - 1) % DEPTH + 1, side = 0;
    a.fetch(depth);
    b.fetch(depth);
    for (Index turns = ceil_div(inner, DEPTH); turns > 0; turns--, depth = DEPTH, side ^= 1) {
        Panels &panels = both[side];
        a.store(panels.a);
        b.store(panels.b);
        __syncthreads();
        if (turns > 1) { /* these loads are in flight during the arithmetic */
            a.fetch(DEPTH);
            b.fetch(DEPTH);
        }
        if (!has_results) continue;
        if (depth == DEPTH) {
            PK_UNROLL
            for (int k = 0; k < DEPTH; k++) tile.add_products(panels, k);
        } else {
#pragma unroll 1
            for (int k = 0; k < depth; k++) tile.add_products(panels, k);
        }
    }
}

/* A copy of the program for each result would be slow to compile and to fetch. So a loop takes a
 * few runs at a time from the front of the sums, and moves the rest up: registers have no index. */
DEVICE void epilogue(const Mapping &mapping, const Window &window, MicroTile &tile) {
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

/* Leaves registers for RESIDENT blocks on a multiprocessor, so that one works while another is at a
 * barrier. */
#define MATMUL_KERNEL extern "C" __global__ void __launch_bounds__(BLOCK, RESIDENT)

/* The axes of `mapping` are (n, m, batch axes...), those of a (k, m, ...) and of b (n, k, ...). */
MATMUL_KERNEL matmul_kernel(const Status *status, BY_VALUE Mapping mapping, BY_VALUE Operand a,
                            BY_VALUE Operand b, Index m, Index n, Index inner) {
    if (status->fault) return;
    const Window window(mapping, m, n);
    const Position &origin = window.origin;
    Factor<ROWS, DEPTH, BLOCK> rows({A_FORM}, a.data, origin.offset(a, 1), window.rows,
                                    a.strides[1], a.strides[0]);
    Factor<COLUMNS, DEPTH, BLOCK> columns({B_FORM}, b.data,
                                          origin.offset(b, 2) + origin.at[0] * b.strides[0],
                                          window.columns, b.strides[0], b.strides[1]);
    MicroTile tile;
    const bool has_results = tile.top < window.rows && tile.left < window.columns;
    if (ACCUMULATES) {
        PK_UNROLL
        for (int n = 0; n < RUNS; n++)
            window.run(tile, n).load(tile.sums[n], mapping.outs[0], PK_REAL, WIDE_START, false);
    }
    multiply(tile, rows, columns, inner, has_results);
    if (has_results) epilogue(mapping, window, tile);
}
