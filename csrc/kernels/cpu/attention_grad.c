/* Attention's backward pass. One thread takes all the heads that share a head of k and v, so that
 * dk and dv are sums over those heads and their queries in order. */
#include "attention_mask.h"

typedef struct {
    problem problem;
    const pk_attention_grad_args *args;
} attention_grad_job;

typedef struct {
    packed_matrix q, g, k, v, dk, dv; /* q and g for one tile, and the others for its whole head */
    panel_row *transposed, *weights, *dweights, *visible;
} thread_scratch;

/* Inlined, so that the loops over these buffers know which of their sizes are constant. */
VEC_INLINE thread_scratch alloc_thread_scratch(const problem *p, scratch_allocator *s) {
    thread_scratch w = {0};
    w.q = alloc_packed(s, ATTN_NR, p->dim);
    w.g = alloc_packed(s, ATTN_NR, p->vdim);
    w.transposed = alloc_transposed(s, imax(p->dim, p->vdim));
    w.weights = alloc_rows(s, padded_keys(p));
    w.dweights = alloc_transposed(s, padded_keys(p));
    w.visible = alloc_rows(s, padded_keys(p));
    w.k = alloc_packed(s, padded_keys(p), p->dim);
    w.v = alloc_packed(s, padded_keys(p), p->vdim);
    w.dk = alloc_packed(s, padded_keys(p), p->dim);
    w.dv = alloc_packed(s, padded_keys(p), p->vdim);
    return w;
}

static size_t thread_scratch_bytes(const problem *p) {
    scratch_allocator counter = {0};
    alloc_thread_scratch(p, &counter);
    return counter.used;
}

/* The slow path, for when x holds an infinity or a NaN, which must not reach masked keys. */
static void add_visible_queries(panel_row *sums, const panel_row *rows, const panel_row *weights,
                                const panel_row *visible, query_tile t) {
    for (int64_t i = 0; i < t.keys; i++) {
        for (int r = 0; r < t.queries; r++) {
            if (!visible[i].flag[r]) continue;
            vec weight = vec_splat(weights[i].lane[r]);
            EACH_VECTOR(h)
            sums[i].vector[h] = vec_fma(weight, rows[r].vector[h], sums[i].vector[h]);
        }
    }
}

/* The gradient of key i += the sum over the queries r that see it of weights[i][r] * x(r). */
static void add_queries(packed_matrix grad, packed_matrix x, panel_row *weights,
                        const panel_row *visible, query_tile t) {
    bool finite = all_finite(x.rows, packed_size(x));
    for (int64_t panel = 0; panel < ceil_div(x.width, ATTN_NR); panel++) {
        panel_row *rows = x.rows + panel * ATTN_NR, *sums = grad.rows + panel * grad.height + t.key;
        if (finite)
            attention_gemm_nn(sums, &(packed_matrix){weights, 0, t.queries}, t.keys, rows, true);
        else
            add_visible_queries(sums, rows, weights, visible, t);
    }
}

/* Turns `weights` from scores into probabilities, and `dweights` from the gradient of the
 * probabilities into that of the scores. */
static void softmax_backward(const problem *p, const thread_scratch *w, query_tile t) {
    panel_row *weights = w->weights, *dweights = w->dweights, *visible = w->visible;
    panel_row max = {.lane = {0}}, inv_sum = max, mean = max;
    const real *stats = stats_of(p, t);
    for (int r = 0; r < t.queries; r++) max.lane[r] = *stats++, inv_sum.lane[r] = *stats++;
    const int64_t keys = round_up_rows(t.keys);
    for (int64_t i = 0; i < keys; i += KEYS_AT_ONCE) {
        vec terms[KEYS_AT_ONCE][ATTN_NR_VECTORS];
        exponentiate(terms, weights + i, &max);
        UNROLLED for (int j = 0; j < KEYS_AT_ONCE; j++) {
            EACH_VECTOR(h) {
                vec probability = if_visible(&visible[i + j], h, terms[j][h] * inv_sum.vector[h]);
                vec dweight = if_visible(&visible[i + j], h, dweights[i + j].vector[h]);
                weights[i + j].vector[h] = probability;
                mean.vector[h] = vec_fma(probability, dweight, mean.vector[h]);
            }
        }
    }
    for (int64_t i = 0; i < keys; i++) {
        EACH_VECTOR(h) {
            vec dweight = weights[i].vector[h] * (dweights[i].vector[h] - mean.vector[h]);
            dweights[i].vector[h] = if_visible(&visible[i], h, dweight);
        }
    }
}

