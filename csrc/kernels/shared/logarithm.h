/* Logarithms, and the inverse hyperbolic functions that are made of them. */
#ifndef PK_LOGARITHM_H
#define PK_LOGARITHM_H

#include "exponential.h"

#define PK_SQRT_HALF PK_R(0.7071067811865476)

/* Above this, x * x + 1 is x * x in either type, and x * x may overflow. */
#define PK_HUGE PK_R(1e8)

/* A positive, finite x is fraction * 2^exponent, with the fraction in [sqrt(1/2), sqrt(2)). */
typedef struct {
    real fraction, exponent;
} pk_split;

PK_INLINE pk_split pk_split_binade(real x) {
    const real least_normal = PK_BY_TYPE(0x1p-126f, 0x1p-1022);
    const pk_bits start = pk_to_bits(PK_SQRT_HALF), mask = ((pk_bits)1 << PK_MANTISSA) - 1;
    real normal = x * (x < least_normal ? PK_R(0x1p60) : 1);
    real offset = x < least_normal ? PK_ROUNDER + PK_BIAS + 60 : PK_ROUNDER + PK_BIAS;
    pk_bits bits = pk_to_bits(normal) + (pk_to_bits(1) - start);
    pk_split split;
    split.fraction = pk_from_bits((bits & mask) + start);
    split.exponent = pk_from_bits(pk_to_bits(PK_ROUNDER) + (bits >> PK_MANTISSA)) - offset;
    return split;
}

PK_INLINE real pk_log_fraction(real fraction) {
    real f = fraction - 1, s = f / (fraction + 1), z = s * s;
    return pk_fma(s, pk_fma(z, pk_log_poly(z), -f), f);
}

/* Returns `result` where x is positive and finite. Elsewhere it returns the special value that a
 * logarithm of any base has there. */
PK_INLINE real pk_log_domain(real x, real result) {
    real finite = x < PK_INF ? result : x, outside = x == 0 ? -PK_INF : PK_NAN;
    return x > 0 ? finite : outside;
}

/* log(x) + small, for a positive, finite x. */
PK_INLINE real pk_log_plus(real x, real small) {
    pk_split split = pk_split_binade(x);
    real low = pk_log_fraction(split.fraction) + pk_fma(split.exponent, PK_LN2_LOW, small);
    return pk_fma(split.exponent, PK_LN2_HIGH, low);
}

PK_INLINE real pk_log(real x) {
    return pk_log_domain(x, pk_log_plus(x, 0));
}

PK_INLINE real pk_log2(real x) {
    pk_split split = pk_split_binade(x);
    return pk_log_domain(x, pk_fma(pk_log_fraction(split.fraction), PK_LOG2_E, split.exponent));
}

PK_INLINE real pk_log10(real x) {
    const real high = PK_R(0.30078125), low = PK_R(2.4874566398119521e-4); /* log10(2) */
    pk_split split = pk_split_binade(x);
    real rest =
        pk_fma(pk_log_fraction(split.fraction), PK_R(0.4342944819032518), split.exponent * low);
    return pk_log_domain(x, pk_fma(split.exponent, high, rest));
}

/* (x - (sum - 1)) / sum corrects for the rounding of 1 + x. */
PK_INLINE real pk_log1p(real x) {
    real sum = 1 + x;
    return pk_log_domain(sum, pk_copysign(pk_log_plus(sum, (x - (sum - 1)) / sum), x));
}

PK_INLINE real pk_arcsinh(real x) {
    real size = pk_abs(x), near = size + x * x / (1 + pk_sqrt(pk_fma(x, x, 1)));
    return pk_copysign(pk_log1p(size > PK_HUGE ? size - 1 : near) + (size > PK_HUGE ? PK_LN2 : 0),
                       x);
}

PK_INLINE real pk_arccosh(real x) {
    real t = x - 1, near = t + pk_sqrt(t * (x + 1));
    real result = pk_log1p(x > PK_HUGE ? t : near) + (x > PK_HUGE ? PK_LN2 : 0);
    return x < 1 ? PK_NAN : result;
}

PK_INLINE real pk_arctanh(real x) {
    real size = pk_abs(x);
    return pk_copysign(pk_log1p(2 * size / (1 - size)) / 2, x);
}

#endif
