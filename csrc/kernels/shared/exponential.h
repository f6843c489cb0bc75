/* Exponentials, and the hyperbolic functions that are made of them. */
#ifndef PK_EXPONENTIAL_H
#define PK_EXPONENTIAL_H

#include "polynomials.h"

#define PK_LOG2_E PK_R(1.4426950408889634)
#define PK_LN2 PK_R(0.6931471805599453)
/* The high part is short enough that its product with any exponent is exact. */
#define PK_WIDE_LN2_HIGH 0x1.62e42feep-1
#define PK_WIDE_LN2_LOW 1.9082149292705877e-10
#define PK_LN2_HIGH PK_BY_TYPE(0.693359375f, PK_WIDE_LN2_HIGH)
#define PK_LN2_LOW PK_BY_TYPE(-2.12194440e-4f, PK_WIDE_LN2_LOW)

/* x - k log(2), for an integer k. */
PK_INLINE real pk_less_ln2(real x, real k) {
    return pk_fma(k, -PK_LN2_LOW, pk_fma(k, -PK_LN2_HIGH, x));
}

/* x 2^k, where `rounded` is PK_ROUNDER + 2 PK_BIAS + k. Multiplying by two factors reaches the
 * subnormals and infinity with one rounding. At the smallest k both factors are zero, so exp(-inf)
 * never takes a CPU's slow underflow path. */
PK_INLINE real pk_scale(real x, real rounded) {
    pk_bits both = pk_to_bits(rounded), first = both >> 1 << PK_MANTISSA;
    return x * pk_from_bits(first) * pk_from_bits((both << PK_MANTISSA) - first);
}

PK_INLINE real pk_exp(real x) {
    const real rounder = PK_ROUNDER + 2 * PK_BIAS;
    real bounded = pk_saturate(x, PK_BY_TYPE(-176, -1418), PK_BY_TYPE(89, 710));
    real rounded = pk_fma(bounded, PK_LOG2_E, rounder);
    real r = pk_less_ln2(bounded, rounded - rounder);
    return pk_scale(pk_fma(pk_exp_poly(r), r, pk_unless_nan(x, 1)), rounded);
}

PK_INLINE real pk_exp2(real x) {
    const real rounder = PK_ROUNDER + 2 * PK_BIAS;
    real bounded = pk_saturate(x, -2 * PK_BIAS, PK_BIAS + 2);
    real rounded = bounded + rounder, r = bounded - (rounded - rounder);
    return pk_scale(pk_fma(pk_exp2_poly(r), r, pk_unless_nan(x, 1)), rounded);
}

/* 2^x + addend, more cheaply than pk_exp2. Here 2^x is zero in place of a subnormal, overflows a
 * factor of sqrt(2) early, and is zero or infinite for a NaN. */
PK_INLINE real pk_exp2_plus(real x, real addend) {
    const real rounder = PK_ROUNDER + PK_BIAS;
    x = pk_saturate(x, -PK_BIAS, PK_BIAS + 1);
    real rounded = x + rounder, r = x - (rounded - rounder);
    real scale = pk_from_bits(pk_to_bits(rounded) << PK_MANTISSA);
    return pk_fma(pk_fma(pk_exp2_poly(r), r, 1), scale, addend);
}

/* Beyond this |x|, the smaller of exp(x) and 1 is lost in their sum. */
#define PK_EXP_FAR 40

/* For |x| <= PK_EXP_FAR. */
PK_INLINE real pk_expm1_near(real x) {
    const real rounder = PK_ROUNDER + PK_BIAS;
    real rounded = pk_fma(x, PK_LOG2_E, rounder);
    real r = pk_less_ln2(x, rounded - rounder);
    real scale = pk_from_bits(pk_to_bits(rounded) << PK_MANTISSA);
    return pk_fma(scale, pk_fma(pk_expm1_poly(r), r * r, r), scale - 1);
}

PK_INLINE real pk_expm1(real x) {
    real near = pk_expm1_near(pk_clamp_min(x, -PK_EXP_FAR)), far = pk_exp(x);
    return pk_copysign(x > PK_EXP_FAR ? far : near, x);
}

PK_INLINE real pk_tanh(real x) {
    real t = pk_expm1_near(pk_clamp_max(2 * pk_abs(x), PK_EXP_FAR));
    return pk_copysign(t / (t + 2), x);
}

/* 1 - tanh(x)^2, which from tanh(x) itself would lose every digit by |x| = 9. */
PK_INLINE real pk_sech_squared(real x) {
    real e = pk_exp(-2 * pk_abs(x));
    return 4 * e / pk_fma(e, e + 2, 1);
}

/* For a large |x| this squares exp(|x| / 2), since exp(|x|) overflows before the result does. */
PK_INLINE real pk_cosh(real x) {
    real size = pk_abs(x), e = pk_exp(size > PK_EXP_FAR ? size / 2 : size);
    real far = e / 2 * e, near = (e + 1 / e) / 2;
    return size > PK_EXP_FAR ? far : near;
}

PK_INLINE real pk_sinh(real x) {
    real size = pk_abs(x), t = pk_expm1_near(size), e = pk_exp(size / 2);
    real far = e / 2 * e, near = (t + t / (t + 1)) / 2;
    return pk_copysign(size > PK_EXP_FAR ? far : near, x);
}

#endif
