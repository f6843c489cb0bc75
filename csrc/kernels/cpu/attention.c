/* stats holds each query's largest score, and 1 / the sum of its exponentials (0 if it sees no
 * key). */
#include "attention.h"

typedef struct {
    strip *q, *out, *weights, *seen, *packed_k, *packed_v, *k_strips;
    matrix k, v;
    int64_t strips;
} workspace;

static workspace lay_out(const problem *p, strip *base) {
    carver c = {base, 0};
    workspace w = {0};
    w.q = carve(&c, p->dim);
    w.k_strips = carve(&c, p->dim);
    w.out = carve(&c, p->vdim + 1); /* so that the scratch is never empty, and has an address */
    w.weights = carve(&c, p->keys);
    w.seen = carve(&c, p->keys);
    w.packed_k = carve(&c, p->keys * packed_strips(p, p->dim));
    w.packed_v = carve(&c, p->keys * packed_strips(p, p->vdim));
    w.strips = c.used;
    return w;
}

static real *stats_of(const problem *p, block b) {
    return (real *)p->call->out[1].data + 2 * (b.head * p->queries + b.query);
}

static void attend_strip(const problem *p, const workspace *w, block b) {
    strip *weights = w->weights, *seen = w->seen, most, inverse;
    mark_seen(p, b, seen);
    load_transposed(w->q, from_row(head_of(p, p->q, b.head), b.query), b.queries, p->dim, p->scale);
    multiply(weights, b.keys, from_row(w->k, b.key), w->q, p->dim, false);

    const vec lowest = vec_splat(-INFINITY), zero = {0};
    EACH_HALF(h) most.half[h] = lowest;
    for (int64_t i = 0; i < b.keys; i++) {
        EACH_HALF(h) {
            vec score = vec_select(seen[i].mask[h], weights[i].half[h], lowest);
            most.half[h] = vec_larger(most.half[h], score);
        }
    }
    strip sum = exponentiate(weights, seen, b.keys, most);
    EACH_HALF(h) inverse.half[h] = vec_select(sum.half[h] == 0, zero, 1 / sum.half[h]);
    real *stats = stats_of(p, b);
    for (int r = 0; r < b.queries; r++) *stats++ = most.lane[r], *stats++ = inverse.lane[r];

    if (p->drops) drop_strips(p, b, weights);
    sum_over_keys(w->out, p->vdim, from_row(w->v, b.key), weights, seen, b.keys);
    matrix out = from_row(head_of(p, &p->call->out[0], b.head), b.query);
    store_transposed(out, w->out, inverse, b.queries, p->vdim);
}

/* The same arithmetic for a lone query, as in sampling a token. Its lanes are keys for the scores,
 * then the values' columns. */
static void attend_one(const problem *p, const workspace *w, block b) {
    real *q = (real *)w->q, *weights = (real *)w->weights, *sums = (real *)w->out;
    const real *query = from_row(head_of(p, p->q, b.head), b.query).data;
    for (int64_t d = 0; d < p->dim; d++) q[d] = query[d] * p->scale;
    for (int64_t i = 0; i < b.keys; i += STRIP) {
        int keys = (int)at_most(STRIP, b.keys - i);
        load_transposed(w->k_strips, from_row(w->k, b.key + i), keys, p->dim, 1);
        multiply_rows(1, &w->weights[i / STRIP], (matrix){q, 0, 1}, w->k_strips, p->dim, false);
    }

    static const uint8_t everything = 1;
    const int64_t per_key = p->mask->data ? p->mask->strides[3] : 0;
    const uint8_t *seen = &everything;
    if (p->mask->data) seen = mask_row(p, b.head, b.query) + b.key * per_key;
    for (int64_t i = 0; per_key && i < b.keys; i++)
        if (!seen[i * per_key]) weights[i] = -INFINITY;
    real most = row_max(weights, b.keys), sum = 0;
    row_exps(weights, weights, most, 1, b.keys);

    memset(sums, 0, groups_of(STRIP, p->vdim) * sizeof(strip));
    for (int64_t i = 0; i < b.keys; i++) {
        if (!seen[i * per_key]) continue;
        real weight = weights[i];
        sum += weight;
        uint64_t index = dropout_index(p, b) + i;
        if (p->drops) weight *= pk_dropout_factor(p->dropout, index, index >> 32);
        const real *value = from_row(w->v, b.key + i).data;
        EACH_VEC(p->vdim, {
            vec so_far = vec_load(sums + at);
            vec_store(sums + at, vec_fma(row_load(value + at, lanes), vec_splat(weight), so_far));
        });
    }
    real inverse = sum == 0 ? 0 : 1 / sum, *stats = stats_of(p, b);
    stats[0] = most, stats[1] = inverse;
    real *out = from_row(head_of(p, &p->call->out[0], b.head), b.query).data;
    for (int64_t d = 0; d < p->vdim; d++) out[d] = sums[d] * inverse + 0;
}

/* Items are the strips of queries of each head in turn. */
static void attend_blocks(const void *context, int64_t begin, int64_t end, int worker) {
    const problem *p = context;
    workspace w = lay_out(p, (strip *)p->call->scratch + worker * lay_out(p, NULL).strips);
    int64_t per_head = groups_of(STRIP, p->queries);
    for (int64_t item = begin; item < end; item++) {
        int64_t head = item / per_head, query = item % per_head * STRIP;
        if (item == begin || query == 0) {
            w.k = pack_head(p, w.packed_k, p->k, head);
            w.v = pack_head(p, w.packed_v, p->v, head);
        }
        int queries = (int)at_most(STRIP, p->queries - query);
        if (queries > STRIP / 5)
            attend_strip(p, &w, find_block(p, head, query, queries));
        else
            for (int r = 0; r < queries; r++) attend_one(p, &w, find_block(p, head, query + r, 1));
    }
}

static int64_t all_blocks(const problem *p) {
    return p->batch * p->heads * groups_of(STRIP, p->queries);
}

static pk_status attention(const pk_call *call) {
    problem p = read_problem(call, 0);
    double cycles = block_cycles(&p, 2);
    for_ranges(threads_for(&p, all_blocks(&p), cycles), all_blocks(&p), 1, cycles, attend_blocks,
               &p);
    return PK_OK;
}

static size_t attention_scratch(const pk_call *call) {
    problem p = read_sizes(call, 0);
    int threads = threads_for(&p, all_blocks(&p), block_cycles(&p, 2));
    return threads * lay_out(&p, NULL).strips * sizeof(strip);
}

const pk_kernel PK_SYMBOL(attention) = {attention, attention_scratch};
