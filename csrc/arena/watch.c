/* Watching an arena: the event logs and the labeller. None of this runs while both are off. */
#include "internal.h"

#include <time.h>

static uint64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

/* Gives the next events a time that is later than the last, even if the clock is coarse. */
static void next_timestamp(pa_arena *a) {
    if (!a->logs->room && !a->logs->next) return; /* only the peak is watched */
    uint64_t now = nanoseconds();
    for (pa_log *log = a->logs; log; log = log->next)
        log->latest = now > log->latest ? now : log->latest + 1;
}

static void append(pa_log *log, pa_event_kind kind, pa_info block) {
    if (log->count < log->room)
        log->events[log->count++] = (pa_event){log->latest, block, kind};
    else
        log->dropped++;
}

static void append_to_all(pa_arena *a, pa_event_kind kind, pa_info block) {
    for (pa_log *log = a->logs; log; log = log->next) append(log, kind, block);
}

static void log_span(pa_arena *a, pa_event_kind kind, const span *s) {
    append_to_all(a, kind, info_of(s));
    if (a->peak) pa_peak_update(a, s, kind == PA_EVENT_BLOCK);
}

void pa_log_block(pa_arena *a, pa_event_kind kind, const span *s) {
    next_timestamp(a);
    log_span(a, kind, s);
}

void pa_log_refusal(pa_arena *a) {
    const pa_refusal *it = &a->refusal;
    next_timestamp(a);
    append_to_all(
        a, PA_EVENT_REFUSAL,
        (pa_info){.nbytes = it->request, .offset = it->free_bytes, .epoch = it->largest_hole});
}

void pa_log_floor(pa_arena *a) {
    next_timestamp(a);
    append_to_all(a, PA_EVENT_FLOOR, (pa_info){.offset = a->stats.floor});
}

void pa_log_before_reset(pa_arena *a) {
    next_timestamp(a);
    for (const span *s = &a->spans[a->spans[0].above]; s != a->spans; s = &a->spans[s->above])
        if (s->state == LIVE && !survives(s)) log_span(a, PA_EVENT_KILL, s);
}

void pa_log_after_reset(pa_arena *a, bool retain) {
    for (const span *s = &a->spans[a->spans[0].above]; s != a->spans; s = &a->spans[s->above])
        if (s->state == LIVE && (s->flags & PA_DEFERRED_TO_RESET)) log_span(a, PA_EVENT_BLOCK, s);
    append_to_all(a, PA_EVENT_RESET,
                  (pa_info){.offset = a->stats.floor, .flags = retain ? PA_RETAINED : 0});
}

/* The link that points to `log`; the list's last link if there is none. */
static pa_log **link_to(pa_arena *a, const pa_log *log) {
    pa_log **link = &a->logs;
    while (*link && *link != log) link = &(*link)->next;
    return link;
}

pa_status pa_start_log(pa_arena *a, pa_log *log) {
    if (!log || (log->room && !log->events)) return PA_INVALID;
    lock_acquire(&a->lock);
    pa_log **link = link_to(a, log);
    bool running = *link != NULL;
    if (!running) {
        uint64_t now = nanoseconds();
        *log = (pa_log){.events = log->events, .room = log->room, .start = now, .latest = now};
        *link = log;
        a->watched = true;
        if (a->stats.floor) append(log, PA_EVENT_FLOOR, (pa_info){.offset = a->stats.floor});
        for (const span *s = &a->spans[a->spans[0].above]; s != a->spans; s = &a->spans[s->above])
            if (s->state == LIVE || s->state == RETAINED) append(log, PA_EVENT_BLOCK, info_of(s));
    }
    lock_release(&a->lock);
    return running ? PA_INVALID : PA_OK;
}

void pa_stop_log(pa_arena *a, pa_log *log) {
    lock_acquire(&a->lock);
    pa_log **link = link_to(a, log);
    if (*link) *link = log->next;
    a->watched = a->logs || a->labeller;
    lock_release(&a->lock);
}

void pa_set_labeller(pa_arena *a, pa_labeller labeller) {
    lock_acquire(&a->lock);
    a->labeller = labeller;
    a->watched = a->logs || a->labeller;
    lock_release(&a->lock);
}
