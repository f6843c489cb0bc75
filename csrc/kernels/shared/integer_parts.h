/* Integer arithmetic and conversion with a defined result for every input. */
#ifndef PK_INTEGER_PARTS_H
#define PK_INTEGER_PARTS_H

#include "scalar.h"

typedef unsigned long long pk_wrapping;

/* Truncates. NaN gives zero, and whatever is out of range the nearest int64. */
PK_INLINE long long pk_to_integer(double x) {
    const long long most = 0x7fffffffffffffff;
    return x != x ? 0 : x >= 0x1p63 ? most : x < -0x1p63 ? -most - 1 : (long long)x;
}

/* With the sign of b, and zero for a b of zero, as in NumPy. */
PK_INLINE long long pk_integer_remainder(long long a, long long b) {
    if (b == 0 || b == -1) return 0;
    long long rest = a % b;
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

/* A negative power truncates to zero unless a is 1 or -1, as in PyTorch. */
PK_INLINE long long pk_integer_power(long long a, long long b) {
    if (b < 0 && a != 1 && a != -1) return 0;
    pk_wrapping result = 1, base = (pk_wrapping)a;
    for (pk_wrapping bits = (pk_wrapping)b; bits; bits >>= 1, base *= base)
        if (bits & 1) result *= base;
    return (long long)result;
}

#endif
