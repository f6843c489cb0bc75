/* The block-level GEMM of attention's products. Convolution shares its Tile.
 *
 * A block is a square of 16 x 16 threads, each with an N x N micro-tile of results in registers. A
 * result is one chain of fused multiply-adds in the order of the inner index, so its bits depend
 * neither on N nor on its position in the tile. */
#ifndef PK_GEMM_CUH
#define PK_GEMM_CUH

#include "common.cuh"

/* Leaves registers for two blocks on a multiprocessor, so that one works while the other is at a
 * barrier. In float64 a block needs them all. */
#define TILED_KERNEL extern "C" __global__ void __launch_bounds__(THREADS, PK_BY_TYPE(2, 1))

constexpr int SIDE = 16;
constexpr int KC = PK_BY_TYPE(16, 8); /* inner indices that are in shared memory at once */

/* A thread's rows and columns come in runs of up to four, which it reads as one vector. */
template <int N> DEVICE int tile_index(int thread, int i) {
    constexpr int RUN = N < 4 ? N : 4;
    return i / RUN * (RUN * SIDE) + thread * RUN + i % RUN;
}

template <int N> struct Tile {
    static constexpr int SIZE = N * SIDE;
    real at[N][N] = {};

    static DEVICE int row(int i) { return tile_index<N>(threadIdx.x / SIDE, i); }
    static DEVICE int column(int j) { return tile_index<N>(threadIdx.x % SIDE, j); }

    /* visit(row, column, i, j) for each of this thread's results. */
    template <class Visit> static DEVICE void each(Visit visit) {
        PK_UNROLL
        for (int i = 0; i < N; i++) {
            PK_UNROLL
            for (int j = 0; j < N; j++) visit(row(i), column(j), i, j);
        }
    }
};

/* An operand of a product has `lines` rows (for `a`) or columns (for b). It is Strided, or else any
 * type that gives an element as matrix(line, inner index). runs_along_inner() says which of the two
 * is contiguous, so that the loads can be coalesced. */
struct Strided {
    pk_floats data;
    Index lines, line_stride, inner_stride;
    real scale = 1; /* multiplies each element as it is loaded */

    DEVICE bool runs_along_inner() const { return inner_stride == 1; }
};

/* KC inner indices of an operand, in shared memory. The padding avoids bank conflicts. */
template <int N> struct alignas(16) Panel {
    real at[KC][N * SIDE + 4];
};

/* Stages one thread's part of a panel in registers, between global and shared memory. */
template <int N> struct PanelLoader {
    static constexpr int SIZE = N * SIDE, COUNT = SIZE * KC / THREADS;
    real staged[COUNT];
    int line, k, line_step, k_step;

    DEVICE explicit PanelLoader(bool along_inner)
        : line(along_inner ? threadIdx.x / KC : threadIdx.x % SIZE),
          k(along_inner ? threadIdx.x % KC : threadIdx.x / SIZE),
          line_step(along_inner ? THREADS / KC : 0), k_step(along_inner ? 0 : THREADS / SIZE) {}

    template <class Matrix>
    DEVICE void fetch(const Matrix &matrix, Index start, Index inner, real padding) {
        int lines = imin(matrix.lines, SIZE), depth = imin(inner - start, KC);
        PK_UNROLL
        for (int n = 0; n < COUNT; n++) {
            int its_line = line + n * line_step, its_k = k + n * k_step;
            staged[n] =
                its_line < lines && its_k < depth ? matrix(its_line, start + its_k) : padding;
        }
    }

    /* The same with one running pointer, since an address for each element would spill. */
    DEVICE void fetch(const Strided &matrix, Index start, Index inner, real padding) {
        int lines = imin(matrix.lines, SIZE) - line, depth = imin(inner - start, KC) - k;
        const Index first = line * matrix.line_stride + (start + k) * matrix.inner_stride;
        const Index step = line_step * matrix.line_stride + k_step * matrix.inner_stride;
        auto load = [&](Index dtype) {
            pk_floats from = pk_floats_from({matrix.data.data, dtype}, first);
            PK_UNROLL
            for (int n = 0; n < COUNT; n++, from = pk_floats_from(from, step)) {
                const bool inside = n * line_step < lines && n * k_step < depth;
                staged[n] = inside ? pk_get(from, 0) * matrix.scale : padding;
            }
        };
        pk_is_narrow(matrix.data) ? load(PK_BF16) : load(PK_REAL);
    }

    DEVICE void store(Panel<N> &panel) const {
        PK_UNROLL
        for (int n = 0; n < COUNT; n++) panel.at[k + n * k_step][line + n * line_step] = staged[n];
    }
};

template <int N> DEVICE Panel<N> *shared_panels() {
    __shared__ Panel<N> panels[2];
    return panels;
}

/* tile[i][j] += the sum over first <= k < inner of a(row i, k) * b(column j, k) */
template <int N, class A, class B>
DEVICE void block_gemm(Tile<N> &tile, const A &a, const B &b, Index inner, Index first = 0) {
    Panel<N> *panels = shared_panels<N>();
    PanelLoader<N> a_loader(a.runs_along_inner()), b_loader(b.runs_along_inner());
    auto fetch = [&](Index start) {
        /* Past the end each term is -0 * 0 = -0, the one number whose addition changes no bit. */
        a_loader.fetch(a, start, inner, -PK_R(0));
        b_loader.fetch(b, start, inner, PK_R(0));
    };
    fetch(first);
    for (Index start = first; start < inner; start += KC) {
        __syncthreads();
        a_loader.store(panels[0]);
        b_loader.store(panels[1]);
        __syncthreads();
        fetch(start + KC); /* these loads are in flight during the arithmetic */
        PK_UNROLL
        for (int k = 0; k < KC; k++) {
            tile.each([&](int row, int column, int i, int j) {
                tile.at[i][j] =
                    pk_fma(panels[0].at[k][row], panels[1].at[k][column], tile.at[i][j]);
            });
        }
    }
}

#endif
