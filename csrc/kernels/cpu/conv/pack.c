/* The interleaved and zero-padded copy of a tile's source. */
#include "conv.h"

/* The length of source that this many consecutive results read. */
static int64_t source_extent(const conv_axis *a, int64_t results) {
    return (ceil_div(results, a->phases) - 1) * a->step + a->reach + 1;
}

conv_pitches conv_pitches_of(const conv_problem *p, int64_t tile_rows, int64_t pixel) {
    const int64_t row = imax(source_extent(&p->w, p->w.result), p->w.source - p->w.origin) * pixel;
    return (conv_pitches){pixel, row, source_extent(&p->h, tile_rows) * row};
}

/* The first row that a tile reads, which may lie in the padding. */
static int64_t top_row(const conv_problem *p, pk_conv_tile tile) {
    return p->h.origin + tile.row / p->h.phases * p->h.step;
}

planes conv_source_rows(const conv_problem *p, pk_conv_tile tile, int64_t channel, int64_t count) {
    const int64_t top = top_row(p, tile), first = imin(imax(top, 0), p->h.source);
    const int64_t end = imin(top + source_extent(&p->h, tile.rows), p->h.source);
    return (planes){conv_source_plane(p, tile.image, channel) + first * p->w.source, p->source_area,
                    count, imax(end - first, 0) * p->w.source};
}

/* Writes whole vectors, and so may zero up to LANES - 1 elements past the end. */
PK_INLINE void overrun_zeros(real *to, const real *end) {
    for (; to < end; to += LANES) {
        vec_store(to, (vec){0});
        __asm__(""); /* keeps the loop from becoming a call of memset */
    }
}

real *conv_zero_padding(const conv_problem *p, real *to, conv_pitches pitches, pk_conv_tile tile) {
    const int64_t rows = conv_source_rows(p, tile, 0, 1).length / p->w.source;
    real *corner = to + imax(-top_row(p, tile), 0) * pitches.row - p->w.origin * pitches.pixel;
    real *done = to;
    for (int64_t row = 0; row < rows; row++) {
        overrun_zeros(done, corner + row * pitches.row);
        done = corner + row * pitches.row + p->w.source * pitches.pixel;
    }
    overrun_zeros(done, to + pitches.image);
    return corner;
}
