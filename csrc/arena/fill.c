/* Writes zeros or poison to the slab, which the arena otherwise never touches. */
#include "internal.h"

#include <string.h>

void pa_fill(const pa_arena *a, size_t offset, size_t nbytes, uint32_t word) {
    char *start = a->base + offset;
    if (a->config.fill) {
        a->config.fill(a->config.context, start, nbytes, word);
        return;
    }
    TRACK_LIVE(start, nbytes);
    if (word == 0) {
        memset(start, 0, nbytes);
        return;
    }
    uint32_t *words = (uint32_t *)start;
    for (size_t i = 0; i < nbytes / sizeof word; i++) words[i] = word;
}
