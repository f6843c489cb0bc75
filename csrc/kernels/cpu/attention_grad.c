/* One thread takes a whole head, so that dk and dv are sums over its queries in order. */
#include "attention.h"

typedef struct {
    panel q, g, k, v, dk, dv; /* q and g are a block's, and the others its head's */
    strip *columns, *weights, *slopes, *seen;
    int64_t strips;
} workspace;

static workspace lay_out(const problem *p, strip *base) {
    carver c = {base, 0};
    workspace w = {0};
    w.q = carve_panel(&c, STRIP, p->dim);
    w.g = carve_panel(&c, STRIP, p->vdim);
    w.columns = carve_columns(&c, p->dim > p->vdim ? p->dim : p->vdim);
    w.weights = carve(&c, key_rows(p));
    w.slopes = carve(&c, key_rows(p));
    w.seen = carve(&c, key_rows(p));
    w.k = carve_panel(&c, key_rows(p), p->dim);
    w.v = carve_panel(&c, key_rows(p), p->vdim);
    w.dk = carve_panel(&c, key_rows(p), p->dim);
    w.dv = carve_panel(&c, key_rows(p), p->vdim);
    w.strips = c.used;
    return w;
}

/* The slow way, for when a query holds an infinity or a NaN that must not reach unseen keys. */
static void add_seen_queries(strip *sums, const strip *rows, const strip *weights,
                             const strip *seen, block b) {
    for (int64_t i = 0; i < b.keys; i++) {
        for (int r = 0; r < b.queries; r++) {
            if (!seen[i].flag[r]) continue;
            vec weight = vec_splat(weights[i].lane[r]);
            EACH_PART(h) sums[i].part[h] = vec_fma(weight, rows[r].part[h], sums[i].part[h]);
        }
    }
}

/* The gradient of key i += the sum over the queries r that see it of weights[i][r] * x(r). */
static void add_queries(panel grad, panel x, strip *weights, const strip *seen, block b) {
    bool finite = all_finite(x.strips, strips_in(x));
    for (int64_t group = 0; group < groups_of(STRIP, x.width); group++) {
        strip *rows = x.strips + group * STRIP, *sums = grad.strips + group * grad.height + b.key;
        if (finite)
            times_rows(sums, &(panel){weights, 0, b.queries}, b.keys, rows, true);
        else
            add_seen_queries(sums, rows, weights, seen, b);
    }
}

/* Turns scores into probabilities, and the probabilities' gradients into the scores'. */
static void through_softmax(const problem *p, const workspace *w, block b) {
    strip *weights = w->weights, *slopes = w->slopes, *seen = w->seen;
    strip most = {.lane = {0}}, inverse = most, mean = most;
    const real *stats = (const real *)p->call->in[4].data + 2 * (b.head * p->queries + b.query);
    for (int r = 0; r < b.queries; r++) most.lane[r] = *stats++, inverse.lane[r] = *stats++;
    const int64_t keys = in_bunches(b.keys);
    for (int64_t i = 0; i < keys; i += KEYS_AT_ONCE) {
        vec terms[KEYS_AT_ONCE][PARTS];
        exponentiate(terms, weights + i, &most);
        UNROLLED for (int j = 0; j < KEYS_AT_ONCE; j++) {
            EACH_PART(h) {
                vec probability = if_seen(&seen[i + j], h, terms[j][h] * inverse.part[h]);
                vec slope = if_seen(&seen[i + j], h, slopes[i + j].part[h]);
                weights[i + j].part[h] = probability;
                mean.part[h] = vec_fma(probability, slope, mean.part[h]);
            }
        }
    }
    for (int64_t i = 0; i < keys; i++) {
        EACH_PART(h) {
            vec slope = weights[i].part[h] * (slopes[i].part[h] - mean.part[h]);
            slopes[i].part[h] = if_seen(&seen[i], h, slope);
        }
    }
}

static void backward_block(const problem *p, const workspace *w, block b) {
    const panel k = panel_from(w->k, b.key), v = panel_from(w->v, b.key);
    mark_seen(p, b, w->seen);
    pack(w->q, from_row(head_of(p, p->q, b.head), b.query), b.queries, p->scale);
    pack(w->g, from_row(head_of(p, &p->call->in[0], b.head), b.query), b.queries, 1);
    transpose(w->columns, w->q);
    times_rows(w->weights, &k, b.keys, w->columns, false);
    transpose(w->columns, w->g);
    times_rows(w->slopes, &v, b.keys, w->columns, false);
    if (p->drops) drop_strips(p, b, w->slopes);
    through_softmax(p, w, b);
    if (p->drops) drop_strips(p, b, w->weights);

    strip scale;
    EACH_PART(h) scale.part[h] = vec_splat(p->scale);
    sum_over_keys(w->columns, k, w->slopes, w->seen, b.keys);
    matrix dq = from_row(head_of(p, &p->call->out[0], b.head), b.query);
    store_transposed(dq, w->columns, &scale, b.queries, p->dim);
    add_queries(w->dk, w->q, w->slopes, w->seen, b);
    add_queries(w->dv, w->g, w->weights, w->seen, b);
}

static void backward_heads(const void *context, int64_t begin, int64_t end, int worker) {
    const problem *p = context;
    workspace w = lay_out(p, (strip *)p->call->scratch + worker * lay_out(p, NULL).strips);
    for (int64_t head = begin; head < end; head++) {
        pack(w.k, head_of(p, p->k, head), p->keys, 1);
        pack(w.v, head_of(p, p->v, head), p->keys, 1);
        memset(w.dk.strips, 0, strips_in(w.dk) * sizeof(strip));
        memset(w.dv.strips, 0, strips_in(w.dv) * sizeof(strip));
        for (int64_t query = 0; query < p->queries; query += STRIP) {
            int queries = (int)at_most(STRIP, p->queries - query);
            backward_block(p, &w, find_block(p, head, query, queries));
        }
        unpack(head_of(p, &p->call->out[1], head), w.dk, p->keys);
        unpack(head_of(p, &p->call->out[2], head), w.dv, p->keys);
    }
}

static double head_cycles(const problem *p) {
    return groups_of(STRIP, p->queries) * block_cycles(p, 5);
}

static pk_status attention_grad(const pk_call *call) {
    problem p = read_problem(call, 1);
    if (p.queries + p.keys == 0) return PK_OK;
    int64_t heads = p.batch * p.heads;
    for_ranges(threads_for(&p, heads, head_cycles(&p)), heads, 1, head_cycles(&p), backward_heads,
               &p);
    return PK_OK;
}

static size_t attention_grad_scratch(const pk_call *call) {
    problem p = read_sizes(call, 1);
    int threads = threads_for(&p, p.batch * p.heads, head_cycles(&p));
    return threads * lay_out(&p, NULL).strips * sizeof(strip);
}

const pk_kernel PK_SYMBOL(attention_grad) = {attention_grad, attention_grad_scratch};
