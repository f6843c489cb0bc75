/* What attention and its gradient share. Each lane of a strip is one query, and every sum over keys
 * runs down a lane in key order. A masked key adds an exact zero or is skipped, so a query's bits
 * are the same under any padding, packing or chunking. */
#ifndef PK_ATTENTION_H
#define PK_ATTENTION_H

#include "strips.h"
#include "shared/dropout.h"

typedef struct {
    const pk_call *call;
    const pk_tensor *q, *k, *v, *mask;
    int64_t batch, heads, queries, keys, dim, vdim;
    real scale;
    bool causal, drops;
    pk_dropout dropout;
} problem;

/* The sizes alone, as a scratch function needs them. q is input number `first`. */
static inline problem read_sizes(const pk_call *call, int first) {
    problem p = {.call = call, .heads = call->param[0].i, .causal = call->param[1].i != 0};
    p.q = &call->in[first], p.k = p.q + 1, p.v = p.q + 2, p.mask = &call->in[call->n_in - 2];
    p.batch = p.q->shape[0], p.queries = p.q->shape[1], p.keys = p.k->shape[1];
    p.dim = p.q->shape[2] / p.heads, p.vdim = p.v->shape[2] / p.heads;
    p.scale = p.dim ? 1 / sqrt((double)p.dim) : 1;
    return p;
}

static inline problem read_problem(const pk_call *call, int first) {
    problem p = read_sizes(call, first);
    const int64_t *key = call->in[call->n_in - 1].data;
    p.drops = key != NULL;
    if (key) p.dropout = pk_dropout_prepare(key[0], key[1], call->param[3].i, call->param[2].f);
    return p;
}

/* One head's (time, dim) part of t. Heads are numbered across the batch. */
static inline matrix head_of(const problem *p, const pk_tensor *t, int64_t head) {
    int64_t offset = head / p->heads * t->strides[0] + head % p->heads * (t->shape[2] / p->heads);
    return (matrix){(real *)t->data + offset, t->strides[1]};
}

/* Hands out a thread's scratch in order. With no base it only counts. */
typedef struct {
    strip *base;
    int64_t used;
} carver;

static inline strip *carve(carver *c, int64_t strips) {
    c->used += strips + (strips & 1); /* whole cache lines on every ISA */
    return c->base ? c->base + c->used - strips - (strips & 1) : NULL;
}

static inline panel carve_panel(carver *c, int64_t height, int64_t width) {
    panel p = {NULL, height, width};
    p.strips = carve(c, strips_in(p));
    return p;
}

/* One strip for each of a head's columns, with room for a transpose. */
static inline strip *carve_columns(carver *c, int64_t width) {
    return carve(c, groups_of(STRIP, width) * STRIP);
}

/* With room for a block's last bunch, wherever its first key is. */
static inline int64_t key_rows(const problem *p) {
    return p->keys + BUNCH - 1;
}

/* Up to STRIP queries of one head, and the run of keys outside which they see none. Work goes on to
 * the end of the last bunch, over keys that count as unseen. */
typedef struct {
    int64_t head, query, key, keys;
    int queries;
} block;

static inline const uint8_t *mask_row(const problem *p, int64_t head, int64_t query) {
    const int64_t *strides = p->mask->strides;
    return (const uint8_t *)p->mask->data + head / p->heads * strides[0] +
           head % p->heads * strides[1] + query * strides[2];
}

static inline bool any_sees(const problem *p, const uint8_t *mask, int queries, int64_t key) {
    const int64_t *strides = p->mask->strides;
    uint8_t any = 0;
    for (int r = 0; r < (strides[2] ? queries : 1); r++)
        any |= mask[r * strides[2] + key * strides[3]];
    return any;
}

static inline block find_block(const problem *p, int64_t head, int64_t query, int queries) {
    int64_t first = 0, end = p->causal ? query + queries + p->keys - p->queries : p->keys;
    if (p->mask->data) {
        const uint8_t *mask = mask_row(p, head, query);
        while (first < end && !any_sees(p, mask, queries, first)) first++;
        while (first < end && !any_sees(p, mask, queries, end - 1)) end--;
    }
    return (block){head, query, first, end > first ? end - first : 0, queries};
}

