/* The block-level GEMM that matmul and attention are made of.
 *
 * Each thread has a micro-tile of results in registers. A result is one chain of fused
 * multiply-adds in the order of the inner index, so its bits depend on no size here, nor on its
 * position in the tile. */
#ifndef PK_GEMM_CUH
#define PK_GEMM_CUH

#include "factor.cuh"

/* Leaves registers for two blocks on a multiprocessor, so that one works while the other is at a
 * barrier. In float64 a block needs them all. */
#define TILED_KERNEL extern "C" __global__ void __launch_bounds__(THREADS, PK_BY_TYPE(2, 1))

/* Removes the innermost coordinate from the number of a block, and returns it. */
DEVICE unsigned pop_block(unsigned &flat, unsigned extent) {
    const unsigned coordinate = flat % extent;
    flat /= extent;
    return coordinate;
}

/* A thread's TALL x WIDE results, of a block's HEIGHT x WIDTH. A panel has KC inner indices. */
template <int HEIGHT, int WIDTH, int TALL, int WIDE, int KC> struct MicroTile {
    static constexpr int DOWN = HEIGHT / TALL, ACROSS = WIDTH / WIDE, BLOCK = DOWN * ACROSS;

    /* A thread's rows and columns come in runs of up to four, which it reads as one vector. */
    static constexpr int ROW_RUN = TALL < 4 ? TALL : 4, RUN = WIDE < 4 ? WIDE : 4;
    static constexpr int RUNS = TALL * WIDE / RUN;

    typedef Factor<HEIGHT, KC, BLOCK> Rows;
    typedef Factor<WIDTH, KC, BLOCK> Columns;

    struct Panels {
        FactorPanel<HEIGHT, KC> a;
        FactorPanel<WIDTH, KC> b;
    };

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
        Vector<real, ROW_RUN> a[TALL / ROW_RUN];
        Vector<real, RUN> b[WIDE / RUN];
        PK_UNROLL
        for (int i = 0; i < TALL; i += ROW_RUN)
            a[i / ROW_RUN] = *(Vector<real, ROW_RUN> *)&panels.a.at[panels.a.offset(k, row(i))];
        PK_UNROLL
        for (int j = 0; j < WIDE; j += RUN)
            b[j / RUN] = *(Vector<real, RUN> *)&panels.b.at[panels.b.offset(k, column(j))];
        PK_UNROLL
        for (int i = 0; i < TALL; i++) {
            PK_UNROLL
            for (int j = 0; j < WIDE; j++) {
                real &sum = sums[(i * WIDE + j) / RUN][j % RUN];
                sum = pk_fma(a[i / ROW_RUN].at[i % ROW_RUN], b[j / RUN].at[j % RUN], sum);
            }
        }
    }

    /* The first panel takes the odd inner indices, so the loop's loads need no test of k. With two
     * sets of panels, one barrier in each turn keeps the stores apart from the loads of two turns
     * before. Between two calls the caller needs a barrier. */
    DEVICE void multiply(Panels (&both)[2], Rows &a, Columns &b, Index inner, bool has_results) {
        int depth = (inner - 1) % KC + 1, side = 0;
        a.fetch(depth);
        b.fetch(depth);
        for (Index turns = ceil_div(inner, KC); turns > 0; turns--, depth = KC, side ^= 1) {
            Panels &panels = both[side];
            a.store(panels.a);
            b.store(panels.b);
            __syncthreads();
            if (turns > 1) { /* these loads are in flight during the arithmetic */
                a.fetch(KC);
                b.fetch(KC);
            }
            if (!has_results) continue;
            if (depth == KC) {
                PK_UNROLL
                for (int k = 0; k < KC; k++) add_products(panels, k);
            } else {
#pragma unroll 1
                for (int k = 0; k < depth; k++) add_products(panels, k);
            }
        }
    }
};

#endif
