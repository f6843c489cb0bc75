#include "arena_cuda.h"

#include <stdbool.h>

/* A block can die in any thread, and a new thread has no current context. A fill has no caller to
 * report to, but its errors are sticky, so the next CUDA call raises them. */
void cuda_fill(void *slab, void *start, size_t nbytes, uint32_t word) {
    const cuda_slab *cuda = slab;
    void *popped;
    if (cuda->cuCtxPushCurrent_v2(cuda->context) != 0) return;
    cuda->cuMemsetD32Async((uintptr_t)start, word, nbytes / sizeof word, cuda->stream);
    cuda->cuCtxPopCurrent_v2(&popped);
}

/* The size of the piece that holds this offset. A piece can only be unmapped whole. */
static size_t piece_at(const cuda_slab *cuda, size_t offset) {
    size_t large = CUDA_GRANULES_PER_PIECE * cuda->granularity;
    return offset < large ? cuda->granularity : large;
}

static bool add_piece(cuda_slab *cuda) {
    uintptr_t start = cuda->base + cuda->committed;
    size_t size = piece_at(cuda, cuda->committed);
    uint64_t memory;
    if (cuda->cuMemCreate(&memory, size, cuda->properties, 0) != 0) return false;
    bool mapped = cuda->cuMemMap(start, size, 0, memory, 0) == 0;
    cuda->cuMemRelease(memory); /* the mapping keeps it */
    if (!mapped) return false;
    if (cuda->cuMemSetAccess(start, size, cuda->access, 1) != 0) {
        cuda->cuMemUnmap(start, size);
        return false;
    }
    cuda->committed += size;
    return true;
}

/* Unlike cuMemFree, cuMemUnmap need not wait for the work that still uses the memory. */
static void remove_pieces_above(cuda_slab *cuda, size_t nbytes) {
    for (bool waited = false; cuda->committed; waited = true) {
        size_t size = piece_at(cuda, cuda->committed - 1), offset = cuda->committed - size;
        if (offset < nbytes || (!waited && cuda->cuCtxSynchronize() != 0)) return;
        if (cuda->cuMemUnmap(cuda->base + offset, size) != 0) return;
        cuda->committed = offset;
    }
}

size_t cuda_commit(void *slab, size_t nbytes) {
    cuda_slab *cuda = slab;
    size_t before = cuda->committed;
    void *popped;
    if (cuda->cuCtxPushCurrent_v2(cuda->context) != 0) return before;
    while (cuda->committed < nbytes && add_piece(cuda)) continue;
    /* A request that is refused must not keep all the memory that there was. */
    remove_pieces_above(cuda, cuda->committed < nbytes ? before : nbytes);
    cuda->cuCtxPopCurrent_v2(&popped);
    return cuda->committed;
}
