/* Evenly spaced integers. */
#include "real.h"

#if PK_ONCE_PER_ISA
/* The arithmetic is unsigned, so that an overflow wraps. */
static pk_status arange(const pk_arange_args *args) {
    int64_t *out = args->out->data;
    const uint64_t start = (uint64_t)args->start, step = (uint64_t)args->step;
    for (int64_t i = 0; i < args->out->shape[0]; i++) out[i] = (int64_t)(start + i * step);
    return PK_OK;
}

PK_INT64_KERNEL(arange, arange)
#endif