/* The gradient of the bias is that of the scores, and zero outside the tile's keys. */
static void store_dbias(const problem *p, const pk_tensor *dbias, query_tile t,
                        const panel_row *dscores) {
    const strided_rows to = bias_of(p, dbias, t);
    for (int r = 0; r < t.queries; r++) {
        real *row = from_row(to, r).data.data;
        memset(row - t.key, 0, t.key * sizeof *row);
        memset(row + t.keys, 0, (p->keys - t.key - t.keys) * sizeof *row);
    }
    panel_row ones;
    EACH_VECTOR(h) ones.vector[h] = vec_splat(1);
    store_transposed(to, dscores, &ones, t.queries, t.keys);
}

static void backward_tile(const attention_grad_job *job, const thread_scratch *w, query_tile t) {
    const problem *p = &job->problem;
    const packed_matrix k = packed_from_row(w->k, t.key), v = packed_from_row(w->v, t.key);
    mark_visible(p, t, w->visible);
    pack_rows(w->q, from_row(head_of(p, p->q, t.head), t.query), t.queries, p->scale);
    pack_rows(w->g, from_row(head_of(p, job->args->g, t.head), t.query), t.queries, 1);
    transpose_panel(w->transposed, w->q);
    attention_gemm_nn(w->weights, &k, t.keys, w->transposed, false);
    if (p->bias->data) add_bias(p, t, w->weights, w->visible);
    transpose_panel(w->transposed, w->g);
    attention_gemm_nn(w->dweights, &v, t.keys, w->transposed, false);
    if (p->has_dropout) apply_dropout(p, t, w->dweights);
    softmax_backward(p, w, t);
    if (job->args->dbias->data) store_dbias(p, job->args->dbias, t, w->dweights);
    if (p->has_dropout) apply_dropout(p, t, w->weights);

    panel_row scale;
    EACH_VECTOR(h) scale.vector[h] = vec_splat(p->scale);
    sum_over_keys(w->transposed, k, w->dweights, w->visible, t.keys);
    strided_rows dq = from_row(head_of(p, job->args->dq, t.head), t.query);
    store_transposed(dq, w->transposed, &scale, t.queries, p->dim);
    add_queries(w->dk, w->q, w->dweights, w->visible, t);
    add_queries(w->dv, w->g, w->weights, w->visible, t);
}

static void backward_groups(const void *context, int64_t begin, int64_t end, int worker) {
    const attention_grad_job *job = context;
    const problem *p = &job->problem;
    scratch_allocator s = scratch_of_thread(p->scratch, thread_scratch_bytes(p), worker);
    const thread_scratch w = alloc_thread_scratch(p, &s);
    const int64_t group = group_size(p);
    for (int64_t first = begin * group; first < end * group; first += group) {
        pack_rows(w.k, kv_head_of(p, p->k, first), p->keys, 1);
        pack_rows(w.v, kv_head_of(p, p->v, first), p->keys, 1);
        memset(w.dk.rows, 0, packed_size(w.dk) * sizeof(panel_row));
        memset(w.dv.rows, 0, packed_size(w.dv) * sizeof(panel_row));
        for (int64_t head = first; head < first + group; head++) {
            for (int64_t query = 0; query < p->queries; query += ATTN_NR) {
                int queries = (int)imin(ATTN_NR, p->queries - query);
                backward_tile(job, &w, make_tile(p, head, query, queries));
            }
        }
        unpack_rows(kv_head_of(p, job->args->dk, first), w.dk, p->keys);
        unpack_rows(kv_head_of(p, job->args->dv, first), w.dv, p->keys);
    }
}

static double group_cycles(const problem *p) {
    return group_size(p) * ceil_div(p->queries, ATTN_NR) * tile_cycles(p, 5);
}

static pk_status attention_grad(const pk_attention_grad_args *args) {
    attention_grad_job job = {PROBLEM_OF(args), args};
    problem *p = &job.problem;
    if (p->queries + p->keys == 0) return PK_OK;
    prepare_dropout(p, args->key, args->stream, args->p);
    const int64_t groups = p->batch * p->kv_heads;
    const double cycles = group_cycles(p);
    for_ranges(threads_for(p, groups, cycles), groups, 1, cycles, backward_groups, &job);
    return PK_OK;
}

static size_t attention_grad_scratch(const pk_attention_grad_args *args) {
    problem p = PROBLEM_OF(args);
    int threads = threads_for(&p, p.batch * p.kv_heads, group_cycles(&p));
    return threads * thread_scratch_bytes(&p);
}

PK_KERNEL_WITH_SCRATCH(attention_grad, attention_grad, attention_grad_scratch)
