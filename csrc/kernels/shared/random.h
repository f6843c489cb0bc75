/* The counter-based random numbers of random_bits and dropout, for the C and the CUDA kernels.
 * The seed, counter and stream are mixed once, in 64 bits; an element then costs three 32-bit
 * multiplies, which every vector unit has. The constants are those of SplitMix64 and of Chris
 * Wellons's triple32, both in the public domain. */
#ifndef PK_RANDOM_H
#define PK_RANDOM_H

#include "compiler.h"

enum { PK_RANDOM_BITS = 24 }; /* in one draw */

typedef struct {
    unsigned key_low, key_high;
} pk_random;

PK_INLINE unsigned long long pk_mix64(unsigned long long x) {
    x += 0x9E3779B97F4A7C15ull;
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ull;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBull;
    return x ^ (x >> 31);
}

PK_INLINE pk_random pk_random_prepare(long long seed, long long counter, long long stream) {
    unsigned long long key = pk_mix64(pk_mix64(pk_mix64(seed) + counter) + stream);
    pk_random random;
    random.key_low = (unsigned)key;
    random.key_high = (unsigned)(key >> 32);
    return random;
}

/* An element's draw, from the two halves of its index. */
PK_INLINE int pk_random_draw(pk_random random, unsigned index_low, unsigned index_high) {
    unsigned x = index_low + random.key_low;
    x = (x ^ (x >> 17)) * 0xED5AD4BBu;
    x += random.key_high + index_high * 0x9E3779B9u;
    x = (x ^ (x >> 11)) * 0xAC4C1B51u;
    x = (x ^ (x >> 15)) * 0x31848BABu;
    return (int)(x >> (32 - PK_RANDOM_BITS));
}

#endif
