/* A job of the pool, as the threads that work on it share it. */
#ifndef PK_POOL_JOB_H
#define PK_POOL_JOB_H

#include "pool_threads.h"

/* The bit fields below are just wide enough for these. */
enum { MAX_JOBS = 32, MAX_CHUNKS_PER_SHARE = 255 };
_Static_assert(PK_MAX_THREADS <= 256, "a job's layout numbers its threads in 8 bits");

/* Who runs a job, in one word. Member m of the team is worker m + shift, and has the job's share
 * m - first. `root` is the job that the team's caller started. */
typedef union {
    struct {
        uint64_t root : 5, shift : 9, team : 9, first : 8, threads : 9, owner : 8, chunks : 16;
    };
    uint64_t bits;
} job_layout;

/* The unclaimed chunks [front, back) of a share, so that one compare-and-swap claims a chunk. A
 * share with an earlier number than its job's is whole, so publishing a job writes to no share. */
typedef union {
    struct {
        uint64_t number : 48, front : 8, back : 8;
    };
    uint64_t bits;
} share_state;

typedef struct {
    pk_task *run;
    void *context;
    int64_t count, chunk_size;
    uint64_t float_mode;
} job_tasks;

/* The pool has MAX_JOBS of these and reuses them. `number` rises with each job that one holds. */
typedef struct {
    /* Publishing a job writes this one cache line. Only a thread that has claimed a chunk, and not
     * yet counted it as finished, may read `tasks`: at any other time the owner may be writing the
     * next job there. Odd and even numbers have a layout each, so that writing the next job's
     * layout leaves this job's as it is. */
    alignas(FALSE_SHARING_BYTES) _Atomic uint64_t number;
    _Atomic uint64_t layouts[2];
    job_tasks tasks;
    alignas(FALSE_SHARING_BYTES) atomic_int unfinished; /* chunks */
    alignas(FALSE_SHARING_BYTES) atomic_bool taken;
    pk_sleeper owner;
    struct {
        alignas(FALSE_SHARING_BYTES) _Atomic uint64_t state;
    } shares[PK_MAX_THREADS];
} job;

/* One thread's part in one job. */
typedef struct {
    job *job;
    uint64_t number;
    job_layout layout;
    int worker;
} assignment;

#endif
