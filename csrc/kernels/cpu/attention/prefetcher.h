/* A queue of rows that will soon be read or written. The rows of a head lie too far apart for the
 * hardware to foresee them, so the GEMMs prefetch a few before each micro-tile. */
#ifndef PK_ATTENTION_PREFETCHER_H
#define PK_ATTENTION_PREFETCHER_H

#include "cpu/prefetch.h"

/* The run that was queued last is prefetched first. */
typedef struct {
    struct prefetch_run {
        const char *row;
        int64_t rows, stride, bytes;
        bool is_output;
    } runs[7]; /* backward reads four operands of the next group, and writes three of its own */
    int count;
    int pace; /* a line is prefetched for every 2^pace FMAs */
    bool takes_inputs, takes_outputs;
} prefetch_queue;

/* Prefetches about this many cache lines. */
static inline void prefetch_lines(prefetch_queue *queue, int64_t lines) {
    if (!queue->count) return;
    struct prefetch_run *run = &queue->runs[queue->count - 1];
    const char *row = run->row;
    int64_t rows = run->rows;
    const int64_t each = ceil_div(run->bytes, CACHE_LINE_BYTES);
    for (; rows && lines > 0; rows--, row += run->stride, lines -= each)
        prefetch_bytes(row, run->bytes, run->is_output);
    run->row = row, run->rows = rows;
    queue->count -= !rows;
}

#endif
