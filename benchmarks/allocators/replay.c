/* Replays a training step's allocations, and prints nanoseconds as "name value" lines.
 *
 *     replay arena|malloc TRACE
 *
 * TRACE is pairs of int64: (slot, bytes) to allocate, or (slot, -1) to free. No block is touched,
 * so this times the allocator alone. allocator.py builds it and preloads the rivals.
 */
#include "pinarena.h"

#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { MAX_EVENTS = 1 << 14, THREADS = 4, TRIALS = 15, MILLION = 1000000 };
#define TRIAL_SECONDS 0.004

static struct {
    int64_t slot, nbytes;
} events[MAX_EVENTS];
static size_t event_count, sizes[MAX_EVENTS], size_count;
static pa_block blocks[MAX_EVENTS];
static pa_arena *arena;

static void require(bool ok, const char *what) {
    if (ok) return;
    fprintf(stderr, "replay: %s failed\n", what);
    exit(1);
}

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return (double)t.tv_sec + 1e-9 * (double)t.tv_nsec;
}

#define REPLAY(allocate, release)                                                                  \
    void *volatile live[MAX_EVENTS];                                                               \
    for (size_t i = 0; i < event_count; i++) {                                                     \
        size_t nbytes = (size_t)events[i].nbytes;                                                  \
        void *ptr = events[i].nbytes < 0 ? live[events[i].slot] : NULL;                            \
        if (ptr)                                                                                   \
            release;                                                                               \
        else                                                                                       \
            require((live[events[i].slot] = allocate) != NULL, #allocate);                         \
    }

static void replay_malloc(void) {
    REPLAY(malloc(nbytes), free(ptr))
}

static void replay_arena(void) {
    REPLAY(pa_malloc(arena, nbytes), pa_mfree(arena, ptr))
}

static void alloc_all(void) {
    for (size_t i = 0; i < size_count; i++)
        require(pa_alloc(arena, sizes[i], 0, 0, &blocks[i]) == PA_OK, "pa_alloc");
}

static void pin_all(void) {
    for (size_t i = 0; i < size_count; i++) pa_pin(arena, blocks[i].handle, 0);
}

static void unpin_all(void) {
    for (size_t i = 0; i < size_count; i++) pa_unpin(arena, blocks[i].handle);
}

static void reset(void) {
    pa_reset(arena, false);
}

static void alloc_and_reset(void) {
    alloc_all();
    reset();
}

typedef void (*pass)(void);

/* Seconds for one pass: the best of several trials. */
static double best_time(pass run) {
    double best = INFINITY;
    for (int trial = 0; trial < TRIALS; trial++) {
        double start = now(), elapsed;
        int passes = 0;
        do {
            for (int i = 0; i < 8; i++, passes++) run();
        } while ((elapsed = now() - start) < TRIAL_SECONDS);
        best = fmin(best, elapsed / passes);
    }
    return best;
}

static void report(const char *name, double seconds) {
    printf("%s %f\n", name, 1e9 * seconds / (double)size_count);
}

static void report_phases(void) {
    const pass phases[] = {alloc_all, pin_all, unpin_all, reset};
    const char *names[] = {"alloc", "pin", "unpin", "reset"};
    double best[] = {INFINITY, INFINITY, INFINITY, INFINITY};
    for (int trial = 0; trial < 1000; trial++) {
        for (int i = 0; i < 4; i++) {
            double start = now();
            phases[i]();
            best[i] = fmin(best[i], now() - start);
        }
    }
    for (int i = 0; i < 4; i++) report(names[i], best[i]);
}

static pass shared_pass;
static int passes_each;

static void *work(void *unused) {
    for (int i = 0; i < passes_each; i++) shared_pass();
    return unused;
}

/* Wall time over the passes of all threads together. */
static void report_threads(pass run, double seconds_alone) {
    pthread_t threads[THREADS];
    shared_pass = run;
    passes_each = 1 + (int)(0.02 / seconds_alone);
    double start = now();
    for (int i = 0; i < THREADS; i++)
        require(pthread_create(&threads[i], NULL, work, NULL) == 0, "pthread_create");
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    report("threads", (now() - start) / (THREADS * passes_each));
}

/* Leaves a million live blocks, with a hole between each two. */
static void crowd(void) {
    pa_block *all = malloc(2 * MILLION * sizeof *all);
    require(all, "malloc");
    for (size_t i = 0; i < 2 * MILLION; i++)
        require(pa_alloc(arena, 64 * (1 + i % 7), 0, 0, &all[i]) == PA_OK, "pa_alloc");
    for (size_t i = 0; i < 2 * MILLION; i += 2) pa_free(arena, all[i].handle);
    free(all);
}

int main(int argc, char **argv) {
    FILE *trace = argc == 3 ? fopen(argv[2], "rb") : NULL;
    require(trace, "opening the trace");
    event_count = fread(events, sizeof *events, MAX_EVENTS, trace);
    require(event_count && feof(trace), "reading the trace");
    fclose(trace);
    for (size_t i = 0; i < event_count; i++)
        if (events[i].nbytes >= 0) sizes[size_count++] = (size_t)events[i].nbytes;

    bool on_arena = strcmp(argv[1], "arena") == 0;
    require(!on_arena || pa_create(NULL, &arena) == PA_OK, "pa_create");
    pass replay = on_arena ? replay_arena : replay_malloc;
    double seconds = best_time(replay);
    report("pair", seconds);
    if (on_arena) {
        report("alloc_and_reset", best_time(alloc_and_reset));
        report_phases();
    }
    report_threads(replay, seconds);
    if (on_arena) {
        crowd();
        report("crowded", best_time(replay));
        pa_release(arena);
    }
    return 0;
}
