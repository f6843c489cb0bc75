/* The two zero-padded copies of a tile's source that the GEMM reads: unfolded, and interleaved. */
#include "conv.h"

/* One vector of an unfolded copy. It is the same in every channel, so a list of these is worked
 * out once for all of them. `inside` has a bit for each lane that is not padding, or with a stride
 * of 2, for each element from `from` on that may be read. */
typedef struct {
    int64_t to, from;
    uint32_t inside;
} piece;

enum { MAX_PIECES = 64 };

VEC_INLINE void copy_channel(real *to, const real *from, const piece *pieces, int count,
                             int64_t step) {
#define EVEN_LANE(i) 2 * (i)
    for (const piece *at = pieces; at < pieces + count; at++) {
        const real *first = from + at->from;
        vec v = conv_load_lanes(first, step == 2 ? 1 : step, at->inside);
        if (step == 2)
            v = VEC_SHUFFLE(v, conv_load_lanes(first + LANES, 1, at->inside >> LANES),
                            EACH_LANE(EVEN_LANE));
        vec_store(to + at->to, v);
    }
}

static void copy_pieces(const conv_problem *p, real *to, int64_t channel_pitch, const conv_run *run,
                        const piece *pieces, int count) {
    const int64_t step = p->w.step, area = p->source_area;
    const real *from = run->planes;
    for (int64_t c = run->channels; c > 0; c--, to += channel_pitch, from += area)
        if (step == 1)
            copy_channel(to, from, pieces, count, 1);
        else if (step == 2)
            copy_channel(to, from, pieces, count, 2);
        else
            copy_channel(to, from, pieces, count, step);
}

/* A piece takes in the next row of results if that goes on in the source where it left off, as in
 * a convolution that keeps the width. Else it ends early, and the next overwrites its last lanes.
 */
void conv_unfold(const conv_problem *p, real *to, int64_t pitch, conv_run run, conv_window w) {
    const int64_t step = p->w.step, cols = run.width, width = p->w.source;
    const int64_t image_step = conv_source_image(p);
    const int64_t first_image = run.first / cols / run.height;
    const int64_t first_row = run.first / cols % run.height, first_col = run.first % cols;
    const int64_t channel_pitch = conv_area(w) * pitch;
    const int shift = step == 2;
    piece pieces[MAX_PIECES];
    int count = 0;
    for (int64_t a = 0, copy = 0; a < w.down.count; a++)
        for (int64_t b = 0; b < w.across.count; b++, copy += pitch) {
            const conv_tap tap = conv_tap_at(p, w, a, b);
            /* The columns of results for which this tap is inside the source. */
            const int64_t begin = ceil_div(-tap.col, step), end = ceil_div(width - tap.col, step);
            int64_t image = first_image, row = first_row, col = first_col;
            for (int64_t done = 0; done < run.count;) {
                piece next = {copy + done, 0, 0};
                int64_t lane = 0;
                while (lane < LANES && done + lane < run.count) {
                    const int64_t y = row * p->h.step + tap.row;
                    const int64_t n = imin(imin(LANES, run.count - done) - lane, cols - col);
                    const int64_t low = imax(begin - col, 0), high = imin(end - col, n);
                    if (y >= 0 && y < p->h.source && low < high) {
                        const int64_t from =
                            image * image_step + y * width + tap.col + (col - lane) * step;
                        if (next.inside && from != next.from) break;
                        next.from = from;
                        next.inside |=
                            (2u << ((lane + high - 1) << shift)) - (1u << ((lane + low) << shift));
                    }
                    lane += n, col += n;
                    if (col == cols) col = 0, row++;
                    if (row == run.height) row = 0, image++;
                }
                pieces[count++] = next;
                done += lane;
                if (count == MAX_PIECES)
                    copy_pieces(p, to, channel_pitch, &run, pieces, count), count = 0;
            }
        }
    copy_pieces(p, to, channel_pitch, &run, pieces, count);
}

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
VEC_INLINE void overrun_zeros(real *to, const real *end) {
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
