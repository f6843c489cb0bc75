/* Shares a run of equal items (rows, columns, elements) among threads, in contiguous ranges. */
#ifndef PK_RANGES_H
#define PK_RANGES_H

#include "kernels.h"
#include "pool.h"

typedef void range_task(const void *context, int64_t begin, int64_t end, int worker);

static inline int64_t at_most(int64_t value, int64_t limit) {
    return value < limit ? value : limit;
}

static inline int64_t groups_of(int64_t group, int64_t count) {
    return (count + group - 1) / group;
}

typedef struct {
    range_task *run;
    const void *context;
    int64_t count, grain, tasks;
} range_split;

static inline int64_t range_edge(const range_split *split, int64_t task) {
    int64_t grains = groups_of(split->grain, split->count);
    int64_t before = grains / split->tasks * task + at_most(task, grains % split->tasks);
    return at_most(before * split->grain, split->count);
}

static inline void run_range(void *context, int64_t task, int worker) {
    const range_split *split = context;
    split->run(split->context, range_edge(split, task), range_edge(split, task + 1), worker);
}

/* Covers [0, count) with ranges that begin at multiples of `grain`. `cycles` is an item's cost. */
static inline void for_ranges(int threads, int64_t count, int64_t grain, double cycles,
                              range_task *run, const void *context) {
    if (count == 0) return;
    int64_t grains = groups_of(grain, count);
    threads = (int)at_most(pk_threads_for(threads, cycles * count), grains);
    if (threads == 1) {
        run(context, 0, count, 0);
        return;
    }
    /* Long work comes in more pieces than threads, so that one that is ahead can take over some. */
    int64_t pieces = cycles * count > 2e5 * threads ? 8 : 1;
    range_split split = {run, context, count, grain, at_most(pieces * threads, grains)};
    pk_parallel(threads, split.tasks, run_range, &split);
}

/* Takes `size` items off the front of [*begin, *end), for a walk over tensors laid end to end.
 * Gives the part of them that the range holds as [*first, *last), and whether there is any. */
static inline bool take_overlap(int64_t size, int64_t *begin, int64_t *end, int64_t *first,
                                int64_t *last) {
    *first = *begin > 0 ? *begin : 0;
    *last = at_most(*end, size);
    *begin -= size, *end -= size;
    return *first < *last;
}

static inline int64_t total_size(const pk_tensor *tensors, int count) {
    int64_t total = 0;
    for (int i = 0; i < count; i++) total += pk_size(&tensors[i]);
    return total;
}

#endif
