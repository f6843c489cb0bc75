/* The `fill` of a slab on a CUDA device. Fills run under the arena's lock, where Python must not,
 * so this calls the driver through addresses that Python looked up beforehand. */
#include "arena_shim.h"

/* The layout of FillContext in arena/devices/cuda_driver.py. */
typedef struct {
    void *context, *stream;
    int (*push_context)(void *context);
    int (*pop_context)(void **context);
    int (*memset32)(uintptr_t start, unsigned word, size_t count, void *stream);
} fill_context;

/* A block can die in any thread, and a new thread has no current context. A fill has no caller to
 * report to, but its errors are sticky, so the next CUDA call raises them. */
void cuda_fill(void *context, void *start, size_t nbytes, uint32_t word) {
    const fill_context *cuda = context;
    void *popped;
    if (cuda->push_context(cuda->context) != 0) return;
    cuda->memset32((uintptr_t)start, word, nbytes / sizeof word, cuda->stream);
    cuda->pop_context(&popped);
}
