/* `element` is the type that a build's float tensors are stored as, and `real` the type that it
 * computes in. They are the same for float32 and float64.
 *
 * Dropout and the indexing kernels, and on the CPU also attention, norm and accumulate, reach their
 * operands only through pk_load and pk_store, or the vector forms of those in cpu/vec.h. For a
 * narrower storage dtype, only these need to convert. The other kernels take `real *`, and most of
 * them keep partial results in their outputs. Saved statistics are `real` everywhere. */
#ifndef PK_ELEMENT_H
#define PK_ELEMENT_H

#include "floats.h"

typedef real element;

PK_INLINE real pk_load(const element *from) {
    return *from;
}

PK_INLINE void pk_store(element *to, real value) {
    *to = value;
}

PK_INLINE void pk_add_to(element *to, real value) {
    pk_store(to, pk_load(to) + value);
}

#endif
