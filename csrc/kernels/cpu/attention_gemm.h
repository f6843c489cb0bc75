/* Attention's GEMM micro-kernels, and the packing that they need. Every result is one chain of FMAs
 * in order, so its bits do not depend on the lane or micro-tile that it is in. */
#ifndef PK_ATTENTION_GEMM_H
#define PK_ATTENTION_GEMM_H

#include "rows.h"
#include "vec_floats.h"

/* A micro-tile is ATTN_NR columns wide. A wider one would waste more lanes on a causal mask and on
 * narrow heads. Row counts are rounded up to ATTN_MIN_MR, the fewest that fill the FMA units. */
enum { ATTN_NR_VECTORS = 2, ATTN_NR = ATTN_NR_VECTORS * LANES, ATTN_MIN_MR = 4 };

/* One row of a panel: ATTN_NR values, or as many masks. */
typedef union {
    vec vector[ATTN_NR_VECTORS];
    vec_mask mask[ATTN_NR_VECTORS];
    real lane[ATTN_NR];
    lane_int flag[ATTN_NR];
} panel_row;

#define EACH_VECTOR(h) UNROLLED for (int h = 0; h < ATTN_NR_VECTORS; h++)

static inline int64_t round_up_rows(int64_t rows) {
    return (rows + ATTN_MIN_MR - 1) & -ATTN_MIN_MR;
}

/* Part of a tensor: element (i, d) is number i * stride + d of data. */
typedef struct {
    pk_floats data;
    int64_t stride;
} strided_rows;

static inline strided_rows from_row(strided_rows m, int64_t first) {
    return (strided_rows){pk_floats_from(m.data, first * m.stride), m.stride};
}

static inline strided_rows from_column(strided_rows m, int64_t first) {
    return (strided_rows){pk_floats_from(m.data, first), m.stride};
}

/* Compiles the statement once for each dtype of the rows `m`, so that its loops do not test it. */
#define FOR_DTYPE_OF(m, ...)                                                                       \
    if (pk_is_narrow((m).data)) {                                                                  \
        __VA_ARGS__;                                                                               \
    } else {                                                                                       \
        __VA_ARGS__;                                                                               \
    }

/* A matrix packed into panels of ATTN_NR columns, so that every stride in a product is a constant.
 * Element (i, d) is rows[d / ATTN_NR * height + i].lane[d % ATTN_NR]. */
typedef struct {
    panel_row *rows;
    int64_t height, width;
} packed_matrix;

/* In panel rows. */
static inline int64_t packed_size(packed_matrix p) {
    return ceil_div(p.width, ATTN_NR) * p.height;
}

static inline packed_matrix packed_from_row(packed_matrix p, int64_t first) {
    return (packed_matrix){p.rows + first, p.height, p.width};
}

VEC_INLINE void pack_row(packed_matrix to, pk_floats x, real scale) {
    const int64_t rest = to.width % ATTN_NR, whole = to.width - rest;
    panel_row *s = to.rows;
    for (int64_t d = 0; d < whole; d += ATTN_NR, s += to.height)
        EACH_VECTOR(h) s->vector[h] = vec_get(x, d + h * LANES, LANES) * scale;
    if (!rest) return;
    EACH_VECTOR(h) {
        int lanes = (int)imin(LANES, rest - h * LANES);
        s->vector[h] = lanes > 0 ? vec_get(x, whole + h * LANES, lanes) * scale : (vec){0};
    }
}

/* Packs scale * rows `begin` to `end` of `from` into the same rows of `to`. `from` has `rows` rows,
 * and zeros stand for those past them. */
VEC_INLINE void pack_range(packed_matrix to, strided_rows from, int64_t rows, real scale,
                           int64_t begin, int64_t end) {
    FOR_DTYPE_OF(from, {
        for (int64_t i = begin; i < imin(rows, end); i++)
            pack_row(packed_from_row(to, i), from_row(from, i).data, scale);
    })
    begin = imax(begin, rows);
    for (int64_t top = 0; begin < end && top < packed_size(to); top += to.height)
        memset(to.rows + top + begin, 0, (end - begin) * sizeof(panel_row));
}

/* Fills all of `to`. */
VEC_INLINE void pack_rows(packed_matrix to, strided_rows from, int64_t rows, real scale) {
    pack_range(to, from, rows, scale, 0, to.height);
}

/* Adding 0 turns -0 into +0, as the term of a masked key would. The sign of a zero result then does
 * not depend on whether there were masked keys. */
static inline void unpack_rows(strided_rows to, packed_matrix from, int64_t rows) {
    FOR_DTYPE_OF(to, {
        for (int64_t i = 0; i < rows; i++) {
            EACH_VEC(from.width, {
                const panel_row *s = from.rows + (uint64_t)at / ATTN_NR * from.height + i;
                vec_set(to.data, i * to.stride + at,
                        s->vector[(uint64_t)at / LANES % ATTN_NR_VECTORS] + 0, lanes);
            });
        }
    })
}

/* Lane r of to[d] = from(r, d), where `from` has ATTN_NR rows. It writes to[d] for d up to the next
 * multiple of QUAD. */
static inline void transpose_panel(panel_row *to, packed_matrix from) {
    for (uint64_t d = 0; d < (uint64_t)from.width; d += QUAD) {
        EACH_VECTOR(h) {
            vec columns[QUAD];
            const panel_row *top = from.rows + d / ATTN_NR * ATTN_NR + h * LANES;
            vec_load_columns(columns, (const real *)top + d % ATTN_NR, ATTN_NR);
            UNROLLED for (int c = 0; c < QUAD; c++) to[d + c].vector[h] = columns[c];
        }
    }
}

/* to(r, d) = lane r of from[d] * lane r of scale, plus 0 as in unpack_rows. It reads from[d] for d
 * up to the next multiple of LANES. */
static inline void store_transposed(strided_rows to, const panel_row *from, const panel_row *scale,
                                    int rows, int64_t width) {
    FOR_DTYPE_OF(to, {
        for (int r = 0; r < rows; r += QUAD) {
            EACH_VEC(width, {
                vec v[QUAD];
                vec_load_columns(v, (const real *)(from + at) + r, ATTN_NR);
                UNROLLED for (int c = 0; c < QUAD; c++) {
                    if (r + c >= rows) break;
                    vec scaled = vec_fill_tail(v[c], lanes, 0) * scale->lane[r + c] + 0;
                    vec_set(to.data, (r + c) * to.stride + at, scaled, lanes);
                }
            });
        }
    })
}

/* x - x is +0 for a finite x, and NaN otherwise. */
static inline bool all_finite(const panel_row *s, int64_t count) {
    vec_mask bad = {0};
    for (int64_t i = 0; i < count; i++)
        EACH_VECTOR(h) bad |= (vec_mask)(s[i].vector[h] - s[i].vector[h]);
    lane_int any = 0;
    UNROLLED for (int i = 0; i < LANES; i++) any |= bad[i];
    return !any;
}

/* c = a @ b, or c += a @ b if `add`, for round_up_rows(count) rows of `a`. */
#define attention_gemm_nn PK_SYMBOL(attention_gemm_nn)
void attention_gemm_nn(panel_row *c, const packed_matrix *a, int64_t count, const panel_row *b,
                       bool add);

/* c = a.T @ b, over `count` rows of `a` and b. It writes round_up_rows(a->width) rows of c. */
#define attention_gemm_tn PK_SYMBOL(attention_gemm_tn)
void attention_gemm_tn(panel_row *c, const packed_matrix *a, int64_t count, const panel_row *b);

#endif
