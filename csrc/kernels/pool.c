/* A work-stealing pool. A job's tasks are grouped in chunks, and each of its threads has one
 * contiguous share of them. A thread takes chunks from the front of its own share, and then steals
 * from the back of others. The job's owner waits for the chunks to finish and not for the threads,
 * so a worker that is asleep, descheduled or missing delays nobody.
 *
 * Several jobs can be open at once: those of several callers, and those that tasks start. A caller
 * and the workers that serve it are a team, in which it is member 0. A job runs on consecutive
 * members of one team.
 *
 * Beside a library that uses OpenMP, the team can be that library's threads instead. They spin for
 * milliseconds after each of its ops, and would take the cores from workers of our own. */
#include "pool_job.h"
#include "pool_replay.h"
#include "shared/index_math.h"

enum {
    WAKE_FANOUT = 4,    /* how many sleepers one thread wakes */
    STEAL_PROBES = 4,   /* a worker gives up after this many empty shares in a row */
    STEAL_STRIDE = 599, /* a prime above any thread count, so that probes reach every share */
    OPENMP_SHIFT = PK_MAX_THREADS /* the `shift` of an OpenMP team: it is past every worker */
};

static struct {
    job jobs[MAX_JOBS];
    alignas(FALSE_SHARING_BYTES) atomic_int jobs_used;
    const pk_openmp *_Atomic openmp;
    bool usable;
    /* Holds the assignment of the task that a thread is running. It is not _Thread_local, whose
     * first use would have each worker call malloc, and abort if that fails. */
    pthread_key_t assignment;
    /* The job that each member last started within a task, whose lines its cache still has. */
    atomic_uchar last_job[PK_MAX_THREADS];
    alignas(FALSE_SHARING_BYTES) atomic_int callers;
} pool;

static _Thread_local struct {
    pk_job_runner *runner;
    int most_threads;
    uint64_t jobs;
} caller;

static const assignment *current_assignment(void) {
    return pool.usable ? pthread_getspecific(pool.assignment) : NULL;
}

/* Runs chunks of one share until none is left, and returns whether there were any. */
static bool run_share(const assignment *at, int share) {
    const int start = (int)pk_share_start(at->layout.chunks, at->layout.threads, share);
    const int size = (int)pk_share_start(at->layout.chunks, at->layout.threads, share + 1) - start;
    _Atomic uint64_t *state = &at->job->shares[share].state;
    int done = 0;
    for (share_state found = {.bits = size ? atomic_load(state) : 0};;) {
        share_state rest = found.number < at->number ? (share_state){{at->number, 0, size}} : found;
        if (rest.number != at->number || rest.front == rest.back) break;
        int64_t chunk = start + (share == at->worker ? rest.front++ : --rest.back);
        if (!atomic_compare_exchange_weak(state, &found.bits, rest.bits)) continue;
        const job_tasks *tasks = &at->job->tasks;
        if (!done++ && pk_float_mode() != tasks->float_mode) pk_set_float_mode(tasks->float_mode);
        int64_t task = chunk * tasks->chunk_size, end = task + tasks->chunk_size;
        for (; task < end && task < tasks->count; task++)
            tasks->run(tasks->context, task, at->worker);
        found = rest;
    }
    if (done && atomic_fetch_sub(&at->job->unfinished, done) == done) pk_wake(&at->job->owner);
    return done;
}

/* Sleepers are woken as a tree that has the owner at its root. */
static void wake_children(const assignment *at) {
    const job_layout layout = at->layout;
    const int threads = layout.threads, place = (at->worker + threads - layout.owner) % threads;
    for (int i = place * WAKE_FANOUT + 1; i <= (place + 1) * WAKE_FANOUT && i < threads; i++) {
        int member = layout.first + (layout.owner + i) % threads;
        if (member == 0)
            pk_wake(&pool.jobs[layout.root].owner);
        else if (layout.shift != OPENMP_SHIFT)
            pk_wake(pk_sleeper_of(member + layout.shift));
    }
}

/* Runs this thread's share of a job, and then steals. Only the owner looks at every share, so a job
 * costs each other thread a few cache lines. */
