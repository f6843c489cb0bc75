/* One task of a matmul: a pass over its blocks, and after the last pass their epilogue. */
#ifndef PK_MATMUL_TASK_H
#define PK_MATMUL_TASK_H

#include "epilogue.h"
#include "plan.h"

typedef struct {
    matmul_plan plan;
    pk_matmul_args args;
    bool accumulates;    /* the chains start from the values in the output */
    int64_t first_strip; /* of the wave that is running */
    real *shared_b;      /* for each pass in turn, the panels of all columns */
    real *packed_a, *tiles;
    epilogue_split epilogue;
} matmul_job;

/* A block's number within its wave. */
static inline int64_t number_of(const matmul_job *job, block_place place) {
    return (place.strip - job->first_strip) * job->plan.m_blocks + place.m_block;
}

/* Where the block of b that starts at this term and column lies, if b is shared. */
static inline real *shared_b_at(const matmul_job *job, const block_bounds *at) {
    return job->shared_b + at->first_term * round_up(job->plan.n, NR) + at->col * at->depth;
}

/* The inputs of the epilogue that the micro-kernel can read, as a bit for each. */
#define readable_extras PK_SYMBOL(readable_extras)
unsigned readable_extras(const matmul_job *job);

/* `place` is that of the task's first block. */
#define matmul_task PK_SYMBOL(matmul_task)
void matmul_task(const matmul_job *job, block_place place, int worker);

#endif
