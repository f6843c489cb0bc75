/* The packed copies of k and v. A thread that takes whole groups packs each for itself. Where there
 * are too few groups for that, all are packed first, and the threads share them. So no key is
 * packed twice, and the copies never exceed k and v. */
#ifndef PK_ATTENTION_KEYS_H
#define PK_ATTENTION_KEYS_H

#include "mask.h"

/* One group's keys, of which those from `begin` to `end` have been packed. */
typedef struct {
    packed_matrix k, v;
    int64_t group, begin, end;
} packed_keys;

static inline packed_keys alloc_keys(const problem *p, scratch_allocator *s, int64_t group) {
    const packed_matrix k = alloc_packed(s, padded(p->keys), p->dim);
    return (packed_keys){k, alloc_packed(s, padded(p->keys), p->vdim), .group = group};
}

static inline size_t keys_bytes(const problem *p) {
    scratch_allocator counter = {0};
    alloc_keys(p, &counter, 0);
    return counter.used;
}

/* Shared copies lie at the start of the scratch. */
static inline packed_keys shared_keys(const problem *p, int64_t group) {
    scratch_allocator s = {p->scratch, group * keys_bytes(p)};
    return alloc_keys(p, &s, group);
}

/* One thread's memory for a tile and for its own keys. All threads' scratch has `end` bytes. */
typedef struct {
    scratch_allocator tile, keys;
    size_t end;
} thread_memory;

typedef enum { KEYS_IN_PLACE, KEYS_OWN, KEYS_SHARED } key_copies;

/* Each part lies in the thread's `buffer` if it fits, since that is in this core's cache. Otherwise
 * it lies in scratch, after any shared keys. Only to find the end, the buffer may be NULL. */
static inline thread_memory place_thread(const problem *p, key_copies copies, size_t tile_bytes,
                                         int threads, int worker, void *buffer) {
    const size_t sizes[] = {tile_bytes, copies == KEYS_OWN ? keys_bytes(p) : 0};
    size_t kept = 0, end = copies == KEYS_SHARED ? count_groups(p) * keys_bytes(p) : 0;
    scratch_allocator parts[2];
    for (int i = 0; i < 2; i++) {
        if (kept + sizes[i] <= PK_THREAD_BUFFER_BYTES)
            parts[i] = (scratch_allocator){buffer, kept}, kept += sizes[i];
        else
            parts[i] = (scratch_allocator){p->scratch, end + worker * sizes[i]},
            end += threads * sizes[i];
    }
    return (thread_memory){parts[0], parts[1], end};
}

static inline packed_keys own_keys(const problem *p, thread_memory memory, int64_t group) {
    return alloc_keys(p, &memory.keys, group);
}

static inline void pack_keys(const problem *p, const packed_keys *keys, int64_t begin,
                             int64_t end) {
    if (begin >= end) return;
    const int64_t rows = imax(imin(end, p->keys) - begin, 0), first = imin(begin, p->keys);
    const strided_rows k = keys_of(p, p->k, keys->group, first);
    const strided_rows v = keys_of(p, p->v, keys->group, first);
    attention_pack(packed_from_row(keys->k, begin), &k, rows, end - begin, 1);
    attention_pack(packed_from_row(keys->v, begin), &v, rows, end - begin, 1);
}

/* Keys are packed when a tile first needs them, so the empty part of a cache never is. */
static inline void pack_for_tile(const problem *p, packed_keys *keys, const query_tile *t) {
    if (t->keys == 0) return;
    const int64_t end = t->key + round_up(t->keys, ATTN_MR);
    if (keys->end == 0) keys->begin = keys->end = t->key;
    pack_keys(p, keys, t->key, keys->begin);
    pack_keys(p, keys, keys->end, end);
    keys->begin = imin(keys->begin, t->key), keys->end = imax(keys->end, end);
}

/* Queues the k, v and q of a group, if there is such a group. */
static inline void will_read_group(const problem *p, prefetch_queue *queue, int64_t group) {
    if (group == count_groups(p)) return;
    will_read(queue, split_head(p->q, p->heads, group * group_size(p)), p->queries, p->dim);
    will_read(queue, keys_of(p, p->v, group, 0), p->keys, p->vdim);
    will_read(queue, keys_of(p, p->k, group, 0), p->keys, p->dim);
}

/* Packs, into the slot of each group, what its tiles will need. It starts with the last, which
 * under a causal mask needs everything. */
static inline void pack_groups(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const problem *p = context;
    for (int64_t group = begin; group < end; group++) {
        packed_keys keys = shared_keys(p, group);
        for (int64_t number = tiles_in_group(p) - 1; number >= 0; number--) {
            if (keys.begin == 0 && keys.end >= p->keys) break;
            query_tile t = tile_of_group(p, group, number);
            keep_seen_keys(p, &t);
            pack_for_tile(p, &keys, &t);
        }
        /* A run of a tile's keys may begin anywhere, so its micro-tiles may end later. */
        if (keys.end) pack_keys(p, &keys, keys.end, padded(imin(keys.end, p->keys)));
    }
}

static inline void pack_shared_keys(const problem *p, int threads) {
    for_ranges(threads, count_groups(p), 1, p->keys * (p->dim + p->vdim) / 4.0, pack_groups, p);
}

/* The work of the busiest thread, in groups, where a group is `parts` tasks. */
static inline double busiest(const problem *p, int64_t parts, int threads) {
    return (double)ceil_div(count_groups(p) * parts, threads) / parts;
}

#endif
