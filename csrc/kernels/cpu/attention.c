/* Attention's forward pass. It saves in `stats` each query's largest score, and 1 / the sum of its
 * exponentials (0 if it sees no key). */
#include "attention.h"

/* With fewer queries than this, it is faster to take them one by one, with keys in the lanes. */
enum { MIN_TILE_QUERIES = ATTN_NR / 5 + 1 };

typedef struct {
    problem problem;
    const pk_tensor *out;
} attention_job;

typedef struct {
    packed_matrix k, v;           /* of the current head */
    packed_matrix packed;         /* ATTN_NR rows of q or k */
    panel_row *transposed;        /* `packed`, with one of its rows in each lane */
    panel_row *weights, *visible; /* one panel row for each key */
    panel_row *out;               /* one panel row for each column of v */
    real *query;
} thread_scratch;

/* Inlined, so that the loops over these buffers know which of their sizes are constant. */
VEC_INLINE thread_scratch alloc_thread_scratch(const problem *p, scratch_allocator *s) {
    thread_scratch w = {0};
    int64_t packed = p->queries >= MIN_TILE_QUERIES ? padded_keys(p) : 0;
    w.packed = alloc_packed(s, ATTN_NR, p->dim);
    w.transposed = alloc_transposed(s, p->dim);
    w.query = (real *)alloc_rows(s, ceil_div(p->dim, ATTN_NR));
    w.out = alloc_transposed(s, p->vdim);
    w.weights = alloc_rows(s, padded_keys(p));
    w.visible = alloc_rows(s, padded_keys(p));
    w.k = alloc_packed(s, packed, p->dim);
    w.v = alloc_packed(s, packed, p->vdim);
    return w;
}

static size_t thread_scratch_bytes(const problem *p) {
    scratch_allocator counter = {0};
    alloc_thread_scratch(p, &counter);
    return counter.used;
}

VEC_INLINE panel_row max_visible(const panel_row *scores, const panel_row *visible, int64_t keys) {
    const vec lowest = vec_splat(-INFINITY);
    panel_row max;
    EACH_VECTOR(h) max.vector[h] = lowest;
    for (int64_t i = 0; i < keys; i += ATTN_MIN_MR) {
        EACH_VECTOR(h) {
            vec best = lowest;
            UNROLLED for (int j = 0; j < ATTN_MIN_MR; j++) {
                best = vec_max(best,
                               vec_select(visible[i + j].mask[h], scores[i + j].vector[h], lowest));
            }
            max.vector[h] = vec_max(max.vector[h], best);
        }
    }
    return max;
}

static void attend_tile(const attention_job *job, const thread_scratch *w, query_tile t) {
    const problem *p = &job->problem;
    panel_row *weights = w->weights, *visible = w->visible, sum = {.lane = {0}}, inv_sum;
    const packed_matrix k = packed_from_row(w->k, t.key);
    mark_visible(p, t, visible);
    pack_rows(w->packed, from_row(head_of(p, p->q, t.head), t.query), t.queries, p->scale);
    transpose_panel(w->transposed, w->packed);
    attention_gemm_nn(weights, &k, t.keys, w->transposed, false);

    const panel_row max = max_visible(weights, visible, t.keys);
    for (int64_t i = 0; i < t.keys; i += KEYS_AT_ONCE) {
        vec terms[KEYS_AT_ONCE][ATTN_NR_VECTORS];
        exponentiate(terms, weights + i, &max);
        UNROLLED for (int j = 0; j < KEYS_AT_ONCE; j++) {
            EACH_VECTOR(h) {
                weights[i + j].vector[h] = if_visible(&visible[i + j], h, terms[j][h]);
                sum.vector[h] += weights[i + j].vector[h];
            }
        }
    }
    EACH_VECTOR(h) inv_sum.vector[h] = vec_select(sum.vector[h] == 0, (vec){0}, 1 / sum.vector[h]);
    real *stats = stats_of(p, t);
    for (int r = 0; r < t.queries; r++) *stats++ = max.lane[r], *stats++ = inv_sum.lane[r];

    if (p->has_dropout) apply_dropout(p, t, weights);
    sum_over_keys(w->out, packed_from_row(w->v, t.key), weights, visible, t.keys);
    strided_rows out = from_row(head_of(p, job->out, t.head), t.query);
    store_transposed(out, w->out, &inv_sum, t.queries, p->vdim);
}

/* The same arithmetic for a single query, as when sampling a token. The lanes hold keys while the
 * scores are computed, and then columns of v. */
