/* The blocks as they were when the most bytes were live. Nothing is copied at a new peak, which may
 * come with every allocation. A span's record is put aside only at its first change after one. */
#include "internal.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    pa_info now, at_peak; /* an id of 0 stands for no block */
    uint64_t peak;        /* the number of the peak at which `at_peak` holds */
} record;

struct pa_peak {
    pa_log log; /* it has no room, and only makes the arena report its events */
    uint64_t number;
    size_t live_bytes;
    record *records; /* by slot; NULL once there was no memory for more */
    uint32_t count;
};

static bool make_room(pa_peak *peak, uint32_t count) {
    record *grown = realloc(peak->records, count * sizeof *grown);
    if (grown)
        memset(grown + peak->count, 0, (count - peak->count) * sizeof *grown);
    else
        free(peak->records);
    peak->records = grown;
    peak->count = grown ? count : 0;
    return grown != NULL;
}

void pa_peak_update(pa_arena *a, const span *s, bool alive) {
    pa_peak *peak = a->peak;
    uint32_t slot = (uint32_t)(s - a->spans);
    if (!peak->records || (slot >= peak->count && !make_room(peak, a->span_count))) return;
    record *it = &peak->records[slot];
    if (it->peak != peak->number) *it = (record){.at_peak = it->now, .peak = peak->number};
    it->now = alive ? info_of(s) : (pa_info){0};
    if (alive && a->stats.live_bytes > peak->live_bytes) {
        peak->live_bytes = a->stats.live_bytes;
        peak->number++;
    }
}

static pa_status start(pa_arena *a) {
    pa_peak *peak = calloc(1, sizeof *peak);
    if (!peak || !make_room(peak, a->span_count)) {
        free(peak);
        return PA_NO_MEMORY;
    }
    for (uint32_t slot = a->spans[0].above; slot; slot = a->spans[slot].above)
        if (a->spans[slot].state == LIVE) peak->records[slot].now = info_of(&a->spans[slot]);
    peak->number = 1;
    peak->live_bytes = a->stats.live_bytes;
    peak->log.next = a->logs;
    a->logs = &peak->log;
    a->peak = peak;
    a->watched = true;
    return PA_OK;
}

pa_status pa_watch_peak(pa_arena *a) {
    lock_acquire(&a->lock);
    pa_status status = !a->peak ? start(a) : a->peak->records ? PA_OK : PA_NO_MEMORY;
    lock_release(&a->lock);
    return status;
}

size_t pa_list_peak(pa_arena *a, pa_info *out, size_t room) {
    size_t count = 0;
    lock_acquire(&a->lock);
    const pa_peak *peak = a->peak;
    for (uint32_t slot = 0; peak && slot < peak->count; slot++) {
        const record *it = &peak->records[slot];
        const pa_info *block = it->peak == peak->number ? &it->at_peak : &it->now;
        if (!block->id) continue;
        if (count < room) out[count] = *block;
        count++;
    }
    lock_release(&a->lock);
    return count;
}

size_t pa_peak_bytes(pa_arena *a) {
    lock_acquire(&a->lock);
    size_t nbytes = a->peak ? a->peak->live_bytes : 0;
    lock_release(&a->lock);
    return nbytes;
}

void pa_peak_free(pa_peak *peak) {
    if (peak) free(peak->records);
    free(peak);
}
