/* A work-stealing pool. A job's tasks are grouped in chunks, and each thread gets one contiguous
 * range of them. A thread takes chunks from the front of its own range, and then steals from the
 * back of the others. The caller waits for the chunks to finish and not for the threads, so a
 * worker that is asleep, descheduled or missing delays nobody.
 *
 * Beside a library that uses OpenMP, jobs can run on that library's threads instead. They spin for
 * milliseconds after each of its ops, and would take the cores from workers of our own. */
#define _GNU_SOURCE
#include "pool.h"
#include "pool_hooks.h"

#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <time.h>

enum {
    FALSE_SHARING_BYTES = 128, /* CPUs fetch cache lines in pairs */
    SPIN_NS = 20000,           /* a waiting thread spins for this long, */
    YIELD_NS = 400000,         /* yields its core until this long, and then sleeps */
    RETRY_NS = 1000000000,     /* between attempts to start a thread that the system refused */
    STACK_BYTES = 2 << 20,
    MAX_CHUNKS = (1 << 24) - 1
};

typedef struct {
    pk_task *run;
    void *context;
    int64_t count, chunk_size; /* a chunk is one task, unless there are millions */
    uint64_t float_mode;
} job;

/* The chunks [front, back), in one word, so that one compare-and-swap claims a chunk. A worker that
 * is late from an earlier job may find the ranges of a newer job with fewer threads. It compares
 * its number with `threads` first, because the job has no scratch for it. */
typedef union {
    struct {
        uint64_t front : 24, back : 24, threads : 16;
    };
    uint64_t bits;
} chunk_range;

typedef struct {
    /* These two share a cache line, so that a worker starts after one miss. Only a thread that has
     * claimed a chunk, and not yet counted it as finished, may read `work`: at any other time the
     * caller may be writing the next job there. */
    alignas(FALSE_SHARING_BYTES) _Atomic uint64_t unclaimed;
    job work;
    alignas(FALSE_SHARING_BYTES) atomic_bool asleep;
    pthread_mutex_t lock;
    pthread_cond_t wakeup;
} worker_slot;

static struct {
    worker_slot slots[PK_MAX_THREADS];                       /* the first is the caller's */
    alignas(FALSE_SHARING_BYTES) _Atomic int64_t unfinished; /* chunks of the current job */
    alignas(FALSE_SHARING_BYTES)
        atomic_bool busy; /* the caller that sets it owns the fields below */
    int workers;
    int64_t retry_at;
    worker_slot team_slots[PK_MAX_THREADS]; /* for OpenMP's threads; no worker looks at these */
} pool;

static const pk_openmp *_Atomic openmp;

/* The floating-point control state: rounding and flush-to-zero. */
#if defined(__x86_64__)
const uint32_t pk_flush_bits = 1u << 15 | 1u << 6; /* FTZ for results, DAZ for operands */
static uint64_t float_mode(void) {
    return __builtin_ia32_stmxcsr() & ~0x3Fu; /* without the exception flags */
}
static void set_float_mode(uint64_t mode) {
    __builtin_ia32_ldmxcsr((unsigned)mode);
}
static void cpu_relax(void) {
    __builtin_ia32_pause();
}
#elif defined(__aarch64__)
const uint32_t pk_flush_bits = 1u << 24; /* FZ, for both */
static uint64_t float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static void set_float_mode(uint64_t mode) {
    __asm__ volatile("msr fpcr, %0" : : "r"(mode));
}
static void cpu_relax(void) {
    __asm__ volatile("isb");
}
#else
const uint32_t pk_flush_bits = 0;
static uint64_t float_mode(void) {
    return (uint64_t)fegetround();
}
static void set_float_mode(uint64_t mode) {
    fesetround((int)mode);
}
static void cpu_relax(void) {}
#endif

uint32_t pk_swap_flush_bits(uint32_t bits) {
    uint64_t mode = float_mode();
    set_float_mode((mode & ~(uint64_t)pk_flush_bits) | (bits & pk_flush_bits));
    return mode & pk_flush_bits;
}

