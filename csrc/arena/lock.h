/* The arena's lock: a spin lock that can be biased to one thread.
 *
 * It is held for nanoseconds, so the one atomic exchange of a spin lock is most of the cost of a
 * call. A thread that has had the lock to itself for a long time therefore gets a bias, and enters
 * with plain loads and stores. Any other thread first revokes the bias, and pays for the barrier
 * that the biased thread left out. */
#ifndef PA_LOCK_H
#define PA_LOCK_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#define LIKELY(x) __builtin_expect(!!(x), 1)
#define UNLIKELY(x) __builtin_expect(!!(x), 0)
#define NOINLINE __attribute__((noinline))

typedef struct {
    atomic_uintptr_t bias; /* `home`, or 0 */
    atomic_bool held,
        inside; /* the spin lock; and the flag that the biased thread raises instead */
    /* Only the holder touches the rest. */
    bool spun;       /* the holder came in by the spin lock */
    uint32_t streak; /* times in a row that `latest` has taken the spin lock */
    uintptr_t latest;
    /* The one thread that may ever have the bias. It can write `inside` long after it has lost the
     * bias, so no other thread could share that flag. */
    uintptr_t home;
} pa_lock;

/* This many exchanges take several times as long as one revocation. */
enum { BIAS_STREAK = 8192 };

static inline uintptr_t this_thread(void) {
    uintptr_t id;
#if defined(__x86_64__)
    __asm__ volatile("mov %%fs:0, %0" : "=r"(id));
#elif defined(__aarch64__)
    __asm__ volatile("mrs %0, tpidr_el0" : "=r"(id));
#else
    id = (uintptr_t)pthread_self();
#endif
    return id;
}

static inline bool lock_enter_by_bias(pa_lock *lock) {
    uintptr_t self = this_thread();
    if (UNLIKELY(atomic_load_explicit(&lock->bias, memory_order_relaxed) != self)) return false;
    atomic_store_explicit(&lock->inside, true, memory_order_relaxed);
    /* A thread that revokes the bias makes this a full barrier. So either it sees `inside`, or this
     * thread sees that the bias is gone. */
    atomic_signal_fence(memory_order_seq_cst);
    if (LIKELY(atomic_load_explicit(&lock->bias, memory_order_acquire) == self)) return true;
    atomic_store_explicit(&lock->inside, false, memory_order_release);
    return false;
}

/* Takes the spin lock, and revokes any bias. */
void pa_lock_spin(pa_lock *lock);

static inline void lock_acquire(pa_lock *lock) {
    if (!lock_enter_by_bias(lock)) pa_lock_spin(lock);
}

static inline void lock_release(pa_lock *lock) {
    if (LIKELY(!lock->spun)) {
        atomic_store_explicit(&lock->inside, false, memory_order_release);
    } else {
        lock->spun = false;
        atomic_store_explicit(&lock->held, false, memory_order_release);
    }
}

static inline void lock_wait_until_free(pa_lock *lock) {
    lock_acquire(lock);
    lock_release(lock);
}

#endif
