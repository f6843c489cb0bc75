/* Attention's forward pass. It saves in `stats` each query's largest score, and 1 / the sum of its
 * exponentials (0 if it sees no key). Adding 0 to the first makes a tie of -0 and +0 give +0. */
#include "keys.h"
#include "cpu/row_sums.h"

/* With fewer queries than this, it is faster to take them one by one, with keys in the lanes. */
enum { MIN_TILE_QUERIES = 3 };

typedef struct {
    problem problem;
    const pk_tensor *out;
    int threads;
    key_copies copies; /* with KEYS_OWN a task is a group, and otherwise a tile */
} attention_job;

typedef struct {
    packed_matrix packed;  /* TILE_QUERIES rows of q or k */
    panel_row *transposed; /* q, with a query in each lane */
    panel_row *weights;    /* one for each key */
    key_mask *seen_by;
    vec *out;
    real *query;
} thread_scratch;

static thread_scratch alloc_thread_scratch(const problem *p, scratch_allocator *s) {
    thread_scratch w = {0};
    w.packed = alloc_packed(s, TILE_QUERIES, p->dim);
    w.transposed = alloc_panel(s, p->dim);
    w.query = (real *)alloc_packed(s, 1, p->dim).data;
    w.out = alloc_packed(s, TILE_QUERIES, p->vdim).data;
    w.weights = alloc_panel(s, p->queries < MIN_TILE_QUERIES ? ceil_div(p->keys, TILE_QUERIES)
                                                             : round_up(p->keys, ATTN_MR));
    w.seen_by = alloc_key_masks(s, p->keys);
    return w;
}

static thread_memory memory_of(const attention_job *job, int worker, void *buffer) {
    scratch_allocator counter = {0};
    alloc_thread_scratch(&job->problem, &counter);
    return place_thread(&job->problem, job->copies, counter.used, job->threads, worker, buffer);
}

/* Turns vector h of the scores into exponentials, and gives their statistics. */
PK_INLINE void softmax_vector(panel_row *max, panel_row *inv_sum, const thread_scratch *w, int h,
                              int64_t keys) {
    panel_row *weights = w->weights;
    const key_mask *seen_by = w->seen_by;
    const vec_bits queries = query_bits(h);
    vec top = vec_splat(-INFINITY), terms[EXP_VECTORS], sum = {0};
    UNROLLED for (int j = 0; j < EXP_VECTORS; j++) terms[j] = top;
    for (int64_t i = 0; i < keys; i += EXP_VECTORS) {
        UNROLLED for (int j = 0; j < EXP_VECTORS; j++) {
            terms[j] = where_seen(seen_by[i + j], queries,
                                  vec_max(terms[j], weights[i + j].vector[h]), terms[j]);
        }
    }
    UNROLLED for (int j = 0; j < EXP_VECTORS; j++) top = vec_max(top, terms[j]);
    for (int64_t i = 0; i < keys; i += EXP_VECTORS) {
        exponentiate(terms, weights + i, h, top);
        UNROLLED for (int j = 0; j < EXP_VECTORS; j++) {
            sum += weights[i + j].vector[h] =
                where_seen(seen_by[i + j], queries, terms[j], (vec){0});
        }
    }
    max->vector[h] = top + 0, inv_sum->vector[h] = vec_select(sum == 0, (vec){0}, 1 / sum);
}

static void attend_tile(const attention_job *job, const thread_scratch *w, const packed_keys *keys,
                        const query_tile *t) {
    const problem *p = &job->problem;
    const int vectors = query_vectors(t);
    const strided_rows q = queries_of(p, p->q, t);
    find_key_masks(p, t, w->seen_by);
    attention_pack(w->packed, &q, t->queries, vectors * LANES, p->scale);
    attention_transpose(w->transposed, w->packed, vectors);
    attention_score(w->weights, packed_from_row(keys->k, t->key), w->transposed, t);
    if (p->bias->data) add_bias(p, t, w->weights, w->seen_by);

    panel_row max, inv_sum;
    for (int h = 0; h < vectors; h++) softmax_vector(&max, &inv_sum, w, h, scored_keys(t, h));
    real *stats = stats_of(p, t);
    for (int r = 0; r < t->queries; r++) *stats++ = max.lane[r], *stats++ = inv_sum.lane[r];

    if (p->has_dropout) apply_dropout(p, t, w->weights);
    store_key_sums(queries_of(p, job->out, t), w->out, w->weights, w->seen_by,
                   packed_from_row(keys->v, t->key), t, inv_sum.lane, 1);
}