static int64_t now_ns(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return (int64_t)t.tv_sec * 1000000000 + t.tv_nsec;
}

static bool has_tasks(worker_slot *slot) {
    chunk_range unclaimed = {.bits = atomic_load(&slot->unclaimed)};
    return unclaimed.front < unclaimed.back;
}

static bool job_is_done(worker_slot *slot) {
    (void)slot;
    return atomic_load(&pool.unfinished) == 0;
}

/* Spins, yields and then sleeps until `ready`. It may also return when it is woken for work that
 * another thread has since taken. */
static inline void wait_for(bool (*ready)(worker_slot *), worker_slot *slot) {
    for (int64_t start = 0, waited = 0; waited < YIELD_NS; waited = now_ns() - start) {
        for (int i = 0; i < 64; i++) {
            if (ready(slot)) return;
            cpu_relax();
        }
        if (!start) start = now_ns();
        if (waited > SPIN_NS) sched_yield();
    }
    pthread_mutex_lock(&slot->lock);
    atomic_store(&slot->asleep, true);
    while (atomic_load(&slot->asleep) && !ready(slot))
        pthread_cond_wait(&slot->wakeup, &slot->lock);
    atomic_store(&slot->asleep, false);
    pthread_mutex_unlock(&slot->lock);
}

static void wake(worker_slot *slot) {
    if (!atomic_load(&slot->asleep)) return;
    pthread_mutex_lock(&slot->lock);
    atomic_store(&slot->asleep, false);
    pthread_mutex_unlock(&slot->lock);
    pthread_cond_signal(&slot->wakeup);
}

/* Runs chunks of one slot's range until none is left. Returns the job's thread count, or 0 if there
 * was nothing to run. */
static int run_chunks_of(worker_slot *slots, int owner, int worker) {
    worker_slot *slot = &slots[owner];
    chunk_range unclaimed = {.bits = atomic_load(&slot->unclaimed)};
    int64_t done = 0;
    while (unclaimed.front < unclaimed.back && worker < unclaimed.threads) {
        chunk_range rest = unclaimed;
        int64_t chunk = owner == worker ? rest.front++ : --rest.back;
        if (!atomic_compare_exchange_weak(&slot->unclaimed, &unclaimed.bits, rest.bits)) continue;
        const job *work = &slot->work;
        if (!done++ && worker && float_mode() != work->float_mode) set_float_mode(work->float_mode);
        int64_t task = chunk * work->chunk_size, end = task + work->chunk_size;
        for (; task < end && task < work->count; task++) work->run(work->context, task, worker);
        unclaimed = rest;
    }
    if (!done) return 0;
    if (atomic_fetch_sub(&pool.unfinished, done) == done) wake(&slots[0]);
    return unclaimed.threads;
}

static void steal_from_others(worker_slot *slots, int worker, int threads) {
    for (int i = 1; i < threads; i++) run_chunks_of(slots, (worker + i) % threads, worker);
}

static void *worker_main(void *slot) {
    int worker = (int)((worker_slot *)slot - pool.slots);
    for (;;) {
        wait_for(has_tasks, slot);
        steal_from_others(pool.slots, worker, run_chunks_of(pool.slots, worker, worker));
    }
    return NULL;
}

static void init_slot(worker_slot *slot) {
    atomic_store(&slot->unclaimed, 0);
    atomic_store(&slot->asleep, false);
    pthread_mutex_init(&slot->lock, NULL);
    pthread_cond_init(&slot->wakeup, NULL);
}

