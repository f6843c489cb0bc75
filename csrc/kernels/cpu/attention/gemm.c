/* The functions of gemm.h. The sums of a micro-tile stay in registers. */
#include "gemm.h"

/* Not zero in the lanes where x is an infinity or a NaN. */
PK_INLINE vec_mask unless_finite(vec x) {
    return (vec_mask)(x - x);
}

PK_INLINE bool all_zero(vec_mask mask) {
    lane_int any = 0;
    NOT_UNROLLED for (int i = 0; i < LANES; i++) any |= mask[i];
    return !any;
}

/* Runs the statements for each vector of `rows` rows of `width`, as EACH_VEC does, with `i` its
 * row. Rows are few vectors long, so the inner loop goes down a run of rows. */
#define EACH_ROW_VEC(rows, width, ...)                                                             \
    for (int64_t top = 0; top < (rows); top += TILE_QUERIES) {                                     \
        const int64_t bottom = imin(top + TILE_QUERIES, rows);                                     \
        EACH_VEC(width,                                                                            \
                 _Pragma("GCC unroll 2") for (int64_t i = top; i < bottom; i++) __VA_ARGS__);      \
    }

bool attention_pack(packed_matrix to, const strided_rows *from, int64_t rows, int64_t height,
                    real scale) {
    const strided_rows x = *from;
    const int64_t step = row_vectors(to) * LANES;
    vec_mask bad = {0};
    FOR_DTYPE_OF(x, EACH_ROW_VEC(rows, to.width, {
                     const vec v = vec_get(x.data, i * x.stride + at, lanes) * scale;
                     vec_store((real *)to.data + i * step + at, v);
                     bad |= unless_finite(v);
                 }))
    if (height > rows)
        memset(packed_from_row(to, rows).data, 0, (height - rows) * step * sizeof(real));
    return all_zero(bad);
}

bool attention_unpack(const strided_rows *to, packed_matrix from, int64_t rows, const real *scales,
                      int step) {
    const strided_rows y = *to;
    const int64_t stride = row_vectors(from) * LANES;
    vec_mask bad = {0};
    FOR_DTYPE_OF(y, EACH_ROW_VEC(rows, from.width, {
                     const vec v = vec_load((const real *)from.data + i * stride + at);
                     vec_set(y.data, i * y.stride + at, v * scales[i * step] + 0, lanes);
                     bad |= unless_finite(v);
                 }))
    return all_zero(bad);
}

void attention_transpose(panel_row *to, packed_matrix from, int vectors) {
    const int64_t stride = row_vectors(from) * LANES;
    for (int h = 0; h < vectors; h++) {
        for (int64_t d = 0; d < from.width; d += QUAD) {
            vec columns[QUAD];
            vec_load_columns(columns, (const real *)from.data + h * LANES * stride + d, stride);
            UNROLLED for (int c = 0; c < QUAD; c++) to[d + c].vector[h] = columns[c];
        }
    }
}

/* ATTN_MR rows of a product: c(i, j) = the sum over k < depth of a(i, k) * b(k, j), where a(i, k)
 * is a[i * a_row + k * a_column], and the rows of b and c are `stride` vectors apart. */
typedef struct {
    vec *c;
    const real *a;
    const vec *b;
    int64_t a_row, a_column, stride, depth;
    bool adds_to_c;
    prefetch_queue *ahead;
} gemm_rows;

PK_INLINE void microkernel(int vectors, gemm_rows g, int64_t first) {
    vec sums[ATTN_MR][ATTN_NR_VECTORS], *c = g.c + first;
    const vec *b = g.b + first;
    prefetch_lines(g.ahead, g.depth * vectors * ATTN_MR >> g.ahead->pace);
#define EACH_SUM                                                                                   \
    UNROLLED for (int i = 0; i < ATTN_MR; i++) UNROLLED for (int j = 0; j < vectors; j++)
    EACH_SUM sums[i][j] = g.adds_to_c ? c[i * g.stride + j] : (vec){0};
    for (int64_t k = 0; k < g.depth; k++, b += g.stride) {
        EACH_SUM sums[i][j] =
            vec_fma(vec_splat(g.a[i * g.a_row + k * g.a_column]), b[j], sums[i][j]);
    }
    EACH_SUM c[i * g.stride + j] = sums[i][j];
#undef EACH_SUM
}

