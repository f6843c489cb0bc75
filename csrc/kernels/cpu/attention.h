/* What attention and its gradient share. Each lane of a panel row is one query, and every sum over
 * keys runs down one lane in key order. A masked key adds an exact zero or is skipped, so a query's
 * bits are the same under any padding, packing or chunking. */
#ifndef PK_ATTENTION_H
#define PK_ATTENTION_H

#include "attention_gemm.h"
#include "scratch.h"
#include "shared/dropout.h"

typedef struct {
    const pk_tensor *q, *k, *v, *mask, *bias, *stats;
    int64_t batch, heads, kv_heads, queries, keys, dim, vdim;
    real scale;
    bool causal, has_dropout;
    pk_dropout dropout;
    int max_threads;
    void *scratch;
} problem;

/* The problem in the arguments of either kernel. It reads no tensor's data, so that a scratch
 * function can use it, and leaves dropout to prepare_dropout. */
#define PROBLEM_OF(args)                                                                           \
    with_sizes((problem){.q = (args)->q,                                                           \
                         .k = (args)->k,                                                           \
                         .v = (args)->v,                                                           \
                         .mask = (args)->mask,                                                     \
                         .bias = (args)->bias,                                                     \
                         .stats = (args)->stats,                                                   \
                         .heads = (args)->heads,                                                   \
                         .kv_heads = (args)->kv_heads,                                             \
                         .scale = (args)->scale,                                                   \
                         .causal = (args)->causal,                                                 \
                         .max_threads = (args)->threads,                                           \
                         .scratch = (args)->scratch})

static inline problem with_sizes(problem p) {
    p.batch = p.q->shape[0], p.queries = p.q->shape[1], p.keys = p.k->shape[1];
    p.dim = p.q->shape[2] / p.heads, p.vdim = p.v->shape[2] / p.kv_heads;
    return p;
}

static inline void prepare_dropout(problem *p, const pk_tensor *key, int64_t stream, double rate) {
    const int64_t *words = key->data;
    p->has_dropout = words != NULL;
    if (words) p->dropout = pk_dropout_prepare(words[0], words[1], stream, rate);
}

/* One head's (time, dim) part of t, which has `heads` of them. They are numbered across the batch.
 */
static inline strided_rows split_head(const pk_tensor *t, int64_t heads, int64_t head) {
    int64_t offset = head / heads * t->strides[0] + head % heads * (t->shape[2] / heads);
    return (strided_rows){pk_floats_from(floats_of(t), offset), t->strides[1]};
}

/* How many heads share one head of k and v. */
static inline int64_t group_size(const problem *p) {
    return p->heads / p->kv_heads;
}

/* A head's part of q, of out or of their gradients. */
static inline strided_rows head_of(const problem *p, const pk_tensor *t, int64_t head) {
    return split_head(t, p->heads, head);
}

/* The part of k, of v or of their gradients that a head shares with its group. */
static inline strided_rows kv_head_of(const problem *p, const pk_tensor *t, int64_t head) {
    return split_head(t, p->kv_heads, head / group_size(p));
}

static inline panel_row *alloc_rows(scratch_allocator *s, int64_t count) {
    return scratch_alloc(s, count, sizeof(panel_row));
}

static inline packed_matrix alloc_packed(scratch_allocator *s, int64_t height, int64_t width) {
    packed_matrix p = {NULL, height, width};
    p.rows = alloc_rows(s, packed_size(p));
    return p;
}

/* Room for transpose_panel and store_transposed: one panel row for each of `width` columns. */
static inline panel_row *alloc_transposed(scratch_allocator *s, int64_t width) {
    return alloc_rows(s, round_up(width, ATTN_NR));
}

/* The keys, plus room to round a tile's key count up wherever its first key is. */
static inline int64_t padded_keys(const problem *p) {
    return p->keys + ATTN_MIN_MR - 1;
}

/* Up to ATTN_NR queries of one head, and the `keys` keys from `key` on, which include every key
 * that any of them sees. The keys that round_up_rows adds to those count as masked. */
