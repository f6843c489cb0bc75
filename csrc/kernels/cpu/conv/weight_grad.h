/* The gradient of a convolution's weight is a sum over pixels of products of x and g. It is a GEMM
 * whose operand b is interleaved, and whose operand `a` is broadcast from its planes. The products
 * commute, so the shapes can decide which is which, and no bit changes.
 *
 *     lanes      rows       a                                  b
 *     taps       filters    g, where it lies                   x, zero-padded
 *     filters    taps       x, where it lies or zero-padded    g
 *     groups     taps       x, interleaved and zero-padded     g */
#ifndef PK_CONV_WEIGHT_GRAD_H
#define PK_CONV_WEIGHT_GRAD_H

#include "conv.h"

/* A rectangle of pixels. It is small, since the prefetcher gets one turn before each. */
typedef struct {
    int64_t a, b; /* where its first pixel lies */
    int64_t rows, cols;
    int64_t a_gap, b_gap; /* what is skipped after each row */
} dw_segment;

enum { MAX_SEGMENT_PIXELS = 4096 / VEC_BYTES };

/* c[i][j] += the sum over the segments' pixels of a[a_rows[i] + pixel] * b[j * b_vector + pixel],
 * as one chain from zero. Elements of b and c are vectors. */
typedef struct {
    const real *a, *b;
    real *c;
    const int64_t *a_rows;
    int64_t rows, vectors, b_vector, c_row;
    conv_pitches a_step, b_step; /* between pixels */
    const dw_segment *segments, *end;
    bool ends_in_half;   /* only the low half of the last vector is wanted */
    bool accumulate;     /* adds to c, and not to zeros */
    bool group_per_lane; /* the elements of `a` are vectors too */
    plane_prefetcher *upcoming;
    int64_t pace;
} dw_product;

#define conv_dw_gemm PK_SYMBOL(conv_dw_gemm)
void conv_dw_gemm(const dw_product *p);

/* The time that it takes for a pixel, in vector multiply-adds. */
#define conv_dw_gemm_work PK_SYMBOL(conv_dw_gemm_work)
double conv_dw_gemm_work(int64_t rows, int64_t vectors, bool ends_in_half);

/* What the lanes of one product hold. The last three hold taps: once x is interleaved, a row of the
 * window is one run of (column, channel). */
typedef enum {
    GROUPS,
    FILTERS,
    WHOLE_WINDOW, /* each row of it in one vector */
    WINDOW_ROW,
    ONE_TAP,
} lanes_kind;

static inline bool holds_taps(lanes_kind kind) {
    return kind >= WHOLE_WINDOW;
}

/* The columns of b are divided into panels. A panel is some of b's channels in one group, or all
 * the channels of LANES groups. */
typedef struct {
    int64_t channels, pixel;   /* `pixel` is the distance between pixels */
    int64_t products, vectors; /* its GEMMs, and the width of each */
    bool ends_in_half;
} panel_layout;

static inline panel_layout panel_layout_of(const conv_problem *p, lanes_kind kind,
                                           int64_t channels) {
    if (kind == GROUPS) return (panel_layout){channels, channels * LANES, 1, channels, false};
    if (kind == WHOLE_WINDOW) return (panel_layout){channels, channels, 1, p->h.taps, false};
    const int64_t run = kind == WINDOW_ROW ? channels * p->w.taps : channels;
    const int64_t vectors = ceil_div(run, LANES), length = vectors * LANES;
    const bool half = length - run >= LANES / 2;
    if (kind == WINDOW_ROW) return (panel_layout){channels, channels, p->h.taps, vectors, half};
    return (panel_layout){channels, vectors > 4 ? odd_lines(length) : length,
                          kind == ONE_TAP ? p->filter_area : 1, vectors, half};
}

typedef struct {
    const conv_problem *p;
    pk_conv_tiling tiles;
    lanes_kind kind;
    int64_t rows, channels; /* of `a` and of b, in one group */
    int64_t splits, parts, panels, panels_per_group;
    int threads;
    panel_layout widest;
    int64_t slots;         /* if b is x, a ring of this many images holds it: a power of two */
    int64_t sum_row;       /* the reals that one row's sums take for a panel */
    int64_t whole_product; /* a product that reads no padding, or -1 if padding is never skipped */
    /* The layout of x, if that is `a`. */
    bool copies_x;
    conv_pitches x_pitches;
    int64_t x_channel;
    int64_t *a_rows;
    real *partials; /* (splits, panels, rows, sum_row), or NULL if there is one split */
    conv_thread_buffers buffers;
} dw_job;

#define conv_plan_dw PK_SYMBOL(conv_plan_dw)
dw_job conv_plan_dw(const conv_problem *p, int max_threads);

/* The layout of a tile of b. */
static inline conv_pitches pitches_of_b(const dw_job *j, int64_t pixel) {
    if (holds_taps(j->kind)) return conv_pitches_of(j->p, j->tiles.rows, pixel);
    const int64_t row = j->p->w.result * pixel;
    return (conv_pitches){pixel, row, j->tiles.rows * row};
}

/* A slot has a spare vector, since the copy of an image may write that far. */
static inline int64_t slot_reals(conv_pitches b) {
    return b.image + LANES;
}

/* b keeps only what one block of pixels reads: whole images of x, or those pixels of g. */
static inline int64_t reals_of_b(const dw_job *j, int64_t pixel) {
    const conv_pitches b = pitches_of_b(j, pixel);
    if (holds_taps(j->kind)) return imin(j->tiles.images, j->slots) * slot_reals(b);
    return imin(j->tiles.images * b.image, PK_CONV_BLOCK * pixel);
}

typedef struct {
    int64_t begin, end;
} dw_range;

/* The results along an axis for which a tap reads the source, and not the padding. */
static inline dw_range results_inside(const conv_axis *a, int64_t tap) {
    const int64_t first = a->origin + tap * a->dilation;
    return (dw_range){imax(ceil_div(-first, a->step), 0),
                      imin(ceil_div(a->source - first, a->step), a->result)};
}

/* One split of the batch, one part of the rows, and one panel. */
typedef struct {
    dw_range tiles;
    int64_t row, rows;
    int64_t group, groups, channel; /* the panel's first, within a group */
    panel_layout panel;
    int64_t partial_row;
} dw_task;

typedef struct {
    real *a, *b, *sums;
} dw_buffers;

/* Adds what a task reads in one of its tiles to a prefetcher. */
#define conv_dw_prefetch PK_SYMBOL(conv_dw_prefetch)
void conv_dw_prefetch(const dw_job *j, const dw_task *t, int64_t tile, plane_prefetcher *f);

/* Adds a tile to the task's sums, or begins them if it is the first. */
#define conv_dw_add_tile PK_SYMBOL(conv_dw_add_tile)
void conv_dw_add_tile(const dw_job *j, const dw_task *t, int64_t tile, const dw_buffers *buffers,
                      bool skip_padding, plane_prefetcher *upcoming);

#endif
