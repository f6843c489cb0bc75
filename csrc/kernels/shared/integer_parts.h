/* Integer arithmetic with a defined result for every input. */
#ifndef PK_INTEGER_PARTS_H
#define PK_INTEGER_PARTS_H

#include "compiler.h"

typedef unsigned long long pk_wrapping;

/* With the sign of b, and zero for a b of zero, as in NumPy. */
PK_INLINE long long pk_integer_remainder(long long a, long long b) {
    if (b == 0 || b == -1) return 0;
    long long rest = a % b;
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

/* Rounded down, and zero for a b of zero, as in NumPy. */
PK_INLINE long long pk_integer_quotient(long long a, long long b) {
    if (b == 0 || b == -1) return (long long)((pk_wrapping)a * (pk_wrapping)b);
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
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
