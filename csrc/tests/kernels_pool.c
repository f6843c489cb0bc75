/* The pool's promises. Tasks write plain memory, so that ThreadSanitizer checks its ordering. */
#define _GNU_SOURCE
#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "expect.h"
#include "pool_replay.h"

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

enum { MAX_TASKS = 200, MAX_THREADS = 64 };

typedef struct {
    int threads, runs[MAX_TASKS];
    int64_t by_worker[MAX_THREADS];
} tally;

static void count_task(void *context, int64_t task, int worker) {
    tally *t = context;
    EXPECT(worker >= 0 && worker < t->threads);
    t->runs[task % MAX_TASKS]++;
    t->by_worker[worker]++;
    if (task % 7 == 3) sched_yield(); /* lets other threads in, however few the cores */
}

static void run_counted(int threads, int count) {
    tally t = {.threads = threads};
    pk_parallel(threads, count, count_task, &t);
    int64_t total = 0;
    for (int worker = 0; worker < threads; worker++) total += t.by_worker[worker];
    EXPECT(total == count);
    for (int task = 0; task < MAX_TASKS; task++) EXPECT(t.runs[task] == (task < count));
}

static void *each_task_runs_once(void *unused) {
    for (int round = 0; round < 300; round++) run_counted(1 + round % 5, round % 37);
    for (int round = 0; round < 30; round++)
        run_counted(round % 3 ? 16 : 64, round * 37 % MAX_TASKS);
    return unused;
}

static void several_callers_share_the_pool(void) {
    pthread_t callers[3];
    for (int i = 0; i < 3; i++)
        EXPECT(!pthread_create(&callers[i], NULL, each_task_runs_once, NULL));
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
    EXPECT(sums[0] + sums[16] == count * (count - 1) / 2);
}

typedef struct {
    int threads, rounding;
    atomic_int arrived;
} barrier;

/* Ends only if all its threads are in it at once. */
static void meet(void *context, int64_t task, int worker) {
    barrier *b = context;
    (void)task, (void)worker;
    b->arrived++;
    while (b->arrived < b->threads) usleep(100);
    volatile float one = 1, tiny = 1e-20f;
    EXPECT((one + tiny > one) == (b->rounding == FE_UPWARD));
}

static void meet_as_worker(void *context, int64_t task, int worker) {
    EXPECT(task == worker);
    meet(context, task, worker);
    sigset_t blocked;
    pthread_sigmask(SIG_BLOCK, NULL, &blocked);
    EXPECT(sigismember(&blocked, SIGINT) == (worker != 0));
    if (worker) usleep(2000); /* long enough for the caller to fall asleep */
}

static void workers_join_in(int threads, int rounding) {
    fesetround(rounding);
    pk_parallel(threads, threads, meet_as_worker, &(barrier){threads, rounding, 0});
    fesetround(FE_TONEAREST);
}

static void meet_in_a_job(void *context, int64_t task, int worker) {
    barrier *b = context;
    (void)worker;
    if (task == 0) return;
    usleep(2000); /* the threads with no launch fall asleep */
    pk_parallel(b->threads, b->threads, meet, b);
}

/* The caller, whose launch ends at once, must work on the job of the other launch. */
static void a_launch_gets_the_whole_team(int team) {
    fesetround(FE_UPWARD);
    pk_overlap(team, 2, 2, meet_in_a_job, &(barrier){team, FE_UPWARD, 0});
    fesetround(FE_TONEAREST);
}

static void *meet_with_two_workers(void *b) {
    pk_parallel(3, 3, meet, b);
    return NULL;
}

static void a_second_caller_gets_idle_workers(void) {
    barrier b = {6, FE_TONEAREST, 0};
    pthread_t other;
    EXPECT(!pthread_create(&other, NULL, meet_with_two_workers, &b));
    meet_with_two_workers(&b);
    pthread_join(other, NULL);
}

static void *occupy_every_worker(void *b) {
    pk_parallel(MAX_THREADS, MAX_THREADS, meet, b);
    return NULL;
}

