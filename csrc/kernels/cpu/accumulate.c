/* Adds or copies gradients into their accumulators, which the threads share as one long range. */
#include <string.h>

#include "ranges.h"
#include "vec_floats.h"

PK_INLINE void add_lanes(pk_floats target, pk_floats source, int64_t at, int lanes) {
    vec_set(target, at, vec_get(target, at, lanes) + vec_get(source, at, lanes), lanes);
}

static void add_into(pk_floats target, pk_floats source, int64_t n) {
    int64_t at = 0;
    for (; at + LANES <= n; at += LANES) add_lanes(target, source, at, LANES);
    const int lanes = (int)(n - at) & (LANES - 1);
    if (lanes) add_lanes(target, source, at, lanes);
}

static void accumulate_range(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pk_accumulate_args *args = context;
    int64_t first, last;
    for (int t = 0; end > 0; t++) {
        if (!take_overlap(pk_size(pk_at(args->sources, t)), &begin, &end, &first, &last)) continue;
        const pk_floats target = pk_floats_from(floats_of(pk_at(args->targets, t)), first);
        const pk_floats source = pk_floats_from(floats_of(pk_at(args->sources, t)), first);
        if (pk_flag_at(args->adds, t))
            add_into(target, source, last - first);
        else if (target.dtype == source.dtype)
            memmove(target.data, source.data, (last - first) * pk_itemsize((int)target.dtype));
        else
            copy_floats(target, source, last - first);
    }
}

static pk_status accumulate(const pk_accumulate_args *args) {
    for_ranges(args->threads, total_size(args->sources), 16, 0.3, accumulate_range, args);
    return PK_OK;
}

PK_KERNEL(accumulate, accumulate)
