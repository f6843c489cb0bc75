/* Depthwise convolutions with a 3x3 filter, which has too few multiply-adds to pay for transposing
 * the planes. Here the lanes are neighbouring columns of a plane. Such a strip is walked from top
 * to bottom, and each row of the source is read once, where it lies. Masked loads supply the zeros
 * of the padding. */
#ifndef PK_CONV_DEPTHWISE3X3_H
#define PK_CONV_DEPTHWISE3X3_H

#include "conv.h"

enum { SIZE = PK_CONV_SMALL_FILTER, TAPS = SIZE * SIZE, HALF = LANES / 2 };

/* The constants for which a kernel is compiled. */
typedef struct {
    int stride;
    bool paired; /* the planes are so narrow that each half of the lanes takes one */
    bool backward;
    bool odd_padding; /* decides which taps the phases of a strided dx meet */
} strip_kind;

/* A step down a strip reads this many new rows of the source, and a lane as many columns. */
PK_INLINE int strip_step(strip_kind k) {
    return k.backward ? 1 : k.stride;
}

/* It makes this many rows of the result, and a lane as many columns. */
PK_INLINE int strip_phases(strip_kind k) {
    return k.backward ? k.stride : 1;
}

/* The rows and the columns of the source that a lane needs for one step. */
PK_INLINE int strip_reach(strip_kind k) {
    return (SIZE - 1) / strip_phases(k) + 1;
}

/* The first of those, along one axis, for the first result. */
PK_INLINE int64_t strip_origin(strip_kind k, const conv_axis *a) {
    return k.backward ? (a->padding + k.stride - 1) / k.stride + 1 - strip_reach(k) : -a->padding;
}

/* Planes are paired if a row's results fit in half of the lanes, and its source in one vector. */
static inline strip_kind strip_kind_of(const conv_problem *p) {
    strip_kind k = {(int)p->w.stride, false, p->backward,
                    p->backward && p->w.padding % p->w.stride};
    k.paired = p->w.grid <= HALF && (p->w.grid - 1) * strip_step(k) + strip_reach(k) <= LANES;
    return k;
}

/* A choice of lanes, in the form that masks a load best. */
#if VEC_AVX512
typedef uint32_t lane_set;
#else
typedef vec_mask lane_set;
#endif

/* The lanes that lie inside a row of `width` columns, if lane 0 is at column `first`. */
PK_INLINE lane_set lanes_inside(int64_t first, int64_t width) {
    const int begin = (int)imin(imax(-first, 0), LANES);
    const int end = (int)imin(imax(width - first, begin), LANES);
#if VEC_AVX512
    return (1u << end) - (1u << begin);
#else
    return vec_first(end) & ~vec_first(begin);
#endif
}

/* The addresses from which a run of elements lies inside a tensor. */
typedef struct {
    uintptr_t first, count;
} extent;

PK_INLINE extent extent_of(const real *data, int64_t size, int64_t run) {
    return (extent){(uintptr_t)data, imax(size - run + 1, 0) * sizeof(real)};
}

PK_INLINE bool within(extent e, const real *from) {
    return __builtin_expect((uintptr_t)from - e.first < e.count, true);
}

/* These lanes, and zero in the rest, whose memory is touched only if it is `readable`. */
PK_INLINE vec load_inside(const real *from, lane_set lanes, bool readable) {
    (void)readable;
#if VEC_AVX512
    return conv_load_lanes(from, 1, lanes);
#elif VEC_AVX2
    return PK_BY_TYPE(_mm256_maskload_ps, _mm256_maskload_pd)(from, (__m256i)lanes);
#else
    if (readable) return (vec)((vec_mask)vec_load(from) & lanes);
    real some[LANES] = {0};
    NOT_UNROLLED for (int i = 0; i < LANES; i++) if (lanes[i]) some[i] = from[i];
    return vec_load(some);
#endif
}

