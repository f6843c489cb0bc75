/* When dead pages go back to the system. pa_set_decay in pinarena.h states the policy.
 *
 * There is no background thread, so the arena's own calls keep the time. Reading the clock would
 * cost as much as a cached block. So the stride between readings doubles while the clock stands
 * still, and returns to one allocation when the clock moves or much is freed, as after a spike. */
#include "internal.h"

#include <math.h>

enum { LONGEST_STRIDE = 32, SWEEPS_PER_DELAY = 4 };

#define DEFAULT_DELAY 1.0
#define BYTES_PER_POLL ((int64_t)16 << 20)
#define BYTES_PER_EAGER_POLL ((int64_t)1 << 20)
/* A sweep visits every span, so many spans must make sweeps rarer. */
#define SECONDS_PER_SPAN 1e-6
#define BYTES_PER_SPAN 64

void pa_decay_init(pa_arena *a) {
    a->decay.delay = DEFAULT_DELAY;
    a->decay.stride = 1;
    a->free_budget = BYTES_PER_POLL;
}

/* A purged page reads as zero, which would hide the stale reads that poison is there to show. */
static bool may_purge(const pa_arena *a) {
    return a->chunks && a->touched > HUGE_PAGE && !a->poison;
}

/* After pa_close or pa_retire no page will be needed again, so all dead ones go at once. */
static void poll_eagerly(pa_arena *a) {
    int64_t visited = may_purge(a) ? (int64_t)pa_purge_all(a) : 0;
    a->poll_at = UINT64_MAX;
    a->free_budget = BYTES_PER_EAGER_POLL + visited * BYTES_PER_SPAN;
}

static void poll_clock(pa_arena *a) {
    pa_decay_state *decay = &a->decay;
    double now = pa_os_seconds(), before = decay->polled;
    int64_t freed = BYTES_PER_POLL - a->free_budget;
    if (now != before || a->free_budget < 0)
        decay->stride = 1;
    else if (decay->stride < LONGEST_STRIDE)
        decay->stride *= 2;
    decay->polled = now;
    /* With nothing to purge, allocations skip the clock until growth or a new setting. */
    bool decaying = may_purge(a) && !isinf(decay->delay);
    a->poll_at = decaying ? a->stats.allocs + decay->stride - 1 : UINT64_MAX;
    a->free_budget = BYTES_PER_POLL;
    if (!decaying || now < decay->next_sweep) return;

    decay->next_sweep = now + decay->delay / SWEEPS_PER_DELAY;
    /* If little was freed since the last reading, the dead pages were dead by then. That lets the
     * first call after a sleep purge them. */
    size_t visited = pa_purge_idle(a, now, freed < (int64_t)HUGE_PAGE ? before : now);
    decay->next_sweep += (double)visited * SECONDS_PER_SPAN;
}

void pa_poll_and_unlock(pa_arena *a) {
    if (a->closed || a->decay.retired)
        poll_eagerly(a);
    else
        poll_clock(a);
    lock_release(&a->lock);
}

pa_status pa_set_decay(pa_arena *a, double seconds) {
    if (!(seconds >= 0)) return PA_INVALID;
    lock_acquire(&a->lock);
    a->decay.delay = seconds;
    a->decay.next_sweep = 0;
    a->poll_at = 0;
    lock_release(&a->lock);
    return PA_OK;
}

double pa_get_decay(pa_arena *a) {
    lock_acquire(&a->lock);
    double seconds = a->decay.delay;
    lock_release(&a->lock);
    return seconds;
}

void pa_retire(pa_arena *a) {
    lock_acquire(&a->lock);
    a->decay.retired = true;
    for (span *s = a->spans; s < a->spans + a->span_count; s++)
        if (s->state == LIVE && s->abandoned) pa_free_or_defer(a, s);
    pa_poll_and_unlock(a);
}

void pa_abandon(pa_arena *a, pa_handle block) {
    lock_acquire(&a->lock);
    span *s = resolve(a, block);
    if (s && !(s->flags & PA_ADOPTED)) {
        s->abandoned = true;
        if (a->decay.retired) pa_free_or_defer(a, s);
    }
    unlock_after_free(a);
}
