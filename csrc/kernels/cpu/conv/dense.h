/* y or dx with a pixel in each lane. A tile is a run of pixels, row after row, so any width fills
 * the vectors, and the sums go straight into the result's planes. */
#ifndef PK_CONV_DENSE_H
#define PK_CONV_DENSE_H

#include "conv.h"

enum { MAX_TILE_VECTORS = 2048 / VEC_BYTES };

/* What the GEMM reads in place of a channel of the source. Each kind needs fewer copies than the
 * one before, and suits fewer shapes. */
typedef enum {
    COPY_PER_TAP,
    COPY_PER_COLUMN, /* taps that lie whole strides above each other share a copy */
    PADDED_ROWS,     /* taps beside each other do too, if no vector spans two rows */
    IN_PLACE,
} source_kind;

typedef struct {
    source_kind kind;
    int64_t pixels; /* of a tile */
    int64_t copies; /* the most that one block of terms reads */
    int64_t row;    /* the length of a row in a copy */
    int64_t halo;   /* how far a copy goes on after the tile's last pixel */
    int64_t pitch;  /* between copies */
} source_layout;

/* The source of a run of `count` results, which are numbered row by row from `first` on, in images
 * of `height` by `width`. */
typedef struct {
    const real *planes; /* channel 0, in the image of the first result */
    int64_t channel, channels, height, width, first, count;
} conv_run;

/* Part of an unfolded copy, which is the same in every channel: up to one vector, or several whole
 * ones from one row. With a stride of 2, the high half of a vector takes a load of its own.
 * `inside` has a bit for each element of a vector's loads that may be read. */
typedef struct {
    int64_t to, from, from_high;
    uint32_t inside;
    int lanes;
} unfold_piece;

typedef struct {
    int64_t first, count;
    conv_window taps;
} unfold_key;

/* A thread keeps its last list, since the next block of channels, group or image often needs the
 * same. */
typedef struct {
    unfold_key key; /* its count is 0 unless the list is whole */
    int64_t count;
    unfold_piece pieces[];
} unfold_list;

typedef struct {
    const conv_problem *p;
    /* The tiles cover each span, which is an image, or the batch if images are too small to fill
     * their vectors. The output channels of a group are divided into `parts`. */
    int64_t span, tiles_per_span, parts, tasks;
    int threads;
    source_layout source;
    conv_window *windows; /* of each phase */
    conv_term *terms;     /* for each phase, those of channels 0, 1 and so on */
    int64_t terms_per_phase;
    uint16_t *masks;             /* (taps of the filter, vectors of an image) */
    conv_thread_buffers buffers; /* an unfold_list, the copies, and the staged results */
    int64_t max_pieces, list_bytes;
} dense_job;

typedef struct {
    int64_t first, count; /* pixels of the grid, numbered across the batch */
    int64_t group, channel, channels;
} dense_task;

#define conv_plan_dense PK_SYMBOL(conv_plan_dense)
dense_job conv_plan_dense(const conv_problem *p, int max_threads, scratch_allocator *s);

/* Fills in a phase's window, terms and masks. */
#define conv_list_terms PK_SYMBOL(conv_list_terms)
void conv_list_terms(const dense_job *j, int64_t phase);

/* im2col. For each channel and each of these taps, copies what the tap reads for the run, with
 * zeros for the padding and up to a whole vector. */
#define conv_unfold PK_SYMBOL(conv_unfold)
void conv_unfold(const dense_job *j, real *to, unfold_list *list, const conv_run *run,
                 conv_window w);

/* Results that the GEMM cannot store in place are staged as (channels, phases across, pixels). A
 * piece of them goes to one row of the result, and is the same in every channel. */
typedef struct {
    int64_t to;
    int from, count;
} staged_piece;

/* How far apart the channels of a phase are staged. In a gradient's phase that meets no taps they
 * are all zero, so one serves for all. */
static inline int64_t staged_pitch(const dense_job *j, int64_t phase) {
    const bool zero = j->p->backward && conv_area(j->windows[phase]) == 0;
    return zero ? 0 : j->p->w.phases * j->source.pixels;
}

/* Lists the pieces for the pixels from `begin` to `end` of the tile that starts at `first`, and
 * returns the end of the list. There is at most one for each pixel. */
#define conv_list_staged PK_SYMBOL(conv_list_staged)
staged_piece *conv_list_staged(const conv_problem *p, staged_piece *next, int64_t first,
                               int64_t begin, int64_t end, int64_t row_phase);

#define conv_copy_staged PK_SYMBOL(conv_copy_staged)
void conv_copy_staged(const dense_job *j, const dense_task *t, int64_t row_phase,
                      const real *staged, const staged_piece *pieces, const staged_piece *end);

/* The most channels that one block of terms reads, with this many taps in each. */
static inline int64_t block_channels(const conv_problem *p, int64_t taps) {
    const int64_t block = pk_conv_block(p->in_channels * taps);
    return taps ? imin(ceil_div(block - 1, taps) + 1, p->in_channels) : 0;
}

/* The taps of a phase that get copies of their own. */
static inline conv_window copied_taps(const conv_problem *p, source_kind kind, conv_window w) {
    if (kind >= COPY_PER_COLUMN)
        w.down = (conv_taps){imin(p->h.step, p->h.reach + 1), p->h.origin, .offset_step = 1};
    if (kind >= PADDED_ROWS) w.across = (conv_taps){.count = 1, .offset = p->w.origin};
    return w;
}

#endif
