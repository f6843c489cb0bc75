/* Attention's forward pass. It saves in `stats` each query's largest score, and 1 / the sum of its
 * exponentials (0 if it sees no key). Adding 0 to the first makes a tie of -0 and +0 give +0. */
#include "attention_mask.h"
#include "row_sums.h"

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
    if (p->bias->data) add_bias(p, t, weights, visible);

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
    for (int r = 0; r < t.queries; r++) *stats++ = max.lane[r] + 0, *stats++ = inv_sum.lane[r];

    if (p->has_dropout) apply_dropout(p, t, weights);
    sum_over_keys(w->out, packed_from_row(w->v, t.key), weights, visible, t.keys);
    strided_rows out = from_row(head_of(p, job->out, t.head), t.query);
    store_transposed(out, w->out, &inv_sum, t.queries, p->vdim);
}

/* Starts to load rows that the hardware would not foresee: those of a head lie far apart. */
VEC_INLINE void prefetch_rows(strided_rows m, int64_t begin, int64_t end, int64_t width) {
    const int line = pk_is_narrow(m.data) ? CACHE_LINE_BYTES / sizeof(pk_bfloat16) : LINE_REALS;
    for (int64_t i = begin; i < end; i++)
        for (int64_t d = 0; d < width; d += line)
            __builtin_prefetch(pk_floats_from(m.data, i * m.stride + d).data);
}

/* The scores of a single query, with keys in the lanes. */
static void score_one(const problem *p, const thread_scratch *w, query_tile t) {
    real *q = w->query;
    const pk_floats query = from_row(head_of(p, p->q, t.head), t.query).data;
    const strided_rows k = from_row(kv_head_of(p, p->k, t.head), t.key);
    for (int64_t d = 0; d < p->dim; d++) q[d] = pk_get(query, d) * p->scale;
    for (int64_t i = 0; i < t.keys; i += ATTN_NR) {
        pack_rows(w->packed, from_row(k, i), imin(ATTN_NR, t.keys - i), 1);
        FOR_DTYPE_OF(k, prefetch_rows(k, i + ATTN_NR, imin(i + 2 * ATTN_NR, t.keys), p->dim))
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
}

enum { HIDDEN = -1 }; /* the weight of a key that a single query does not see */
enum { SUM_VECTORS = 8, KEYS_AHEAD = 8 };

/* `vectors` vectors of a single query's output, of `lanes` columns each, summed in registers. */
VEC_INLINE void sum_values(pk_floats out, strided_rows v, const real *weights, int64_t keys,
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

VEC_INLINE void sum_all_values(pk_floats out, strided_rows v, int64_t width, const real *weights,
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
static void attend_one(const attention_job *job, const thread_scratch *w, query_tile t) {
    const problem *p = &job->problem;
    const uint8_t *mask = p->mask->data ? mask_of(p, t) : NULL;
    const pk_floats bias = p->bias->data ? bias_of(p, p->bias, t).data : reals_at(NULL);
    real *weights = (real *)w->weights;
    bool *visible = (bool *)w->visible;
    score_one(p, w, t);
    for (int64_t i = 0; i < t.keys; i++) {
        visible[i] = !mask || mask[i * p->mask->strides[3]];
        if (bias.data) {
            visible[i] &= pk_get(bias, i) != -INFINITY;
            weights[i] += pk_get(bias, i);
        }
        if (!visible[i]) weights[i] = -INFINITY;
    }
    real max = row_max(reals_at(weights), t.keys), sum = 0;
    row_exps(reals_at(weights), reals_at(weights), max, 1, t.keys);
    for (int64_t i = 0; i < t.keys; i++) {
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

    const pk_floats out = from_row(head_of(p, job->out, t.head), t.query).data;
    const strided_rows v = from_row(kv_head_of(p, p->v, t.head), t.key);
    FOR_DTYPE_OF(v, sum_all_values(out, v, p->vdim, weights, t.keys, inv_sum))
}

/* The keys, of one head of k and v, that a thread has packed. */
typedef struct {
    int64_t kv_head, begin, end;
} packed_keys;

static void pack_keys(const problem *p, const thread_scratch *w, int64_t head, int64_t begin,
                      int64_t end) {
    if (begin >= end) return;
    pack_range(w->k, kv_head_of(p, p->k, head), p->keys, 1, begin, end);
    pack_range(w->v, kv_head_of(p, p->v, head), p->keys, 1, begin, end);
}

/* Keys are packed when a tile first needs them, so the empty part of a cache never is. */
static void pack_for_tile(const problem *p, const thread_scratch *w, query_tile t,
                          packed_keys *done) {
    if (t.keys == 0) return;
    const int64_t kv_head = t.head / group_size(p), end = t.key + round_up_rows(t.keys);
    if (done->kv_head != kv_head) *done = (packed_keys){kv_head, t.key, t.key};
    pack_keys(p, w, t.head, t.key, done->begin);
    pack_keys(p, w, t.head, done->end, end);
    done->begin = imin(done->begin, t.key), done->end = imax(done->end, end);
}

/* Tiles are numbered by head, and then by query. */
static void attend_tiles(const void *context, int64_t begin, int64_t end, int worker) {
    const attention_job *job = context;
    const problem *p = &job->problem;
    scratch_allocator s = scratch_of_thread(p->scratch, thread_scratch_bytes(p), worker);
    const thread_scratch w = alloc_thread_scratch(p, &s);
    packed_keys packed = {.kv_head = -1};
    int64_t per_head = ceil_div(p->queries, ATTN_NR);
    for (int64_t item = begin; item < end; item++) {
        int64_t head = item / per_head, query = item % per_head * ATTN_NR;
        int queries = (int)imin(ATTN_NR, p->queries - query);
        if (queries < MIN_TILE_QUERIES) {
            for (int r = 0; r < queries; r++) attend_one(job, &w, make_tile(p, head, query + r, 1));
            continue;
        }
        const query_tile t = make_tile(p, head, query, queries);
        pack_for_tile(p, &w, t, &packed);
        attend_tile(job, &w, t);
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
