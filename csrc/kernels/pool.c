/* A job is dealt out as one range of tasks for each thread. A thread takes tasks from the front of
 * its own range, and then from the back of the others. The caller waits for tasks, never for
 * threads, so a worker that is asleep, descheduled or missing delays nobody. */
#define _GNU_SOURCE
#include "pool.h"

#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <time.h>

enum {
    LINE = 128,            /* CPUs fetch cache lines in pairs */
    SPIN_NS = 20000,       /* a wait holds its core for this long, */
    YIELD_NS = 400000,     /* offers it to other threads until this long, and then sleeps */
    RETRY_NS = 1000000000, /* between attempts to start a thread that the system refused */
    STACK_BYTES = 2 << 20,
    MAX_UNITS = (1 << 24) - 1
};

typedef struct {
    pk_task *run;
    void *context;
    int64_t count, grain; /* a unit of a range is `grain` tasks: 1, unless there are millions */
    uint64_t float_mode;
} job;

/* Claimed with one compare-and-swap. It holds the job's thread count, so that a worker still
 * looking for tasks of an earlier job cannot join one that has no place for it. */
typedef union {
    struct {
        uint64_t front : 24, back : 24, threads : 16;
    };
    uint64_t bits;
} range;

typedef struct {
    /* One cache line brings a worker all that it needs. `work` may be read only by a thread that
     * has claimed a unit of `left` and not yet reported it. */
    alignas(LINE) _Atomic uint64_t left;
    job work;
    alignas(LINE) atomic_bool asleep;
    pthread_mutex_t lock;
    pthread_cond_t alarm;
} seat;

static struct {
    seat seats[PK_MAX_THREADS];               /* the first is the caller's */
    alignas(LINE) _Atomic int64_t unfinished; /* units */
    alignas(LINE) atomic_bool busy;           /* whoever sets it owns the rest */
    int workers;
    int64_t retry_at;
} pool;

