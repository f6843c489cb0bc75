/* The register tiles. A strip of `a` stays in L1 while the panels of b stream past it. */
#include "matmul.h"

enum { MAX_VECTORS = 8, UNROLL = 8 };

/* How far a block has come: its strip, and its prefetching. */
typedef struct {
    const real *a;
    int64_t row;
    uintptr_t fetch, fetch_end;
    region ahead, then;
} progress;

/* What a tile is compiled for. A stride of 0 here is not known until run time. */
typedef struct {
    int rows, vectors, last_lanes;
    int a_row, a_step, b_step;
} form;

typedef vec tile[STRIP][MAX_VECTORS];

#define EACH_SUM                                                                                   \
    UNROLLED for (int i = 0; i < f.rows; i++) UNROLLED for (int j = 0; j < f.vectors; j++)

VEC_INLINE int lanes_of(form f, int vector) {
    return vector == f.vectors - 1 ? f.last_lanes : LANES;
}

/* vec_fma, in place and in order. Left free to rename and reorder an unrolled loop, GCC runs out of
 * x86's sixteen registers. */
VEC_INLINE vec accumulate(vec sum, vec a, vec b) {
#ifdef __AVX2__
    __asm__ volatile("vfmadd231p" BY_TYPE("s", "d") " %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
#else
    return vec_fma(a, b, sum);
#endif
}

/* Where a tile's next terms are. With x86's addressing, two pointers reach six rows of `a`. */
typedef struct {
    const real *upper, *lower, *b;
    int64_t a_row, a_step, b_step, b_panel;
} cursor;

VEC_INLINE void add_term(form f, tile sums, cursor *at) {
    vec b[MAX_VECTORS];
    UNROLLED for (int j = 0; j < f.vectors; j++) {
        b[j] = load_lanes(at->b + j / 2 * at->b_panel + j % 2 * LANES, lanes_of(f, j));
    }
    EACH_SUM {
        real a = i < 3 || f.a_row ? at->upper[i * at->a_row] : at->lower[(i - 3) * at->a_row];
        sums[i][j] = accumulate(sums[i][j], vec_splat(a), b[j]);
    }
    at->upper += at->a_step, at->lower += at->a_step, at->b += at->b_step;
}

/* Moves on to the next run, if there is one. */
VEC_INLINE bool next_run(progress *s) {
    if (s->ahead.runs <= 0) {
        if (s->then.runs <= 0) return false;
        s->ahead = s->then, s->then.runs = 0;
    }
    s->fetch = s->ahead.run & -(uintptr_t)64, s->fetch_end = s->ahead.run + s->ahead.run_bytes;
    s->ahead.run += s->ahead.spacing, s->ahead.runs--;
    return true;
}

/* The lines under a tile, which the next strip will want. */
VEC_INLINE void prefetch_below(const block *p, matrix m, int64_t row, int64_t col) {
    if (m.row == 0 || row + STRIP > p->rows_in_band) return;
    UNROLLED for (int i = 0; i < STRIP; i++) __builtin_prefetch(from(m, row + i, col).data, 0, 2);
}

VEC_INLINE void run_tile(form f, const block *p, progress *s, const real *b, int64_t col) {
    tile sums;
    real *c = p->c.data + s->row * p->c.row + col;
    if (p->resume)
        EACH_SUM sums[i][j] = load_lanes(c + i * p->c.row + j * LANES, lanes_of(f, j));
    else
        EACH_SUM sums[i][j] = vec_splat(0);

    cursor at = {s->a,
                 f.rows > 3 ? s->a + 3 * p->a.row : s->a,
                 b,
                 f.a_row ? f.a_row : p->a.row,
                 f.a_step ? f.a_step : p->a.col,
                 f.b_step ? f.b_step : p->b.row,
                 p->b_panel};
    int64_t left = p->depth;
    if (f.a_row || f.a_step) {
        prefetch_below(p, p->c, s->row + f.rows, col);
        for (int n = 0; n < p->n_addends; n++)
            prefetch_below(p, p->addends[n], s->row + f.rows, col);
        /* Prefetches are spread among the arithmetic: a burst would hold up the loads of b. */
        for (; left >= UNROLL; left -= UNROLL) {
            UNROLLED for (int step = 0; step < UNROLL; step++) add_term(f, sums, &at);
            if (s->fetch < s->fetch_end || next_run(s)) {
                __builtin_prefetch((const void *)s->fetch, 0, 2);
                s->fetch += 64;
            }
        }
    }
    for (; left > 0; left--) add_term(f, sums, &at);

    for (int n = 0; n < p->n_addends; n++) {
        const int64_t stride = p->addends[n].row;
        const real *addend = p->addends[n].data + s->row * stride + col;
        EACH_SUM sums[i][j] += load_lanes(addend + i * stride + j * LANES, lanes_of(f, j));
    }
    EACH_SUM store_lanes(c + i * p->c.row + j * LANES, sums[i][j], lanes_of(f, j));
}

/* Runs as many whole tiles as fit from `col` on, and returns the column after them. */
VEC_INLINE int64_t run_tiles(form f, const block *p, progress *s, int64_t col) {
    const real *b = p->b.data + col / PANEL * p->b_panel;
    for (; col + f.vectors * LANES <= p->cols; col += f.vectors * LANES) {
        run_tile(f, p, s, b, col);
        b += f.vectors / 2 * p->b_panel;
    }
    return col;
}

/* The rest of a strip, with any strides. */
VEC_INLINE int64_t finish_strip(int rows, const block *p, progress *s, int64_t col) {
    /* A low tile must be wide, to have eight independent chains. */
    if (rows <= 2) col = run_tiles((form){rows, MAX_VECTORS / rows, LANES, 0, 0, 0}, p, s, col);
    col = run_tiles((form){rows, 2, LANES, 0, 0, 0}, p, s, col);
    const real *b = p->b.data + col / PANEL * p->b_panel;
    const int left = (int)(p->cols - col);
    if (left > LANES)
        run_tile((form){rows, 2, left % LANES, 0, 0, 0}, p, s, b, col);
    else if (left == LANES)
        run_tile((form){rows, 1, LANES, 0, 0, 0}, p, s, b, col);
    else if (left > 0)
        run_tile((form){rows, 1, left % LANES, 0, 0, 0}, p, s, b, col);
    return p->cols;
}

typedef int64_t sweep(const block *p, progress *s, int64_t col);

#define FINISH(rows)                                                                               \
    static int64_t finish_##rows(const block *p, progress *s, int64_t col) {                       \
        return finish_strip(rows, p, s, col);                                                      \
    }
