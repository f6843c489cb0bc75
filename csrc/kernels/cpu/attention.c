/* stats holds each query's largest score, and 1 / the sum of its exponentials (0 if it sees no
 * key). */
#include "attention.h"

/* With fewer queries than this, a strip's lanes are better spent on the keys of each. */
enum { FEWEST_QUERIES = STRIP / 5 + 1 };

typedef struct {
    strip *columns, *out, *weights, *seen;
    panel rows, k, v; /* rows is STRIP of q's or of k's, and columns is their transpose */
    real *query;
    int64_t strips;
} workspace;

static workspace lay_out(const problem *p, strip *base) {
    carver c = {base, 0};
    workspace w = {0};
    int64_t packed = p->queries >= FEWEST_QUERIES ? key_rows(p) : 0;
    w.rows = carve_panel(&c, STRIP, p->dim);
    w.columns = carve_columns(&c, p->dim);
    w.query = (real *)carve(&c, groups_of(STRIP, p->dim));
    w.out = carve_columns(&c, p->vdim);
    w.weights = carve(&c, key_rows(p));
    w.seen = carve(&c, key_rows(p));
    w.k = carve_panel(&c, packed, p->dim);
    w.v = carve_panel(&c, packed, p->vdim);
    w.strips = c.used;
    return w;
}

static real *stats_of(const problem *p, block b) {
    return (real *)p->call->out[1].data + 2 * (b.head * p->queries + b.query);
}

VEC_INLINE strip largest_seen(const strip *scores, const strip *seen, int64_t keys) {
    const vec lowest = vec_splat(-INFINITY);
    strip most;
    EACH_PART(h) most.part[h] = lowest;
    for (int64_t i = 0; i < keys; i += BUNCH) {
        EACH_PART(h) {
            vec best = lowest;
            UNROLLED for (int j = 0; j < BUNCH; j++) {
                best = vec_larger(best,
                                  vec_select(seen[i + j].mask[h], scores[i + j].part[h], lowest));
            }
            most.part[h] = vec_larger(most.part[h], best);
        }
    }
    return most;
}

static void attend_strip(const problem *p, const workspace *w, block b) {
    strip *weights = w->weights, *seen = w->seen, sum = {.lane = {0}}, inverse;
    const panel k = panel_from(w->k, b.key);
    mark_seen(p, b, seen);
    pack(w->rows, from_row(head_of(p, p->q, b.head), b.query), b.queries, p->scale);
    transpose(w->columns, w->rows);
    times_rows(weights, &k, b.keys, w->columns, false);

    const strip most = largest_seen(weights, seen, b.keys);
    for (int64_t i = 0; i < b.keys; i += KEYS_AT_ONCE) {
        vec terms[KEYS_AT_ONCE][PARTS];
        exponentiate(terms, weights + i, &most);
        UNROLLED for (int j = 0; j < KEYS_AT_ONCE; j++) {
            EACH_PART(h)
            sum.part[h] += weights[i + j].part[h] = if_seen(&seen[i + j], h, terms[j][h]);
        }
    }
    EACH_PART(h) inverse.part[h] = vec_select(sum.part[h] == 0, (vec){0}, 1 / sum.part[h]);
    real *stats = stats_of(p, b);
    for (int r = 0; r < b.queries; r++) *stats++ = most.lane[r], *stats++ = inverse.lane[r];

    if (p->drops) drop_strips(p, b, weights);
    sum_over_keys(w->out, panel_from(w->v, b.key), weights, seen, b.keys);
    matrix out = from_row(head_of(p, &p->call->out[0], b.head), b.query);
    store_transposed(out, w->out, &inverse, b.queries, p->vdim);
}

/* The same arithmetic for a lone query, as in sampling a token. Its lanes are keys for the scores,
 * then the values' columns. */
static void attend_one(const problem *p, const workspace *w, block b) {
    real *q = w->query, *weights = (real *)w->weights, *sums = (real *)w->out;
    const real *query = from_row(head_of(p, p->q, b.head), b.query).data;
    const matrix k = from_row(head_of(p, p->k, b.head), b.key);
    const matrix v = from_row(head_of(p, p->v, b.head), b.key);
    for (int64_t d = 0; d < p->dim; d++) q[d] = query[d] * p->scale;
    for (int64_t i = 0; i < b.keys; i += STRIP) {
        pack(w->rows, from_row(k, i), at_most(STRIP, b.keys - i), 1);
        transpose(w->columns, w->rows);
        strip scores = {.lane = {0}};
        for (int64_t d = 0; d < p->dim; d++) EACH_PART(h)
        scores.part[h] = vec_fma(vec_splat(q[d]), w->columns[d].part[h], scores.part[h]);
        w->weights[i / STRIP] = scores;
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
        const real *value = from_row(v, i).data;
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
        if (w.k.height && (item == begin || query == 0)) {
            pack(w.k, head_of(p, p->k, head), p->keys, 1);
            pack(w.v, head_of(p, p->v, head), p->keys, 1);
        }
        int queries = (int)at_most(STRIP, p->queries - query);
        if (queries >= FEWEST_QUERIES)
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
