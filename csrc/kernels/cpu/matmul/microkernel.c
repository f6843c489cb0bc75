/* The micro-kernel, and the macro-kernel that runs it over a block. A panel of `a` stays in L1
 * while the panels of b stream past it. */
#include "matmul.h"

enum {
    MAX_VECTORS = 8,
    /* A micro-tile that is one vector wide needs this many rows to keep the FMA units busy. */
    TALL_ROWS = 8
};

/* The current panel of `a` and its rows of c. */
typedef struct {
    real *a, *c;
    int64_t row;
} panel_cursor;

/* The shape of a micro-tile. All but `last_lanes` are compile-time constants, so the sums stay in
 * registers. If it is `partial`, its last vector has only `last_lanes` columns. */
typedef struct {
    int rows, vectors, last_lanes;
    bool partial;
} micro_tile;

typedef vec accumulators[TALL_ROWS][MAX_VECTORS];

#define EACH_TILE_ROW UNROLLED for (int i = 0; i < t.rows; i++)
#define EACH_TILE_VECTOR UNROLLED for (int j = 0; j < t.vectors; j++)

PK_INLINE vec load_vector(micro_tile t, int j, const real *at) {
    return t.partial && j == t.vectors - 1 ? vec_load_part(at, t.last_lanes) : vec_load(at);
}

PK_INLINE void store_vector(micro_tile t, int j, real *at, vec v) {
    if (t.partial && j == t.vectors - 1)
        vec_store_part(at, v, t.last_lanes);
    else
        vec_store(at, v);
}

/* The next term's operands. x86 addressing reaches three rows of `a` from one pointer. */
typedef struct {
    real *a[(TALL_ROWS + 2) / 3], *b;
} k_cursor;

PK_INLINE void add_terms(micro_tile t, accumulators sums, const gemm_block *p, k_cursor *next,
                         int64_t count) {
    const int64_t a_row = p->a.row_stride, a_step = p->a.col_stride, b_step = p->b.row_stride;
    const int64_t b_panel_stride = p->b_panel_stride;
    NOT_UNROLLED for (; count > 0; count--) {
        vec b[MAX_VECTORS];
        EACH_TILE_VECTOR {
            const real *panel = next->b + j / NR_VECTORS * b_panel_stride;
            b[j] = load_vector(t, j, panel + j % NR_VECTORS * LANES);
        }
        EACH_TILE_ROW {
            vec a = vec_splat(next->a[i / 3][i % 3 * a_row]);
            EACH_TILE_VECTOR sums[i][j] = vec_fma(a, b[j], sums[i][j]);
        }
        /* These are opaque so that the compiler makes no second loop for a step of one. */
        UNROLLED for (int i = 0; i < t.rows; i += 3) next->a[i / 3] =
            opaque(next->a[i / 3] + a_step);
        next->b = opaque(next->b + b_step);
    }
}

PK_INLINE void apply_link(micro_tile t, accumulators sums, pk_link_kind kind, matrix other) {
    EACH_TILE_ROW {
        EACH_TILE_VECTOR {
            sums[i][j] = vec_link(kind, sums[i][j], load_vector(t, j, other.data + j * LANES));
        }
        other.data = opaque(other.data + other.row_stride);
    }
}

/* Computes the micro-tile of the current panel of `a` that starts at column `col`. */
PK_INLINE void microkernel(micro_tile t, const gemm_block *p, panel_cursor *s, real *b,
                           int64_t col) {
    accumulators sums;
    const int64_t c_row = p->c.row_stride;
    real *at = s->c + col;
    EACH_TILE_ROW EACH_TILE_VECTOR sums[i][j] = vec_splat(0);
    if (p->accumulate) {
        EACH_TILE_ROW {
            EACH_TILE_VECTOR sums[i][j] = load_vector(t, j, at + j * LANES);
            at = opaque(at + c_row);
        }
    }

    k_cursor next = {.b = b};
    UNROLLED for (int i = 0; i < t.rows; i += 3) next.a[i / 3] = s->a + i * p->a.row_stride;
    int64_t left = p->depth;
    /* Prefetches are spread among the arithmetic: a burst would hold up the loads of b. */
    if (t.rows >= 4 && t.vectors > 1 && p->upcoming) {
        for (; left >= PREFETCH_INTERVAL && p->upcoming->lines_per_interval;
             left -= PREFETCH_INTERVAL) {
            prefetch_some(p->upcoming);
            add_terms(t, sums, p, &next, PREFETCH_INTERVAL);
        }
    }
    add_terms(t, sums, p, &next, left);

    NOT_UNROLLED for (const gemm_link *link = p->links; link < p->links + p->n_links; link++) {
        if (link->kind == PK_LINK_ADD)
            apply_link(t, sums, PK_LINK_ADD, submatrix(link->other, s->row, col));
        else if (link->kind == PK_LINK_RELU_GRAD)
            apply_link(t, sums, PK_LINK_RELU_GRAD, submatrix(link->other, s->row, col));
        else
            EACH_TILE_ROW EACH_TILE_VECTOR sums[i][j] =
                vec_link(PK_LINK_RELU, sums[i][j], sums[i][j]);
    }
    at = s->c + col;
    EACH_TILE_ROW {
        EACH_TILE_VECTOR store_vector(t, j, at + j * LANES, sums[i][j]);
        at = opaque(at + c_row);
    }
}

