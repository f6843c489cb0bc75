/* Which elements dropout keeps, for the C and the CUDA kernels.
 * The seed, counter and stream are mixed once, in 64 bits; an element then costs three 32-bit
 * multiplies, which every vector unit has. The constants are those of SplitMix64 and of Chris
 * Wellons's triple32, both in the public domain. */
#ifndef PK_DROPOUT_H
#define PK_DROPOUT_H

#include "scalar.h"

typedef struct {
    unsigned key_low, key_high;
    int threshold; /* an element is kept if its 24 random bits come to at least this */
    real scale;
} pk_dropout;

PK_INLINE unsigned long long pk_mix64(unsigned long long x) {
    x += 0x9E3779B97F4A7C15ull;
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ull;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBull;
    return x ^ (x >> 31);
}

PK_INLINE pk_dropout pk_dropout_prepare(long long seed, long long counter, long long stream,
                                        double p) {
    unsigned long long key = pk_mix64(pk_mix64(pk_mix64(seed) + counter) + stream);
    pk_dropout d;
    d.key_low = (unsigned)key;
    d.key_high = (unsigned)(key >> 32);
    d.threshold = (int)(p * 16777216 + 0.5);
    d.scale = (real)(p < 1 ? 1 / (1 - p) : 0);
    return d;
}

/* An element's 24 random bits, from the two halves of its index. */
PK_INLINE int pk_random_bits(pk_dropout d, unsigned index_low, unsigned index_high) {
    unsigned x = index_low + d.key_low;
    x = (x ^ (x >> 17)) * 0xED5AD4BBu;
    x += d.key_high + index_high * 0x9E3779B9u;
    x = (x ^ (x >> 11)) * 0xAC4C1B51u;
    x = (x ^ (x >> 15)) * 0x31848BABu;
    return (int)(x >> 8);
}

/* What to multiply an element by: 1 / (1 - p) or 0. */
PK_INLINE real pk_dropout_factor(pk_dropout d, unsigned index_low, unsigned index_high) {
    return pk_random_bits(d, index_low, index_high) >= d.threshold ? d.scale : 0;
}

#endif
