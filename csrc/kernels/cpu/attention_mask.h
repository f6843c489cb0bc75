/* Which keys a tile's queries see: by the causal order, the mask and the bias. */
#ifndef PK_ATTENTION_MASK_H
#define PK_ATTENTION_MASK_H

#include "attention.h"

/* Where the tile's first query and key are in a tensor (batch, heads, queries, keys). */
static inline int64_t tile_offset(const problem *p, const pk_tensor *scores, query_tile t) {
    const int64_t *strides = scores->strides;
    return t.head / p->heads * strides[0] + t.head % p->heads * strides[1] + t.query * strides[2] +
           t.key * strides[3];
}

static inline const uint8_t *mask_of(const problem *p, query_tile t) {
    return (const uint8_t *)p->mask->data + tile_offset(p, p->mask, t);
}

/* The tile's (queries, keys) part of the bias or of its gradient. */
static inline strided_rows bias_of(const problem *p, const pk_tensor *bias, query_tile t) {
    return (strided_rows){pk_floats_from(floats_of(bias), tile_offset(p, bias, t)),
                          bias->strides[2]};
}

/* Whether a mask, or else a bias, hides all of `count` adjacent keys from `at` on. */
VEC_INLINE bool hides(const pk_tensor *mask, bool is_bias, int64_t at, int count) {
    uint8_t mask_shows = 0;
    lane_int bias_shows = 0;
    _Pragma("GCC unroll 1") for (int i = 0; i < count; i++) {
        if (is_bias)
            bias_shows |= pk_get(floats_of(mask), at + i) != -INFINITY;
        else
            mask_shows |= ((const uint8_t *)mask->data)[at + i];
    }
    return !mask_shows && !bias_shows;
}

/* Drops from both ends of the tile the keys that `mask` hides from all its queries. It passes over
 * them a run at a time, so the empty part of a cache costs next to nothing. */
VEC_INLINE query_tile trimmed(const problem *p, query_tile t, const pk_tensor *mask, bool is_bias) {
    enum { RUN = 64 };
    const int64_t step = mask->strides[3];
    int64_t first = t.keys, end = 0, row = tile_offset(p, mask, t);
    for (int r = 0; r < (mask->strides[2] ? t.queries : 1); r++, row += mask->strides[2]) {
        int64_t low = 0, high = t.keys;
        while (step == 1 && low + RUN <= first && hides(mask, is_bias, row + low, RUN)) low += RUN;
        while (low < first && hides(mask, is_bias, row + low * step, 1)) low++;
        while (step == 1 && high - RUN >= end && hides(mask, is_bias, row + high - RUN, RUN))
            high -= RUN;
        while (high > end && hides(mask, is_bias, row + (high - 1) * step, 1)) high--;
        first = low, end = high;
    }
    if (first < end) t.key += first;
    t.keys = imax(end - first, 0);
    return t;
}

static inline query_tile make_tile(const problem *p, int64_t head, int64_t query, int queries) {
    const int64_t end = p->causal ? query + queries + p->keys - p->queries : p->keys;
    query_tile t = {head, query, 0, imax(end, 0), queries};
    if (p->mask->data) t = trimmed(p, t, p->mask, false);
    if (!p->bias->data) return t;
    FOR_DTYPE_OF(bias_of(p, p->bias, t), t = trimmed(p, t, p->bias, true))
    return t;
}

/* Sets lane r of visible[i] to all ones if the tile's query r sees its key i, else to zero. */
static inline void mark_visible(const problem *p, query_tile t, panel_row *visible) {
    panel_row present;
    EACH_VECTOR(h) present.mask[h] = vec_first(t.queries - h * LANES);
    /* Every query of the tile sees the keys below `unmasked`. Each later key is hidden from one
     * more query. */
    int64_t unmasked = p->causal ? t.query + p->keys - p->queries + 1 - t.key : t.keys;
    for (int64_t i = 0; i < t.keys; i++) {
        EACH_VECTOR(h) {
            visible[i].mask[h] = present.mask[h];
            if (i >= unmasked)
                visible[i].mask[h] &= ~vec_first((int)(i - unmasked) + 1 - h * LANES);
        }
    }
    for (int64_t i = t.keys; i % ATTN_MIN_MR; i++) visible[i] = (panel_row){.flag = {0}};
    if (!p->mask->data) return;
    const int64_t per_query = p->mask->strides[2], per_key = p->mask->strides[3];
    const uint8_t *mask = mask_of(p, t);
    for (int64_t i = 0; i < t.keys; i++, mask += per_key) {
        if (per_query == 0 && !*mask) visible[i] = (panel_row){.flag = {0}};
        for (int r = 0; per_query && r < t.queries; r++)
            visible[i].flag[r] &= -(lane_int)(mask[r * per_query] != 0);
    }
}

/* Adds the bias to the scores, and hides the keys where it is -inf. */
static inline void add_bias(const problem *p, query_tile t, panel_row *scores, panel_row *visible) {
    panel_row by_query[ATTN_NR], by_key[ATTN_NR];
    const strided_rows bias = bias_of(p, p->bias, t);
    for (int64_t start = 0; start < t.keys; start += ATTN_NR) {
        const packed_matrix square = {by_query, ATTN_NR, imin(ATTN_NR, t.keys - start)};
        pack_rows(square, from_column(bias, start), t.queries, 1);
        transpose_panel(by_key, square);
        for (int64_t i = 0; i < square.width; i++) {
            EACH_VECTOR(h) {
                scores[start + i].vector[h] += by_key[i].vector[h];
                visible[start + i].mask[h] &= by_key[i].vector[h] != -INFINITY;
            }
        }
    }
}

#endif