/* Starts to load rows that the hardware would not foresee: those of a head lie far apart. */
PK_INLINE void prefetch_rows(strided_rows m, int64_t begin, int64_t end, int64_t width) {
    const int line = pk_is_narrow(m.data) ? CACHE_LINE_BYTES / sizeof(pk_bfloat16) : LINE_REALS;
    for (int64_t i = begin; i < end; i++)
        for (int64_t d = 0; d < width; d += line)
            prefetch_to_read(pk_floats_from(m.data, i * m.stride + d).data);
}

/* The scores of a single query, with keys in the lanes. */
static void score_one(const problem *p, const thread_scratch *w, const query_tile *t) {
    real *q = w->query;
    const pk_floats query = queries_of(p, p->q, t).data;
    strided_rows k = keys_of(p, p->k, t->head / group_size(p), t->key);
    for (int64_t d = 0; d < p->dim; d++) q[d] = pk_get(query, d) * p->scale;
    for (int64_t i = 0; i < t->keys; i += TILE_QUERIES, k = from_row(k, TILE_QUERIES)) {
        const real *rows = k.data.data;
        int64_t stride = k.stride;
        if (pk_is_narrow(k.data) || p->dim % QUAD || t->keys - i < TILE_QUERIES) {
            attention_pack(w->packed, &k, imin(TILE_QUERIES, t->keys - i), TILE_QUERIES, 1);
            rows = (const real *)w->packed.data, stride = row_vectors(w->packed) * LANES;
        }
        FOR_DTYPE_OF(k, prefetch_rows(k, TILE_QUERIES, imin(2 * TILE_QUERIES, t->keys - i), p->dim))
        panel_row scores = {.lane = {0}};
        for (int64_t d = 0; d < p->dim; d += QUAD) {
            UNROLLED for (int h = 0; h < TILE_VECTORS; h++) {
                vec columns[QUAD];
                vec_load_columns(columns, rows + h * LANES * stride + d, stride);
                UNROLLED for (int c = 0; c < QUAD; c++) {
                    if (d + c < p->dim)
                        scores.vector[h] =
                            vec_fma(vec_splat(q[d + c]), columns[c], scores.vector[h]);
                }
            }
        }
        w->weights[i / TILE_QUERIES] = scores;
    }
}

enum { HIDDEN = -1 }; /* the weight of a key that a single query does not see */
enum { SUM_VECTORS = 8, KEYS_AHEAD = 8 };

/* `vectors` vectors of a single query's output, of `lanes` columns each, summed in registers. */
PK_INLINE void sum_values(pk_floats out, strided_rows v, const real *weights, int64_t keys,
                          real inv_sum, int vectors, int lanes) {
    vec sums[SUM_VECTORS] = {0};
    for (int64_t i = 0; i < keys; i++) {
        if (i + KEYS_AHEAD < keys)
            prefetch_rows(v, i + KEYS_AHEAD, i + KEYS_AHEAD + 1, vectors * LANES);
        if (weights[i] == HIDDEN) continue;
        UNROLLED for (int j = 0; j < vectors; j++) {
            const vec value = vec_get(from_row(v, i).data, j * LANES, lanes);
            sums[j] = vec_fma(value, vec_splat(weights[i]), sums[j]);
        }
    }
    UNROLLED for (int j = 0; j < vectors; j++) {
        vec_set(out, j * LANES, sums[j] * inv_sum + 0, lanes);
    }
}

PK_INLINE void sum_all_values(pk_floats out, strided_rows v, int64_t width, const real *weights,
                              int64_t keys, real inv_sum) {
    int64_t d = 0;
    UNROLLED for (int vectors = SUM_VECTORS; vectors > 0; vectors >>= 1) {
        for (; d + vectors * LANES <= width; d += vectors * LANES)
            sum_values(pk_floats_from(out, d), from_column(v, d), weights, keys, inv_sum, vectors,
                       LANES);
    }
    const int rest = (int)(width - d) & (LANES - 1);
    if (rest)
        sum_values(pk_floats_from(out, d), from_column(v, d), weights, keys, inv_sum, 1, rest);
}

/* The arithmetic of attend_tile for a single query, as when sampling a token. It reads k and v
 * where they lie. */
