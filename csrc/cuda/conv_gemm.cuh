/* The product of conv.cuh as an implicit GEMM, which gathers its operands as it loads them. */
#ifndef PK_CONV_GEMM_CUH
#define PK_CONV_GEMM_CUH

#include "conv.cuh"
#include "gemm.cuh"

constexpr int SIDE = 16;         /* a block is a square of SIDE x SIDE threads */
constexpr int CONV_DEPTH = SIDE; /* terms that are in shared memory at once */
constexpr int CONV_PAD = 4;      /* after each line of a panel, against bank conflicts */
static_assert(PK_CONV_BLOCK % CONV_DEPTH == 0, "the table of terms must end with a whole panel");

/* A thread's N x N results. */
template <int N> struct Tile {
    real at[N][N] = {};

    template <class Visit> static DEVICE void each(Visit visit) {
        PK_UNROLL
        for (int i = 0; i < N; i++) {
            PK_UNROLL
            for (int j = 0; j < N; j++) visit(i, j);
        }
    }
};

/* The host's choice of a block's tile. No result depends on it. */
struct TileShape {
    Index rows, columns;

    DEVICE bool is(int its_rows, int its_columns) const {
        return rows == its_rows && columns == its_columns;
    }
};

/* Every shape of tile has its two panels here, so that a kernel pays only for the largest. */
DEVICE real *shared_conv_panels() {
    struct alignas(16) Panels {
        real at[CONV_DEPTH * (16 + 256 + 2 * CONV_PAD)];
    };
    __shared__ Panels panels;
    return panels.at;
}

/* A block's tile of one group's product. Each thread has N x N results, and the square of threads
 * is folded FOLD times to a flat oblong, so that few channels fill it.
 *
 * The threads of one row of the oblong take the columns in turn, which keeps their loads and stores
 * coalesced. In a panel each thread's columns lie together, so that it moves them as one vector.
 * With ALONG_TERMS it is the terms that are contiguous in the source, and not the columns. */
