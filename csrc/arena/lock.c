#include "lock.h"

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

void pa_lock_wait(pa_lock *lock) {
    for (unsigned attempt = 0;; attempt++) {
        if (attempt < SPINS) {
            /* Long pauses leave the arena's cache lines with one core for many calls in a row. */
            for (unsigned i = 0; i < 16u << attempt; i++) relax();
        } else if (attempt < SPINS + YIELDS) {
            sched_yield();
        } else {
            nanosleep(&(struct timespec){.tv_nsec = NAP_NS}, NULL);
        }
        if (!atomic_load_explicit(&lock->held, memory_order_relaxed) &&
            !atomic_exchange_explicit(&lock->held, 1, memory_order_acquire))
            return;
    }
}
