/* A GEMM in the manner of GotoBLAS and BLIS, and in their words. plan.c cuts a product into
 * blocks of mc x nc results and kc terms, which fit the caches. matmul.c gives them to the threads,
 * and task.c runs them. Where it pays, pack.c packs a block of `a` into panels of MR
 * rows, and a block of b into panels of NR columns. microkernel.c multiplies one panel by
 * another, with the MR x NR micro-tile of sums in registers. skinny.c handles products with
 * too few rows for packing to pay, and gemv.c one row times a large matrix that is not
 * transposed.
 *
 * A narrow operand is widened as it is packed or streamed, so the micro-kernel sees only `real`. */
#ifndef PK_MATMUL_H
#define PK_MATMUL_H

#include "cpu/map/map.h"
#include "cpu/map/chain.h"
#include "cpu/vec_floats.h"

#define NOT_UNROLLED _Pragma("GCC unroll 1")

enum {
    MR = 6,      /* rows of a micro-tile */
    PACK_MR = 8, /* MR, padded to a power of two: the stride within a packed panel of `a` */
    NR_VECTORS = VEC_BYTES == 64 ? 4 : 2,
    NR = NR_VECTORS * LANES, /* columns of a micro-tile */
    SKINNY_ROWS = 4,         /* the most rows that gemm_skinny takes */
    MAX_LINKS = 3,
    PREFETCH_INTERVAL = 64 / NR_VECTORS /* terms between two rounds of prefetches */
};

/* Element (i, j) is data[i * row_stride + j * col_stride]. */
typedef struct {
    real *data;
    int64_t row_stride, col_stride;
} matrix;

/* Memory that a later block needs: `runs` runs of `run_bytes`, which start `spacing` apart. */
typedef struct {
    uintptr_t run; /* the address of the next run */
    int64_t runs, run_bytes, spacing;
} prefetch_region;

VEC_INLINE void prefetch(const void *at) {
    __builtin_prefetch(at, 0, 2); /* into L2 */
}

/* Prefetches the regions from `now` to `last`, none of them empty, a few cache lines at a time. */
typedef struct {
    uintptr_t at, end; /* the rest of the current run */
    prefetch_region *now, *last;
    int lines_per_interval; /* for every PREFETCH_INTERVAL terms; 0 once there are none left */
} prefetcher;

VEC_INLINE void prefetch_some(prefetcher *p) {
    uintptr_t at = p->at;
    for (int lines = p->lines_per_interval; lines > 0; lines--, at += CACHE_LINE_BYTES) {
        if (at >= p->end) {
            if (!p->now->runs && p->now++ == p->last) {
                p->lines_per_interval = 0;
                return;
            }
            at = p->now->run & -(uintptr_t)CACHE_LINE_BYTES;
            p->end = p->now->run + p->now->run_bytes;
            p->now->run += p->now->spacing, p->now->runs--;
        }
        prefetch((void *)at);
    }
    p->at = at;
}

/* A step of the epilogue that is applied while the sums are in registers. */
typedef struct {
    pk_link_kind kind;
    matrix other; /* a ReLU has none */
} gemm_link;

/* The kinds that are worth their code in every shape of micro-tile. */
static inline bool is_gemm_link(pk_link_kind kind) {
    return kind == PK_LINK_ADD || kind == PK_LINK_RELU || kind == PK_LINK_RELU_GRAD;
}

/* c (rows, cols) = a (rows, depth) @ b (depth, cols), passed through each link in turn. c and the
 * links' matrices have unit column stride. */
typedef struct {
    int64_t rows, cols, depth;
    matrix a, b, c;
    gemm_link links[MAX_LINKS];
    int64_t a_panel_stride; /* between packed panels of `a`; 0 if it is not packed */
    int64_t b_panel_stride; /* between panels of b */
    prefetcher *upcoming;   /* what later blocks need, or NULL */
    int n_links;
    bool from_memory; /* the operands are too large for the nearest caches */
    bool accumulate;  /* c holds the sums of earlier terms, which this block continues */
} gemm_block;

static inline matrix submatrix(matrix m, int64_t i, int64_t j) {
    m.data += i * m.row_stride + j * m.col_stride;
    return m;
}

