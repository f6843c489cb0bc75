/* The error function and the normal distribution. */
#ifndef PK_GAUSSIAN_H
#define PK_GAUSSIAN_H

#include "logarithm.h"

/* Beyond this, even exp(-x^2 / 2) is zero. */
#define PK_GAUSSIAN_FAR PK_BY_TYPE(15, 39)

/* exp(-rate x^2), for a rate of 1 or 1/2. The exponential would magnify the rounding error of the
 * square, so that error is computed and corrected for. x is split into a high and a low half, whose
 * products are exact with or without an FMA. */
PK_INLINE real pk_gaussian(real x, real rate) {
    real size = pk_clamp_max(pk_abs(x), PK_GAUSSIAN_FAR), square = size * size;
    real high = pk_from_bits(pk_to_bits(size) & ~(pk_bits)0 << PK_BY_TYPE(12, 27));
    real lost = pk_fma(size - high, size + high, pk_fma(high, high, -square));
    real e = pk_exp(-rate * square);
    return pk_fma(e, -rate * lost, e);
}

/* erfc(x) exp(x^2), for x >= 0. */
PK_INLINE real pk_erfc_scaled(real x) {
    x = pk_cap(x, PK_GAUSSIAN_FAR);
    real inverse = 1 / (x + 3);
    return pk_erfc_poly(pk_fma(2 * x, inverse, -1)) * inverse;
}

PK_INLINE real pk_erf(real x) {
    real size = pk_abs(x), near = pk_fma(size, pk_erf_poly(x * x), size);
    real far = pk_fma(-pk_exp(-x * x), pk_erfc_scaled(size), 1);
    return pk_copysign(size < 1 ? near : far, x);
}

PK_INLINE real pk_normal_pdf(real x) {
    return PK_R(0.3989422804014327) * pk_gaussian(x, PK_R(0.5));
}

/* Computed from erfc, since 1 + erf(x) would cancel to zero in the lower tail. */
PK_INLINE real pk_normal_cdf(real x) {
    real tail = pk_gaussian(x, PK_R(0.5)) * (pk_erfc_scaled(pk_abs(x) * PK_SQRT_HALF) / 2);
    return x < 0 ? tail : 1 - tail;
}

#endif