static void attend_one(const attention_job *job, const thread_scratch *w, query_tile t) {
    const problem *p = &job->problem;
    real *q = w->query, *weights = (real *)w->weights, *sums = (real *)w->out;
    const element *query = from_row(head_of(p, p->q, t.head), t.query).data;
    const strided_rows k = from_row(head_of(p, p->k, t.head), t.key);
    const strided_rows v = from_row(head_of(p, p->v, t.head), t.key);
    for (int64_t d = 0; d < p->dim; d++) q[d] = pk_load(query + d) * p->scale;
    for (int64_t i = 0; i < t.keys; i += ATTN_NR) {
        pack_rows(w->packed, from_row(k, i), imin(ATTN_NR, t.keys - i), 1);
        transpose_panel(w->transposed, w->packed);
        panel_row scores = {.lane = {0}};
        for (int64_t d = 0; d < p->dim; d++) {
            const panel_row *keys = &w->transposed[d];
            EACH_VECTOR(h) {
                scores.vector[h] = vec_fma(vec_splat(q[d]), keys->vector[h], scores.vector[h]);
            }
        }
        w->weights[i / ATTN_NR] = scores;
    }

    static const uint8_t everything = 1;
    const int64_t per_key = p->mask->data ? p->mask->strides[3] : 0;
    const uint8_t *visible = &everything;
    if (p->mask->data) visible = mask_row(p, t.head, t.query) + t.key * per_key;
    for (int64_t i = 0; per_key && i < t.keys; i++)
        if (!visible[i * per_key]) weights[i] = -INFINITY;
    real max = row_max(weights, t.keys), sum = 0;
    row_exps(weights, weights, max, 1, t.keys);

    memset(sums, 0, ceil_div(p->vdim, ATTN_NR) * sizeof(panel_row));
    for (int64_t i = 0; i < t.keys; i++) {
        if (!visible[i * per_key]) continue;
        real weight = weights[i];
        sum += weight;
        uint64_t index = dropout_index(p, t) + i;
        if (p->has_dropout) weight *= pk_dropout_factor(p->dropout, index, index >> 32);
        const element *value = from_row(v, i).data;
        EACH_VEC(p->vdim, {
            vec so_far = vec_load(sums + at);
            vec_store(sums + at,
                      vec_fma(vec_load_elements(value + at, lanes), vec_splat(weight), so_far));
        });
    }
    real inv_sum = sum == 0 ? 0 : 1 / sum, *stats = stats_of(p, t);
    stats[0] = max, stats[1] = inv_sum;
    element *out = from_row(head_of(p, job->out, t.head), t.query).data;
    for (int64_t d = 0; d < p->vdim; d++) pk_store(out + d, sums[d] * inv_sum + 0);
}

/* Tiles are numbered by head, and then by query. */
static void attend_tiles(const void *context, int64_t begin, int64_t end, int worker) {
    const attention_job *job = context;
    const problem *p = &job->problem;
    scratch_allocator s = scratch_of_thread(p->scratch, thread_scratch_bytes(p), worker);
    const thread_scratch w = alloc_thread_scratch(p, &s);
    int64_t per_head = ceil_div(p->queries, ATTN_NR);
    for (int64_t item = begin; item < end; item++) {
        int64_t head = item / per_head, query = item % per_head * ATTN_NR;
        if (w.k.height && (item == begin || query == 0)) {
            pack_rows(w.k, head_of(p, p->k, head), p->keys, 1);
            pack_rows(w.v, head_of(p, p->v, head), p->keys, 1);
        }
        int queries = (int)imin(ATTN_NR, p->queries - query);
        if (queries >= MIN_TILE_QUERIES)
            attend_tile(job, &w, make_tile(p, head, query, queries));
        else
            for (int r = 0; r < queries; r++) attend_one(job, &w, make_tile(p, head, query + r, 1));
    }
}

static int64_t count_tiles(const problem *p) {
    return p->batch * p->heads * ceil_div(p->queries, ATTN_NR);
}

static pk_status attention(const pk_attention_args *args) {
    attention_job job = {PROBLEM_OF(args), args->out};
    problem *p = &job.problem;
    prepare_dropout(p, args->key, args->stream, args->p);
    const int64_t tiles = count_tiles(p);
    const double cycles = tile_cycles(p, 2);
    for_ranges(threads_for(p, tiles, cycles), tiles, 1, cycles, attend_tiles, &job);
    return PK_OK;
}

static size_t attention_scratch(const pk_attention_args *args) {
    problem p = PROBLEM_OF(args);
    int threads = threads_for(&p, count_tiles(&p), tile_cycles(&p, 2));
    return threads * thread_scratch_bytes(&p);
}

PK_KERNEL_WITH_SCRATCH(attention, attention, attention_scratch)