static void work_on(const assignment *at) {
    const assignment *outer = current_assignment();
    const int threads = at->layout.threads;
    const bool owns = at->worker == at->layout.owner;
    wake_children(at);
    if (!owns && !pk_thread_buffer()) return;
    pthread_setspecific(pool.assignment, at);
    run_share(at, at->worker);
    for (int i = 1, empty = 0; i < threads; i++) {
        if (!atomic_load(&at->job->unfinished) || (!owns && empty == STEAL_PROBES)) break;
        empty = run_share(at, (at->worker + i * STEAL_STRIDE) % threads) ? 0 : empty + 1;
    }
    pthread_setspecific(pool.assignment, outer);
}

/* A thread that looks for jobs. A worker serves any team, and a member only the team of `root`. */
typedef struct {
    int number; /* of the worker or the member */
    job *root;
    uint64_t seen[MAX_JOBS];
    assignment found;
} job_search;

static pk_poll_result find_job(void *context) {
    job_search *self = context;
    if (self->root && !atomic_load(&self->root->unfinished)) return PK_READY;
    pk_poll_result result = PK_NO_CHANGE;
    for (int i = 0, used = atomic_load(&pool.jobs_used); i < used; i++) {
        job *it = &pool.jobs[i];
        const uint64_t number = atomic_load(&it->number);
        if (number == self->seen[i] || it == self->root) continue;
        const job_layout layout = {.bits = atomic_load(&it->layouts[number & 1])};
        if (number != atomic_load(&it->number)) return PK_READY; /* it changed: look again */
        self->seen[i] = number;
        result = PK_JOB_FOR_OTHERS;
        const int member = self->root ? self->number : self->number - (int)layout.shift;
        const int worker = member - (int)layout.first;
        if (self->root ? self->root != &pool.jobs[layout.root] : member < 1) continue;
        if (worker < 0 || worker >= (int)layout.threads || worker == (int)layout.owner) continue;
        self->found = (assignment){it, number, layout, worker};
        return PK_READY;
    }
    return result;
}

/* Works on the jobs that it finds: a member until its root is done, and a worker for good. */
static void serve(int number, job *root, pk_sleeper *sleeper) {
    job_search self = {.number = number, .root = root};
    while (!root || atomic_load(&root->unfinished)) {
        self.found.job = NULL;
        pk_wait(find_job, &self, sleeper);
        if (self.found.job) work_on(&self.found);
    }
}

static void worker_main(int worker) {
    serve(worker, NULL, pk_sleeper_of(worker));
}

static pk_poll_result is_done(void *it) {
    return atomic_load(&((job *)it)->unfinished) ? PK_NO_CHANGE : PK_READY;
}

typedef struct {
    assignment owner;
    int (*thread_number)(void);
    bool overlaps;
} openmp_job;

static void openmp_main(void *context) {
    openmp_job *it = context;
    assignment at = it->owner;
    at.worker = it->thread_number();
    const uint64_t own_mode = pk_float_mode();
    if (at.worker < (int)at.layout.threads) work_on(&at);
    if (it->overlaps && at.worker < (int)at.layout.team) serve(at.worker, at.job, NULL);
    if (pk_float_mode() != own_mode) pk_set_float_mode(own_mode);
}

/* Claims a free job, or gives NULL if all are in use. Then the caller runs its tasks alone. */
static job *take_job(int preferred) {
    for (int i = -1; i < MAX_JOBS; i++) {
        const int index = i < 0 ? preferred : i;
        job *it = &pool.jobs[index];
        if (atomic_load(&it->taken) || atomic_exchange(&it->taken, true)) continue;
        for (int used = atomic_load(&pool.jobs_used); used <= index;)
            atomic_compare_exchange_weak(&pool.jobs_used, &used, index + 1);
        return it;
    }
    return NULL;
}

/* A task's job runs on the block of members in which its own thread lies, so that small jobs which
 * start together get different threads. */
static job_layout within(const assignment *outer, int threads) {
    job_layout layout = outer->layout;
    const int member = layout.first + outer->worker;
    layout.threads = threads = imin(threads, layout.team);
    layout.first = imin(member - member % threads, layout.team - threads);
    layout.owner = member - layout.first;
    return layout;
}

/* If other callers have jobs open, this one gets different workers, as far as there are enough. */
static job_layout for_caller(const job *root, int team, int threads) {
    caller.jobs++;
    const int others = atomic_fetch_add(&pool.callers, 1), spare = pk_worker_count() + 1 - team;
    const int shift = spare > 0 ? imin(others * (team - 1), spare) : 0;
    return (job_layout){
        {.root = root - pool.jobs, .shift = shift, .team = team, .threads = threads}};
}

