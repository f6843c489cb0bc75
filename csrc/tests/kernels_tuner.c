/* The tuner, on made-up times. */
#include "expect.h"
#include "tuner.h"

typedef double machine(int threads);

static double scales(int threads) {
    return 1e-3 / threads;
}

static double scales_long(int threads) {
    return 0.1 / threads;
}

static double best_on_four(int threads) {
    return 1e-3 / threads + 6e-5 * threads;
}

/* One run in four waits for a worker that another process has displaced. */
static double shares_a_core(int threads) {
    return scales(threads) + (threads > 1 && rand() % 4 == 0 ? 4e-3 : 0);
}

/* A stall that has nothing to do with the threads. */
static double seldom_stalls(int threads) {
    return scales(threads) + (rand() % 2000 == 0 ? 50e-3 : 0);
}

/* The time of so many runs, over their time on `best` threads. */
static double regret(pk_tuner *tuner, machine *seconds_on, int runs, int best) {
    double spent = 0, least = 0;
    for (int run = 0; run < runs; run++) {
        const int threads = pk_tuner_threads(tuner);
        EXPECT(threads >= 1 && threads <= tuner->most_threads);
        const double seconds = seconds_on(threads);
        pk_tuner_record(tuner, seconds);
        spent += seconds;
        least += threads == best ? seconds : seconds_on(best);
    }
    return spent / least;
}

int main(void) {
    pk_tuner tuner;
    srand(1);
    pk_tuner_init(&tuner, 24);
    EXPECT(regret(&tuner, scales, 100000, 24) < 1.01);
    EXPECT(regret(&tuner, best_on_four, 20000, 4) < 1.03);
    EXPECT(regret(&tuner, scales, 100000, 24) < 1.3);
    EXPECT(regret(&tuner, scales, 100000, 24) < 1.01);

    pk_tuner_init(&tuner, 2);
    EXPECT(regret(&tuner, scales_long, 150, 2) == 1);
    EXPECT(regret(&tuner, scales_long, 5000, 2) < 1.01);

    pk_tuner_init(&tuner, 2);
    EXPECT(regret(&tuner, seldom_stalls, 200000, 2) < 1.03);
    EXPECT(regret(&tuner, shares_a_core, 200000, 1) < 1.1);
    return 0;
}