/* Passes `lanes` finished sums through the links, and stores them from (row, col) of c on. */
VEC_INLINE void store_sums(const gemm_block *p, int64_t row, int64_t col, int lanes, vec sums) {
    NOT_UNROLLED for (const gemm_link *link = p->links; link < p->links + p->n_links; link++) {
        const bool reads = link->kind != PK_LINK_RELU;
        const vec other = reads ? vec_load_n(submatrix(link->other, row, col).data, lanes) : sums;
        sums = link->kind == PK_LINK_ADD ? sums + other
               : reads                   ? vec_link(PK_LINK_RELU_GRAD, sums, other)
                                         : vec_link(PK_LINK_RELU, sums, sums);
    }
    vec_store_n(submatrix(p->c, row, col).data, sums, lanes);
}

static inline pk_operand as_operand(matrix m) {
    return (pk_operand){m.data, PK_REAL, m.row_stride, m.col_stride};
}

static inline bool is_narrow(pk_operand x) {
    return pk_is_narrow((pk_floats){x.data, x.dtype});
}

/* The elements of x from (i, j) on. `narrow` says what x is, as a constant. */
VEC_INLINE pk_floats elements_from(pk_operand x, bool narrow, int64_t i, int64_t j) {
    const pk_floats first = {x.data, narrow ? PK_BF16 : PK_REAL};
    return pk_floats_from(first, i * x.row_stride + j * x.col_stride);
}

/* The rows in the next panel of `a`. A micro-tile of under four rows has too few independent sums
 * to hide the latency of an FMA, so the last panels are cut to avoid a short remainder. */
static inline int a_panel_rows(int64_t rows_left) {
    if (rows_left <= MR) return (int)rows_left;
    return rows_left <= 9 || rows_left == 13 || rows_left == 14 ? 4 : MR;
}

/* Up to an odd number of cache lines, so that runs of this length fall in different cache sets. */
static inline int64_t padded_length(int64_t length) {
    return (ceil_div(length, LINE_REALS) | 1) * LINE_REALS;
}

static inline int64_t packed_a_panel_size(int64_t depth) {
    return padded_length(depth * PACK_MR);
}

/* Packs `a`, which has unit row stride, into panels of (depth, PACK_MR). */
void PK_SYMBOL(pack_a)(real *to, pk_operand a, int64_t rows, int64_t depth);
/* Packs b into panels of (depth, NR). */
void PK_SYMBOL(pack_b)(real *to, pk_operand b, int64_t depth, int64_t cols);

/* Runs the micro-kernel over a block. b is packed, or has unit column stride. */
void PK_SYMBOL(gemm_macrokernel)(const gemm_block *p);
/* Multiplies a block of up to SKINNY_ROWS rows. b stands for p->b, and has unit row stride. */
void PK_SYMBOL(gemm_skinny)(const gemm_block *p, pk_operand b);
/* Multiplies a block of one row. b stands for p->b, and has unit column stride. */
void PK_SYMBOL(gemv)(const gemm_block *p, pk_operand b);

/* Hides from the compiler where a pointer came from. It would otherwise precompute the address of
 * each row and spill those to the stack, which is slower than one addition for each row. */
VEC_INLINE real *opaque(real *pointer) {
    __asm__ volatile("" : "+r"(pointer));
    return pointer;
}

/* Fills LANES vectors with the columns of a `rows` by `cols` corner of a matrix whose rows are
 * `stride` apart, padded with zeros. */
VEC_INLINE void load_edge_columns(vec *columns, pk_floats from, int64_t stride, int rows,
                                  int cols) {
    UNROLLED for (int r = 0; r < LANES; r++) {
        columns[r] = r < rows ? vec_get(from, 0, cols) : vec_splat(0);
        if (r + 1 < rows) from.data = opaque(pk_floats_from(from, stride).data);
    }
    vec_transpose(columns);
}

/* How many columns load_columns gives. */
VEC_INLINE int columns_at_once(bool narrow) {
    return narrow ? 2 * QUAD : QUAD;
}

VEC_INLINE bool can_load_columns(pk_floats from, int64_t stride) {
    return !pk_is_narrow(from) || stride % 2 == 0;
}

/* vec_load_columns for either dtype. Two bfloat16s are transposed as one lane and then parted, so
 * their stride must be even. */
VEC_INLINE void load_columns(vec *columns, pk_floats from, int64_t stride) {
#if PK_REAL_BITS == 32
    if (pk_is_narrow(from)) {
        vec pairs[QUAD];
        vec_load_columns(pairs, from.data, stride >> 1);
        UNROLLED for (int q = 0; q < QUAD; q++) {
            columns[2 * q] = (vec)((vec_words)pairs[q] << 16);
            columns[2 * q + 1] = (vec)((vec_words)pairs[q] & 0xffff0000u);
        }
        return;
    }
#endif
    vec_load_columns(columns, from.data, stride);
}

#endif
