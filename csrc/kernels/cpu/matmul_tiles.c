/* The register tiles. A strip of `a` stays in L1 while the panels of b stream past it. */
#include "matmul.h"

enum { MAX_VECTORS = 8 };

/* How far a block has come: its strip, and its prefetching. */
typedef struct {
    real *a, *c;
    int64_t row;
    prefetcher ahead;
} progress;

/* The size of a tile. Only `last_lanes` is ever a variable, so its sums are registers. */
typedef struct {
    int rows, vectors, last_lanes;
    bool ragged;
} form;

typedef vec tile[STRIP][MAX_VECTORS];

#define EACH_ROW UNROLLED for (int i = 0; i < f.rows; i++)
#define EACH_VECTOR UNROLLED for (int j = 0; j < f.vectors; j++)

VEC_INLINE vec load_vector(form f, int j, const real *at) {
    return f.ragged && j == f.vectors - 1 ? vec_load_part(at, f.last_lanes) : vec_load(at);
}

VEC_INLINE void store_vector(form f, int j, real *at, vec v) {
    if (f.ragged && j == f.vectors - 1)
        vec_store_part(at, v, f.last_lanes);
    else
        vec_store(at, v);
}

/* Where a tile's next terms are. x86 reaches three rows of `a` from one pointer. */
typedef struct {
    const real *upper, *lower, *b;
} cursor;

VEC_INLINE void add_terms(form f, tile sums, const block *p, cursor *next, int64_t count) {
    const int64_t a_row = p->a.row, a_step = p->a.col, b_step = p->b.row, b_panel = p->b_panel;
    NOT_UNROLLED for (; count > 0; count--) {
        vec b[MAX_VECTORS];
        EACH_VECTOR {
            const real *panel = next->b + j / PANEL_VECTORS * b_panel;
            b[j] = load_vector(f, j, panel + j % PANEL_VECTORS * LANES);
        }
        EACH_ROW {
            vec a = vec_splat((i < 3 ? next->upper : next->lower)[i % 3 * a_row]);
            EACH_VECTOR sums[i][j] = vec_fma(a, b[j], sums[i][j]);
        }
        next->upper += a_step, next->lower += a_step, next->b += b_step;
    }
}

/* The tile that is `col` columns into its strip. */
VEC_INLINE void run_tile(form f, const block *p, progress *s, const real *b, int64_t col) {
    tile sums;
    const int64_t c_row = p->c.row;
    real *at = s->c + col;
    EACH_ROW EACH_VECTOR sums[i][j] = vec_splat(0);
    if (p->resume) EACH_ROW {
            EACH_VECTOR sums[i][j] = load_vector(f, j, at + j * LANES);
            at = opaque(at + c_row);
        }

    cursor next = {s->a, f.rows > 3 ? s->a + 3 * p->a.row : s->a, b};
    int64_t left = p->depth;
    const bool whole = f.vectors == PANEL_VECTORS && !f.ragged;
    if (f.rows >= 4 && whole && p->rows_to_prefetch) {
        if (s->row + f.rows + STRIP <= p->rows_to_prefetch) {
            at = s->c + col + f.rows * c_row;
            UNROLLED for (int i = 0; i < STRIP; i++) {
                UNROLLED for (int j = 0; j < PANEL; j += LINE) prefetch(at + j);
                at = opaque(at + c_row);
            }
        }
        /* Prefetches are spread among the arithmetic: a burst would hold up the loads of b. */
        for (; left >= PREFETCH_GAP && prefetch_some(&s->ahead, p->lines_a_gap);
             left -= PREFETCH_GAP)
            add_terms(f, sums, p, &next, PREFETCH_GAP);
    }
    add_terms(f, sums, p, &next, left);

    NOT_UNROLLED for (int n = 0; n < p->n_addends; n++) {
        const matrix addend = p->addends[n];
        at = addend.data + s->row * addend.row + col;
        EACH_ROW {
            EACH_VECTOR sums[i][j] += load_vector(f, j, at + j * LANES);
            at = opaque(at + addend.row);
        }
    }
    at = s->c + col;
    EACH_ROW {
        EACH_VECTOR store_vector(f, j, at + j * LANES, sums[i][j]);
        at = opaque(at + c_row);
    }
}

VEC_INLINE void sweep(int rows, const block *p, progress *s) {
    const real *b = p->b.data;
    int64_t col = 0;
    if (rows * PANEL_VECTORS <=
        MAX_VECTORS / 2) { /* a low tile must be wide, to have eight independent chains */
        const int panels = MAX_VECTORS / PANEL_VECTORS / rows;
        for (; col + panels * PANEL <= p->cols; col += panels * PANEL, b += panels * p->b_panel)
            run_tile((form){rows, PANEL_VECTORS * panels, LANES, false}, p, s, b, col);
    }
    for (; col + PANEL <= p->cols; col += PANEL, b += p->b_panel)
        run_tile((form){rows, PANEL_VECTORS, LANES, false}, p, s, b, col);
    /* `% LANES` changes no value. It tells the compiler that the last vector is partial. */
    const int left = (int)(p->cols - col);
#if VEC_BYTES == 64
    /* Masks are cheap enough to serve for a whole last vector too. */
    const int last = (left - 1) % LANES + 1;
    if (left > 3 * LANES)
        run_tile((form){rows, 4, last, true}, p, s, b, col);
    else if (left > 2 * LANES)
        run_tile((form){rows, 3, last, true}, p, s, b, col);
    else if (left > LANES)
        run_tile((form){rows, 2, last, true}, p, s, b, col);
    else if (left > 0)
        run_tile((form){rows, 1, last, true}, p, s, b, col);
#else
    if (left > LANES)
        run_tile((form){rows, 2, left % LANES, true}, p, s, b, col);
    else if (left == LANES)
        run_tile((form){rows, 1, LANES, false}, p, s, b, col);
    else if (left > 0)
        run_tile((form){rows, 1, left % LANES, true}, p, s, b, col);
#endif
}

/* Each is a function of its own, where the compiler can give all the registers to its loops. */
#define SWEEP(rows)                                                                                \
    static void sweep_##rows(const block *p, progress *s) {                                        \
        sweep(rows, p, s);                                                                         \
    }
SWEEP(1)
SWEEP(2)
SWEEP(3)
SWEEP(4)
SWEEP(5)
SWEEP(6)

void PK_SYMBOL(multiply_tiles)(const block *p) {
    static void (*const sweeps[STRIP])(const block *, progress *) = {sweep_1, sweep_2, sweep_3,
                                                                     sweep_4, sweep_5, sweep_6};
    progress s = {p->a.data, p->c.data, 0, {0, 0, p->ahead[0], p->ahead[1]}};
    while (s.row < p->rows) {
        const int rows = strip_height(p->rows - s.row);
        sweeps[rows - 1](p, &s);
        s.a += p->a_strip ? p->a_strip : rows * p->a.row;
        s.c += rows * p->c.row, s.row += rows;
    }
}
