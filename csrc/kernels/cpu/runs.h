/* Moves and adds runs of contiguous elements, for the kernels that follow indices. */
#ifndef PK_RUNS_H
#define PK_RUNS_H

#include "vec_floats.h"

/* Between equal dtypes it copies the bytes, which may be those of an int64. */
PK_INLINE void move_floats(pk_floats to, pk_floats from, int64_t n) {
    if (pk_is_narrow(to) != pk_is_narrow(from))
        copy_floats(to, from, n);
    else if (pk_is_narrow(to))
        memcpy(to.data, from.data, n * sizeof(pk_bfloat16));
    else
        memcpy(to.data, from.data, n * sizeof(real));
}

PK_INLINE void add_floats(real *restrict to, pk_floats terms, int64_t n) {
    const pk_floats narrow = {terms.data, PK_BF16};
    const real *restrict wide = terms.data;
    if (pk_is_narrow(terms))
        for (int64_t i = 0; i < n; i++) to[i] += pk_get(narrow, i);
    else
        for (int64_t i = 0; i < n; i++) to[i] += wide[i];
}

#endif