/* Vectors `first` to `end` of the rows. Four go as 2 + 2, since one alone leaves FMA units idle. */
PK_INLINE void multiply_rows(gemm_rows g, int64_t first, int64_t end) {
    for (; end - first == 3 || end - first > 4; first += 3) microkernel(3, g, first);
    for (; end - first >= 2; first += 2) microkernel(2, g, first);
    if (first < end) microkernel(1, g, first);
}

void attention_score(panel_row *scores, packed_matrix x, const panel_row *columns,
                     const query_tile *t) {
    const int64_t stride = row_vectors(x), keys = t->keys, diagonal = t->diagonal;
    const int vectors = query_vectors(t);
    for (int64_t i = 0; i < keys; i += ATTN_MR) {
        const gemm_rows g = {scores[i].vector,
                             (const real *)(x.data + i * stride),
                             columns->vector,
                             stride * LANES,
                             1,
                             TILE_VECTORS,
                             x.width,
                             false,
                             t->ahead};
        multiply_rows(g, (imax(i - diagonal, 0) & -QUERY_GRAIN) / LANES, vectors);
    }
}

/* attention_sum_keys for vector j of the rows, with a query in each lane. It skips the padding. */
static void sum_keys_transposed(vec *sums, const panel_row *weights, packed_matrix x, int64_t j,
                                const query_tile *t) {
    const int64_t stride = row_vectors(x);
    const int vectors = query_vectors(t), width = (int)imin(x.width - j * LANES, LANES);
    panel_row columns[QUERY_GRAIN];
    int d = 0;
    for (; d < width; d += ATTN_MR) {
        /* Under a causal mask, each later vector of queries has more keys. */
        for (int64_t h = 0, done = 0; h < vectors && (h == 0 || done < t->keys); h++) {
            const int64_t keys = keys_before(t, (int)(h + 1) * LANES);
            const gemm_rows g = {columns[d].vector,
                                 (const real *)(x.data + done * stride + j) + d,
                                 weights[done].vector,
                                 1,
                                 stride * LANES,
                                 TILE_VECTORS,
                                 keys - done,
                                 h > 0,
                                 t->ahead};
            multiply_rows(g, h, vectors);
            done = keys;
        }
    }
    for (int h = 0; h < vectors; h++) {
        vec rows[LANES];
        UNROLLED for (int c = 0; c < LANES; c++) rows[c] = c < d ? columns[c].vector[h] : (vec){0};
        vec_transpose(rows);
        UNROLLED for (int r = 0; r < LANES; r++) sums[(h * LANES + r) * stride + j] = rows[r];
    }
}

/* Whether the last vector of x's rows is better summed transposed: if half of it is padding, or if
 * it is the only one, and gives a micro-tile too few sums to hide the latency of many FMAs. */
static bool transposes_last(packed_matrix x, const query_tile *t) {
    const int64_t padding = row_vectors(x) * LANES - x.width;
    const bool few_sums = row_vectors(x) == 1 && ATTN_MR < 8 && t->keys > 2 * TILE_QUERIES;
    return LANES >= ATTN_MR && t->queries > TILE_QUERIES / 2 && (padding >= ATTN_MR || few_sums);
}

void attention_sum_keys(vec *sums, const panel_row *weights, packed_matrix x, const query_tile *t) {
    const int64_t stride = row_vectors(x), end = stride - transposes_last(x, t);
    if (end < stride) sum_keys_transposed(sums, weights, x, end, t);
    for (int r = 0; r < t->queries; r += ATTN_MR) {
        const gemm_rows g = {sums + r * stride,
                             (const real *)weights + r,
                             x.data,
                             1,
                             TILE_QUERIES,
                             stride,
                             keys_before(t, r + ATTN_MR),
                             false,
                             t->ahead};
        multiply_rows(g, 0, end);
    }
}

void attention_sum_queries(vec *sums, const panel_row *weights, packed_matrix x,
                           const query_tile *t) {
    const int64_t stride = row_vectors(x), keys = t->keys;
    for (int64_t i = 0; i < keys; i += ATTN_MR) {
        const int64_t first = imax(i - t->diagonal, 0);
        const gemm_rows g = {sums + i * stride,
                             (const real *)(weights + i) + first,
                             x.data + first * stride,
                             TILE_QUERIES,
                             1,
                             stride,
                             t->queries - first,
                             true,
                             t->ahead};
        multiply_rows(g, 0, stride);
    }
}
