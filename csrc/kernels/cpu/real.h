/* Each file under cpu/ is compiled once for every ISA and float type. A kernel of several files has
 * a folder, and the headers beside this one serve several kernels. */
#ifndef PK_REAL_H
#define PK_REAL_H

#include "kernel_args.h"
#include "shared/floats.h"
#include "shared/index_math.h"

/* Guards code that does not depend on the float type, such as the int64 kernels, so that only one
 * of an ISA's builds compiles it. */
#define PK_ONCE_PER_ISA (PK_REAL_BITS == 64)

/* The sizes of a cache line, a page and an L1 cache, which blocks are chosen to fit. */
enum {
    CACHE_LINE_BYTES = 64,
    LINE_REALS = CACHE_LINE_BYTES / sizeof(real),
    PAGE_REALS = 4096 / sizeof(real),
    L1_REALS = (32 << 10) / sizeof(real)
};

/* Rounds a length up to an odd number of cache lines. Runs that lie so far apart fall in different
 * sets of the cache, and do not evict each other. */
static inline int64_t odd_lines(int64_t length) {
    return (ceil_div(length, LINE_REALS) | 1) * LINE_REALS;
}

/* For a function whose inlined copies would only take registers, or time to compile. */
#define OUT_OF_LINE __attribute__((noinline))

/* PK_SYMBOL(matmul) is pk_matmul_avx2_32 in one build, pk_matmul_generic_64 in another. */
#define PK_SYMBOL(name) PK_PASTE(name, PK_ISA, PK_REAL_BITS)
#define PK_PASTE(name, isa, bits) PK_PASTE_EXPANDED(name, isa, bits)
#define PK_PASTE_EXPANDED(name, isa, bits) pk_##name##_##isa##_##bits

#endif
