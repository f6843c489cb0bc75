/* Which keys a tile's queries see: by the causal order, the mask and the bias. */
#ifndef PK_ATTENTION_MASK_H
#define PK_ATTENTION_MASK_H

#include "attention.h"

/* Where the tile's first query and key are in a tensor (batch, heads, queries, keys). */
static inline int64_t tile_offset(const problem *p, const pk_tensor *scores, const query_tile *t) {
    const int64_t *strides = scores->strides;
    return t->head / p->heads * strides[0] + t->head % p->heads * strides[1] +
           t->query * strides[2] + t->key * strides[3];
}

static inline const uint8_t *mask_of(const problem *p, const query_tile *t) {
    return (const uint8_t *)p->mask->data + tile_offset(p, p->mask, t);
}

/* The tile's (queries, keys) part of the bias or of its gradient. */
static inline strided_rows bias_of(const problem *p, const pk_tensor *bias, const query_tile *t) {
    return (strided_rows){pk_floats_from(floats_of(bias), tile_offset(p, bias, t)),
                          bias->strides[2]};
}

/* Whether a mask, or else a bias, hides all of `count` adjacent keys from `at` on. */
PK_INLINE bool hides(const pk_tensor *mask, bool is_bias, int64_t at, int count) {
    uint8_t mask_shows = 0;
    lane_int bias_shows = 0;
    NOT_UNROLLED for (int i = 0; i < count; i++) {
        if (is_bias)
            bias_shows |= pk_get(floats_of(mask), at + i) != -INFINITY;
        else
            mask_shows |= ((const uint8_t *)mask->data)[at + i];
    }
    return !mask_shows && !bias_shows;
}

/* Drops from both ends of the tile the keys that `mask` hides from all its queries. It passes over
 * them a run at a time, so the empty part of a cache costs next to nothing. */
PK_INLINE void trim(const problem *p, query_tile *t, const pk_tensor *mask, bool is_bias) {
    enum { RUN = 64 };
    const int64_t step = mask->strides[3];
    int64_t first = t->keys, end = 0, row = tile_offset(p, mask, t);
    for (int r = 0; r < (mask->strides[2] ? t->queries : 1); r++, row += mask->strides[2]) {
        int64_t low = 0, high = t->keys;
        while (step == 1 && low + RUN <= first && hides(mask, is_bias, row + low, RUN)) low += RUN;
        while (low < first && hides(mask, is_bias, row + low * step, 1)) low++;
        while (step == 1 && high - RUN >= end && hides(mask, is_bias, row + high - RUN, RUN))
            high -= RUN;
        while (high > end && hides(mask, is_bias, row + (high - 1) * step, 1)) high--;
        first = low, end = high;
    }
    if (first < end) t->key += first, t->diagonal -= first;
    t->keys = imax(end - first, 0);
}

/* Keeps, of a tile's keys, a run that includes every key that any of its queries sees. */
static inline void keep_seen_keys(const problem *p, query_tile *t) {
    t->diagonal = p->causal ? t->query + p->keys - p->queries - t->key : t->keys;
    t->keys = keys_before(t, t->queries);
    if (p->mask->data) trim(p, t, p->mask, false);
    if (!p->bias->data) return;
    FOR_DTYPE_OF(bias_of(p, p->bias, t), trim(p, t, p->bias, true))
}

/* Tile `number` of a group, with all the keys. */
static inline query_tile tile_of_group(const problem *p, int64_t group, int64_t number) {
    const int64_t head = group * group_size(p) + number / tiles_in_head(p);
    const int64_t query = number % tiles_in_head(p) * TILE_QUERIES;
    return (query_tile){head, query, .keys = p->keys,
                        .queries = (int)imin(TILE_QUERIES, p->queries - query)};
}

/* A tile's mask for one key: bit r is set if query r sees it. */
typedef pk_bits key_mask;

static inline key_mask *alloc_key_masks(scratch_allocator *s, int64_t keys) {
    return scratch_alloc(s, round_up(padded(keys), LANES), sizeof(key_mask));
}

PK_INLINE vec_bits lane_numbers(void) {
    vec_bits numbers = {0};
    UNROLLED for (int i = 0; i < LANES; i++) numbers[i] = i;
    return numbers;
}

/* The bit of each query in vector h. */
PK_INLINE vec_bits query_bits(int h) {
    return ((vec_bits){0} + 1) << lane_numbers() << h * LANES;
}

