/* Finds the thread count on which repeated work is fastest, from the times of its runs.
 *
 * No model of costs can know it. Two cores that share no cache exchange data many times more slowly
 * than two that do, and another process may be using one of them. */
#ifndef PK_TUNER_H
#define PK_TUNER_H

#include <stdbool.h>

enum { PK_TUNER_LEVELS = 9 };

/* Level i has 2^i threads, and the top level has them all. Runs are timed in windows of
 * a few milliseconds. */
typedef struct {
    int most_threads, top;
    int best, current; /* they differ during a trial */
    bool warm;         /* the current level has had a run, which moved its data between caches */
    int runs;
    double seconds; /* of this window's runs */
    struct {
        double run_seconds; /* 0 until it is tried */
        int age, patience;  /* the windows since its trial, and the most until its next */
    } levels[PK_TUNER_LEVELS];
} pk_tuner;

void pk_tuner_init(pk_tuner *tuner, int most_threads);

/* The threads for the next run: `most_threads`, or a power of two below it. */
static inline int pk_tuner_threads(const pk_tuner *tuner) {
    return tuner->current == tuner->top ? tuner->most_threads : 1 << tuner->current;
}

void pk_tuner_record(pk_tuner *tuner, double seconds);

#endif
