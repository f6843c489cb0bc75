/* Hints that start to bring a cache line to this core. The address need not be valid.
 *
 * A burst of them would hold up a kernel's own loads, so a GEMM spreads them among its arithmetic
 * with a prefetcher. Each is inlined in a tuned loop and suits one layout: matmul/prefetcher.h the
 * rows of a block, attention/prefetcher.h the short rows of a head, and plane_prefetcher.h the
 * planes of an image. */
#ifndef PK_PREFETCH_H
#define PK_PREFETCH_H

#include "vec.h"

/* Operands of at most this many elements are taken to be in the caches of the cores. */
enum { CACHED_ELEMENTS = 1 << 16 };

PK_INLINE void prefetch_to_read(const void *address) {
    __builtin_prefetch(address);
}

/* For a line that is needed much later, and would be evicted from L1 before then. */
PK_INLINE void prefetch_to_l2(const void *address) {
    __builtin_prefetch(address, 0, 2);
}

/* This also takes the line from the caches of other cores, for which a store would have to wait.
 * Every x86 with AVX2 accepts the instruction, but compilers need a flag to emit it. */
PK_INLINE void prefetch_to_write(const void *address) {
#if VEC_AVX512 || VEC_AVX2
    __asm__("prefetchw (%0)" : : "r"(address));
#else
    __builtin_prefetch(address, 1);
#endif
}

/* Prefetches each line of a run of bytes, to read or to write. */
PK_INLINE void prefetch_bytes(const void *start, int64_t bytes, bool to_write) {
    const uintptr_t end = (uintptr_t)start + bytes;
    for (uintptr_t at = (uintptr_t)start & -CACHE_LINE_BYTES; at < end; at += CACHE_LINE_BYTES)
        to_write ? prefetch_to_write((const void *)at) : prefetch_to_read((const void *)at);
}

#endif
