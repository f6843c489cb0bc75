/* The tuner keeps to the best level, and now and then tries a neighbour for one window. The more a
 * trial would lose, the longer it waits, so that trials cost about 1 / MOST_WINDOWS of the time. */
#include "tuner.h"

#define WINDOW_SECONDS 4e-3
#define LEAST_GAIN 1.03 /* for more threads to win; fewer need only be as fast */
enum { LEAST_WINDOWS = 8, MOST_WINDOWS = 256 };

void pk_tuner_init(pk_tuner *tuner, int most_threads) {
    int top = 0;
    while (1 << top < most_threads) top++;
    *tuner = (pk_tuner){.most_threads = most_threads, .top = top, .best = top, .current = top};
}

static int clamp_windows(double windows) {
    return windows < LEAST_WINDOWS  ? LEAST_WINDOWS
           : windows < MOST_WINDOWS ? (int)windows
                                    : MOST_WINDOWS;
}

static bool is_due(pk_tuner *tuner, int level) {
    if (level < 0 || level > tuner->top) return false;
    const double best = tuner->levels[tuner->best].run_seconds;
    const double known = tuner->levels[level].run_seconds;
    const int age = ++tuner->levels[level].age;
    /* The first trial waits longer after long runs, which seldom gain from fewer threads. */
    if (!known) return age >= clamp_windows(LEAST_WINDOWS * best / (WINDOW_SECONDS / 2));
    return age >= tuner->levels[level].patience ||
           age >= clamp_windows(MOST_WINDOWS * (known / best - 1));
}

static void end_trial(pk_tuner *tuner, double run_seconds) {
    const double margin = tuner->current > tuner->best ? LEAST_GAIN : 1;
    const bool wins = run_seconds * margin < tuner->levels[tuner->best].run_seconds;
    const int loser = wins ? tuner->best : tuner->current;
    tuner->levels[tuner->current].run_seconds = run_seconds;
    /* A level that was unlucky once gets another trial soon. */
    tuner->levels[loser].patience = clamp_windows(wins ? 0 : 4.0 * tuner->levels[loser].age);
    tuner->levels[loser].age = 0;
    if (wins) tuner->best = tuner->current;
    tuner->current = tuner->best;
    tuner->warm = wins;
}

static void end_usual_window(pk_tuner *tuner, double run_seconds) {
    double *mean = &tuner->levels[tuner->best].run_seconds;
    /* One long stall must not be taken for a lasting change. */
    const double change = run_seconds < 2 * *mean ? run_seconds - *mean : *mean;
    *mean = *mean ? *mean + change / 4 : run_seconds;
    if (is_due(tuner, tuner->best + 1))
        tuner->current++;
    else if (is_due(tuner, tuner->best - 1))
        tuner->current--;
    tuner->warm = tuner->current == tuner->best;
}

void pk_tuner_record(pk_tuner *tuner, double seconds) {
    const bool counts = tuner->warm || tuner->levels[tuner->best].run_seconds > WINDOW_SECONDS;
    tuner->warm = true;
    if (!counts) return;
    tuner->runs++;
    if ((tuner->seconds += seconds) < WINDOW_SECONDS) return;
    (tuner->current == tuner->best ? end_usual_window : end_trial)(tuner,
                                                                   tuner->seconds / tuner->runs);
    tuner->runs = 0;
    tuner->seconds = 0;
}
