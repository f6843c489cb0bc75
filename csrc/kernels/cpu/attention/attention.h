/* What attention and its gradient share. Each lane of a panel row is one query, and every sum over
 * keys runs down one lane in key order. A masked key adds an exact zero or is skipped, so a query's
 * bits are the same under any padding, packing or chunking. */
#ifndef PK_ATTENTION_H
#define PK_ATTENTION_H

#include "gemm.h"
#include "cpu/scratch.h"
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

/* The (time, dim) part of t for one of its `heads`, which are numbered across the batch. */
static inline strided_rows split_head(const pk_tensor *t, int64_t heads, int64_t head) {
    int64_t offset = head / heads * t->strides[0] + head % heads * (t->shape[2] / heads);
    return (strided_rows){pk_floats_from(floats_of(t), offset), t->strides[1]};
}

/* A group is the heads that share one head of k and v. Groups too are numbered across the batch. */
static inline int64_t count_groups(const problem *p) {
    return p->batch * p->kv_heads;
}

static inline int64_t group_size(const problem *p) {
    return p->heads / p->kv_heads;
}

/* A tile's rows of q, of out or of their gradients. */
static inline strided_rows queries_of(const problem *p, const pk_tensor *t,
                                      const query_tile *tile) {
    return from_row(split_head(t, p->heads, tile->head), tile->query);
}

/* A group's part of k, of v or of their gradients, from key `first` on. */
static inline strided_rows keys_of(const problem *p, const pk_tensor *t, int64_t group,
                                   int64_t first) {
    return from_row(split_head(t, p->kv_heads, group), first);
}

/* An empty queue. A head takes at least keys / 4 FMAs for each vector that it reads or writes.
 * Small inputs are in the caches already, and so are small outputs, unless other cores have read
 * them. */
static inline prefetch_queue new_queue(const problem *p, int threads) {
    const bool large = imax(pk_size(p->q), pk_size(p->k)) > CACHED_ELEMENTS;
    return (prefetch_queue){.pace = 63 - __builtin_clzll(p->keys / 4 * (LINE_REALS / LANES) | 4),
                            .takes_inputs = large,
                            .takes_outputs = large || threads > 1};
}

/* Queues the first rows of a head, up to as many as L2 can keep until they are needed. */
static inline void enqueue(prefetch_queue *queue, strided_rows m, int64_t rows, int64_t width,
                           bool is_output) {
    const int64_t size = pk_itemsize(m.data.dtype);
    queue->runs[queue->count++] = (struct prefetch_run){m.data.data, imin(rows, 256),
                                                        m.stride * size, width * size, is_output};
}

static inline void will_read(prefetch_queue *queue, strided_rows m, int64_t rows, int64_t width) {
    if (queue->takes_inputs) enqueue(queue, m, rows, width, false);
}

static inline void will_write(prefetch_queue *queue, strided_rows m, int64_t rows, int64_t width) {
    if (queue->takes_outputs) enqueue(queue, m, rows, width, true);
}

static inline panel_row *alloc_panel(scratch_allocator *s, int64_t rows) {
    return scratch_alloc(s, round_up(rows, LANES), sizeof(panel_row));
}

static inline packed_matrix alloc_packed(scratch_allocator *s, int64_t height, int64_t width) {
    packed_matrix m = {NULL, width};
    m.data = scratch_alloc(s, height * row_vectors(m), sizeof(vec));
    return m;
}

/* A count of keys, plus room for a whole last micro-tile wherever a tile's first key is. */
static inline int64_t padded(int64_t keys) {
    return keys + ATTN_MR - 1;
}

static inline int64_t tiles_in_head(const problem *p) {
    return ceil_div(p->queries, TILE_QUERIES);
}

/* A group's tiles are numbered by head, and then by query. */
static inline int64_t tiles_in_group(const problem *p) {
    return group_size(p) * tiles_in_head(p);
}

/* The two saved statistics of each of a tile's queries. */
static inline real *stats_of(const problem *p, const query_tile *t) {
    return (real *)p->stats->data + 2 * (t->head * p->queries + t->query);
}

/* terms[j] = exp(score - max) for vector h of the next EXP_VECTORS keys. Masked lanes are junk. */
PK_INLINE void exponentiate(vec *terms, const panel_row *scores, int h, vec max) {
    UNROLLED for (int j = 0; j < EXP_VECTORS; j++) terms[j] = scores[j].vector[h] - max;
    vec_exps(terms, EXP_VECTORS);
}

static inline uint64_t dropout_index(const problem *p, const query_tile *t) {
    return ((uint64_t)t->head * p->queries + t->query) * p->keys + t->key;
}

static inline void apply_dropout(const problem *p, const query_tile *t, panel_row *weights) {
    enum { AT_ONCE = QUERY_GRAIN };
    const pk_dropout d = p->dropout;
    for (int first = 0; first < t->queries; first += AT_ONCE) {
        uint32_t low[AT_ONCE], high[AT_ONCE];
        for (int r = 0; r < AT_ONCE; r++) {
            uint64_t index = dropout_index(p, t) + (first + r) * p->keys;
            low[r] = (uint32_t)index, high[r] = (uint32_t)(index >> 32);
        }
        for (int64_t i = 0, keys = keys_before(t, first + AT_ONCE); i < keys; i++) {
            NOT_UNROLLED for (int r = 0; r < AT_ONCE; r++) {
                weights[i].lane[first + r] *= pk_dropout_factor(d, low[r], high[r]);
                high[r] += ++low[r] == 0;
            }
        }
    }
}

/* The rough cost, for one tile, of the exponentials and of `products` matrix products. */
static inline double tile_cycles(const problem *p, int products) {
    double keys = p->keys - (p->causal ? imin(p->queries, p->keys) / 2 : 0);
    return 300 + keys * TILE_VECTORS * (15 + products * (p->dim + p->vdim) / 4);
}

/* The threads that the work can keep busy, and so the ones that need scratch. */
static inline int threads_for(const problem *p, int64_t tasks, double cycles_each) {
    return (int)imin(pk_threads_for(p->max_threads, tasks * cycles_each), tasks);
}

#endif
