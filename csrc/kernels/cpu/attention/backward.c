/* Attention's backward pass. dq is a sum over keys, and dk and dv are sums over a group's heads and
 * their queries, all in order. So one pass over a group's tiles gives all three. Where there are
 * too few groups for the threads, one pass gives dq by tiles, and a second computes the
 * probabilities again and gives dk and dv by runs of keys. Both ways give the same bits. */
#include "keys.h"

enum { KEYS_IN_RUN = 32 };

typedef enum { FOR_QUERIES = 1, FOR_KEYS = 2, FOR_BOTH = 3 } pass_kind;

typedef struct {
    problem problem;
    const pk_attention_grad_args *args;
    int threads;
    bool in_two_passes;
    real *means; /* from the first of two passes: each query's sum of probability * its gradient */
} attention_grad_job;

typedef struct {
    packed_matrix q, g;   /* of one tile */
    packed_matrix dk, dv; /* of a group, or of a run of its keys */
    panel_row *transposed, *weights, *dweights;
    key_mask *seen_by;
} thread_scratch;

static thread_scratch alloc_thread_scratch(const attention_grad_job *job, scratch_allocator *s) {
    const problem *p = &job->problem;
    const int64_t key_rows = padded(job->in_two_passes ? KEYS_IN_RUN : p->keys);
    thread_scratch w = {0};
    w.q = alloc_packed(s, TILE_QUERIES, p->dim);
    w.g = alloc_packed(s, TILE_QUERIES, p->vdim);
    w.transposed = alloc_panel(s, imax(p->dim, p->vdim));
    w.weights = alloc_panel(s, round_up(p->keys, ATTN_MR));
    w.dweights = alloc_panel(s, round_up(p->keys, ATTN_MR));
    w.seen_by = alloc_key_masks(s, p->keys);
    w.dk = alloc_packed(s, key_rows, p->dim);
    w.dv = alloc_packed(s, key_rows, p->vdim);
    return w;
}

static thread_memory memory_of(const attention_grad_job *job, int worker, void *buffer) {
    scratch_allocator counter = {0};
    alloc_thread_scratch(job, &counter);
    return place_thread(&job->problem, job->in_two_passes ? KEYS_SHARED : KEYS_OWN, counter.used,
                        job->threads, worker, buffer);
}

static thread_scratch scratch_of(const attention_grad_job *job, int worker) {
    thread_memory memory = memory_of(job, worker, pk_thread_buffer());
    return alloc_thread_scratch(job, &memory.tile);
}

/* Turns vector h of the weights from scores into probabilities. Returns their sum of products with
 * the dweights. */
PK_INLINE vec find_probabilities(const thread_scratch *w, int h, int64_t keys, vec max,
                                 vec inv_sum) {
    panel_row *weights = w->weights, *dweights = w->dweights;
    const key_mask *seen_by = w->seen_by;
    const vec_bits queries = query_bits(h);
    vec mean = {0}, terms[EXP_VECTORS];
    for (int64_t i = 0; i < keys; i += EXP_VECTORS) {
        exponentiate(terms, weights + i, h, max);
        UNROLLED for (int j = 0; j < EXP_VECTORS; j++) {
            const vec probability =
                where_seen(seen_by[i + j], queries, terms[j] * inv_sum, (vec){0});
            const vec dweight =
                where_seen(seen_by[i + j], queries, dweights[i + j].vector[h], (vec){0});
            weights[i + j].vector[h] = probability;
            mean = vec_fma(probability, dweight, mean);
        }
    }
    return mean;
}

/* Turns vector h of the dweights from the gradient of the probabilities into that of the scores. */
PK_INLINE void find_dscores(const thread_scratch *w, int h, int64_t keys, vec mean) {
    panel_row *weights = w->weights, *dweights = w->dweights;
    const key_mask *seen_by = w->seen_by;
    const vec_bits queries = query_bits(h);
    for (int64_t first = 0; first < keys; first += ATTN_MR) {
        UNROLLED for (int64_t i = first; i < first + ATTN_MR; i++) {
            const vec dscore = weights[i].vector[h] * (dweights[i].vector[h] - mean);
            dweights[i].vector[h] = where_seen(seen_by[i], queries, dscore, (vec){0});
        }
    }
}

static void softmax_backward(const attention_grad_job *job, const thread_scratch *w,
                             const query_tile *t, pass_kind pass) {
    const problem *p = &job->problem;
    panel_row max = {.lane = {0}}, inv_sum = max, mean = max;
    const real *stats = stats_of(p, t);
    for (int r = 0; r < t->queries; r++) max.lane[r] = *stats++, inv_sum.lane[r] = *stats++;
    const int64_t first = t->head * p->queries + t->query;
    if (pass == FOR_KEYS) memcpy(mean.lane, job->means + first, t->queries * sizeof(real));
    for (int h = 0; h < query_vectors(t); h++) {
        const int64_t keys = scored_keys(t, h);
        const vec sum = find_probabilities(w, h, keys, max.vector[h], inv_sum.vector[h]);
        if (pass != FOR_KEYS) mean.vector[h] = sum;
        find_dscores(w, h, keys, mean.vector[h]);
    }
    if (pass == FOR_QUERIES) memcpy(job->means + first, mean.lane, t->queries * sizeof(real));
}

