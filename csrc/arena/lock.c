#include "lock.h"

#include "os.h"

#include <sched.h>
#include <time.h>

enum { SPINS = 6, YIELDS = 10, NAP_NS = 50000 };

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* Spins briefly, then yields, then sleeps, so a holder that lost its core gets it back. */
static void back_off(unsigned attempt) {
    if (attempt < SPINS) {
        /* Long pauses leave the arena's cache lines with one core for many calls in a row. */
        for (unsigned i = 0; i < 16u << attempt; i++) relax();
    } else if (attempt < SPINS + YIELDS) {
        sched_yield();
    } else {
        nanosleep(&(struct timespec){.tv_nsec = NAP_NS}, NULL);
    }
}

static NOINLINE void wait_and_take(pa_lock *lock) {
    unsigned attempt = 0;
    do back_off(attempt++);
    while (atomic_load_explicit(&lock->held, memory_order_relaxed) ||
           atomic_exchange_explicit(&lock->held, true, memory_order_acquire));
}

static NOINLINE void revoke_bias(pa_lock *lock) {
    atomic_store(&lock->bias, 0);
    pa_os_fence_all_threads();
    for (unsigned attempt = 0; atomic_load_explicit(&lock->inside, memory_order_acquire); attempt++)
        back_off(attempt);
}

static NOINLINE void grant_bias(pa_lock *lock, uintptr_t self) {
    if ((lock->home && lock->home != self) || !pa_os_can_fence_all_threads()) return;
    lock->home = self;
    /* In a forked child, a thread that no longer exists may have left it raised. */
    atomic_store_explicit(&lock->inside, false, memory_order_relaxed);
    atomic_store_explicit(&lock->bias, self, memory_order_relaxed);
}

void pa_lock_spin(pa_lock *lock) {
    if (atomic_exchange_explicit(&lock->held, true, memory_order_acquire)) wait_and_take(lock);
    if (atomic_load_explicit(&lock->bias, memory_order_relaxed)) revoke_bias(lock);
    uintptr_t self = this_thread();
    lock->spun = true;
    lock->streak = lock->latest == self ? lock->streak + 1 : 0;
    lock->latest = self;
    if (lock->streak == BIAS_STREAK) grant_bias(lock, self);
}
