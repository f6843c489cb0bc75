/* Powers, roots and the remainder. The float32 ones work in double, whose spare bits and range take
 * the place of careful arithmetic. */
#ifndef PK_POWER_H
#define PK_POWER_H

#include "logarithm.h"

#if PK_REAL_BITS == 32

/* |x|^p, as 2^(p log2 |x|). For an x of zero or infinity the exponent is infinite, and is clamped
 * to one that still underflows or overflows. */
PK_INLINE real pk_abs_power(real x, double p) {
    const double rounder = 0x1.8p52 + 1023;
    pk_split split = pk_split_binade(pk_abs(x));
    double fraction = split.fraction, s = (fraction - 1) / (fraction + 1);
    double t =
        p * pk_wide_fma(s, pk_wide_log2_poly(s * s), pk_log_domain(pk_abs(x), split.exponent));
    t = t < -200 ? -200 : t;
    t = t > 200 ? 200 : t;
    double rounded = t + rounder, r = t - (rounded - rounder);
    double scale = pk_wide_from_bits(pk_wide_to_bits(rounded) << 52);
    return (real)(pk_wide_fma(pk_wide_exp2_poly(r), r, 1) * scale);
}

/* With the special cases of C's pow. */
PK_INLINE real pk_power(real a, real b) {
    real result = pk_abs_power(a, b);
    result = pk_abs(a) == 1 && pk_abs(b) == PK_INF ? 1 : result;
    real if_whole = pk_rint(b / 2) == b / 2 ? result : pk_copysign(result, a);
    real if_not = a < 0 && a > -PK_INF ? PK_NAN : result;
    result = pk_rint(b) == b ? if_whole : if_not;
    return a == 1 || b == 0 ? 1 : result;
}

PK_INLINE real pk_cbrt(real x) {
    return pk_copysign(pk_abs_power(x, 1.0 / 3), x);
}

PK_INLINE real pk_hypot(real a, real b) {
    real result = (real)PK_LIBM(sqrt)((double)a * a + (double)b * b);
    return pk_abs(a) == PK_INF || pk_abs(b) == PK_INF ? PK_INF : result;
}

/* a minus a whole multiple of b, exactly, and smaller than b in magnitude. It is long division with
 * digits of 28 bits, ten of which span the ratio of any two floats. */
PK_INLINE real pk_residue(real a, real b) {
    const double rounder = 0x1.8p52;
    double rest = a, unit = b * 0x1p252, inverse = 1 / unit;
    PK_UNROLL
    for (int digit = 0; digit < 10; digit++) {
        rest = pk_wide_fma(rounder - pk_wide_fma(rest, inverse, rounder), unit, rest);
        unit *= 0x1p-28;
        inverse *= 0x1p28;
    }
    real residue = (real)rest;
    return pk_abs(b) == PK_INF && pk_abs(a) < PK_INF ? a : residue;
}

#else

#define pk_power PK_LIBM(pow)
#define pk_cbrt PK_LIBM(cbrt)
#define pk_hypot PK_LIBM(hypot)
#define pk_residue PK_LIBM(fmod)

#endif

/* With the sign of b, as in Python. */
PK_INLINE real pk_remainder(real a, real b) {
    real residue = pk_residue(a, b);
    return pk_copysign(residue * pk_copysign(1, b) < 0 ? residue + b : residue, b);
}

/* floor(a / b), consistent with pk_remainder. */
PK_INLINE real pk_floor_quotient(real a, real b) {
    real residue = pk_residue(a, b);
    return pk_rint((a - residue) / b) - (residue * pk_copysign(1, b) < 0 ? PK_R(1) : 0);
}

#endif
