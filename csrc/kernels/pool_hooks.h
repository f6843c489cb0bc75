/* Lets a measurement run a thread's jobs in place of the pool. */
#ifndef PK_POOL_HOOKS_H
#define PK_POOL_HOOKS_H

#include "pool.h"

typedef void pk_job_runner(int threads, int64_t count, pk_task *run, void *context);

/* From now on, `runner` gets each job of this thread that has two or more threads. NULL ends it. */
void pk_divert_jobs(pk_job_runner *runner);

#endif
