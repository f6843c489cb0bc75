/* A convolution and both of its gradients are one implicit GEMM: its left matrix, which im2col
 * would build, is read through two tables of offsets.
 *
 *     c[i][lane] += sum over k of a[a_rows[i] + a_cols[k]] * b[k][lane]
 *
 * `a` is a zero-padded copy of the part of the source that one tile of the result reads, and fits
 * in cache. Strides and dilations appear only in the tables. Lanes are output channels.
 *
 *     result    a (source)   a_rows    a_cols    b
 *     y         x            pixels    taps      weight
 *     dx        g            pixels    taps      weight
 *     dweight   x            taps      pixels    g
 *
 * Where a group has too few channels to fill the lanes, as in a depthwise convolution, each lane
 * takes a group of its own, and the elements of `a` are vectors too. */
#ifndef PK_CONV_H
#define PK_CONV_H

#include "planes.h"
#include "scratch.h"
#include "shared/conv_order.h"

typedef struct {
    window_steps h, w;
    int64_t groups;
} conv_params;

/* From the arguments of any of the three kernels. */
#define CONV_PARAMS(args) ((conv_params){WINDOW_H(args), WINDOW_W(args), (args)->groups})

/* One spatial axis. Result q * phases + phase reads the source from origin + q * step, and up to
 * `reach` further. Only dx has several phases: with a stride, neighbouring pixels meet different
 * taps of the filter, and the pixels that meet the same ones form a phase. */
typedef struct {
    int64_t taps, stride, padding, dilation;
    int64_t source, result; /* their lengths along this axis */
    int64_t phases, step, origin, reach;
} conv_axis;

/* Everything here follows from the shapes alone, never from the thread count. */
typedef struct {
    conv_axis h, w;
    bool backward; /* the result is dx */
    int64_t batch, groups;
    int64_t in_channels, out_channels; /* of one group, in the source and in the result */
    int64_t taps;                      /* terms in one result: in_channels * the filter area */
    /* A group block is the groups that are computed together: one, or LANES if each lane takes a
     * group. Its output channels are divided into `panels` panels of `nr` lanes. */
    int groups_per_block, nr;
    int64_t group_blocks, panels;
    pk_conv_tiling tiles;
    int64_t tile_pixels;                           /* at most */
    int64_t row_pitch, image_pitch, channel_pitch; /* of the padded source, in reals */
} conv_plan;

/* The operands of the product at the top of this file. */
typedef struct {
    const real *a, *b;
    const int64_t *a_rows, *a_cols;
    int64_t m, k;
    real *c;
    const int64_t *c_rows; /* the offset of each row in c; NULL if they are contiguous */
    const real *initial;   /* one row that every row of c starts from; NULL to add to c */
} conv_gemm_operands;

enum { CONV_MAX_NR = 2 * LANES };

#define conv_make_plan PK_SYMBOL(conv_make_plan)
conv_plan conv_make_plan(const pk_tensor *source, const pk_tensor *result, const pk_tensor *weight,
                         conv_params params, bool backward);

/* Lists the taps that a phase meets, as offsets in the padded source and, unless `in_weight` is
 * NULL, from an output channel's first weight. Returns how many there are. */
#define conv_list_taps PK_SYMBOL(conv_list_taps)
int64_t conv_list_taps(const conv_plan *plan, int64_t phase, int64_t *in_source,
                       int64_t *in_weight);

/* Lists a phase's pixels, as offsets in the padded source and in one panel of the interleaved
 * result. Returns how many there are. */
#define conv_list_pixels PK_SYMBOL(conv_list_pixels)
int64_t conv_list_pixels(const conv_plan *plan, pk_conv_tile tile, int64_t phase,
                         int64_t *in_source, int64_t *in_result);

/* Copies what a tile reads of a group block's source into `padded`, with zeros for the padding. */
#define conv_pad PK_SYMBOL(conv_pad)
void conv_pad(const conv_plan *plan, real *padded, real *source, pk_conv_tile tile,
              int64_t group_block);

#define conv_gemm PK_SYMBOL(conv_gemm)
void conv_gemm(const conv_plan *plan, conv_gemm_operands operands);

/* A panel's planes, in an array that has `length` elements for each output channel. Panels are
 * numbered across all group blocks. */
static inline planes conv_panel(const conv_plan *p, int64_t panel, real *array, int64_t length) {
    int64_t group = panel / p->panels * p->groups_per_block;
    int64_t channel = panel % p->panels * (p->groups_per_block > 1 ? 1 : p->nr);
    real *first = array + (group * p->out_channels + channel) * length;
    if (p->groups_per_block > 1)
        return (planes){first, p->out_channels * length, imin(p->groups - group, p->nr), length};
    return (planes){first, length, imin(p->out_channels - channel, p->nr), length};
}

/* The same, cut to a tile's rows in its n-th image. */
static inline planes conv_panel_rows(const conv_plan *p, int64_t panel, real *result,
                                     pk_conv_tile tile, int64_t n) {
    int64_t area = p->h.result * p->w.result;
    planes rows =
        conv_panel(p, panel, result + (tile.image + n) * p->groups * p->out_channels * area, area);
    rows.data += tile.row * p->w.result;
    rows.length = tile.rows * p->w.result;
    return rows;
}

/* How many tasks to divide a group block's panels among, given `tasks` tasks without that. Each of
 * them pads the source again, so they are the fewest that keep the threads evenly busy. */
static inline int64_t conv_panel_splits(const conv_plan *p, int64_t tasks, int threads) {
    return threads == 1 ? 1 : imin(ceil_div(4 * threads, imax(tasks, 1)), p->panels);
}

static inline double conv_cycles(const conv_plan *p) {
    double pixels = (double)p->batch * p->h.result * p->w.result;
    return pixels * p->group_blocks * p->panels * (p->taps + 8.0);
}

/* The buffers that one thread needs for a tile. */
typedef struct {
    real *padded, *interleaved;
    int64_t *source_offsets, *result_offsets; /* of each pixel, phase by phase */
    int64_t *phase_ends;                      /* where each phase ends in those two */
} conv_thread_scratch;

static inline conv_thread_scratch conv_alloc_thread_scratch(scratch_allocator *s,
                                                            const conv_plan *p) {
    conv_thread_scratch scratch;
    scratch.padded = scratch_alloc(s, p->in_channels * p->channel_pitch + LANES, sizeof(real));
    scratch.interleaved = scratch_alloc(s, p->tile_pixels * p->nr, sizeof(real));
    scratch.source_offsets = scratch_alloc(s, p->tile_pixels, sizeof(int64_t));
    scratch.result_offsets = scratch_alloc(s, p->tile_pixels, sizeof(int64_t));
    scratch.phase_ends = scratch_alloc(s, p->h.phases * p->w.phases, sizeof(int64_t));
    return scratch;
}

static inline size_t conv_thread_scratch_bytes(const conv_plan *p) {
    scratch_allocator counter = {0};
    conv_alloc_thread_scratch(&counter, p);
    return counter.used;
}

/* One thread's buffers, where those of all threads start at `base`. */
static inline conv_thread_scratch conv_scratch_of_thread(const conv_plan *p, void *base,
                                                         int worker) {
    scratch_allocator s = scratch_of_thread(base, conv_thread_scratch_bytes(p), worker);
    return conv_alloc_thread_scratch(&s, p);
}

#endif