static bool start_worker(worker_slot *slot) {
    pthread_attr_t attributes;
    if (pthread_attr_init(&attributes)) return false;
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    init_slot(slot);
    /* The worker inherits this mask, so signals go to the application's own threads. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    bool started = pthread_create(&thread, &attributes, worker_main, slot) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return started;
}

/* Starts workers until there are `threads` threads. Returns how many of those there are, which is
 * fewer if the system refuses one. */
static int grow(int threads) {
    while (pool.workers + 1 < threads && now_ns() >= pool.retry_at) {
        if (start_worker(&pool.slots[pool.workers + 1]))
            pool.workers++;
        else
            pool.retry_at = now_ns() + RETRY_NS;
    }
    return pool.workers + 1 < threads ? pool.workers + 1 : threads;
}

/* A forked child has no workers, and no part in a job that another thread was running. OpenMP would
 * hang there. */
static void reset(void) {
    atomic_store(&openmp, NULL);
    for (int t = 0; t < PK_MAX_THREADS; t++) atomic_store(&pool.team_slots[t].unclaimed, 0);
    for (int t = 0; t <= pool.workers; t++) init_slot(&pool.slots[t]);
    pool.workers = 0;
    atomic_store(&pool.busy, false);
}

__attribute__((constructor)) static void set_up(void) {
    reset();
    /* Without the handler a child could hang, so then the pool is never used. */
    if (pthread_atfork(NULL, NULL, reset)) atomic_store(&pool.busy, true);
}

static void share_out(worker_slot *slots, int threads, job work) {
    int64_t chunks = work.count;
    if (chunks > MAX_CHUNKS) {
        work.chunk_size = work.count / MAX_CHUNKS + 1;
        chunks = (work.count - 1) / work.chunk_size + 1;
    }
    atomic_store_explicit(&pool.unfinished, chunks, memory_order_relaxed);
    for (int t = threads - 1; t >= 0; t--) {
        chunk_range share = {{chunks * t / threads, chunks * (t + 1) / threads, threads}};
        slots[t].work = work;
        atomic_store_explicit(&slots[t].unclaimed, share.bits, memory_order_release);
    }
}

static void run_on_workers(int threads, job work) {
    share_out(pool.slots, threads, work);
    /* A full barrier, between the stores above and the loads of `asleep` in wake. Should a worker
     * miss its wakeup anyway, the other threads steal its range. */
    atomic_fetch_add(&pool.slots[0].unclaimed, 0);
    for (int t = 1; t < threads; t++) wake(&pool.slots[t]);
    run_chunks_of(pool.slots, 0, 0);
    steal_from_others(pool.slots, 0, threads);
    while (!job_is_done(NULL)) wait_for(job_is_done, &pool.slots[0]);
}

typedef struct {
    int (*thread_number)(void);
    int threads;
} team;

static void team_member_main(void *context) {
    const team *members = context;
    int worker = members->thread_number();
    if (worker >= members->threads) return;
    uint64_t own_mode = float_mode();
    run_chunks_of(pool.team_slots, worker, worker);
    steal_from_others(pool.team_slots, worker, members->threads);
    if (float_mode() != own_mode) set_float_mode(own_mode);
}

/* It asks for the whole team, because libgomp ends the threads that a smaller one leaves out. */
static void run_on_team(const pk_openmp *library, int threads, job work) {
    share_out(pool.team_slots, threads, work);
    library->parallel(team_member_main, &(team){library->thread_number, threads}, 0, 0);
}

void pk_use_openmp(const pk_openmp *library) {
    atomic_store(&openmp, library);
}

static _Thread_local pk_job_runner *diverted;

void pk_divert_jobs(pk_job_runner *runner) {
    diverted = runner;
}

void pk_parallel(int threads, int64_t count, pk_task *run, void *context) {
    if (threads > count) threads = (int)count;
    if (threads > PK_MAX_THREADS) threads = PK_MAX_THREADS;
    if (threads > 1 && diverted) {
        diverted(threads, count, run, context);
        return;
    }
    if (threads < 2 || atomic_exchange_explicit(&pool.busy, true, memory_order_acquire)) {
        for (int64_t task = 0; task < count; task++) run(context, task, 0);
        return;
    }
    job work = {run, context, count, 1, float_mode()};
    const pk_openmp *library = atomic_load(&openmp);
    if (library && library->max_threads() >= threads)
        run_on_team(library, threads, work);
    else
        run_on_workers(grow(threads), work);
    atomic_store_explicit(&pool.busy, false, memory_order_release);
}