template <int N, int FOLD, class Offset, bool ALONG_TERMS> struct ConvTile {
    static constexpr int ACROSS = SIDE * FOLD, ROWS = N * SIDE / FOLD, COLUMNS = N * ACROSS;
    static constexpr int DENSE_PITCH = ROWS + CONV_PAD, SOURCE_PITCH = COLUMNS + CONV_PAD;
    static constexpr int DENSE_LOADS = ROWS / SIDE, WINDOWS = ALONG_TERMS ? FOLD : 1;

    const Product &p;
    unsigned left, top, group;
    unsigned part; /* what is left of the block's number: a phase of dx, or a split of dweight */
    Offset dense_rows[DENSE_LOADS];
    Window<Offset> windows[WINDOWS][N];
    Tile<N> total;

    DEVICE ConvTile(const Product &product, unsigned columns) : p(product), part(blockIdx.x) {
        left = pop_block(part, (columns + COLUMNS - 1) / COLUMNS) * COLUMNS;
        top = pop_block(part, ((unsigned)p.rows + ROWS - 1) / ROWS) * ROWS;
        group = pop_block(part, p.groups);
    }

    /* Of this thread's result (i, j). */
    DEVICE unsigned row(int i) const { return top + threadIdx.x / ACROSS * N + i; }
    DEVICE unsigned column(int j) const { return left + threadIdx.x % ACROSS + j * ACROSS; }

    /* A thread's load number f is of one term, for all N columns of some thread of a row. */
    static DEVICE int loaded_term(int f) {
        return ALONG_TERMS ? threadIdx.x % SIDE : threadIdx.x / ACROSS + f * (SIDE / FOLD);
    }
    static DEVICE int loaded_for(int f) {
        return ALONG_TERMS ? threadIdx.x / SIDE + f * SIDE : threadIdx.x % ACROSS;
    }
    static DEVICE int loaded_row(int i) { return threadIdx.x / SIDE * DENSE_LOADS + i; }

    /* Finds what this thread loads. Past the last row or column it loads that one again, so the
     * loop needs no test for them. */
    DEVICE void locate(const Lattice &columns) {
        PK_UNROLL
        for (int i = 0; i < DENSE_LOADS; i++)
            dense_rows[i] = p.dense.offset(group, imin(top + loaded_row(i), p.rows - 1));
        PK_UNROLL
        for (int f = 0; f < WINDOWS; f++) {
            PK_UNROLL
            for (int j = 0; j < N; j++) {
                const unsigned at = imin(left + loaded_for(f) + j * ACROSS, columns.size() - 1);
                windows[f][j] = {p.source, group, columns.at<Offset>(at)};
            }
        }
    }

    /* Adds one block of a sum, which is a chain of its own. */
    DEVICE void add_block(const Point<Offset> *table, int n) {
        real *dense = shared_conv_panels(), *source = dense + CONV_DEPTH * DENSE_PITCH;
        real staged_dense[DENSE_LOADS], staged_source[FOLD][N];
        auto fetch = [&](const Point<Offset> *terms) {
            /* Past the end each term is -0 * 0 = -0, whose addition changes no bit. */
            const Point<Offset> own = terms[threadIdx.x % SIDE];
            PK_UNROLL
            for (int i = 0; i < DENSE_LOADS; i++)
                staged_dense[i] =
                    own.is_none() ? -PK_R(0) : p.dense.data[dense_rows[i] + own.dense];
            PK_UNROLL
            for (int f = 0; f < FOLD; f++) {
                const Point<Offset> term = terms[loaded_term(f)];
                PK_UNROLL
                for (int j = 0; j < N; j++)
                    staged_source[f][j] = windows[f % WINDOWS][j].read(p.source, term);
            }
        };
        auto store = [&] {
            PK_UNROLL
            for (int i = 0; i < DENSE_LOADS; i++)
                dense[threadIdx.x % SIDE * DENSE_PITCH + loaded_row(i)] = staged_dense[i];
            PK_UNROLL
            for (int f = 0; f < FOLD; f++) {
                real *to = source + loaded_term(f) * SOURCE_PITCH + loaded_for(f) * N;
                PK_UNROLL
                for (int j = 0; j < N; j++) to[j] = staged_source[f][j];
            }
        };
        const real *a = dense + threadIdx.x / ACROSS * N, *b = source + threadIdx.x % ACROSS * N;
        Tile<N> chain;
        fetch(table);
        for (int next = CONV_DEPTH;; next += CONV_DEPTH) {
            store();
            __syncthreads();
            if (next < n) fetch(table + next); /* these loads are in flight during the arithmetic */
            PK_UNROLL
            for (int k = 0; k < CONV_DEPTH; k++) {
                chain.each([&](int i, int j) {
                    chain.at[i][j] =
                        pk_fma(a[k * DENSE_PITCH + i], b[k * SOURCE_PITCH + j], chain.at[i][j]);
                });
            }
            if (next >= n) break; /* each_block has the barrier before the next store */
            __syncthreads();
        }
        total.each([&](int i, int j) { total.at[i][j] += chain.at[i][j]; });
    }

    DEVICE void add(const Lattice &terms, unsigned first, unsigned count) {
        each_block<Offset>(terms, first, count,
                           [&](const Point<Offset> *table, int n) { add_block(table, n); });
    }

    /* `shift` is added to every offset in `out`. */
    DEVICE void write(const Lattice &columns, Index shift = 0) const {
        real *rows = p.out.data + shift + p.out.offset(group, row(0));
        PK_UNROLL
        for (int j = 0; j < N; j++) {
            if (column(j) >= columns.size()) break;
            real *out = rows + columns.at<Offset>(column(j)).dense;
            PK_UNROLL
            for (int i = 0; i < N; i++)
                if (row(i) < p.rows) out[i * p.out.row_step] = total.at[i][j];
        }
    }
};

#endif
