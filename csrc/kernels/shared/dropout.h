/* Which elements dropout keeps, for the C and the CUDA kernels. */
#ifndef PK_DROPOUT_H
#define PK_DROPOUT_H

#include "random.h"
#include "scalar.h"

typedef struct {
    pk_random random;
    int threshold; /* an element is kept if its draw is at least this */
    real scale;
} pk_dropout;

PK_INLINE pk_dropout pk_dropout_prepare(long long seed, long long counter, long long stream,
                                        double p) {
    pk_dropout d;
    d.random = pk_random_prepare(seed, counter, stream);
    d.threshold = (int)(p * (1 << PK_RANDOM_BITS) + 0.5);
    d.scale = (real)(p < 1 ? 1 / (1 - p) : 0);
    return d;
}

/* What to multiply an element by, 1 / (1 - p) or 0, from the two halves of its index. */
PK_INLINE real pk_dropout_factor(pk_dropout d, unsigned index_low, unsigned index_high) {
    return pk_random_draw(d.random, index_low, index_high) >= d.threshold ? d.scale : 0;
}

#endif
