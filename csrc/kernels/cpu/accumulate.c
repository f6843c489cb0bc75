/* Adds or copies gradients into their accumulators, which the threads share as one long range. */
#include <string.h>

#include "ranges.h"

static void accumulate_range(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pk_accumulate_args *args = context;
    int64_t first, last;
    for (int t = 0; end > 0; t++) {
        if (!take_overlap(pk_size(pk_at(args->sources, t)), &begin, &end, &first, &last)) continue;
        element *target = pk_at(args->targets, t)->data;
        const element *source = pk_at(args->sources, t)->data;
        if (pk_flag_at(args->adds, t))
            for (int64_t i = first; i < last; i++) pk_add_to(target + i, pk_load(source + i));
        else
            memmove(target + first, source + first, (last - first) * sizeof(element));
    }
}

static pk_status accumulate(const pk_accumulate_args *args) {
    for_ranges(args->threads, total_size(args->sources), 16, 0.3, accumulate_range, args);
    return PK_OK;
}

PK_KERNEL(accumulate, accumulate)
