/* `real`, the type that arithmetic is done in, and the scalar operations on it. Whatever includes
 * this is compiled once for each PK_REAL_BITS. */
#ifndef PK_SCALAR_H
#define PK_SCALAR_H

#include "compiler.h"

#if PK_REAL_BITS == 32
typedef float real;
typedef unsigned pk_bits;
#define PK_BY_TYPE(for_float, for_double) for_float
#elif PK_REAL_BITS == 64
typedef double real;
typedef unsigned long long pk_bits;
#define PK_BY_TYPE(for_float, for_double) for_double
#else
#error "PK_REAL_BITS must be 32 or 64"
#endif

/* With no FMA instruction, libm would emulate one at fifty times the cost. */
#if defined(__CUDACC__) || defined(__FMA__) || defined(__ARM_FEATURE_FMA) || defined(__FP_FAST_FMA)
#define PK_HAS_FMA 1
#else
#define PK_HAS_FMA 0
#endif

/* A literal of type `real`. A bare one is a double, and would widen a float32 expression. */
#define PK_R(literal) ((real)(literal))

#define PK_MANTISSA PK_BY_TYPE(23, 52)
#define PK_BIAS PK_BY_TYPE(127, 1023)
#define PK_SIGN ((pk_bits)1 << (PK_REAL_BITS - 1))
#define PK_LARGEST PK_BY_TYPE(0x1.fffffep127f, 0x1.fffffffffffffp1023)
#define PK_INF pk_from_bits((pk_bits)(2 * PK_BIAS + 1) << PK_MANTISSA)
#define PK_NAN pk_from_bits((pk_bits)(4 * PK_BIAS + 3) << (PK_MANTISSA - 1))

/* Adding this rounds a small number to an integer, which is then in the sum's low bits. */
#define PK_ROUNDER PK_BY_TYPE(0x1.8p23f, 0x1.8p52)

PK_BIT_CAST(pk_to_bits, pk_bits, real)
PK_BIT_CAST(pk_from_bits, real, pk_bits)
PK_BIT_CAST(pk_wide_to_bits, unsigned long long, double)
PK_BIT_CAST(pk_wide_from_bits, double, unsigned long long)

PK_INLINE real pk_fma(real a, real b, real c) {
    return PK_HAS_FMA ? PK_BY_TYPE(PK_LIBM(fmaf), PK_LIBM(fma))(a, b, c) : a * b + c;
}

PK_INLINE double pk_wide_fma(double a, double b, double c) {
    return PK_HAS_FMA ? PK_LIBM(fma)(a, b, c) : a * b + c;
}

PK_INLINE real pk_sqrt(real x) {
    return PK_BY_TYPE(PK_LIBM(sqrtf), PK_LIBM(sqrt))(x);
}

PK_INLINE real pk_abs(real x) {
    return PK_BY_TYPE(PK_LIBM(fabsf), PK_LIBM(fabs))(x);
}

PK_INLINE real pk_copysign(real magnitude, real sign) {
    return PK_BY_TYPE(PK_LIBM(copysignf), PK_LIBM(copysign))(magnitude, sign);
}

/* Both pass a NaN in x through. */
PK_INLINE real pk_clamp_max(real x, real high) {
    return high < x ? high : x;
}

PK_INLINE real pk_clamp_min(real x, real low) {
    return low > x ? low : x;
}

/* Clamps x to [low, high], for low < 0 < high. A NaN becomes one of the bounds. In float32 this is
 * two integer minimums of the bits, where GCC would turn two selects into a chain of compares and
 * blends. */
PK_INLINE real pk_saturate(real x, real low, real high) {
#if PK_REAL_BITS == 32
    pk_bits bits = pk_to_bits(x), lowest = pk_to_bits(low);
    int floored = (int)(bits < lowest ? bits : lowest), highest = (int)pk_to_bits(high);
    return pk_from_bits((pk_bits)(floored < highest ? floored : highest));
#else
    return x > low ? pk_clamp_max(x, high) : low;
#endif
}

/* Clamps an x that is not negative to at most `high`. A NaN becomes `high`. */
PK_INLINE real pk_cap(real x, real high) {
#if PK_REAL_BITS == 32
    pk_bits bits = pk_to_bits(x), highest = pk_to_bits(high);
    return pk_from_bits(bits < highest ? bits : highest);
#else
    return x < high ? x : high;
#endif
}

PK_INLINE real pk_unless_nan(real x, real result) {
    return x != x ? x : result;
}

/* To the nearest integer, and ties to even. */
PK_INLINE real pk_rint(real x) {
    const real whole = PK_BY_TYPE(0x1p23f, 0x1p52);
    real size = pk_abs(x);
    return pk_copysign(size < whole ? (size + whole) - whole : size, x);
}

#endif
