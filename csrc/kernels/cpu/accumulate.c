#include <string.h>

#include "ranges.h"
#include "real.h"

static void accumulate_range(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pk_call *call = context;
    int64_t first, last;
    for (int pair = 0; end > 0; pair++) {
        if (!take_overlap(pk_size(&call->in[pair]), &begin, &end, &first, &last)) continue;
        real *to = call->out[pair].data;
        const real *source = call->in[pair].data;
        if (call->param[pair].i)
            for (int64_t i = first; i < last; i++) to[i] += source[i];
        else
            memmove(to + first, source + first, (last - first) * sizeof(real));
    }
}

static pk_status accumulate(const pk_call *call) {
    for_ranges(call->threads, total_size(call->in, call->n_in), 16, 0.3, accumulate_range, call);
    return PK_OK;
}

const pk_kernel PK_SYMBOL(accumulate) = {accumulate, NULL};
