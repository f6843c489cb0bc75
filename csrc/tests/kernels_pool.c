/* The pool's promises. Tasks write plain memory, so that ThreadSanitizer checks its ordering. */
#define _GNU_SOURCE
#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "pool.h"

#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition);                \
            _exit(1);                                                                              \
        }                                                                                          \
    } while (0)

/* Sanitizers can neither follow threads into a forked child nor live in a capped address space. */
#ifndef __has_feature
#define __has_feature(name) 0
#endif
#if defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__) ||                               \
    __has_feature(thread_sanitizer) || __has_feature(address_sanitizer)
enum { SANITIZED = true };
#else
enum { SANITIZED = false };
#endif

enum { MAX_TASKS = 40, MAX_THREADS = 5 };

typedef struct {
    int threads, runs[MAX_TASKS];
    int64_t by_worker[MAX_THREADS];
} tally;

static void count_task(void *context, int64_t task, int worker) {
    tally *t = context;
    CHECK(worker >= 0 && worker < t->threads);
    t->runs[task % MAX_TASKS]++;
    t->by_worker[worker]++;
    if (task % 7 == 3) sched_yield(); /* lets other threads in, however few the cores */
}

static void run_counted(int threads, int count) {
    tally t = {.threads = threads};
    pk_parallel(threads, count, count_task, &t);
    int64_t total = 0;
    for (int worker = 0; worker < threads; worker++) total += t.by_worker[worker];
    CHECK(total == count);
    for (int task = 0; task < MAX_TASKS; task++) CHECK(t.runs[task] == (task < count));
}

static void *each_task_runs_once(void *unused) {
    for (int round = 0; round < 300; round++) run_counted(1 + round % MAX_THREADS, round % 37);
    return unused;
}

static void several_callers_share_the_pool(void) {
    pthread_t callers[3];
    for (int i = 0; i < 3; i++)
        CHECK(!pthread_create(&callers[i], NULL, each_task_runs_once, NULL));
    for (int i = 0; i < 3; i++) pthread_join(callers[i], NULL);
}

static void nest(void *context, int64_t task, int worker) {
    (void)context, (void)task, (void)worker;
    run_counted(3, 9);
}

static void add_task(void *context, int64_t task, int worker) {
    ((int64_t *)context)[worker * 16] += task;
}

static void more_tasks_than_a_range_can_number(void) {
    int64_t sums[32] = {0}, count = (1 << 24) + 3;
    pk_parallel(2, count, add_task, sums);
    CHECK(sums[0] + sums[16] == count * (count - 1) / 2);
}

typedef struct {
    atomic_int arrived;
    int rounding;
} barrier;

/* Ends only if three threads are in it at once. */
static void wait_at_barrier(void *context, int64_t task, int worker) {
    barrier *b = context;
    CHECK(task == worker);
    b->arrived++;
    while (b->arrived < 3) sched_yield();
    volatile float one = 1, tiny = 1e-20f;
    CHECK((one + tiny > one) == (b->rounding == FE_UPWARD));
    sigset_t blocked;
    pthread_sigmask(SIG_BLOCK, NULL, &blocked);
    CHECK(sigismember(&blocked, SIGINT) == (worker != 0));
    if (worker) usleep(2000); /* long enough for the caller to fall asleep */
}

static void workers_join_in(int rounding) {
    barrier b = {.rounding = rounding};
    fesetround(rounding);
    pk_parallel(3, 3, wait_at_barrier, &b);
    fesetround(FE_TONEAREST);
}

static void idle_workers_sleep(void) {
    usleep(50000);
    clock_t before = clock();
    usleep(100000);
    CHECK(clock() - before < CLOCKS_PER_SEC / 50);
}

static void in_child(void (*test)(void)) {
    pid_t child = fork();
    CHECK(child >= 0);
    if (!child) {
        alarm(60);
        test();
        _exit(0);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static void child_has_a_pool(void) {
    run_counted(4, 30);
    workers_join_in(FE_TONEAREST);
}

static atomic_bool stop;

static void *keep_busy(void *unused) {
    while (!stop) run_counted(3, 20);
    return unused;
}

__attribute__((unused)) static void fork_in_the_middle_of_jobs(void) {
    pthread_t other;
    CHECK(!pthread_create(&other, NULL, keep_busy, NULL));
    for (int i = 0; i < 20; i++) in_child(child_has_a_pool);
    stop = true;
    pthread_join(other, NULL);
}

static void no_room_for_threads(void) {
    CHECK(!setrlimit(RLIMIT_AS, &(struct rlimit){1 << 20, 1 << 20}));
    each_task_runs_once(NULL);
}

int main(void) {
    alarm(120);
    sigset_t none;
    sigemptyset(&none);
    pthread_sigmask(SIG_SETMASK, &none, NULL);
    if (!SANITIZED) in_child(no_room_for_threads); /* first, while there is no stack to reuse */
    each_task_runs_once(NULL);
    several_callers_share_the_pool();
    pk_parallel(3, 6, nest, NULL);
    more_tasks_than_a_range_can_number();
    workers_join_in(FE_UPWARD);
    idle_workers_sleep();
    workers_join_in(FE_TONEAREST);
#ifndef IN_QEMU /* which aborts when the child of a threaded process starts a thread */
    if (!SANITIZED) fork_in_the_middle_of_jobs();
#endif
    return 0;
}