/* The gradient of the bias is that of the scores plus 0, as in attention_unpack, and zero for the
 * keys that have no score. */
static void store_dbias(const problem *p, const pk_tensor *dbias, const query_tile *t,
                        const panel_row *dscores) {
    const strided_rows to = bias_of(p, dbias, t);
    for (int first = 0; first < t->queries; first += QUAD) {
        const int rows = (int)imin(QUAD, t->queries - first);
        const int64_t keys = keys_before(t, first + rows);
        real *top = from_row(to, first).data.data;
        EACH_VEC(keys, {
            vec v[QUAD];
            vec_load_columns(v, (const real *)(dscores + at) + first, TILE_QUERIES);
            for (int r = 0; r < rows; r++) vec_store_n(top + r * to.stride + at, v[r] + 0, lanes);
        });
        for (int r = 0; r < rows; r++, top += to.stride) {
            memset(top - t->key, 0, t->key * sizeof *top);
            memset(top + keys, 0, (p->keys - t->key - keys) * sizeof *top);
        }
    }
}

/* Packs a tile's rows of x, and scores them against the keys. Returns whether they are finite. */
static bool pack_and_score(panel_row *scores, packed_matrix packed, strided_rows x, real scale,
                           packed_matrix keys, const thread_scratch *w, const query_tile *t) {
    const bool finite = attention_pack(packed, &x, t->queries, query_vectors(t) * LANES, scale);
    attention_transpose(w->transposed, packed, query_vectors(t));
    attention_score(scores, keys, w->transposed, t);
    return finite;
}

static void add_queries(packed_matrix grad, const panel_row *weights, packed_matrix x, bool finite,
                        const thread_scratch *w, const query_tile *t) {
    if (finite)
        attention_sum_queries(grad.data, weights, x, t);
    else
        add_seen_pairs(grad, false, weights, w->seen_by, x, t);
}

/* The first row of the thread's dk and dv is that of key `first_key`. */
static void backward_tile(const attention_grad_job *job, const thread_scratch *w,
                          const packed_keys *keys, const query_tile *t, pass_kind pass,
                          int64_t first_key) {
    const problem *p = &job->problem;
    const pk_attention_grad_args *args = job->args;
    const packed_matrix k = packed_from_row(keys->k, t->key), v = packed_from_row(keys->v, t->key);
    find_key_masks(p, t, w->seen_by);
    const bool finite_q =
        pack_and_score(w->weights, w->q, queries_of(p, p->q, t), p->scale, k, w, t);
    const bool finite_g = pack_and_score(w->dweights, w->g, queries_of(p, args->g, t), 1, v, w, t);
    if (p->bias->data) add_bias(p, t, w->weights, w->seen_by);
    if (p->has_dropout) apply_dropout(p, t, w->dweights);
    softmax_backward(job, w, t, pass);
    if (pass & FOR_QUERIES) {
        if (args->dbias->data) store_dbias(p, args->dbias, t, w->dweights);
        store_key_sums(queries_of(p, args->dq, t), w->transposed->vector, w->dweights, w->seen_by,
                       k, t, &p->scale, 0);
    }
    if (pass & FOR_KEYS) {
        if (p->has_dropout) apply_dropout(p, t, w->weights);
        add_queries(packed_from_row(w->dk, t->key - first_key), w->dweights, w->q, finite_q, w, t);
        add_queries(packed_from_row(w->dv, t->key - first_key), w->weights, w->g, finite_g, w, t);
    }
}

/* Goes through all of a group's tiles, for the gradients of `count` keys from `first` on. */
static void backward_keys(const attention_grad_job *job, const thread_scratch *w, packed_keys keys,
                          int64_t first, int64_t count, pass_kind pass) {
    const problem *p = &job->problem;
    memset(w->dk.data, 0, padded(count) * row_vectors(w->dk) * sizeof(vec));
    memset(w->dv.data, 0, padded(count) * row_vectors(w->dv) * sizeof(vec));
    const strided_rows dk = keys_of(p, job->args->dk, keys.group, first);
    const strided_rows dv = keys_of(p, job->args->dv, keys.group, first);
    prefetch_queue ahead = new_queue(p, job->threads);
    const int64_t head = keys.group * group_size(p), next = head + group_size(p);
    if (pass == FOR_BOTH && keys.group + 1 < count_groups(p)) {
        will_read(&ahead, split_head(job->args->g, p->heads, next), p->queries, p->vdim);
        will_read_group(p, &ahead, keys.group + 1);
    }
    will_write(&ahead, dv, count, p->vdim);
    will_write(&ahead, dk, count, p->dim);
    if (pass == FOR_BOTH)
        will_write(&ahead, split_head(job->args->dq, p->heads, head), p->queries, p->dim);
    for (int64_t number = 0; number < tiles_in_group(p); number++) {
        query_tile t = tile_of_group(p, keys.group, number);
        t.key = first, t.keys = count, t.ahead = &ahead;
        keep_seen_keys(p, &t);
        if (pass == FOR_BOTH) pack_for_tile(p, &keys, &t);
        if (pass == FOR_BOTH || t.keys) backward_tile(job, w, &keys, &t, pass, first);
    }
    const real one = 1;
    attention_unpack(&dk, w->dk, count, &one, 0);
    attention_unpack(&dv, w->dv, count, &one, 0);
}

