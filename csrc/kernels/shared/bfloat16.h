/* bfloat16 is the upper half of a float32. It is only stored: arithmetic widens it exactly, and
 * rounds a result once, to nearest and ties to even. */
#ifndef PK_BFLOAT16_H
#define PK_BFLOAT16_H

#include "compiler.h"

typedef unsigned short pk_bfloat16;

PK_BIT_CAST(pk_float_to_bits, unsigned, float)
PK_BIT_CAST(pk_float_from_bits, float, unsigned)

PK_INLINE float pk_from_bfloat16(pk_bfloat16 stored) {
    return pk_float_from_bits((unsigned)stored << 16);
}

/* The upper half of the result is x as a bfloat16. A NaN becomes the quiet one of its sign, since
 * the carry could turn it into an infinity or a zero. */
PK_INLINE unsigned pk_carry_to_bfloat16(float x) {
    const unsigned bits = pk_float_to_bits(x);
    return x != x ? (bits & 0x80000000u) | 0x7fc00000u : bits + 0x7fffu + (bits >> 16 & 1);
}

PK_INLINE pk_bfloat16 pk_to_bfloat16(float x) {
    return (pk_bfloat16)(pk_carry_to_bfloat16(x) >> 16);
}

/* What a store and then a load would give. */
PK_INLINE float pk_round_to_bfloat16(float x) {
    return pk_float_from_bits(pk_carry_to_bfloat16(x) & 0xffff0000u);
}

/* A wider number that is rounded to the nearest float32 may land on a tie between two bfloat16s,
 * and then round the wrong way. These two round "to odd" instead: they truncate, and set the last
 * bit if anything was lost, which keeps the number on its own side of every tie. */
PK_INLINE float pk_double_to_odd(double x) {
    const float nearest = (float)x;
    const unsigned overshot = x > 0 ? nearest > x : nearest < x;
    return pk_float_from_bits((pk_float_to_bits(nearest) - overshot) | (nearest != x));
}

PK_INLINE float pk_integer_to_odd(long long x) {
    const long long lost = 0x7ff; /* without these bits, any int64 is exact as a double */
    const int is_exact = x > -(1LL << 53) && x < 1LL << 53;
    return pk_double_to_odd((double)(is_exact || !(x & lost) ? x : (x & ~lost) | (lost + 1)));
}

#endif
