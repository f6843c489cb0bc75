/* Each file in this folder is compiled once for every ISA and float type. */
#ifndef PK_REAL_H
#define PK_REAL_H

#include "kernels.h"

#if PK_REAL_BITS == 32
typedef float real;
#define PK_REAL PK_F32
#else
typedef double real;
#define PK_REAL PK_F64
#endif

/* PK_SYMBOL(matmul) is pk_matmul_avx2_32 in one build, pk_matmul_generic_64 in another. */
#define PK_SYMBOL(name) PK_PASTE(name, PK_ISA, PK_REAL_BITS)
#define PK_PASTE(name, isa, bits) PK_PASTE_EXPANDED(name, isa, bits)
#define PK_PASTE_EXPANDED(name, isa, bits) pk_##name##_##isa##_##bits

#endif
