/* One thread takes a whole head, so that dk and dv are sums over its queries in order. */
#include "attention.h"

/* A head's dk or dv while it is summed. A strip is STRIP columns of one row: `sums` holds the
 * gradient as (column group, key), and `rows` one column group of the block's q or g. */
typedef struct {
    strip *rows, *sums;
    int64_t width, groups;
} key_grad;

typedef struct {
    strip *q, *g, *weights, *slopes, *seen, *packed_k, *packed_v;
    key_grad dk, dv;
    matrix k, v;
    int64_t strips;
} workspace;

static key_grad carve_key_grad(carver *c, int64_t keys, int64_t width) {
    key_grad grad = {.width = width, .groups = groups_of(STRIP, width)};
    grad.rows = carve(c, STRIP);
    grad.sums = carve(c, grad.groups * keys);
    return grad;
}

static workspace lay_out(const problem *p, strip *base) {
    carver c = {base, 0};
    workspace w = {0};
    w.q = carve(&c, p->dim);
    w.g = carve(&c, p->vdim);
    w.weights = carve(&c, p->keys);
    w.slopes = carve(&c, p->keys);
    w.seen = carve(&c, p->keys);
    w.packed_k = carve(&c, p->keys * packed_strips(p, p->dim));
    w.packed_v = carve(&c, p->keys * packed_strips(p, p->vdim));
    w.dk = carve_key_grad(&c, p->keys, p->dim);
    w.dv = carve_key_grad(&c, p->keys, p->vdim);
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
            EACH_HALF(h) sums[i].half[h] = vec_fma(weight, rows[r].half[h], sums[i].half[h]);
        }
    }
}

/* The gradient of key i += the sum over the queries r that see it of weights[i][r] * scale * x(r).
 */
static void add_queries(const problem *p, key_grad grad, matrix x, real scale, strip *weights,
                        const strip *seen, block b) {
    for (int64_t group = 0; group < grad.groups; group++) {
        strip *rows = grad.rows, *sums = grad.sums + group * p->keys + b.key;
        EACH_HALF(h) {
            int64_t at = group * STRIP + h * LANES;
            int lanes = (int)at_most(LANES, grad.width - at);
            for (int r = 0; r < b.queries; r++)
                rows[r].half[h] =
                    lanes > 0 ? row_load(x.data + r * x.row + at, lanes) * scale : (vec){0};
        }
        if (all_finite(rows, b.queries))
            multiply(sums, b.keys, (matrix){(real *)weights, STRIP, 1}, rows, b.queries, true);
        else
            add_seen_queries(sums, rows, weights, seen, b);
    }
}

static void store_key_grad(matrix to, key_grad grad, int64_t keys) {
    for (int64_t group = 0; group < grad.groups; group++) {
        int64_t width = at_most(STRIP, grad.width - group * STRIP);
        const strip *sums = grad.sums + group * keys;
        real *row = to.data + group * STRIP;
        for (int64_t key = 0; key < keys; key++, row += to.row)
            EACH_VEC(width, row_store(row + at, vec_load(sums[key].lane + at) + 0, lanes));
    }
}

/* Turns scores into probabilities, and the probabilities' gradients into the scores'. */
static void through_softmax(const problem *p, const workspace *w, block b) {
    strip *weights = w->weights, *slopes = w->slopes, *seen = w->seen;
    strip most = {.lane = {0}}, inverse = most, mean = most;
    const real *stats = (const real *)p->call->in[4].data + 2 * (b.head * p->queries + b.query);
    for (int r = 0; r < b.queries; r++) most.lane[r] = *stats++, inverse.lane[r] = *stats++;
    exponentiate(weights, seen, b.keys, most);
    const vec zero = {0};
    for (int64_t i = 0; i < b.keys; i++) {
        EACH_HALF(h) {
            vec probability = weights[i].half[h] * inverse.half[h];
            weights[i].half[h] = probability = vec_select(seen[i].mask[h], probability, zero);
            vec slope = vec_select(seen[i].mask[h], slopes[i].half[h], zero);
            mean.half[h] = vec_fma(probability, slope, mean.half[h]);
        }
    }
    for (int64_t i = 0; i < b.keys; i++) {
        EACH_HALF(h) {
            vec slope = weights[i].half[h] * (slopes[i].half[h] - mean.half[h]);
            slopes[i].half[h] = vec_select(seen[i].mask[h], slope, zero);
        }
    }
}

static void backward_block(const problem *p, const workspace *w, block b) {
    matrix q = from_row(head_of(p, p->q, b.head), b.query), k = from_row(w->k, b.key);
    matrix g = from_row(head_of(p, &p->call->in[0], b.head), b.query);
    mark_seen(p, b, w->seen);
    load_transposed(w->q, q, b.queries, p->dim, p->scale);
    load_transposed(w->g, g, b.queries, p->vdim, 1);
    multiply(w->weights, b.keys, k, w->q, p->dim, false);
    multiply(w->slopes, b.keys, from_row(w->v, b.key), w->g, p->vdim, false);
    if (p->drops) drop_strips(p, b, w->slopes);
    through_softmax(p, w, b);
    if (p->drops) drop_strips(p, b, w->weights);

    strip scale, *dq = w->q;
    EACH_HALF(h) scale.half[h] = vec_splat(p->scale);
    sum_over_keys(dq, p->dim, k, w->slopes, w->seen, b.keys);
    matrix out = from_row(head_of(p, &p->call->out[0], b.head), b.query);
    store_transposed(out, dq, scale, b.queries, p->dim);
    add_queries(p, w->dk, q, p->scale, w->slopes, w->seen, b);
    add_queries(p, w->dv, g, 1, w->weights, w->seen, b);
}

static void backward_heads(const void *context, int64_t begin, int64_t end, int worker) {
    const problem *p = context;
    workspace w = lay_out(p, (strip *)p->call->scratch + worker * lay_out(p, NULL).strips);
    for (int64_t head = begin; head < end; head++) {
        w.k = pack_head(p, w.packed_k, p->k, head);
        w.v = pack_head(p, w.packed_v, p->v, head);
        memset(w.dk.sums, 0, w.dk.groups * p->keys * sizeof(strip));
        memset(w.dv.sums, 0, w.dv.groups * p->keys * sizeof(strip));
        for (int64_t query = 0; query < p->queries; query += STRIP) {
            int queries = (int)at_most(STRIP, p->queries - query);
            backward_block(p, &w, find_block(p, head, query, queries));
        }
        store_key_grad(head_of(p, &p->call->out[1], head), w.dk, p->keys);
        store_key_grad(head_of(p, &p->call->out[2], head), w.dv, p->keys);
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
