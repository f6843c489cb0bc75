/* A convolution and both of its gradients are one product that never builds its left matrix:
 *
 *     cells[i][lane] += sum over k of source[rows[i] + terms[k]] * right[k][lane]
 *
 * `source` is a zero-padded copy of a piece of the batch that fits in cache, and the two tables of
 * offsets hold all that is known of strides and dilations. Lanes are channels of the result.
 *
 *               source   rows      terms     right
 *     y         x        pixels    taps      weight
 *     dx        g        pixels    taps      weight
 *     dweight   x        taps      pixels    g
 *
 * Where groups are too narrow to fill the lanes, as in a depthwise convolution, each lane takes a
 * group of its own, and the elements of the source are vectors too. */
#ifndef PK_CONV_H
#define PK_CONV_H

#include "planes.h"

/* Result q * phases + phase reads the source from origin + q * step, and up to `reach` further.
 * Only dx has several phases: with a stride, neighbouring pixels meet different taps. */
typedef struct {
    int64_t taps, stride, before, dilation;
    int64_t source, result; /* their lengths */
    int64_t phases, step, origin, reach;
} conv_axis;

/* Everything here follows from the shapes alone, never from the thread count. */
typedef struct {
    conv_axis down, across;
    bool backward; /* it makes dx */
    int64_t batch, groups;
    int64_t reads, makes; /* a group's channels in the source, and in the result */
    int64_t taps;         /* of all the channels that a result reads */
    /* A team is the `cell` groups that are worked on together: 1, or LANES if they are narrow.
     * It makes its channels in panels, of `width` lanes each. */
    int cell, width;
    int64_t teams, panels;
    /* A piece is up to `images` images, or one band of up to `band` rows of the result. */
    int64_t images, band, bands, pieces, pixels;
    int64_t row_pitch, image_pitch, channel_pitch; /* of the padded source, in reals */
} conv_plan;

typedef struct {
    int64_t image, images, row, rows;
} conv_piece;

typedef struct {
    const real *source, *right;
    const int64_t *rows, *terms;
    int64_t n_rows, n_terms;
    real *cells;
    const int64_t *places; /* where each row is in `cells`; NULL if they are in order */
    const real *start;     /* one cell that the sums start from; NULL to add to `cells` */
} conv_product;

enum { CONV_MAX_WIDTH = 2 * LANES };

#define conv_make_plan PK_SYMBOL(conv_make_plan)
conv_plan conv_make_plan(const pk_tensor *source, const pk_tensor *result, const pk_tensor *weight,
                         const pk_param *params, bool backward);

/* The offsets of the taps that a phase meets, in the padded source and, unless `in_weight` is NULL,
 * from a result channel's first weight. Returns how many there are. */
#define conv_list_taps PK_SYMBOL(conv_list_taps)
int64_t conv_list_taps(const conv_plan *plan, int64_t phase, int64_t *in_source,
                       int64_t *in_weight);

/* Likewise for the pixels of a phase, in the padded source and in a panel's cells. */
#define conv_list_pixels PK_SYMBOL(conv_list_pixels)
int64_t conv_list_pixels(const conv_plan *plan, conv_piece piece, int64_t phase, int64_t *in_source,
                         int64_t *in_cells);

#define conv_pad PK_SYMBOL(conv_pad)
void conv_pad(const conv_plan *plan, real *padded, real *source, conv_piece piece, int64_t team);

#define conv_multiply PK_SYMBOL(conv_multiply)
void conv_multiply(const conv_plan *plan, conv_product product);

static inline conv_piece conv_piece_at(const conv_plan *p, int64_t index) {
    int64_t image = index / p->bands * p->images, row = index % p->bands * p->band;
    return (conv_piece){image, at_most(p->images, p->batch - image), row,
                        at_most(p->band, p->down.result - row)};
}

/* A panel's planes, in an array that has `length` elements for each channel of the result. Panels
 * are numbered through all teams. */
static inline planes conv_panel(const conv_plan *p, int64_t panel, real *array, int64_t length) {
    int64_t group = panel / p->panels * p->cell;
    int64_t channel = panel % p->panels * (p->cell > 1 ? 1 : p->width);
    real *first = array + (group * p->makes + channel) * length;
    if (p->cell > 1)
        return (planes){first, p->makes * length, at_most(p->groups - group, p->width), length};
    return (planes){first, length, at_most(p->makes - channel, p->width), length};
}

/* The same, for the rows of a piece in its n-th image. */
static inline planes conv_panel_rows(const conv_plan *p, int64_t panel, real *result,
                                     conv_piece piece, int64_t n) {
    int64_t area = p->down.result * p->across.result;
    planes rows =
        conv_panel(p, panel, result + (piece.image + n) * p->groups * p->makes * area, area);
    rows.data += piece.row * p->across.result;
    rows.length = piece.rows * p->across.result;
    return rows;
}

/* Into how many tasks to split a team's panels, if there would otherwise be `tasks`. Each pads the
 * source again, so they are as few as will keep the threads evenly busy. */
static inline int64_t conv_splits(const conv_plan *p, int64_t tasks, int threads) {
    return threads == 1 ? 1 : at_most(ceil_div(4 * threads, at_least(tasks, 1)), p->panels);
}

static inline double conv_cycles(const conv_plan *p) {
    double pixels = (double)p->batch * p->down.result * p->across.result;
    return pixels * p->teams * p->panels * (p->taps + 8.0);
}

/* Hands out scratch in whole cache lines. With no memory behind it, it only counts. */
typedef struct {
    char *base;
    size_t used;
} conv_scratch;

static inline void *conv_take(conv_scratch *s, int64_t count, size_t size) {
    void *taken = s->base ? s->base + s->used : NULL;
    s->used += ((size_t)count * size + 63) / 64 * 64;
    return taken;
}

/* What one thread needs for a piece. */
typedef struct {
    real *padded, *cells;
    int64_t *pixels, *places, *phase_ends;
} conv_bench;

static inline conv_bench conv_take_bench(conv_scratch *s, const conv_plan *p) {
    conv_bench bench;
    bench.padded = conv_take(s, p->reads * p->channel_pitch + LANES, sizeof(real));
    bench.cells = conv_take(s, p->pixels * p->width, sizeof(real));
    bench.pixels = conv_take(s, p->pixels, sizeof(int64_t));
    bench.places = conv_take(s, p->pixels, sizeof(int64_t));
    bench.phase_ends = conv_take(s, p->down.phases * p->across.phases, sizeof(int64_t));
    return bench;
}

/* The bench of a worker, among those that start at `benches`. Past the last, their total size. */
static inline conv_scratch conv_bench_at(const conv_plan *p, void *benches, int worker) {
    conv_scratch one = {NULL, 0};
    conv_take_bench(&one, p);
    return (conv_scratch){benches, one.used * (size_t)worker};
}

#endif
