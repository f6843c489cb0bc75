/* Tells the dispatcher what this ISA's kernels were compiled with. */
#include "vec.h"

#if PK_ONCE_PER_ISA
const pk_isa_traits PK_SYMBOL(traits) = {.vector_bytes = VEC_BYTES, .has_fma = PK_HAS_FMA};
#endif