/* The floating-point control state: rounding and flush-to-zero. */
#if defined(__x86_64__)
const uint32_t pk_flush_bits = 1u << 15 | 1u << 6; /* FTZ for results, DAZ for operands */
static uint64_t float_mode(void) {
    return __builtin_ia32_stmxcsr() & ~0x3Fu; /* without the exception flags */
}
static void set_float_mode(uint64_t mode) {
    __builtin_ia32_ldmxcsr((unsigned)mode);
}
static void relax(void) {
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
static void relax(void) {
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
static void relax(void) {}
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

static bool has_tasks(seat *s) {
    range left = {.bits = atomic_load(&s->left)};
    return left.front < left.back;
}

static bool job_is_done(seat *s) {
    (void)s;
    return atomic_load(&pool.unfinished) == 0;
}

/* May return early, when woken for something that has since gone. */
static inline void wait_for(bool (*ready)(seat *), seat *s) {
    for (int64_t start = 0, waited = 0; waited < YIELD_NS; waited = now_ns() - start) {
        for (int i = 0; i < 64; i++) {
            if (ready(s)) return;
            relax();
        }
        if (!start) start = now_ns();
        if (waited > SPIN_NS) sched_yield();
    }
    pthread_mutex_lock(&s->lock);
    atomic_store(&s->asleep, true);
    while (atomic_load(&s->asleep) && !ready(s)) pthread_cond_wait(&s->alarm, &s->lock);
    atomic_store(&s->asleep, false);
    pthread_mutex_unlock(&s->lock);
}

static void wake(seat *s) {
    if (!atomic_load(&s->asleep)) return;
    pthread_mutex_lock(&s->lock);
    atomic_store(&s->asleep, false);
    pthread_mutex_unlock(&s->lock);
    pthread_cond_signal(&s->alarm);
}

/* Runs units of one seat's range until none is left. Returns the job's thread count, or 0 if there
 * was nothing to run. */
static int drain(int owner, int worker) {
    seat *s = &pool.seats[owner];
    range left = {.bits = atomic_load(&s->left)};
    int64_t done = 0;
    while (left.front < left.back && worker < left.threads) {
        range rest = left;
        int64_t unit = owner == worker ? rest.front++ : --rest.back;
        if (!atomic_compare_exchange_weak(&s->left, &left.bits, rest.bits)) continue;
        const job *work = &s->work;
        if (!done++ && worker && float_mode() != work->float_mode) set_float_mode(work->float_mode);
        int64_t task = unit * work->grain, end = task + work->grain;
        for (; task < end && task < work->count; task++) work->run(work->context, task, worker);
        left = rest;
    }
    if (!done) return 0;
    if (atomic_fetch_sub(&pool.unfinished, done) == done) wake(&pool.seats[0]);
    return left.threads;
}

static void take_part(int worker, int threads) {
    for (int i = 1; i < threads; i++) drain((worker + i) % threads, worker);
}

static void *worker_main(void *own) {
    int worker = (int)((seat *)own - pool.seats);
    for (;;) {
        wait_for(has_tasks, own);
        take_part(worker, drain(worker, worker));
    }
    return NULL;
}

static void prepare(seat *s) {
    atomic_store(&s->left, 0);
    atomic_store(&s->asleep, false);
    pthread_mutex_init(&s->lock, NULL);
    pthread_cond_init(&s->alarm, NULL);
}

static bool start_worker(seat *s) {
    pthread_attr_t attributes;
    if (pthread_attr_init(&attributes)) return false;
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    prepare(s);
    /* The worker inherits this mask, so signals go to the application's own threads. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    bool started = pthread_create(&thread, &attributes, worker_main, s) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return started;
}

/* Returns how many of the wanted threads there are. */
static int grow(int threads) {
    while (pool.workers + 1 < threads && now_ns() >= pool.retry_at) {
        if (start_worker(&pool.seats[pool.workers + 1]))
            pool.workers++;
        else
            pool.retry_at = now_ns() + RETRY_NS;
    }
    return pool.workers + 1 < threads ? pool.workers + 1 : threads;
}

/* A forked child has no workers, and no part in a job that another thread was running. */
static void reset(void) {
    for (int t = 0; t <= pool.workers; t++) prepare(&pool.seats[t]);
    pool.workers = 0;
    atomic_store(&pool.busy, false);
}

__attribute__((constructor)) static void set_up(void) {
    reset();
    /* Without the handler a child could hang, so then the pool is never used. */
    if (pthread_atfork(NULL, NULL, reset)) atomic_store(&pool.busy, true);
}

static void run_job(int threads, job work) {
    int64_t units = work.count;
    if (units > MAX_UNITS) {
        work.grain = work.count / MAX_UNITS + 1;
        units = (work.count - 1) / work.grain + 1;
    }
    atomic_store_explicit(&pool.unfinished, units, memory_order_relaxed);
    for (int t = threads - 1; t >= 0; t--) {
        range share = {{units * t / threads, units * (t + 1) / threads, threads}};
        pool.seats[t].work = work;
        atomic_store_explicit(&pool.seats[t].left, share.bits, memory_order_release);
    }
    /* Orders the stores above before the looks at who sleeps. Were a worker to miss its call all
     * the same, its share would be stolen. */
    atomic_fetch_add(&pool.seats[0].left, 0);
    for (int t = 1; t < threads; t++) wake(&pool.seats[t]);
    drain(0, 0);
    take_part(0, threads);
    while (!job_is_done(NULL)) wait_for(job_is_done, &pool.seats[0]);
}

void pk_parallel(int threads, int64_t count, pk_task *run, void *context) {
    if (threads > count) threads = (int)count;
    if (threads > PK_MAX_THREADS) threads = PK_MAX_THREADS;
    if (threads < 2 || atomic_exchange_explicit(&pool.busy, true, memory_order_acquire)) {
        for (int64_t task = 0; task < count; task++) run(context, task, 0);
        return;
    }
    run_job(grow(threads), (job){run, context, count, 1, float_mode()});
    atomic_store_explicit(&pool.busy, false, memory_order_release);
}
