/* One task of a matmul: a pass over a block, and after the last pass its epilogue. */
#ifndef PK_MATMUL_TASK_H
#define PK_MATMUL_TASK_H

#include "matmul_epilogue.h"
#include "matmul_plan.h"

/* Heads each thread's scratch, and says which block of b is packed there, so that the thread's next
 * task can reuse it. */
typedef struct {
    const void *source;
    int64_t depth, cols;
} packed_b_tag;

typedef struct {
    matmul_plan plan;
    const pk_matmul_args *args;
    bool accumulates; /* the chains start from the values in the output */
    real *shared_b;   /* for each pass in turn, the panels of all columns */
    real *thread_scratch, *tiles;
    epilogue_split epilogue;
} matmul_job;

static inline real *scratch_of(const matmul_job *job, int worker) {
    return job->thread_scratch + worker * job->plan.thread_scratch_size;
}

/* Where the block of b that starts at this term and column lies, if b is shared. */
static inline real *shared_b_at(const matmul_job *job, const task_bounds *at) {
    return job->shared_b + at->first_term * round_up(job->plan.n, NR) + at->col * at->depth;
}

/* The inputs of the epilogue that the micro-kernel can read, as a bit for each. */
unsigned PK_SYMBOL(readable_extras)(const matmul_job *job);

/* `tile` numbers the block's tile of scratch, if the plan has tiles. */
void PK_SYMBOL(matmul_task)(const matmul_job *job, int64_t strip, int64_t pass, int64_t m_block,
                            int64_t tile, int worker);

#endif
