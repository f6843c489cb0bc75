/* Each file in this folder is compiled once for every ISA and float type. */
#ifndef PK_REAL_H
#define PK_REAL_H

#include "kernel_args.h"
#include "shared/floats.h"
#include "shared/index_math.h"

/* Guards code that does not depend on the float type, such as the int64 kernels, so that only one
 * of an ISA's builds compiles it. */
#define PK_ONCE_PER_ISA (PK_REAL_BITS == 64)

enum { CACHE_LINE_BYTES = 64 };

/* PK_SYMBOL(matmul) is pk_matmul_avx2_32 in one build, pk_matmul_generic_64 in another. */
#define PK_SYMBOL(name) PK_PASTE(name, PK_ISA, PK_REAL_BITS)
#define PK_PASTE(name, isa, bits) PK_PASTE_EXPANDED(name, isa, bits)
#define PK_PASTE_EXPANDED(name, isa, bits) pk_##name##_##isa##_##bits

#endif
