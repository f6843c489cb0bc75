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

typedef struct {
    const conv_problem *p;
    /* The tiles cover each span, which is an image, or the batch if images are too small to fill
     * their vectors. The output channels of a group are divided into `parts`. */
    int64_t span, tiles_per_span, parts, tasks;
    int threads;
    source_layout source;
    conv_term *terms; /* for each phase, those of channels 0, 1 and so on */
    int64_t terms_per_phase;
    uint16_t *masks;             /* (taps of the filter, vectors of an image) */
    conv_thread_buffers buffers; /* the copies, and then room for results that are not in order */
} dense_job;

#define conv_plan_dense PK_SYMBOL(conv_plan_dense)
dense_job conv_plan_dense(const conv_problem *p, int max_threads, scratch_allocator *s);

/* Fills in a phase's terms and masks. */
#define conv_list_terms PK_SYMBOL(conv_list_terms)
void conv_list_terms(const dense_job *j, int64_t phase);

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