static void backward_groups(const void *context, int64_t begin, int64_t end, int worker) {
    const attention_grad_job *job = context;
    const problem *p = &job->problem;
    thread_memory memory = memory_of(job, worker, pk_thread_buffer());
    const thread_scratch w = alloc_thread_scratch(job, &memory.tile);
    for (int64_t group = begin; group < end; group++)
        backward_keys(job, &w, own_keys(p, memory, group), 0, p->keys, FOR_BOTH);
}

static void backward_tiles(const void *context, int64_t begin, int64_t end, int worker) {
    const attention_grad_job *job = context;
    const problem *p = &job->problem;
    const thread_scratch w = scratch_of(job, worker);
    for (int64_t item = begin; item < end; item++) {
        const int64_t group = item / tiles_in_group(p);
        const packed_keys keys = shared_keys(p, group);
        query_tile t = tile_of_group(p, group, item % tiles_in_group(p));
        t.ahead = &(prefetch_queue){.count = 0};
        keep_seen_keys(p, &t);
        backward_tile(job, &w, &keys, &t, FOR_QUERIES, 0);
    }
}

static int64_t runs_in_group(const problem *p) {
    return ceil_div(p->keys, KEYS_IN_RUN);
}

static void backward_runs(const void *context, int64_t begin, int64_t end, int worker) {
    const attention_grad_job *job = context;
    const problem *p = &job->problem;
    const thread_scratch w = scratch_of(job, worker);
    for (int64_t item = begin; item < end; item++) {
        const int64_t group = item / runs_in_group(p),
                      first = item % runs_in_group(p) * KEYS_IN_RUN;
        backward_keys(job, &w, shared_keys(p, group), first, imin(KEYS_IN_RUN, p->keys - first),
                      FOR_KEYS);
    }
}

static double group_cycles(const problem *p) {
    return tiles_in_group(p) * tile_cycles(p, 5);
}

/* The cost of each of two passes, as a share of that of one. */
#define QUERIES_SHARE 0.7
#define KEYS_SHARE 1.0

static attention_grad_job job_of(const pk_attention_grad_args *args) {
    attention_grad_job job = {PROBLEM_OF(args), .args = args};
    const problem *p = &job.problem;
    const int64_t groups = count_groups(p), tiles = tiles_in_group(p), runs = runs_in_group(p);
    job.threads = threads_for(p, groups * tiles, tile_cycles(p, 5));
    job.in_two_passes = job.threads > 1 && runs > 0 &&
                        QUERIES_SHARE * busiest(p, tiles, job.threads) +
                                KEYS_SHARE * busiest(p, runs, job.threads) <
                            busiest(p, 1, job.threads);
    if (!job.in_two_passes) job.threads = threads_for(p, groups, group_cycles(p));
    return job;
}

static pk_status attention_grad(const pk_attention_grad_args *args) {
    attention_grad_job job = job_of(args);
    problem *p = &job.problem;
    if (p->queries + p->keys == 0) return PK_OK;
    prepare_dropout(p, args->key, args->stream, args->p);
    const int64_t groups = count_groups(p), tiles = tiles_in_group(p), runs = runs_in_group(p);
    if (!job.in_two_passes) {
        for_ranges(job.threads, groups, 1, group_cycles(p), backward_groups, &job);
        return PK_OK;
    }
    job.means = (real *)((char *)p->scratch + memory_of(&job, 0, NULL).end);
    pack_shared_keys(p, job.threads);
    for_ranges(job.threads, groups * tiles, 1, QUERIES_SHARE * group_cycles(p) / tiles,
               backward_tiles, &job);
    for_ranges(job.threads, groups * runs, 1, KEYS_SHARE * group_cycles(p) / runs, backward_runs,
               &job);
    return PK_OK;
}

static size_t attention_grad_scratch(const pk_attention_grad_args *args) {
    const attention_grad_job job = job_of(args);
    const problem *p = &job.problem;
    const int64_t means = job.in_two_passes ? p->batch * p->heads * p->queries : 0;
    return memory_of(&job, 0, NULL).end + means * sizeof(real);
}

PK_KERNEL_WITH_SCRATCH(attention_grad, attention_grad, attention_grad_scratch)