typedef struct {
    int64_t head, query, key, keys;
    int queries;
} query_tile;

/* The two saved statistics of each of a tile's queries. */
static inline real *stats_of(const problem *p, query_tile t) {
    return (real *)p->stats->data + 2 * (t.head * p->queries + t.query);
}

enum { KEYS_AT_ONCE = EXP_VECTORS / ATTN_NR_VECTORS };

/* terms[i][h] = exp(score - max) for the next KEYS_AT_ONCE keys. Masked lanes hold garbage. */
VEC_INLINE void exponentiate(vec terms[][ATTN_NR_VECTORS], const panel_row *scores,
                             const panel_row *max) {
    vec v[EXP_VECTORS];
    UNROLLED for (int i = 0; i < EXP_VECTORS; i++) {
        v[i] = scores[i / ATTN_NR_VECTORS].vector[i % ATTN_NR_VECTORS] -
               max->vector[i % ATTN_NR_VECTORS];
    }
    vec_exps(v, EXP_VECTORS);
    UNROLLED for (int i = 0; i < EXP_VECTORS; i++) terms[i / ATTN_NR_VECTORS][i % ATTN_NR_VECTORS] =
        v[i];
}

VEC_INLINE vec if_visible(const panel_row *visible, int h, vec x) {
    return (vec)((vec_mask)x & visible->mask[h]);
}

static inline uint64_t dropout_index(const problem *p, query_tile t) {
    return ((uint64_t)t.head * p->queries + t.query) * p->keys + t.key;
}

static inline void apply_dropout(const problem *p, query_tile t, panel_row *weights) {
    uint32_t low[ATTN_NR], high[ATTN_NR];
    for (int r = 0; r < ATTN_NR; r++) {
        uint64_t index = dropout_index(p, t) + r * p->keys;
        low[r] = (uint32_t)index, high[r] = (uint32_t)(index >> 32);
    }
    const pk_dropout d = p->dropout;
    for (int64_t i = 0; i < t.keys; i++) {
        _Pragma("GCC unroll 1") for (int r = 0; r < ATTN_NR; r++) {
            weights[i].lane[r] *= pk_dropout_factor(d, low[r], high[r]);
            high[r] += ++low[r] == 0;
        }
    }
}

/* sums[d] = the sum over visible keys i of x(i, d) * weights[i]. A masked key has weight 0, which
 * removes it unless its row of x holds an infinity or a NaN. So if a sum is not finite, all are
 * computed again with the masked keys skipped. */
static inline void sum_over_keys(panel_row *sums, packed_matrix x, const panel_row *weights,
                                 const panel_row *visible, int64_t keys) {
    attention_gemm_tn(sums, &x, keys, weights);
    if (all_finite(sums, x.width)) return;
    memset(sums, 0, x.width * sizeof(panel_row));
    for (int64_t i = 0; i < keys; i++) {
        for (int64_t d = 0; d < x.width; d++) {
            vec factor = vec_splat(x.rows[d / ATTN_NR * x.height + i].lane[d % ATTN_NR]);
            EACH_VECTOR(h) {
                vec more = vec_fma(factor, weights[i].vector[h], sums[d].vector[h]);
                sums[d].vector[h] = vec_select(visible[i].mask[h], more, sums[d].vector[h]);
            }
        }
    }
}

/* The rough cost, for one tile, of the exponentials and of `products` matrix products. */
static inline double tile_cycles(const problem *p, int products) {
    double keys = p->keys - (p->causal ? imin(p->queries, p->keys) / 2 : 0);
    return 300 + keys * ATTN_NR_VECTORS * (15 + products * (p->dim + p->vdim) / 4);
}

/* The threads that the work can keep busy, and so the ones that need scratch. */
static inline int threads_for(const problem *p, int64_t tasks, double cycles_each) {
    return (int)imin(pk_threads_for(p->max_threads, tasks * cycles_each), tasks);
}

#endif
