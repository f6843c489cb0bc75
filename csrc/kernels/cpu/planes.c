/* Transposes between planes and interleaved pixels, a square of LANES x LANES at a time. */
#include "plane_prefetcher.h"

/* Reads a square of `rows` lines of `cols` elements, with zeros beyond those, and transposes it.
 * Each line is loaded once and whole, since planes often compete for one set of the cache. */
PK_INLINE void load_transposed(vec *lines, const real *from, int64_t step, int rows, int cols) {
    UNROLLED for (int r = 0; r < LANES; r++) {
        lines[r] = r >= rows       ? (vec){0}
                   : cols == LANES ? vec_load(from)
                                   : vec_load_part(from, cols);
        from += step;
        __asm__("" : "+r"(from)); /* one pointer, where a compiler would keep one for each line */
    }
    vec_transpose(lines);
}

typedef struct {
    real *to;
    int64_t width, cols, gap, left; /* `left` pixels remain in the current row */
} pixel_cursor;

PK_INLINE void interleave_square(pixel_cursor *at, const real *from, int64_t step, int count,
                                 int pixels) {
    vec lines[LANES];
    load_transposed(lines, from, step, count, pixels);
    UNROLLED for (int i = 0; i < LANES; i++) {
        if (i >= pixels) continue;
        vec_store(at->to, lines[i]);
        at->to += at->width;
        if (--at->left == 0) at->to += at->gap, at->left = at->cols;
    }
}

void interleave_rows(real *interleaved, int64_t width, const planes *source, int64_t cols,
                     int64_t gap, plane_prefetcher *upcoming) {
    const planes from = *source;
    const int64_t pace = upcoming ? prefetch_pace(upcoming, LANES * TRANSPOSE_WORK) : 0;
    /* The last planes go first, so that the zeros after them are overwritten. */
    for (int64_t p = (from.count - 1) / LANES * LANES; p >= 0; p -= LANES) {
        const int count = (int)imin(from.count - p, LANES);
        const real *first = from.data + p * from.step;
        pixel_cursor at = {interleaved + p, width, cols, gap, cols};
        for (int64_t i = 0; i < from.length; i += LANES) {
            const int pixels = (int)imin(from.length - i, LANES);
            if (upcoming) prefetch_turn(upcoming, pace);
            if (count == LANES && pixels == LANES)
                interleave_square(&at, first + i, from.step, LANES, LANES);
            else
                interleave_square(&at, first + i, from.step, count, pixels);
        }
    }
}

PK_INLINE void deinterleave_square(real *to, int64_t step, const real *from, int64_t width,
                                   int count, int pixels) {
    vec lines[LANES];
    load_transposed(lines, from, width, pixels, count);
    UNROLLED for (int r = 0; r < LANES; r++) {
        if (r >= count) continue;
        if (pixels == LANES)
            vec_store(to, lines[r]);
        else
            vec_store_part(to, lines[r], pixels);
        to += step;
        __asm__("" : "+r"(to));
    }
}

void deinterleave_into(const planes *target, const real *interleaved, int64_t width,
                       plane_prefetcher *upcoming) {
    const planes to = *target;
    const int64_t pace = upcoming ? prefetch_pace(upcoming, LANES * TRANSPOSE_WORK) : 0;
    for (int64_t p = 0; p < to.count; p += LANES) {
        const int count = (int)imin(to.count - p, LANES);
        real *first = to.data + p * to.step;
        const real *from = interleaved + p;
        for (int64_t i = 0; i < to.length; i += LANES) {
            const int pixels = (int)imin(to.length - i, LANES);
            if (upcoming) prefetch_turn(upcoming, pace);
            if (count == LANES && pixels == LANES)
                deinterleave_square(first + i, to.step, from + i * width, width, LANES, LANES);
            else
                deinterleave_square(first + i, to.step, from + i * width, width, count, pixels);
        }
    }
}
