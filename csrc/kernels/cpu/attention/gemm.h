/* Attention's GEMMs, and the packing that they need. Every result is one chain of FMAs in order, so
 * its bits do not depend on the lane or micro-tile that it is in. */
#ifndef PK_ATTENTION_GEMM_H
#define PK_ATTENTION_GEMM_H

#include "cpu/rows.h"
#include "cpu/vec_floats.h"
#include "prefetcher.h"

enum {
    /* A micro-tile is ATTN_MR rows of at most ATTN_NR_VECTORS vectors. */
    ATTN_MR = VEC_BYTES == 64 ? 8 : 4,
    ATTN_NR_VECTORS = 3,
    /* Queries are rounded up to this, which is whole vectors and whole micro-tiles. */
    QUERY_GRAIN = LANES > ATTN_MR ? LANES : ATTN_MR,
    /* At most 32, since a lane_int must have a bit for each query of a tile. */
    TILE_QUERIES = 3 * QUERY_GRAIN < 32 ? 3 * QUERY_GRAIN : 32,
    TILE_VECTORS = TILE_QUERIES / LANES,
};

/* Up to TILE_QUERIES queries of one head, and the `keys` keys from `key` on. The tile's query r
 * does not see its key i if i > r + diagonal, and the GEMMs skip most such pairs. */
typedef struct {
    int64_t head, query, key, keys, diagonal;
    int queries;
    prefetch_queue *ahead;
} query_tile;

/* How many of the tile's keys the causal order shows to any of its first `queries` queries. */
static inline int64_t keys_before(const query_tile *t, int queries) {
    return imin(imax(queries + t->diagonal, 0), t->keys);
}

static inline int query_vectors(const query_tile *t) {
    return (int)round_up(t->queries, QUERY_GRAIN) / LANES;
}

/* How many keys have a score in vector h of the queries. Those past the tile's count as masked. */
static inline int64_t scored_keys(const query_tile *t, int h) {
    return round_up(keys_before(t, (int)round_up((h + 1) * LANES, QUERY_GRAIN)), ATTN_MR);
}

/* One value for each query of a tile. */
typedef union {
    vec vector[TILE_VECTORS];
    real lane[TILE_QUERIES];
} panel_row;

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

/* A matrix in scratch, whose rows of `width` are padded with zeros to whole vectors. */
typedef struct {
    vec *data;
    int64_t width;
} packed_matrix;

static inline int64_t row_vectors(packed_matrix m) {
    return (uint64_t)(m.width + LANES - 1) / LANES;
}

static inline packed_matrix packed_from_row(packed_matrix m, int64_t first) {
    return (packed_matrix){m.data + first * row_vectors(m), m.width};
}

/* Packs scale * the `rows` rows of `from`, and then zeros up to `height` rows. Returns whether all
 * are finite. */
#define attention_pack PK_SYMBOL(attention_pack)
bool attention_pack(packed_matrix to, const strided_rows *from, int64_t rows, int64_t height,
                    real scale);

/* Row i of `to` = row i of `from` * scales[i * step] + 0. Adding 0 turns -0 into +0, as the term of
 * a masked key would, so that the sign of a zero does not depend on whether there were such keys.
 * Returns whether all of `from` is finite. */
#define attention_unpack PK_SYMBOL(attention_unpack)
bool attention_unpack(const strided_rows *to, packed_matrix from, int64_t rows, const real *scales,
                      int step);

/* Lane r of to[d] = from(r, d), for `vectors` * LANES rows. It writes to[d] for d up to the next
 * multiple of QUAD. */
#define attention_transpose PK_SYMBOL(attention_transpose)
void attention_transpose(panel_row *to, packed_matrix from, int vectors);

/* Lane r of scores[i] = the sum over d of x(i, d) * lane r of columns[d], for the scored_keys. */
#define attention_score PK_SYMBOL(attention_score)
void attention_score(panel_row *scores, packed_matrix x, const panel_row *columns,
                     const query_tile *t);

/* Row r of `sums` = the sum over keys i of lane r of weights[i] * row i of x. It writes whole
 * micro-tiles. */
#define attention_sum_keys PK_SYMBOL(attention_sum_keys)
void attention_sum_keys(vec *sums, const panel_row *weights, packed_matrix x, const query_tile *t);

/* Row i of `sums` += the sum over queries r of lane r of weights[i] * row r of x. It adds to whole
 * micro-tiles. */
#define attention_sum_queries PK_SYMBOL(attention_sum_queries)
void attention_sum_queries(vec *sums, const panel_row *weights, packed_matrix x,
                           const query_tile *t);

#endif
