#include "real.h"

static pk_status arange(const pk_call *call) {
    int64_t *out = call->out[0].data;
    uint64_t start = (uint64_t)call->param[0].i, step = (uint64_t)call->param[1].i;
    for (int64_t i = 0; i < call->out[0].shape[0]; i++) out[i] = (int64_t)(start + i * step);
    return PK_OK;
}

const pk_kernel PK_SYMBOL(arange) = {arange, NULL};
