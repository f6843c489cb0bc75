/* Each file in this folder is compiled once for every ISA and float type. */
#ifndef PK_REAL_H
#define PK_REAL_H

#include "kernels.h"
#include "shared/index_math.h"
#include "shared/scalar.h"

#define PK_REAL PK_BY_TYPE(PK_F32, PK_F64)

enum { CACHE_LINE_BYTES = 64 };

/* PK_SYMBOL(matmul) is pk_matmul_avx2_32 in one build, pk_matmul_generic_64 in another. */
#define PK_SYMBOL(name) PK_PASTE(name, PK_ISA, PK_REAL_BITS)
#define PK_PASTE(name, isa, bits) PK_PASTE_EXPANDED(name, isa, bits)
#define PK_PASTE_EXPANDED(name, isa, bits) pk_##name##_##isa##_##bits

#endif