static void absent_workers_delay_nobody(void) {
    barrier b = {MAX_THREADS + 1, FE_TONEAREST, 0};
    pthread_t other;
    EXPECT(!pthread_create(&other, NULL, occupy_every_worker, &b));
    while (b.arrived < MAX_THREADS) usleep(100);
    run_counted(MAX_THREADS, MAX_TASKS);
    pk_overlap(16, 16, 5, nest, NULL);
    b.arrived++;
    pthread_join(other, NULL);
}

static void a_limit_holds(int most) {
    tally t = {.threads = most};
    pk_limit_threads(most);
    pk_parallel(16, MAX_TASKS, count_task, &t);
    pk_limit_threads(0);
    for (int task = 0; task < MAX_TASKS; task++) EXPECT(t.runs[task] == 1);
}

/* An OpenMP that starts its team anew for each region. */
enum { TEAM = 6 };
static _Thread_local int team_number;
static struct {
    void (*run)(void *);
    void *context;
    int count;
} region;

static void *team_member(void *number) {
    team_number = (int)(intptr_t)number;
    region.run(region.context);
    EXPECT(!team_number || fegetround() == FE_TONEAREST);
    return NULL;
}

static void run_team(void (*run)(void *), void *context, unsigned threads, unsigned flags) {
    pthread_t members[TEAM];
    const int rounding = fegetround();
    (void)threads, (void)flags;
    region.run = run, region.context = context, region.count++;
    fesetround(FE_TONEAREST);
    for (intptr_t i = 1; i < TEAM; i++)
        EXPECT(!pthread_create(&members[i], NULL, team_member, (void *)i));
    fesetround(rounding);
    team_member(NULL);
    for (int i = 1; i < TEAM; i++) pthread_join(members[i], NULL);
}

static int number_in_team(void) {
    return team_number;
}

static int team_size(void) {
    return TEAM;
}

static void openmp_stands_in_for_the_workers(void) {
    static const pk_openmp library = {run_team, number_in_team, team_size};
    pk_use_openmp(&library);
    run_counted(4, 30);
    a_launch_gets_the_whole_team(TEAM - 1);
    EXPECT(region.count == 2);
    workers_join_in(TEAM + 1, FE_TONEAREST);
    EXPECT(region.count == 2);
    pk_use_openmp(NULL);
}

static void idle_workers_sleep(void) {
    usleep(50000);
    clock_t before = clock();
    usleep(100000);
    EXPECT(clock() - before < CLOCKS_PER_SEC / 50);
}

static void in_child(void (*test)(void)) {
    pid_t child = fork();
    EXPECT(child >= 0);
    if (!child) {
        alarm(60);
        test();
        _exit(0);
    }
    int status;
    EXPECT(waitpid(child, &status, 0) == child && status == 0);
}

static void child_has_a_pool(void) {
    run_counted(4, 30);
    workers_join_in(3, FE_TONEAREST);
}

static atomic_bool stop;

static void *keep_busy(void *unused) {
    while (!stop) run_counted(3, 20);
    return unused;
}

__attribute__((unused)) static void fork_in_the_middle_of_jobs(void) {
    pthread_t other;
    EXPECT(!pthread_create(&other, NULL, keep_busy, NULL));
    for (int i = 0; i < 20; i++) in_child(child_has_a_pool);
    stop = true;
    pthread_join(other, NULL);
}

static void no_room_for_threads(void) {
    EXPECT(!setrlimit(RLIMIT_AS, &(struct rlimit){1 << 20, 1 << 20}));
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
    workers_join_in(16, FE_UPWARD);
    idle_workers_sleep();
    workers_join_in(MAX_THREADS, FE_TONEAREST);
    a_launch_gets_the_whole_team(2);
    a_launch_gets_the_whole_team(16);
    a_launch_gets_the_whole_team(MAX_THREADS);
    a_second_caller_gets_idle_workers();
    absent_workers_delay_nobody();
    a_limit_holds(1);
    a_limit_holds(4);
    openmp_stands_in_for_the_workers();
#ifndef IN_QEMU /* which aborts when the child of a threaded process starts a thread */
    if (!SANITIZED) fork_in_the_middle_of_jobs();
#endif
    return 0;
}