static assignment publish(job *it, job_layout layout, job_tasks tasks) {
    const int64_t most = (int64_t)MAX_CHUNKS_PER_SHARE * layout.threads;
    tasks.chunk_size = tasks.count <= most ? 1 : (tasks.count - 1) / most + 1;
    layout.chunks = tasks.count <= most ? tasks.count : (tasks.count - 1) / tasks.chunk_size + 1;
    if (layout.shift != OPENMP_SHIFT)
        pk_start_workers(layout.shift + layout.first + layout.threads - 1, worker_main);
    const uint64_t number = atomic_load(&it->number) + 1;
    it->tasks = tasks;
    atomic_store_explicit(&it->unfinished, layout.chunks, memory_order_relaxed);
    atomic_store_explicit(&it->layouts[number & 1], layout.bits, memory_order_release);
    atomic_store(&it->number, number);
    return (assignment){it, number, layout, layout.owner};
}

static void run_job(int team, int threads, int64_t count, pk_task *run, void *context,
                    bool overlaps) {
    const assignment *outer = current_assignment();
    if (!outer && caller.runner) {
        caller.runner(threads, count, run, context);
        return;
    }
    if (!outer && caller.most_threads && caller.most_threads < team)
        threads = imin(threads, team = caller.most_threads);
    atomic_uchar *last = outer ? &pool.last_job[outer->layout.first + outer->worker] : NULL;
    job *it = pool.usable && team > 1 ? take_job(last ? *last : 0) : NULL;
    if (!it) {
        for (int64_t task = 0; task < count; task++) run(context, task, 0);
        return;
    }
    if (last && *last != it - pool.jobs) *last = (unsigned char)(it - pool.jobs);
    const pk_openmp *openmp = outer ? NULL : atomic_load(&pool.openmp);
    const bool on_openmp = openmp && openmp->max_threads() >= team;
    job_layout layout = outer ? within(outer, threads) : for_caller(it, team, threads);
    if (on_openmp) layout.shift = OPENMP_SHIFT;
    const assignment at = publish(it, layout, (job_tasks){run, context, count, 1, pk_float_mode()});
    /* 0 asks for all of OpenMP's threads: libgomp ends those that a smaller team leaves out. */
    if (on_openmp)
        openmp->parallel(openmp_main, &(openmp_job){at, openmp->thread_number, overlaps}, 0, 0);
    else
        work_on(&at);
    if (overlaps && !outer) serve(0, it, &it->owner);
    while (is_done(it) != PK_READY) pk_wait(is_done, it, &it->owner);
    if (!outer) atomic_fetch_sub(&pool.callers, 1);
    atomic_store_explicit(&it->taken, false, memory_order_release);
}

void pk_parallel(int threads, int64_t count, pk_task *run, void *context) {
    threads = imin(threads > count ? (int)count : threads, PK_MAX_THREADS);
    if (threads < 2)
        for (int64_t task = 0; task < count; task++) run(context, task, 0);
    else
        run_job(threads, threads, count, run, context, false);
}

void pk_overlap(int team, int threads, int64_t count, pk_task *run, void *context) {
    run_job(team, threads, count, run, context, true);
}

void pk_limit_threads(int most) {
    if (!current_assignment()) caller.most_threads = most;
}

uint64_t pk_jobs_started(void) {
    return caller.jobs;
}

void pk_divert_jobs(pk_job_runner *runner) {
    caller.runner = runner;
}

void pk_use_openmp(const pk_openmp *library) {
    atomic_store(&pool.openmp, library);
}

/* A forked child has no workers, and no part in a job that another thread was running. OpenMP would
 * hang there. */
static void reset(void) {
    pool.openmp = NULL;
    pool.callers = 0;
    pk_forget_workers();
    for (job *it = pool.jobs; it < pool.jobs + MAX_JOBS; it++) {
        it->layouts[0] = it->layouts[1] = 0;
        it->unfinished = 0;
        it->taken = false;
        pk_init_sleeper(&it->owner);
    }
}

__attribute__((constructor)) static void set_up(void) {
    reset();
    /* Without the handler a child could hang, so then the pool is never used. */
    pool.usable = !pthread_key_create(&pool.assignment, NULL) && !pthread_atfork(NULL, NULL, reset);
}