FINISH(1)
FINISH(2)
FINISH(3)
FINISH(4)
FINISH(5)
FINISH(6)

/* The common layouts have unrolled tiles of the two common heights. Constant strides save a sixth
 * of the instructions, which counts on a narrow core and on one shared with another thread. */
#define UNROLLED_TILES(name, ...)                                                                  \
    static int64_t name##_4(const block *p, progress *s, int64_t col) {                            \
        return run_tiles((form){4, 2, LANES, __VA_ARGS__}, p, s, col);                             \
    }                                                                                              \
    static int64_t name##_6(const block *p, progress *s, int64_t col) {                            \
        return run_tiles((form){6, 2, LANES, __VA_ARGS__}, p, s, col);                             \
    }                                                                                              \
    static sweep *const name[STRIP + 1] = {[4] = name##_4, [6] = name##_6};
UNROLLED_TILES(rows_by_panels, 0, 1, PANEL)
UNROLLED_TILES(rows_by_rows, 0, 1, 0)
UNROLLED_TILES(strips_by_panels, 1, PACKED_STRIP, PANEL)
UNROLLED_TILES(columns_by_rows, 1, 0, 0)

static sweep *unrolled_for(const block *p, int rows) {
    if (p->a.col == 1) return (p->b.row == PANEL ? rows_by_panels : rows_by_rows)[rows];
    if (p->a_strip && p->b.row == PANEL) return strips_by_panels[rows];
    return p->a.row == 1 ? columns_by_rows[rows] : NULL;
}

void PK_SYMBOL(multiply_tiles)(const block *p) {
    static sweep *const finish[STRIP] = {finish_1, finish_2, finish_3,
                                         finish_4, finish_5, finish_6};
    for (progress s = {p->a.data, 0, 0, 0, p->ahead[0], p->ahead[1]}; s.row < p->rows;) {
        const int rows = strip_height(p->rows - s.row);
        sweep *unrolled = unrolled_for(p, rows);
        const int64_t col = unrolled ? unrolled(p, &s, 0) : 0;
        if (col < p->cols) finish[rows - 1](p, &s, col);
        s.a += p->a_strip ? p->a_strip : rows * p->a.row;
        s.row += rows;
    }
}
