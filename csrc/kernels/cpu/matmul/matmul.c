/* The matmul kernel: runs a plan's tasks on the threads, with each block's passes in order. */
#include <stdatomic.h>

#include "task.h"
#include "pool.h"
#include "cpu/scratch.h"

/* How many of a block's passes have run. Only the thread that raised `owed` from zero may touch
 * `done`. */
typedef struct {
    atomic_uint owed; /* passes that were asked for and are not finished */
    unsigned done;
} block_progress;

typedef struct {
    matmul_job job;
    block_progress *progress; /* for each block of a wave */
} matmul_wave;

/* Threads may take a block's tasks in any order, so each task stands for the block's next pass. If
 * another thread is at work on the block, that thread makes this pass too. Nobody ever waits. */
static void run_task(void *context, int64_t task, int worker) {
    const matmul_wave *wave = context;
    const matmul_plan *plan = &wave->job.plan;
    block_place place = {.m_block = next_digit(&task, plan->tasks_per_pass)};
    next_digit(&task, plan->passes);
    place.strip = wave->job.first_strip + task;
    if (plan->passes == 1) {
        matmul_task(&wave->job, place, worker);
        return;
    }
    block_progress *progress = &wave->progress[number_of(&wave->job, place)];
    if (atomic_fetch_add(&progress->owed, 1)) return;
    do {
        place.pass = progress->done++;
        matmul_task(&wave->job, place, worker);
    } while (atomic_fetch_sub(&progress->owed, 1) > 1);
}

static void run_waves(matmul_wave *wave) {
    matmul_job *job = &wave->job;
    const matmul_plan *plan = &job->plan;
    for (; job->first_strip < plan->strips; job->first_strip += plan->strips_per_wave) {
        const int64_t strips = imin(plan->strips_per_wave, plan->strips - job->first_strip);
        if (plan->passes > 1)
            memset(wave->progress, 0, strips * plan->m_blocks * sizeof(block_progress));
        pk_parallel(plan->threads, strips * plan->passes * plan->tasks_per_pass, run_task, wave);
    }
}

typedef struct {
    const matmul_job *job;
    int64_t round;
} pipeline_round;

/* In each round, a pass takes the block that the pass before it finished in the previous round. */
static void run_stage(void *context, int64_t pass, int worker) {
    const pipeline_round *now = context;
    const matmul_plan *plan = &now->job->plan;
    const int64_t block = now->round - pass;
    if (block < 0 || block >= plan->strips * plan->m_blocks) return;
    const block_place place = {block / plan->m_blocks, pass, block % plan->m_blocks};
    matmul_task(now->job, place, worker);
}

static void run_pipeline(const matmul_job *job) {
    const matmul_plan *plan = &job->plan;
    for (int64_t round = 0; round < plan->strips * plan->m_blocks + plan->passes - 1; round++)
        pk_parallel(plan->threads, plan->passes, run_stage, &(pipeline_round){job, round});
}

enum { SLICE_TERMS = 64 };

/* A slice is SLICE_TERMS terms of one panel. They are numbered by panel, then pass. */
static void pack_shared_slice(void *context, int64_t slice, int worker) {
    (void)worker;
    const matmul_job *job = context;
    const matmul_plan *plan = &job->plan;
    const int64_t skipped = next_digit(&slice, ceil_div(plan->kc, SLICE_TERMS)) * SLICE_TERMS;
    block_bounds at = bounds_of(plan, (block_place){.pass = next_digit(&slice, plan->passes)});
    at.col = slice * NR;
    if (skipped >= at.depth) return;
    gemm_pack_b(shared_b_at(job, &at) + skipped * NR,
                pk_operand_at(&plan->b, at.first_term + skipped, at.col),
                imin(SLICE_TERMS, at.depth - skipped), imin(NR, plan->n - at.col));
}

/* Returns the bytes of scratch. With a NULL base it only counts them. */
static size_t lay_out(matmul_wave *wave, void *base) {
    matmul_job *job = &wave->job;
    const matmul_plan *p = &job->plan;
    scratch_allocator s = {base, 0};
    const int64_t shared = p->b_access == B_SHARED ? p->k * round_up(p->n, NR) : 0;
    const int64_t counted = p->passes > 1 && !p->pipelined ? p->strips_per_wave * p->m_blocks : 0;
    job->shared_b = scratch_alloc(&s, shared, sizeof(real));
    job->packed_a = scratch_alloc(&s, p->threads * p->packed_a_size, sizeof(real));
    job->tiles = scratch_alloc(&s, p->tiles * p->tile_size, sizeof(real));
    wave->progress = scratch_alloc(&s, counted, sizeof(block_progress));
    return s.used;
}

static pk_status multiply(const pk_matmul_args *args, bool accumulates) {
    matmul_wave wave;
    matmul_job *job = &wave.job;
    const matmul_plan *plan = &job->plan;
    if (!plan_matmul(&job->plan, args)) return PK_OK;
    job->args = *args, job->accumulates = accumulates, job->first_strip = 0;
    lay_out(&wave, args->scratch);
    split_epilogue(&job->epilogue, args->program, readable_extras(job), plan->tiles > 0);

    if (plan->b_access == B_SHARED) {
        const int64_t slices =
            ceil_div(plan->n, NR) * plan->passes * ceil_div(plan->kc, SLICE_TERMS);
        pk_parallel(plan->threads, slices, pack_shared_slice, job);
    }
    if (plan->pipelined)
        run_pipeline(job);
    else
        run_waves(&wave);
    return PK_OK;
}

static size_t matmul_scratch(const pk_matmul_args *args) {
    matmul_wave wave;
    return plan_matmul(&wave.job.plan, args) ? lay_out(&wave, NULL) : 0;
}

static pk_status matmul(const pk_matmul_args *args) {
    return multiply(args, false);
}

static pk_matmul_args as_matmul(const pk_matmul_accumulate_args *args) {
    return (pk_matmul_args){.outs = {args->c, 1, 1},
                            .a = args->a,
                            .b = args->b,
                            .threads = args->threads,
                            .scratch = args->scratch};
}

static pk_status matmul_accumulate(const pk_matmul_accumulate_args *args) {
    const pk_matmul_args product = as_matmul(args);
    return multiply(&product, true);
}

static size_t matmul_accumulate_scratch(const pk_matmul_accumulate_args *args) {
    const pk_matmul_args product = as_matmul(args);
    return matmul_scratch(&product);
}

PK_KERNEL_WITH_SCRATCH(matmul, matmul, matmul_scratch)
PK_KERNEL_WITH_SCRATCH(matmul_accumulate, matmul_accumulate, matmul_accumulate_scratch)
