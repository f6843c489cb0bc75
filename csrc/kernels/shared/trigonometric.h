/* The trigonometric functions and their inverses. */
#ifndef PK_TRIGONOMETRIC_H
#define PK_TRIGONOMETRIC_H

#include "polynomials.h"

#if PK_REAL_BITS == 32

#define PK_PI 3.141592653589793

/* An angle of quadrant * pi / 2 + r, with the sine and cosine of r. */
typedef struct {
    real sine, cosine;
    pk_bits quadrant;
} pk_angle;

/* For x >= 0 of any size. 1 / pi is cut into 28-bit pieces, whose products with a float are exact
 * in a double, so each can drop its whole turns with no error. */
PK_INLINE pk_angle pk_reduce_angle(real x) {
    const double pieces[] = {0x517cc1bp-28, 0x727220ap-56, 0x94fe13ap-84, 0xbe8fa9ap-112,
                             0x6ee06dbp-140};
    const double to_even = 0x1.8p53, to_half = 0x1.8p51;
    double half_turns[5], last = x * 0x1.4acc9e21c821p-144, total = last;
    PK_UNROLL
    for (int i = 0; i < 5; i++) {
        double product = x * pieces[i], rest = product - ((product + to_even) - to_even);
        half_turns[i] = product < 0x1p52 ? rest : 0;
        total += half_turns[i];
    }
    /* Sum again with the nearest quadrant subtracted first, so that the leading bits cancel before
     * any low bit is rounded away. */
    double nearest = (total + to_half) - to_half, left = -nearest;
    PK_UNROLL
    for (int i = 0; i < 5; i++) left += half_turns[i];
    real r = (real)((left + last) * PK_PI), z = r * r;
    pk_angle angle;
    angle.sine = pk_fma(pk_sin_poly(z) * z, r, r);
    angle.cosine = pk_fma(pk_cos_poly(z), z, 1);
    angle.quadrant = pk_to_bits(2 * (real)nearest + PK_ROUNDER);
    return angle;
}

PK_INLINE real pk_flip_sign(real x, pk_bits sign) {
    return pk_from_bits(pk_to_bits(x) ^ (sign & PK_SIGN));
}

PK_INLINE real pk_sin(real x) {
    pk_angle a = pk_reduce_angle(pk_abs(x));
    return pk_flip_sign(a.quadrant & 1 ? a.cosine : a.sine, a.quadrant << 30 ^ pk_to_bits(x));
}

PK_INLINE real pk_cos(real x) {
    pk_angle a = pk_reduce_angle(pk_abs(x));
    return pk_flip_sign(a.quadrant & 1 ? a.sine : a.cosine, (a.quadrant + 1) << 30);
}

PK_INLINE real pk_tan(real x) {
    pk_angle a = pk_reduce_angle(pk_abs(x));
    real over = a.quadrant & 1 ? a.cosine : a.sine, under = a.quadrant & 1 ? a.sine : a.cosine;
    return pk_flip_sign(over / under, a.quadrant << 31 ^ pk_to_bits(x));
}

PK_INLINE real pk_arctan2(real y, real x) {
    real rise = pk_abs(y), run = pk_abs(x);
    real ratio = (rise > run ? run : rise) / (rise > run ? rise : run);
    real diagonal = run == 0 ? 0 : PK_R(1); /* for 0 / 0 and inf / inf */
    real t = rise == run ? diagonal : ratio, z = t * t;
    real angle = pk_fma(pk_arctan_poly(z) * z, t, t);
    angle = rise > run ? PK_R(PK_PI / 2) - angle : angle;
    return pk_copysign(pk_to_bits(x) & PK_SIGN ? PK_R(PK_PI) - angle : angle, y);
}

PK_INLINE real pk_arctan(real x) {
    return pk_arctan2(x, 1);
}

PK_INLINE real pk_arcsin(real x) {
    return pk_arctan2(x, pk_sqrt((1 - x) * (1 + x)));
}

PK_INLINE real pk_arccos(real x) {
    return pk_arctan2(pk_sqrt((1 - x) * (1 + x)), x);
}

#else

#define pk_sin PK_LIBM(sin)
#define pk_cos PK_LIBM(cos)
#define pk_tan PK_LIBM(tan)
#define pk_arctan2 PK_LIBM(atan2)
#define pk_arctan PK_LIBM(atan)
#define pk_arcsin PK_LIBM(asin)
#define pk_arccos PK_LIBM(acos)

#endif
#endif