PK_INLINE void multiply_a_panel(int rows, const gemm_block *p, panel_cursor *s) {
    real *b = p->b.data;
    int64_t col = 0;
    /* A micro-tile of few rows spans several panels of b, to keep eight independent sums. */
    if (rows * NR_VECTORS <= MAX_VECTORS / 2) {
        const int panels = MAX_VECTORS / NR_VECTORS / rows;
        for (; col + panels * NR <= p->cols; col += panels * NR, b += panels * p->b_panel_stride)
            microkernel((micro_tile){rows, NR_VECTORS * panels, LANES, false}, p, s, b, col);
    }
    for (; col + NR <= p->cols; col += NR, b += p->b_panel_stride)
        microkernel((micro_tile){rows, NR_VECTORS, LANES, false}, p, s, b, col);
    /* `% LANES` changes no value. It tells the compiler that the last vector is partial. */
    const int left = (int)(p->cols - col);
#if VEC_BYTES == 64
    /* With AVX-512, masks are cheap enough to use on a full last vector too. */
    const int last = (left - 1) % LANES + 1;
    if (left > 3 * LANES)
        microkernel((micro_tile){rows, 4, last, true}, p, s, b, col);
    else if (left > 2 * LANES)
        microkernel((micro_tile){rows, 3, last, true}, p, s, b, col);
    else if (left > LANES)
        microkernel((micro_tile){rows, 2, last, true}, p, s, b, col);
    else if (left > 0)
        microkernel((micro_tile){rows, 1, last, true}, p, s, b, col);
#else
    if (left > LANES)
        microkernel((micro_tile){rows, 2, left % LANES, true}, p, s, b, col);
    else if (left == LANES)
        microkernel((micro_tile){rows, 1, LANES, false}, p, s, b, col);
    else if (left > 0)
        microkernel((micro_tile){rows, 1, left % LANES, true}, p, s, b, col);
#endif
}

/* One function for each row count, so that the compiler gives its loops all the registers. */
#define DEFINE_FOR_ROWS(rows)                                                                      \
    static void multiply_a_panel_##rows(const gemm_block *p, panel_cursor *s) {                    \
        multiply_a_panel(rows, p, s);                                                              \
    }
DEFINE_FOR_ROWS(1)
DEFINE_FOR_ROWS(2)
DEFINE_FOR_ROWS(3)
DEFINE_FOR_ROWS(4)
DEFINE_FOR_ROWS(5)
DEFINE_FOR_ROWS(6)

static void multiply_tall_panel(const gemm_block *p, panel_cursor *s) {
    if (p->cols == LANES)
        microkernel((micro_tile){TALL_ROWS, 1, LANES, false}, p, s, p->b.data, 0);
    else
        microkernel((micro_tile){TALL_ROWS, 1, (int)p->cols % LANES, true}, p, s, p->b.data, 0);
}

void gemm_macrokernel(const gemm_block *p) {
    static void (*const by_rows[MR])(const gemm_block *, panel_cursor *) = {
        multiply_a_panel_1, multiply_a_panel_2, multiply_a_panel_3,
        multiply_a_panel_4, multiply_a_panel_5, multiply_a_panel_6};
    panel_cursor s = {p->a.data, p->c.data, 0};
    while (s.row < p->rows) {
        const bool tall = p->cols <= LANES && !p->a_panel_stride && p->rows - s.row >= TALL_ROWS;
        const int rows = tall ? TALL_ROWS : a_panel_rows(p->rows - s.row);
        (tall ? multiply_tall_panel : by_rows[rows - 1])(p, &s);
        s.a += p->a_panel_stride ? p->a_panel_stride : rows * p->a.row_stride;
        s.c += rows * p->c.row_stride, s.row += rows;
    }
}
