/* Arithmetic on sizes and indices, for the C and the CUDA kernels. */
#ifndef PK_INDEX_MATH_H
#define PK_INDEX_MATH_H

#include "compiler.h"

PK_INLINE long long imin(long long a, long long b) {
    return a < b ? a : b;
}

PK_INLINE long long imax(long long a, long long b) {
    return a > b ? a : b;
}

/* a / b rounded up, for a >= 0 and b > 0. A negative `a` gives a result of at most 0. */
PK_INLINE long long ceil_div(long long a, long long b) {
    return (a + b - 1) / b;
}

/* a / b rounded down, for any a and b > 0. */
PK_INLINE long long floor_div(long long a, long long b) {
    return a / b - (a % b < 0);
}

PK_INLINE long long round_up(long long n, long long multiple) {
    return ceil_div(n, multiple) * multiple;
}

#endif