/* For shuffles: the lanes from `b` on in each of two planes. */
#define PAIRED(i, b) ((i) % HALF + b) % LANES + (i) / HALF *LANES
#define PAIRED_0(i) PAIRED(i, 0)
#define PAIRED_1(i) PAIRED(i, 1)
#define PAIRED_2(i) PAIRED(i, 2)
/* Each lane takes the next, and the last takes the last of another vector. */
#define NEXT(i) (i) + 1 + ((i) + 1) / LANES *(LANES - 1)

/* Where a strip reads a plane: its first column, and for each load the lanes that are inside. */
typedef struct {
    int64_t left, height, width;
    extent source;
    lane_set inside[SIZE];
} strip;

/* With a step of 2, two loads have all but one column of a row, and that ends the third. */
PK_INLINE int load_offset(strip_kind k, int load) {
    return strip_step(k) == 1 || load == 0 ? load : LANES + load - 1;
}

PK_INLINE strip strip_at(strip_kind k, const conv_problem *p, int64_t lane) {
    const int64_t run = LANES + (k.paired ? p->source_area : load_offset(k, SIZE - 1));
    strip s = {.left = lane * strip_step(k) + strip_origin(k, &p->w),
               .height = p->h.source,
               .width = p->w.source,
               .source = extent_of(p->source, p->batch * conv_source_image(p), run)};
    UNROLLED for (int i = 0; i < SIZE; i++) {
        s.inside[i] = lanes_inside(s.left + load_offset(k, i), s.width);
    }
    return s;
}

/* columns[b] is what the lanes read in one row, `b` columns to the right of their first. The second
 * plane of a pair lies `other` elements after `plane`. */
PK_INLINE void strip_read(strip_kind k, vec *columns, const strip *s, const real *plane,
                          int64_t other, int64_t row) {
    UNROLLED for (int b = 0; b < SIZE; b++) columns[b] = (vec){0};
    if (__builtin_expect((uint64_t)row >= (uint64_t)s->height, false)) return;
    const real *from = plane + row * s->width + s->left;
    const bool readable = within(s->source, from);
    vec v[SIZE] = {0};
    const int loads = k.paired ? 2 : strip_reach(k);
    UNROLLED for (int i = 0; i < loads; i++) {
        v[i] = k.paired ? load_inside(from + i * other, s->inside[0], readable)
                        : load_inside(from + load_offset(k, i), s->inside[i], readable);
    }
    if (strip_step(k) == 2) {
        columns[0] = VEC_SHUFFLE(v[0], v[1], EACH_LANE(EVEN));
        columns[1] = VEC_SHUFFLE(v[0], v[1], EACH_LANE(ODD));
        columns[2] = VEC_SHUFFLE(columns[0], k.paired ? columns[0] : v[2], EACH_LANE(NEXT));
    } else if (k.paired) {
        columns[0] = VEC_SHUFFLE(v[0], v[1], EACH_LANE(PAIRED_0));
        columns[1] = VEC_SHUFFLE(v[0], v[1], EACH_LANE(PAIRED_1));
        columns[2] = VEC_SHUFFLE(v[0], v[1], EACH_LANE(PAIRED_2));
    } else {
        UNROLLED for (int b = 0; b < SIZE; b++) columns[b] = v[b];
    }
}

/* Strips cross memory in an order that a CPU does not foresee. So each step prefetches its share of
 * a later run of memory. */
typedef struct {
    uintptr_t at, pace;
} strip_prefetcher;

PK_INLINE void strip_prefetch(strip_prefetcher *f, int vectors) {
    UNROLLED for (int i = 0; i < vectors * VEC_BYTES; i += CACHE_LINE_BYTES) {
        prefetch_to_read((const void *)(f->at + i));
    }
    f->at += f->pace;
}

/* The bytes of an operand, whose planes have this area, that go with one step. */
static inline uintptr_t strip_pace(strip_kind k, const conv_problem *p, int64_t area) {
    return ceil_div((area << k.paired) * sizeof(real), p->h.grid * ceil_div(p->w.grid, LANES));
}

#endif
