/* Powers of doubles, in the builds for both float types. The exponent magnifies any error in the
 * logarithm, so that is carried in pairs of doubles. */
#ifndef PK_WIDE_POWER_H
#define PK_WIDE_POWER_H

#include "exponential.h"

/* The number high + low. */
typedef struct {
    double high, low;
} pk_pair;

/* a + b, exactly, if a is zero or at least as large as b. */
PK_INLINE pk_pair pk_exact_sum(double a, double b) {
    pk_pair sum = {a + b, 0};
    sum.low = (a - sum.high) + b;
    return sum;
}

PK_INLINE double pk_leading_half(double x) {
    return pk_wide_from_bits(pk_wide_to_bits(x) & ~0ull << 27);
}

/* a b - near, where they nearly cancel. With no FMA, it multiplies half of a double at a time. */
PK_INLINE double pk_product_less(double a, double b, double near) {
    if (PK_HAS_FMA) return pk_wide_fma(a, b, -near);
    double a_high = pk_leading_half(a), b_high = pk_leading_half(b);
    return ((a_high * b_high - near) + (a - a_high) * b_high) + a * (b - b_high);
}

PK_INLINE pk_pair pk_pair_times(pk_pair a, double b) {
    pk_pair product = {a.high * b, 0};
    product.low = pk_wide_fma(a.low, b, pk_product_less(a.high, b, product.high));
    return product;
}

/* log(x) to 64 bits, for a positive, finite x. With x = m 2^e and s = (m - 1) / (m + 1), it is
 * e log(2) + 2 s + s^3 (2/3 + s^2 P(s^2)). */
PK_INLINE pk_pair pk_pair_log(double x) {
    const unsigned long long start = pk_wide_to_bits(0.7071067811865476);
    double normal = x * (x < 0x1p-1022 ? 0x1p60 : 1);
    double offset = x < 0x1p-1022 ? 0x1p52 + 1023 + 60 : 0x1p52 + 1023;
    unsigned long long bits = pk_wide_to_bits(normal) + (pk_wide_to_bits(1) - start);
    double m = pk_wide_from_bits((bits & ~0ull >> 12) + start);
    double e = pk_wide_from_bits(pk_wide_to_bits(0x1p52) + (bits >> 52)) - offset;

    pk_pair under = pk_exact_sum(1, m);
    double inverse = 1 / under.high, s = (m - 1) * inverse, z = s * s;
    double excess = pk_wide_fma(s, under.low, pk_product_less(s, under.high, m - 1)) * inverse;
    pk_pair square = {z, pk_product_less(s, s, z)}, cube = pk_pair_times(square, s);
    pk_pair factor = pk_exact_sum(2.0 / 3, z * pk_wide_log_poly(z));
    pk_pair rest = pk_pair_times(cube, factor.high);
    rest.low = pk_wide_fma(cube.high, factor.low + 0x1.5555555555555p-55, rest.low);
    /* s is too large by `excess`, and the series has a slope of 2 / (1 - s^2). */
    rest.low = pk_wide_fma(-2 * excess, pk_wide_fma(z, z, z) + 1, rest.low);

    pk_pair first = pk_exact_sum(e * PK_WIDE_LN2_HIGH, 2 * s);
    pk_pair sum = pk_exact_sum(first.high, rest.high);
    sum.low = pk_wide_fma(e, PK_WIDE_LN2_LOW, (sum.low + first.low) + rest.low);
    return sum;
}

/* exp(x), with a sum that rounds once. The last line scales as pk_scale does. */
PK_INLINE double pk_pair_exp(pk_pair x) {
    const double rounder = 0x1.8p52 + 2 * 1023;
    double high = x.high < -1418 ? -1418 : x.high > 711 ? 711 : x.high;
    double low = high == x.high ? x.low : 0;
    double rounded = pk_wide_fma(high, 1.4426950408889634, rounder), k = rounded - rounder;
    pk_pair r = pk_exact_sum(pk_wide_fma(k, -PK_WIDE_LN2_HIGH, high),
                             pk_wide_fma(k, -PK_WIDE_LN2_LOW, low));
    pk_pair linear = pk_exact_sum(1, r.high);
    double small = pk_wide_fma(r.low, linear.high, linear.low);
    double e = linear.high + pk_wide_fma(pk_wide_expm1_poly(r.high), r.high * r.high, small);
    unsigned long long both = pk_wide_to_bits(rounded), first = both >> 1 << 52;
    return e * pk_wide_from_bits(first) * pk_wide_from_bits((both << 52) - first);
}

/* x^p, for an x that is not negative. It is NaN where p log(x) is. */
PK_INLINE double pk_wide_power(double x, double p) {
    const double infinity = pk_wide_from_bits(0x7ffull << 52);
    pk_pair logarithm = pk_pair_log(x);
    double finite = x < infinity ? logarithm.high : x;
    logarithm.high = x == 0 ? -infinity : finite;
    return pk_pair_exp(pk_pair_times(logarithm, p));
}

#endif
