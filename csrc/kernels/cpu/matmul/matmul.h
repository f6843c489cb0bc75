/* A GEMM in the manner of GotoBLAS and BLIS, and in their words.
 *
 *   plan.c         cuts a product into blocks of mc x nc results and kc terms, which fit the caches
 *   matmul.c       gives the blocks to the threads, and task.c runs them
 *   pack.c         where it pays, packs `a` into panels of MR rows, and b into panels of NR columns
 *   microkernel.c  multiplies two panels, with the MR x NR micro-tile of sums in registers
 *   skinny.c       handles products with too few rows for packing to pay
 *   gemv.c         multiplies one row by a large matrix that is not transposed
 *
 * A narrow operand is widened as it is packed or streamed, so the micro-kernel sees only `real`. */
#ifndef PK_MATMUL_H
#define PK_MATMUL_H

#include "cpu/map/map.h"
#include "cpu/map/chain.h"
#include "cpu/vec_floats.h"
#include "prefetcher.h"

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

/* A step of the epilogue that is applied while the sums are in registers. */
typedef struct {
    pk_link_kind kind;
    matrix other; /* a ReLU has none */
} gemm_link;

/* Every shape of micro-tile has its own code for each link, so only common kinds are links. */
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
PK_INLINE void store_sums(const gemm_block *p, int64_t row, int64_t col, int lanes, vec sums) {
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
PK_INLINE pk_floats elements_from(pk_operand x, bool narrow, int64_t i, int64_t j) {
    const pk_floats first = {x.data, narrow ? PK_BF16 : PK_REAL};
    return pk_floats_from(first, i * x.row_stride + j * x.col_stride);
}

/* The rows in the next panel of `a`. A micro-tile of under four rows has too few independent sums
 * to hide the latency of an FMA, so the last panels are cut to avoid a short remainder. */
static inline int a_panel_rows(int64_t rows_left) {
    if (rows_left <= MR) return (int)rows_left;
    return rows_left <= 9 || rows_left == 13 || rows_left == 14 ? 4 : MR;
}

static inline int64_t packed_a_panel_size(int64_t depth) {
    return odd_lines(depth * PACK_MR);
}

/* Packs `a`, which has unit row stride, into panels of (depth, PACK_MR). */
#define gemm_pack_a PK_SYMBOL(gemm_pack_a)
void gemm_pack_a(real *to, pk_operand a, int64_t rows, int64_t depth);

/* Packs b into panels of (depth, NR). */
#define gemm_pack_b PK_SYMBOL(gemm_pack_b)
void gemm_pack_b(real *to, pk_operand b, int64_t depth, int64_t cols);

/* Runs the micro-kernel over a block. b is packed, or has unit column stride. */
#define gemm_macrokernel PK_SYMBOL(gemm_macrokernel)
void gemm_macrokernel(const gemm_block *p);

/* Multiplies a block of up to SKINNY_ROWS rows. b stands for p->b, and has unit row stride. */
#define gemm_skinny PK_SYMBOL(gemm_skinny)
void gemm_skinny(const gemm_block *p, pk_operand b);

/* Multiplies a block of one row. b stands for p->b, and has unit column stride. */
#define gemv PK_SYMBOL(gemv)
void gemv(const gemm_block *p, pk_operand b);

/* Hides from the compiler where a pointer came from. It would otherwise precompute the address of
 * each row and spill those to the stack, which is slower than one addition for each row. */
PK_INLINE real *opaque(real *pointer) {
    __asm__ volatile("" : "+r"(pointer));
    return pointer;
}

/* Fills LANES vectors with the columns of a `rows` by `cols` corner of a matrix whose rows are
 * `stride` apart, padded with zeros. */
PK_INLINE void load_edge_columns(vec *columns, pk_floats from, int64_t stride, int rows, int cols) {
    UNROLLED for (int r = 0; r < LANES; r++) {
        columns[r] = r < rows ? vec_get(from, 0, cols) : vec_splat(0);
        if (r + 1 < rows) from.data = opaque(pk_floats_from(from, stride).data);
    }
    vec_transpose(columns);
}

/* How many columns load_columns gives. */
PK_INLINE int columns_at_once(bool narrow) {
    return narrow ? 2 * QUAD : QUAD;
}

PK_INLINE bool can_load_columns(pk_floats from, int64_t stride) {
    return !pk_is_narrow(from) || stride % 2 == 0;
}

/* vec_load_columns for either dtype. Two bfloat16s are transposed as one lane and then parted, so
 * their stride must be even. */
PK_INLINE void load_columns(vec *columns, pk_floats from, int64_t stride) {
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
