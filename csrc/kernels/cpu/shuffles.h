/* Lane numbers for VEC_SHUFFLE, at any vector width: VEC_SHUFFLE(a, b, EACH_LANE(EVEN)). */
#ifndef PK_SHUFFLES_H
#define PK_SHUFFLES_H

#include "vec.h"

/* f(0), f(1) and so on for every lane. */
#define TWO_LANES(f, i) f(i), f(i + 1)
#define FOUR_LANES(f, i) TWO_LANES(f, i), TWO_LANES(f, i + 2)
#define EIGHT_LANES(f, i) FOUR_LANES(f, i), FOUR_LANES(f, i + 4)
#if LANES == 16
#define EACH_LANE(f) EIGHT_LANES(f, 0), EIGHT_LANES(f, 8)
#elif LANES == 8
#define EACH_LANE(f) EIGHT_LANES(f, 0)
#elif LANES == 4
#define EACH_LANE(f) FOUR_LANES(f, 0)
#else
#define EACH_LANE(f) TWO_LANES(f, 0)
#endif

/* Every second lane of a and then of b. */
#define EVEN(i) 2 * (i)
#define ODD(i) 2 * (i) + 1

/* The lanes of a and b in turn, from their lower or their upper halves. */
#define ZIP_LOW(i) (i) / 2 + (i) % 2 * LANES
#define ZIP_HIGH(i) ZIP_LOW(i) + LANES / 2

/* One half of a, twice. */
#define LOW_HALF(i) (i) % (LANES / 2)
#define HIGH_HALF(i) LANES / 2 + (i) % (LANES / 2)

#endif
