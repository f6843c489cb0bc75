/* A parallel for: divides items of equal cost (rows, columns, elements) among the threads, in
 * contiguous ranges. */
#ifndef PK_RANGES_H
#define PK_RANGES_H

#include "pool.h"
#include "real.h"

typedef void range_task(const void *context, int64_t begin, int64_t end, int worker);

typedef struct {
    range_task *run;
    const void *context;
    int64_t count, grain, tasks;
} range_split;

static inline int64_t range_edge(const range_split *split, int64_t task) {
    int64_t grains = ceil_div(split->count, split->grain);
    int64_t before = grains / split->tasks * task + imin(task, grains % split->tasks);
    return imin(before * split->grain, split->count);
}

static inline void run_range(void *context, int64_t task, int worker) {
    const range_split *split = context;
    split->run(split->context, range_edge(split, task), range_edge(split, task + 1), worker);
}

/* Covers [0, count) with ranges that begin at multiples of `grain`. `cycles` is an item's cost. */
static inline void for_ranges(int threads, int64_t count, int64_t grain, double cycles,
                              range_task *run, const void *context) {
    if (count == 0) return;
    int64_t grains = ceil_div(count, grain);
    threads = (int)imin(pk_threads_for(threads, cycles * count), grains);
    if (threads == 1) {
        run(context, 0, count, 0);
        return;
    }
    /* Long work is cut into more ranges than threads, so that a thread that is ahead can steal
     * some. */
    int64_t ranges_per_thread = cycles * count > 2e5 * threads ? 8 : 1;
    range_split split = {run, context, count, grain, imin(ranges_per_thread * threads, grains)};
    pk_parallel(threads, split.tasks, run_range, &split);
}

/* For a range over several tensors laid end to end. Gives the part of [*begin, *end) that falls in
 * the next tensor, of `size` items, as [*first, *last), and returns whether there is any. It then
 * shifts *begin and *end to count from the tensor after. */
static inline bool take_overlap(int64_t size, int64_t *begin, int64_t *end, int64_t *first,
                                int64_t *last) {
    *first = imax(*begin, 0);
    *last = imin(*end, size);
    *begin -= size, *end -= size;
    return *first < *last;
}

static inline int64_t total_size(pk_tensors tensors) {
    int64_t total = 0;
    for (int i = 0; i < tensors.count; i++) total += pk_size(pk_at(tensors, i));
    return total;
}

#endif
