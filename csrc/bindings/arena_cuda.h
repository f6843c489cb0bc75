/* The `fill` and `commit` of a slab on a CUDA device. Both run under the arena's lock, where Python
 * must not, so they call the driver through addresses that Python looked up beforehand. */
#ifndef ARENA_CUDA_H
#define ARENA_CUDA_H

#include <stddef.h>
#include <stdint.h>

/* The layout of SlabContext in arena/devices/cuda_slab.py. */
typedef struct {
    void *context, *stream;
    uintptr_t base;
    size_t granularity, committed;
    const void *properties; /* a CUmemAllocationProp */
    const void *access;     /* a CUmemAccessDesc */

    int (*cuCtxPushCurrent_v2)(void *context);
    int (*cuCtxPopCurrent_v2)(void **context);
    int (*cuCtxSynchronize)(void);
    int (*cuMemsetD32Async)(uintptr_t start, unsigned word, size_t count, void *stream);
    int (*cuMemCreate)(uint64_t *memory, size_t size, const void *properties, uint64_t flags);
    int (*cuMemRelease)(uint64_t memory);
    int (*cuMemMap)(uintptr_t start, size_t size, size_t offset, uint64_t memory, uint64_t flags);
    int (*cuMemSetAccess)(uintptr_t start, size_t size, const void *access, size_t count);
    int (*cuMemUnmap)(uintptr_t start, size_t size);
} cuda_slab;

/* Memory is committed in pieces: of one granule at first, so that a small arena stays small, and
 * then of this many, since each piece costs four calls of the driver. */
enum { CUDA_GRANULES_PER_PIECE = 16 };

void cuda_fill(void *slab, void *start, size_t nbytes, uint32_t word);
size_t cuda_commit(void *slab, size_t nbytes);

#endif
