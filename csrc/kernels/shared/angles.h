/* Reduces an angle of any size to within pi / 4 of a multiple of pi / 2. */
#ifndef PK_ANGLES_H
#define PK_ANGLES_H

#include "scalar.h"

#define PK_PI 3.141592653589793

/* An angle of quadrant * pi / 2 + rest. Only the last two bits of the quadrant count. */
typedef struct {
    real rest;
    pk_bits quadrant;
} pk_reduced;

/* From here on, the reduction of a float64 needs scalar code. */
#define PK_FAR_ANGLE PK_R(0x1p26)

#if PK_REAL_BITS == 32

/* For x >= 0 of any size. 1 / pi is cut into 28-bit pieces, whose products with a float are exact
 * in a double, so each can drop its whole turns with no error. */
PK_INLINE pk_reduced pk_reduce_angle(real x, int may_be_far) {
    (void)may_be_far;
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
    pk_reduced angle = {(real)((left + last) * PK_PI), pk_to_bits(2 * (real)nearest + PK_ROUNDER)};
    return angle;
}

#else

/* The high 64 bits of a b. */
PK_INLINE pk_bits pk_high_product(pk_bits a, pk_bits b) {
    const pk_bits low = 0xffffffff;
    pk_bits first = (a >> 32) * (b & low) + ((a & low) * (b & low) >> 32);
    pk_bits second = (a & low) * (b >> 32) + (first & low);
    return (a >> 32) * (b >> 32) + (first >> 32) + (second >> 32);
}

/* Payne and Hanek's reduction. It multiplies the mantissa by 192 bits of 2 / pi, since earlier bits
 * give whole turns. No double is within 2^-62 quadrants of a whole one, so 64 good bits remain. */
PK_INLINE pk_reduced pk_reduce_far(real x) {
    /* The binary point follows the first word. */
    static const pk_bits two_over_pi[] = {
        0x0000000000000000, 0xa2f9836e4e441529, 0xfc2757d1f534ddc0, 0xdb6295993c439041,
        0xfe5163abdebbc561, 0xb7246e3a424dd2e0, 0x06492eea09d1921c, 0xfe1deb1cb129a73e,
        0xe88235f52ebb4484, 0xe99c7026b45f7e41, 0x3991d639835339f4, 0x9c845f8bbdf9283b,
        0x1ff897ffde05980f, 0xef2f118b5a0a6d1f, 0x6d367ecf27cb09b7, 0x4f463f669e5fea2d,
        0x7527bac7ebe5f17b, 0x3d0739f78a5292ea, 0x6bfb5fb11f8d5d08, 0x56033046fc7b6bab};
    const pk_bits mantissa = (pk_to_bits(x) & ~0ull >> 12) | 1ull << 52;
    const int skipped = (int)(pk_to_bits(x) >> 52) - (PK_BIAS + PK_MANTISSA) + 62;
    const pk_bits *words = two_over_pi + skipped / 64;
    pk_bits window[3];
    PK_UNROLL
    for (int i = 0; i < 3; i++)
        window[i] = words[i] << skipped % 64 | words[i + 1] >> 1 >> (63 - skipped % 64);

    /* The quadrants are high 2^-62 + low 2^-126. */
    pk_bits carried = pk_high_product(mantissa, window[2]), low = mantissa * window[1] + carried;
    pk_bits high = mantissa * window[0] + pk_high_product(mantissa, window[1]) + (low < carried);
    pk_reduced angle = {0, (high + (1ull << 61)) >> 62};
    long long left = (long long)(high - (angle.quadrant << 62));
    real large = (real)left;
    real small = (real)(left - (long long)large) + (real)(long long)(low >> 1) * 0x1p-63;
    const real unit = PK_PI * 0x1p-63, unit_low = 0x1.1a62633145c07p-116;
    angle.rest = pk_fma(large, unit, pk_fma(large, unit_low, small * unit));
    return angle;
}

/* For x >= 0. Unless x is far, pi / 2 is subtracted in pieces, three of which have exact products
 * with the quadrant. With a constant 0 for `may_be_far` there is no branch. */
PK_INLINE pk_reduced pk_reduce_angle(real x, int may_be_far) {
    if (may_be_far && x >= PK_FAR_ANGLE && x < PK_INF) return pk_reduce_far(x);
    const real pieces[] = {0x6487ed5p-26, 0x885a30p-53, 0x469898cp-80, 0x1.8a2e03707344ap-81};
    real rounded = pk_fma(x, 2 / PK_PI, PK_ROUNDER);
    pk_reduced angle = {x, pk_to_bits(rounded)};
    PK_UNROLL
    for (int i = 0; i < 4; i++) angle.rest = pk_fma(PK_ROUNDER - rounded, pieces[i], angle.rest);
    return angle;
}

#endif
#endif
