/* What the replay needs of the pool, beyond what a kernel does. */
#ifndef PK_POOL_REPLAY_H
#define PK_POOL_REPLAY_H

#include "pool.h"

/* Like pk_parallel, for tasks that are whole launches and start jobs of their own. The tasks are
 * spread over `threads` threads, however few they are, and their jobs use `team` threads in all.
 * A thread that has no launch to run works on the jobs of the others. */
void pk_overlap(int team, int threads, int64_t count, pk_task *run, void *context);

/* From now on, this caller's jobs have at most so many threads, or any number for 0. Within a task
 * it does nothing, since the team is the limit there. */
void pk_limit_threads(int most);

/* How many jobs this caller has started, not counting those of their tasks. */
uint64_t pk_jobs_started(void);

/* The first task of a worker's share. */
static inline int64_t pk_share_start(int64_t count, int threads, int worker) {
    return (count * worker + threads - 1) / threads;
}

typedef void pk_job_runner(int threads, int64_t count, pk_task *run, void *context);

/* From now on, `runner` gets each job of this thread that has two or more threads. NULL ends it. */
void pk_divert_jobs(pk_job_runner *runner);

#endif
