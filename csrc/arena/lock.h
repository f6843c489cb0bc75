/* The arena's lock. It is held for nanoseconds, so acquiring it is one exchange and releasing it is
 * one store, where a mutex pays for two atomic operations and two calls. */
#ifndef PA_LOCK_H
#define PA_LOCK_H

#include <stdatomic.h>

typedef struct {
    atomic_int held;
} pa_lock;

/* Spins briefly, then yields, then sleeps, so a holder that lost its core gets it back. */
void pa_lock_wait(pa_lock *lock);

static inline void lock_acquire(pa_lock *lock) {
    if (__builtin_expect(atomic_exchange_explicit(&lock->held, 1, memory_order_acquire), 0))
        pa_lock_wait(lock);
}

static inline void lock_release(pa_lock *lock) {
    atomic_store_explicit(&lock->held, 0, memory_order_release);
}

static inline void lock_wait_until_free(pa_lock *lock) {
    lock_acquire(lock);
    lock_release(lock);
}

#endif
