/* The product of two tiles, which matmul, attention and convolution are made of.
 *
 * A block is a square of 16 x 16 threads, each with N x N results in its registers. A result is one
 * chain of fused multiply-adds in the order of the inner index, so its bits depend neither on N nor
 * on its place in the tile. */
#ifndef PK_TILES_CUH
#define PK_TILES_CUH

#include "common.cuh"

/* Leaves registers for two blocks on a multiprocessor, so that one works while the other is at a
 * barrier. In float64 a block needs them all. */
#define TILED_KERNEL extern "C" __global__ void __launch_bounds__(THREADS, PK_BY_TYPE(2, 1))

constexpr int SIDE = 16;
constexpr int DEPTH = PK_BY_TYPE(16, 8); /* inner indices that are in shared memory at once */

/* A thread's rows and columns come in runs of up to four, which it reads as one vector. */
template <int N> DEVICE int spread(int thread, int i) {
    constexpr int RUN = N < 4 ? N : 4;
    return i / RUN * (RUN * SIDE) + thread * RUN + i % RUN;
}

template <int N> struct Tile {
    static constexpr int SIZE = N * SIDE;
    real at[N][N] = {};

    static DEVICE int row(int i) { return spread<N>(threadIdx.x / SIDE, i); }
    static DEVICE int column(int j) { return spread<N>(threadIdx.x % SIDE, j); }

    /* visit(row, column, i, j) for each of this thread's results. */
    template <class Visit> static DEVICE void each(Visit visit) {
        PK_UNROLL
        for (int i = 0; i < N; i++) {
            PK_UNROLL
            for (int j = 0; j < N; j++) visit(row(i), column(j), i, j);
        }
    }
};

/* A factor of a product has `lines` rows or columns. It is Strided, or else gives its element as
 * factor(line, inner index). It says along which of the two its memory runs. */
struct Strided {
    const real *data;
    Index lines, line_stride, inner_stride;

    DEVICE bool runs_along_inner() const { return inner_stride == 1; }
};

/* DEPTH inner indices of a factor, in shared memory. The padding spreads stores over the banks. */
template <int N> struct alignas(16) Panel {
    real at[DEPTH][N * SIDE + 4];
};

/* A thread's share of a panel, on its way from global memory. */
template <int N> struct Share {
    static constexpr int SIZE = N * SIDE, COUNT = SIZE * DEPTH / THREADS;
    real held[COUNT];
    int line, k, line_step, k_step;

    DEVICE explicit Share(bool along_inner)
        : line(along_inner ? threadIdx.x / DEPTH : threadIdx.x % SIZE),
          k(along_inner ? threadIdx.x % DEPTH : threadIdx.x / SIZE),
          line_step(along_inner ? THREADS / DEPTH : 0), k_step(along_inner ? 0 : THREADS / SIZE) {}

    template <class Factor>
    DEVICE void fetch(const Factor &factor, Index start, Index inner, real outside) {
        int lines = lesser(factor.lines, SIZE), depth = lesser(inner - start, DEPTH);
        PK_UNROLL
        for (int n = 0; n < COUNT; n++) {
            int its_line = line + n * line_step, its_k = k + n * k_step;
            held[n] = its_line < lines && its_k < depth ? factor(its_line, start + its_k) : outside;
        }
    }

    /* The same, with one running pointer: an address for each element would not fit in registers.
     */
    DEVICE void fetch(const Strided &factor, Index start, Index inner, real outside) {
        int lines = lesser(factor.lines, SIZE) - line, depth = lesser(inner - start, DEPTH) - k;
        const real *from =
            factor.data + line * factor.line_stride + (start + k) * factor.inner_stride;
        const Index step = line_step * factor.line_stride + k_step * factor.inner_stride;
        PK_UNROLL
        for (int n = 0; n < COUNT; n++, from += step)
            held[n] = n * line_step < lines && n * k_step < depth ? *from : outside;
    }

    DEVICE void store(Panel<N> &panel) const {
        PK_UNROLL
        for (int n = 0; n < COUNT; n++) panel.at[k + n * k_step][line + n * line_step] = held[n];
    }
};

template <int N> DEVICE Panel<N> *shared_panels() {
    __shared__ Panel<N> panels[2];
    return panels;
}

/* tile[i][j] += the sum over k < inner of a(row i, k) * b(column j, k) */
template <int N, class A, class B>
DEVICE void multiply(Tile<N> &tile, const A &a, const B &b, Index inner) {
    Panel<N> *panels = shared_panels<N>();
    Share<N> of_a(a.runs_along_inner()), of_b(b.runs_along_inner());
    auto fetch = [&](Index start) {
        /* Past the end the terms are -0, the one number whose addition changes no bit. */
        of_a.fetch(a, start, inner, -PK_R(0));
        of_b.fetch(b, start, inner, PK_R(0));
    };
    fetch(0);
    for (Index start = 0; start < inner; start += DEPTH) {
        __syncthreads();
        of_a.store(panels[0]);
        of_b.store(panels[1]);
        __syncthreads();
        fetch(start + DEPTH); /* these loads are in flight during the arithmetic */
        PK_UNROLL
        for (int k = 0; k < DEPTH; k++) {
            tile.each([&](int row, int column, int i, int j) {
                tile.at[i][j] =
                    pk_fma(panels[0].at[k][row], panels[1].at[k][column], tile.at[i][j]);
            });
        }
    }
}

#endif
