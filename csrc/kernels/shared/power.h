/* Powers, roots and the remainder. The float32 ones work in double, whose spare bits and range take
 * the place of the careful arithmetic that float64 needs. */
#ifndef PK_POWER_H
#define PK_POWER_H

#include "logarithm.h"
#include "wide_power.h"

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

PK_INLINE real pk_cbrt(real x) {
    return pk_copysign(pk_abs_power(x, 1.0 / 3), x);
}

PK_INLINE real pk_finite_hypot(real a, real b) {
    return (real)PK_LIBM(sqrt)((double)a * a + (double)b * b);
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

PK_INLINE real pk_abs_power(real x, double p) {
    return pk_wide_power(pk_abs(x), p);
}

/* |x| is w 2^(3 k), where w is the fraction times 2^j, for a j of -1, 0 or 1. A guess at the root
 * of w that is good to 30 bits needs one step of Newton's method. */
PK_INLINE real pk_cbrt(real x) {
    const real rounder = PK_ROUNDER + PK_BIAS;
    pk_split split = pk_split_binade(pk_abs(x));
    real rounded = pk_fma(split.exponent, 1.0 / 3, rounder);
    real j = pk_fma(rounded - rounder, -3, split.exponent);
    real w = split.fraction * (j < 0 ? 0.5 : j + 1);
    real root_of_scale = j < 0 ? 0.7937005259840998 : pk_fma(j, 0.2599210498948732, 1);
    real y = pk_cbrt_poly(split.fraction) * root_of_scale, square = y * y;
    real excess = pk_fma(pk_product_less(y, y, square), y, pk_product_less(square, y, w));
    real root = (y - excess / (3 * square)) * pk_from_bits(pk_to_bits(rounded) << PK_MANTISSA);
    real finite = pk_abs(x) < PK_INF ? pk_copysign(root, x) : x;
    return x == 0 ? x : finite;
}

/* Scaling by a power of two keeps the larger square in range. */
PK_INLINE real pk_finite_hypot(real a, real b) {
    real x = pk_abs(a), y = pk_abs(b), larger = x > y ? x : y, smaller = x > y ? y : x;
    real scale = larger > 0x1p400 ? 0x1p-600 : larger < 0x1p-400 ? 0x1p600 : 1;
    real inverse = pk_from_bits(2 * pk_to_bits(1) - pk_to_bits(scale));
    larger *= scale;
    smaller *= scale;
    return pk_sqrt(pk_fma(larger, larger, smaller * smaller)) * inverse;
}

/* The biased exponent of x's last place. Subnormals share that of the smallest normal number. */
PK_INLINE int pk_last_place(real x) {
    int exponent = (int)(pk_to_bits(pk_abs(x)) >> PK_MANTISSA);
    return exponent ? exponent : 1;
}

/* |x|, in units of its last place. */
PK_INLINE pk_bits pk_mantissa(real x) {
    return pk_to_bits(pk_abs(x)) - ((pk_bits)(pk_last_place(x) - 1) << PK_MANTISSA);
}

/* C's fmod. It is long division of the mantissas, with digits of 11 bits. */
PK_INLINE real pk_residue(real a, real b) {
    if (pk_abs(a) < pk_abs(b)) return a;
    if (!(pk_abs(a) < PK_INF && pk_abs(b) > 0)) return PK_NAN;
    pk_bits rest = pk_mantissa(a);
    int places = pk_last_place(a) - pk_last_place(b);
    for (; places > 11; places -= 11) rest = (rest << 11) % pk_mantissa(b);
    rest = (rest << places) % pk_mantissa(b);
    real binade = pk_from_bits((pk_bits)pk_last_place(b) << PK_MANTISSA);
    return pk_copysign((real)(long long)rest * 0x1p-52 * binade, a);
}

#endif

/* With the special cases of C's pow. */
PK_INLINE real pk_power(real a, real b) {
    real result = pk_abs_power(a, b);
    result = pk_abs(a) == 1 && pk_abs(b) == PK_INF ? 1 : result;
    real if_whole = pk_rint(b / 2) == b / 2 ? result : pk_copysign(result, a);
    real if_not = a < 0 && a > -PK_INF ? PK_NAN : result;
    result = pk_rint(b) == b ? if_whole : if_not;
    return a == 1 || b == 0 ? 1 : result;
}

PK_INLINE real pk_hypot(real a, real b) {
    real result = pk_finite_hypot(a, b);
    return pk_abs(a) == PK_INF || pk_abs(b) == PK_INF ? PK_INF : result;
}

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
