/* The parts of matmul. matmul.c cuts a product into blocks that fit the caches; matmul_pack.c lays
 * operands out for matmul_tiles.c and matmul_thin.c, which multiply them in registers. */
#ifndef PK_MATMUL_H
#define PK_MATMUL_H

#include "vec.h"

#define NOT_UNROLLED _Pragma("GCC unroll 1")

enum {
    STRIP = 6, /* rows of a register tile */
    PANEL_VECTORS = VEC_BYTES == 64 ? 4 : 2,
    PANEL = PANEL_VECTORS * LANES, /* its columns */
    THIN = 4,                      /* the most rows that multiply_thin takes */
    MAX_ADDENDS = 2,
    PREFETCH_GAP = 64 / PANEL_VECTORS, /* terms that a tile adds between two rounds of prefetches */
    LINE = 64 / sizeof(real),          /* elements in a cache line */
    PACKED_STRIP = 8                   /* STRIP, padded to a power of two */
};

/* Element (i, j) is data[i * row + j * col]. */
typedef struct {
    real *data;
    int64_t row, col;
} matrix;

/* Memory that a later task will read: runs of bytes, evenly spaced. */
typedef struct {
    uintptr_t run; /* the current one */
    int64_t runs, run_bytes, spacing;
} region;

VEC_INLINE void prefetch(const void *at) {
    __builtin_prefetch(at, 0, 2); /* into L2 */
}

/* Goes through two regions, a few cache lines at a time. */
typedef struct {
    uintptr_t at, end;
    region now, then;
} prefetcher;

/* Returns false once there is nothing left. */
VEC_INLINE bool prefetch_some(prefetcher *p, int lines) {
    for (; lines > 0; lines--, p->at += 64) {
        if (p->at >= p->end) {
            if (p->now.runs <= 0) p->now = p->then, p->then.runs = 0;
            if (p->now.runs <= 0) return false;
            p->at = p->now.run & -(uintptr_t)64, p->end = p->now.run + p->now.run_bytes;
            p->now.run += p->now.spacing, p->now.runs--;
        }
        prefetch((void *)p->at);
    }
    return true;
}

/* c (rows, cols) = a (rows, depth) @ b (depth, cols), then plus each addend in turn. c and the
 * addends have unit column stride. */
typedef struct {
    int64_t rows, cols, depth;
    matrix a, b, c, addends[MAX_ADDENDS];
    int64_t a_strip; /* from one strip of a packed `a` to the next; 0 if it is not packed */
    int64_t b_panel; /* from one panel of b to the next */
    int64_t rows_to_prefetch; /* of c: this block's, and those of the tasks below it */
    region ahead[2];          /* to prefetch meanwhile */
    int lines_a_gap;
    int n_addends;
    bool resume; /* c holds the sums so far, and each chain goes on from there */
} block;

static inline int64_t least(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static inline matrix from(matrix m, int64_t i, int64_t j) {
    m.data += i * m.row + j * m.col;
    return m;
}

static inline matrix transposed(matrix m) {
    return (matrix){m.data, m.col, m.row};
}

/* The height of the next strip. Under four rows a tile waits on its own sums, so the last strips
 * even out. */
static inline int strip_height(int64_t rows_left) {
    if (rows_left <= STRIP) return (int)rows_left;
    return rows_left <= 9 || rows_left == 13 || rows_left == 14 ? 4 : STRIP;
}

/* An odd number of lines, so that the strips of one block fall in different cache sets. */
static inline int64_t packed_strip_size(int64_t depth) {
    return ((depth * PACKED_STRIP + LINE - 1) / LINE | 1) * LINE;
}

/* Into strips of (depth, PACKED_STRIP). `a` has unit row stride. */
void PK_SYMBOL(pack_a)(real *to, matrix a, int64_t rows, int64_t depth);
/* Into panels of (depth, PANEL). */
void PK_SYMBOL(pack_b)(real *to, matrix b, int64_t depth, int64_t cols);

/* For b in panels: packed, or with unit column stride. */
void PK_SYMBOL(multiply_tiles)(const block *p);
/* For a few rows, and b with unit row stride. */
void PK_SYMBOL(multiply_thin)(const block *p);

/* The same pointer, with its origin hidden. One addition a row is cheaper than the table of
 * addresses that a compiler would otherwise work out ahead and keep on the stack. */
VEC_INLINE real *opaque(real *pointer) {
    __asm__ volatile("" : "+r"(pointer));
    return pointer;
}

/* Fills LANES vectors with the columns of a `rows` by `cols` corner of m, padded with zeros. */
VEC_INLINE void load_edge_columns(vec *columns, matrix m, int rows, int cols) {
    UNROLLED for (int r = 0; r < LANES; r++) {
        columns[r] = r < rows ? row_load(m.data + r * m.row, cols) : vec_splat(0);
    }
    vec_transpose(columns);
}

#endif