/* x in the lanes of the `queries` that see a key, and `otherwise` in the rest. */
PK_INLINE vec where_seen(key_mask seen_by, vec_bits queries, vec x, vec otherwise) {
    const vec_bits all = (vec_bits){0} + seen_by;
#if VEC_AVX512
    return PK_BY_TYPE(_mm512_mask_mov_ps, _mm512_mask_mov_pd)(
        otherwise,
        PK_BY_TYPE(_mm512_test_epi32_mask, _mm512_test_epi64_mask)((__m512i)all, (__m512i)queries),
        x);
#else
    return vec_select((all & queries) == queries, x, otherwise);
#endif
}

/* Finds which queries see each key of the tile, by the causal order and the mask. The bits past the
 * tile's queries may be set, since nothing reads the results of those lanes. */
static inline void find_key_masks(const problem *p, const query_tile *t, key_mask *seen_by) {
    const int64_t keys = t->keys, diagonal = t->diagonal;
    for (int64_t i = 0; i < round_up(keys, ATTN_MR); i += LANES) {
        const vec_mask late = (vec_mask)lane_numbers() + (lane_int)imax(i - diagonal, -LANES);
        const vec_mask present = vec_first((int)imin(keys - i, LANES));
        const vec_bits bits = (vec_bits)present << (vec_bits)(late & (late > 0) & present);
        memcpy(seen_by + i, &bits, sizeof bits);
    }
    if (!p->mask->data) return;
    const int64_t per_query = p->mask->strides[2], per_key = p->mask->strides[3];
    const uint8_t *mask = mask_of(p, t);
    for (int r = 0; r < (per_query ? t->queries : 1); r++, mask += per_query) {
        const key_mask others = per_query ? ~((key_mask)1 << r) : 0;
        if (per_key == 1)
            for (int64_t i = 0; i < keys; i++) seen_by[i] &= others | -(key_mask)(mask[i] != 0);
        else
            for (int64_t i = 0; i < keys; i++)
                seen_by[i] &= mask[i * per_key] ? seen_by[i] : others;
    }
}

/* Adds the bias to the scores, and hides the keys where it is -inf. */
static inline void add_bias(const problem *p, const query_tile *t, panel_row *scores,
                            key_mask *seen_by) {
    vec by_query[TILE_QUERIES];
    panel_row by_key[LANES];
    strided_rows bias = bias_of(p, p->bias, t);
    for (int64_t start = 0; start < t->keys; start += LANES, bias = from_column(bias, LANES)) {
        const packed_matrix part = {by_query, imin(LANES, t->keys - start)};
        if (!attention_pack(part, &bias, t->queries, query_vectors(t) * LANES, 1)) {
            vec_bits hidden = {0};
            for (int r = 0; r < t->queries; r++)
                hidden |= (vec_bits)(by_query[r] == -INFINITY) & (key_mask)1 << r;
            UNROLLED for (int i = 0; i < LANES; i++) seen_by[start + i] &= ~hidden[i];
        }
        attention_transpose(by_key, part, query_vectors(t));
        for (int h = 0; h < query_vectors(t); h++)
            for (int64_t i = 0, end = imin(part.width, scored_keys(t, h) - start); i < end; i++)
                scores[start + i].vector[h] += by_key[i].vector[h];
    }
}

/* attention_sum_keys or attention_sum_queries, one pair at a time. A masked pair has weight 0,
 * which removes it from those unless x holds an infinity or a NaN. This skips it. */
static inline void add_seen_pairs(packed_matrix sums, bool over_keys, const panel_row *weights,
                                  const key_mask *seen_by, packed_matrix x, const query_tile *t) {
    for (int64_t i = 0; i < t->keys; i++) {
        for (int r = 0; r < t->queries; r++) {
            if (!(seen_by[i] >> r & 1)) continue;
            vec *sum = packed_from_row(sums, over_keys ? r : i).data;
            const vec *row = packed_from_row(x, over_keys ? i : r).data;
            for (int64_t j = 0; j < row_vectors(x); j++)
                sum[j] = vec_fma(vec_splat(weights[i].lane[r]), row[j], sum[j]);
        }
    }
}

/* Row r of `to` = scales[r * step] * the sum over the keys i that query r sees of its weight * row
 * i of x. `room` can hold a tile's rows of x. */
static inline void store_key_sums(strided_rows to, vec *room, const panel_row *weights,
                                  const key_mask *seen_by, packed_matrix x, const query_tile *t,
                                  const real *scales, int step) {
    const packed_matrix sums = {room, x.width};
    attention_sum_keys(room, weights, x, t);
    if (attention_unpack(&to, sums, t->queries, scales, step)) return;
    memset(room, 0, t->queries * row_vectors(x) * sizeof(vec));
    add_seen_pairs(sums, true, weights, seen_by, x, t);
    attention_unpack(&to, sums, t->queries, scales, step);
}

#endif
