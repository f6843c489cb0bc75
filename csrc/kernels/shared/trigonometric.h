/* The trigonometric functions and their inverses. */
#ifndef PK_TRIGONOMETRIC_H
#define PK_TRIGONOMETRIC_H

#include "angles.h"
#include "polynomials.h"

/* The formulas of sin, cos and tan pass this as `may_be_far`. A loop that has seen that none of its
 * angles is far defines it as 0, and then vectorises. */
#define PK_MAY_BE_FAR 1

/* The sine and cosine of |x|, but for their signs, which follow from the quadrant. */
typedef struct {
    real sine, cosine;
    pk_bits quadrant;
} pk_angle;

PK_INLINE pk_angle pk_angle_of(real x, int may_be_far) {
    pk_reduced reduced = pk_reduce_angle(pk_abs(x), may_be_far);
    real r = reduced.rest, z = r * r;
    pk_bits sine = pk_to_bits(pk_fma(pk_sin_poly(z) * z, r, r));
    pk_bits cosine = pk_to_bits(pk_fma(pk_cos_poly(z), z, 1));
    /* They change places in an odd quadrant. SSE2 has no select on a 64-bit integer. */
    pk_bits change = (sine ^ cosine) & -(reduced.quadrant & 1);
    pk_angle angle = {pk_from_bits(sine ^ change), pk_from_bits(cosine ^ change), reduced.quadrant};
    return angle;
}

PK_INLINE real pk_flip_sign(real x, pk_bits sign) {
    return pk_from_bits(pk_to_bits(x) ^ (sign & PK_SIGN));
}

PK_INLINE real pk_sin(real x, int may_be_far) {
    pk_angle a = pk_angle_of(x, may_be_far);
    return pk_flip_sign(a.sine, a.quadrant << (PK_REAL_BITS - 2) ^ pk_to_bits(x));
}

PK_INLINE real pk_cos(real x, int may_be_far) {
    pk_angle a = pk_angle_of(x, may_be_far);
    return pk_flip_sign(a.cosine, (a.quadrant + 1) << (PK_REAL_BITS - 2));
}

PK_INLINE real pk_tan(real x, int may_be_far) {
    pk_angle a = pk_angle_of(x, may_be_far);
    return pk_flip_sign(a.sine / a.cosine, a.quadrant << (PK_REAL_BITS - 1) ^ pk_to_bits(x));
}

PK_INLINE real pk_arctan2(real y, real x) {
    real rise = pk_abs(y), run = pk_abs(x);
    real ratio = (rise > run ? run : rise) / (rise > run ? rise : run);
    real diagonal = run == 0 ? 0 : PK_R(1); /* for 0 / 0 and inf / inf */
    real t = rise == run ? diagonal : ratio, z = t * t;
    real angle = pk_fma(pk_arctan_poly(z) * z, t, t);
    angle = rise > run ? PK_R(PK_PI / 2) - angle : angle;
    return pk_copysign(pk_copysign(1, x) < 0 ? PK_R(PK_PI) - angle : angle, y);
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

#endif
