#include "pool.h"

void pk_parallel(int threads, int64_t count, pk_task *run, void *context) {
    (void)threads;
    for (int64_t task = 0; task < count; task++) run(context, task, 0);
}