/* Lane r of seen[i] is all ones if the block's query r sees its key i. */
static inline void mark_seen(const problem *p, block b, strip *seen) {
    strip present;
    EACH_PART(h) present.mask[h] = vec_first(b.queries - h * LANES);
    /* All of the block's queries see its keys below `open`, and one fewer sees each key after. */
    int64_t open = p->causal ? b.query + p->keys - p->queries + 1 - b.key : b.keys;
    for (int64_t i = 0; i < b.keys; i++) {
        EACH_PART(h) {
            seen[i].mask[h] = present.mask[h];
            if (i >= open) seen[i].mask[h] &= ~vec_first((int)(i - open) + 1 - h * LANES);
        }
    }
    for (int64_t i = b.keys; i % BUNCH; i++) seen[i] = (strip){.flag = {0}};
    if (!p->mask->data) return;
    const int64_t per_query = p->mask->strides[2], per_key = p->mask->strides[3];
    const uint8_t *mask = mask_row(p, b.head, b.query) + b.key * per_key;
    for (int64_t i = 0; i < b.keys; i++, mask += per_key) {
        if (per_query == 0 && !*mask) seen[i] = (strip){.flag = {0}};
        for (int r = 0; per_query && r < b.queries; r++)
            seen[i].flag[r] &= -(lane_int)(mask[r * per_query] != 0);
    }
}

enum { KEYS_AT_ONCE = EXPS / PARTS };

/* terms[i][h] = exp(score - most) for the next KEYS_AT_ONCE keys. Unseen lanes hold anything. */
VEC_INLINE void exponentiate(vec terms[][PARTS], const strip *scores, const strip *most) {
    vec v[EXPS];
    UNROLLED for (int i = 0; i < EXPS; i++) {
        v[i] = scores[i / PARTS].part[i % PARTS] - most->part[i % PARTS];
    }
    vec_exps(v, EXPS);
    UNROLLED for (int i = 0; i < EXPS; i++) terms[i / PARTS][i % PARTS] = v[i];
}

VEC_INLINE vec if_seen(const strip *seen, int part, vec x) {
    return (vec)((vec_mask)x & seen->mask[part]);
}

static inline uint64_t dropout_index(const problem *p, block b) {
    return ((uint64_t)b.head * p->queries + b.query) * p->keys + b.key;
}

static inline void drop_strips(const problem *p, block b, strip *weights) {
    uint32_t low[STRIP], high[STRIP];
    for (int r = 0; r < STRIP; r++) {
        uint64_t index = dropout_index(p, b) + r * p->keys;
        low[r] = (uint32_t)index, high[r] = (uint32_t)(index >> 32);
    }
    const pk_dropout d = p->dropout;
    for (int64_t i = 0; i < b.keys; i++) {
        _Pragma("GCC unroll 1") for (int r = 0; r < STRIP; r++) {
            weights[i].lane[r] *= pk_dropout_factor(d, low[r], high[r]);
            high[r] += ++low[r] == 0;
        }
    }
}

/* sums[d] = the sum over seen keys i of rows(i, d) * weights[i]. Unseen keys have weight 0, which
 * is enough unless one holds an infinity or a NaN: then the sum is taken again without them. */
static inline void sum_over_keys(strip *sums, panel rows, const strip *weights, const strip *seen,
                                 int64_t keys) {
    times_columns(sums, &rows, keys, weights);
    if (all_finite(sums, rows.width)) return;
    memset(sums, 0, rows.width * sizeof(strip));
    for (int64_t i = 0; i < keys; i++) {
        for (int64_t d = 0; d < rows.width; d++) {
            vec factor = vec_splat(rows.strips[d / STRIP * rows.height + i].lane[d % STRIP]);
            EACH_PART(h) {
                vec more = vec_fma(factor, weights[i].part[h], sums[d].part[h]);
                sums[d].part[h] = vec_select(seen[i].mask[h], more, sums[d].part[h]);
            }
        }
    }
}

/* About what `products` matrix products and the exponentials cost for a strip of queries. */
static inline double block_cycles(const problem *p, int products) {
    double keys = p->keys - (p->causal ? at_most(p->queries, p->keys) / 2 : 0);
    return 300 + keys * PARTS * (15 + products * (p->dim + p->vdim) / 4);
}

/* The threads that the work can keep busy, and so the ones that need scratch. */
static inline int threads_for(const problem *p, int64_t tasks, double cycles_each) {
    return (int)at_most(pk_threads_for(p->call->threads, tasks * cycles_each), tasks);
}

#endif
