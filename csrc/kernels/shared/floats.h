/* The elements of an operand that the kernel table marks NARROW: `real`s or, in the float32 build,
 * bfloat16s. Each operand has its own dtype, so one build serves every mix of the two. */
#ifndef PK_FLOATS_H
#define PK_FLOATS_H

#include "bfloat16.h"
#include "dtypes.h"
#include "scalar.h"

#define PK_REAL PK_BY_TYPE(PK_F32, PK_F64) /* the dtype of `real` */

/* An optional operand that was left out has no data. Where `dtype` is a constant, the functions
 * below compile to plain loads and stores. It is 8 bytes wide, as a CUDA argument must be. */
typedef struct {
    void *data;
    long long dtype;
} pk_floats;

PK_INLINE int pk_is_narrow(pk_floats x) {
    return PK_REAL_BITS == 32 && x.dtype == PK_BF16;
}

/* The elements from number i on. */
PK_INLINE pk_floats pk_floats_from(pk_floats x, long long i) {
    x.data = (char *)x.data + i * (long long)(pk_is_narrow(x) ? sizeof(pk_bfloat16) : sizeof(real));
    return x;
}

PK_INLINE real pk_get(pk_floats x, long long i) {
    return pk_is_narrow(x) ? pk_from_bfloat16(((const pk_bfloat16 *)x.data)[i])
                           : ((const real *)x.data)[i];
}

PK_INLINE void pk_set(pk_floats x, long long i, real value) {
    if (pk_is_narrow(x))
        ((pk_bfloat16 *)x.data)[i] = pk_to_bfloat16((float)value);
    else
        ((real *)x.data)[i] = value;
}

/* What pk_get would give after pk_set. */
PK_INLINE real pk_as_stored(pk_floats x, real value) {
    return pk_is_narrow(x) ? pk_round_to_bfloat16((float)value) : value;
}

#endif