static void attend_one(const attention_job *job, const thread_scratch *w, const query_tile *t) {
    const problem *p = &job->problem;
    const uint8_t *mask = p->mask->data ? mask_of(p, t) : NULL;
    const pk_floats bias = p->bias->data ? bias_of(p, p->bias, t).data : reals_at(NULL);
    real *weights = (real *)w->weights;
    bool *visible = (bool *)w->seen_by;
    score_one(p, w, t);
    for (int64_t i = 0; i < t->keys; i++) {
        visible[i] = !mask || mask[i * p->mask->strides[3]];
        if (bias.data) {
            visible[i] &= pk_get(bias, i) != -INFINITY;
            weights[i] += pk_get(bias, i);
        }
        if (!visible[i]) weights[i] = -INFINITY;
    }
    real max = row_max(reals_at(weights), t->keys), sum = 0;
    row_exps(reals_at(weights), reals_at(weights), max, 1, t->keys);
    for (int64_t i = 0; i < t->keys; i++) {
        if (!visible[i]) {
            weights[i] = HIDDEN;
            continue;
        }
        sum += weights[i];
        uint64_t index = dropout_index(p, t) + i;
        if (p->has_dropout) weights[i] *= pk_dropout_factor(p->dropout, index, index >> 32);
    }
    real inv_sum = sum == 0 ? 0 : 1 / sum, *stats = stats_of(p, t);
    stats[0] = max + 0, stats[1] = inv_sum;

    const pk_floats out = queries_of(p, job->out, t).data;
    const strided_rows v = keys_of(p, p->v, t->head / group_size(p), t->key);
    FOR_DTYPE_OF(v, sum_all_values(out, v, p->vdim, weights, t->keys, inv_sum))
}

/* Tiles are numbered by group. */
static void attend_tiles(const void *context, int64_t begin, int64_t end, int worker) {
    const attention_job *job = context;
    const problem *p = &job->problem;
    thread_memory memory = memory_of(job, worker, pk_thread_buffer());
    const thread_scratch w = alloc_thread_scratch(p, &memory.tile);
    const bool packs = job->copies == KEYS_OWN;
    packed_keys keys = {.group = -1};
    prefetch_queue ahead = new_queue(p, job->threads);
    for (int64_t item = begin; item < end; item++) {
        const int64_t group = item / tiles_in_group(p);
        query_tile t = tile_of_group(p, group, item % tiles_in_group(p));
        if (t.queries < MIN_TILE_QUERIES) {
            for (int r = 0; r < t.queries; r++) {
                query_tile one = {t.head, t.query + r, .keys = t.keys, .queries = 1};
                keep_seen_keys(p, &one);
                attend_one(job, &w, &one);
            }
            continue;
        }
        keep_seen_keys(p, &t);
        if (keys.group != group) {
            keys = packs ? own_keys(p, memory, group) : shared_keys(p, group);
            ahead.count = 0;
            if (packs) will_read_group(p, &ahead, group + 1);
            will_write(&ahead, queries_of(p, job->out, &t), p->queries - t.query, p->vdim);
        }
        t.ahead = &ahead;
        if (packs) pack_for_tile(p, &keys, &t);
        attend_tile(job, &w, &keys, &t);
    }
}

static int64_t count_tiles(const problem *p) {
    return count_groups(p) * tiles_in_group(p);
}

static attention_job job_of(const pk_attention_args *args) {
    attention_job job = {PROBLEM_OF(args), .out = args->out};
    const problem *p = &job.problem;
    job.threads = threads_for(p, count_tiles(p), tile_cycles(p, 2));
    if (job.threads == 0 || p->queries < MIN_TILE_QUERIES) return job;
    /* Sharing costs one more join, so it must shorten the busiest thread's work by a fifth. */
    const bool shares =
        busiest(p, tiles_in_group(p), job.threads) < 0.8 * busiest(p, 1, job.threads);
    if (!shares) job.threads = (int)imin(job.threads, count_groups(p));
    job.copies = shares ? KEYS_SHARED : KEYS_OWN;
    return job;
}

static pk_status attention(const pk_attention_args *args) {
    attention_job job = job_of(args);
    problem *p = &job.problem;
    prepare_dropout(p, args->key, args->stream, args->p);
    if (job.copies == KEYS_SHARED) pack_shared_keys(p, job.threads);
    const int64_t grain = job.copies == KEYS_OWN ? tiles_in_group(p) : 1;
    for_ranges(job.threads, count_tiles(p), grain, tile_cycles(p, 2), attend_tiles, &job);
    return PK_OK;
}

static size_t attention_scratch(const pk_attention_args *args) {
    const attention_job job = job_of(args);
    return memory_of(&job, 0, NULL).end;
}

PK_KERNEL_WITH_SCRATCH(attention, attention, attention_scratch)
