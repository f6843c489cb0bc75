/* Starts the pool's workers, and has threads wait for each other. */
#define _GNU_SOURCE
#include "pool_threads.h"

#include <sched.h>
#include <signal.h>
#include <time.h>

enum {
    SPIN_NS = 20000,       /* a waiting thread spins for this long, and then yields its core */
    QUIET_NS = 400000,     /* it sleeps when no job has started for this long, */
    UNNEEDED_NS = 5000000, /* or when none has needed it for this long */
    RETRY_NS = 1000000000, /* between attempts to start a thread that the system refused */
    STACK_BYTES = 2 << 20
};

static struct {
    pk_sleeper sleepers[PK_MAX_THREADS];
    atomic_int count;
    atomic_bool starting; /* the thread that sets it owns the fields below */
    int64_t retry_at;
    void (*main)(int worker);
} workers;

static void cpu_relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

static int64_t now_ns(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return (int64_t)t.tv_sec * 1000000000 + t.tv_nsec;
}

void pk_wait(pk_poll_result (*poll)(void *), void *context, pk_sleeper *sleeper) {
    int64_t start = 0, last_job = 0, now = 0;
    while (now - last_job < QUIET_NS && now - start < UNNEEDED_NS) {
        if (now - start > SPIN_NS) sched_yield();
        bool job_for_others = false;
        for (int i = 0; i < 64; i++) {
            pk_poll_result result = poll(context);
            if (result == PK_READY) return;
            job_for_others |= result == PK_JOB_FOR_OTHERS;
            cpu_relax();
        }
        now = now_ns();
        if (!start) start = last_job = now;
        if (job_for_others) last_job = now;
    }
    if (!sleeper) return;
    pthread_mutex_lock(&sleeper->lock);
    atomic_store(&sleeper->asleep, true);
    while (atomic_load(&sleeper->asleep) && poll(context) != PK_READY)
        pthread_cond_wait(&sleeper->wakeup, &sleeper->lock);
    atomic_store(&sleeper->asleep, false);
    pthread_mutex_unlock(&sleeper->lock);
}

void pk_wake(pk_sleeper *sleeper) {
    if (!atomic_load(&sleeper->asleep)) return;
    pthread_mutex_lock(&sleeper->lock);
    atomic_store(&sleeper->asleep, false);
    pthread_mutex_unlock(&sleeper->lock);
    pthread_cond_signal(&sleeper->wakeup);
}

void pk_init_sleeper(pk_sleeper *sleeper) {
    atomic_store(&sleeper->asleep, false);
    pthread_mutex_init(&sleeper->lock, NULL);
    pthread_cond_init(&sleeper->wakeup, NULL);
}

static void *run_worker(void *number) {
    workers.main((int)(intptr_t)number);
    return NULL;
}

static bool start_worker(int worker) {
    pthread_attr_t attributes;
    if (pthread_attr_init(&attributes)) return false;
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pk_init_sleeper(&workers.sleepers[worker]);
    /* The worker inherits this mask, so signals go to the application's own threads. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    bool started = pthread_create(&thread, &attributes, run_worker, (void *)(intptr_t)worker) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return started;
}

void pk_start_workers(int count, void (*main)(int)) {
    if (workers.count >= count || atomic_exchange(&workers.starting, true)) return;
    if (!workers.main) workers.main = main;
    while (workers.count < count && now_ns() >= workers.retry_at) {
        if (start_worker(workers.count + 1))
            workers.count++;
        else
            workers.retry_at = now_ns() + RETRY_NS;
    }
    workers.starting = false;
}

int pk_worker_count(void) {
    return workers.count;
}

pk_sleeper *pk_sleeper_of(int worker) {
    return &workers.sleepers[worker];
}

void pk_forget_workers(void) {
    for (int worker = 1; worker <= workers.count; worker++) workers.sleepers[worker].asleep = false;
    workers.count = 0;
    workers.starting = false;
}
