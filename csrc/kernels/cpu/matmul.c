/* The matmul kernel: runs a plan's tasks, and the epilogue on each finished block. */
#include "map.h"
#include "matmul_epilogue.h"
#include "matmul_plan.h"

typedef struct {
    matmul_plan plan;
    const pk_matmul_args *args;
    const pk_tensor *out;   /* the first output, which holds the product unless it is narrow */
    int64_t k_start, depth; /* the terms that this pass adds */
    int64_t first_task;     /* of this wave */
    bool accumulates;       /* the chains start from the values in `out` */
    epilogue_split epilogue;
} matmul_job;

/* Heads each thread's scratch, and says which block of b is packed there, so that the thread's next
 * task can reuse it. */
typedef struct {
    const void *source;
    int64_t cols;
} packed_b_tag;

static int64_t batch_offset(const pk_tensor *t, const pk_tensor *out, int64_t batch) {
    int64_t offset = 0;
    for (int d = out->rank - 3, own = t->rank - 3; own >= 0 && batch; d--, own--) {
        if (t->shape[own] > 1) offset += batch % out->shape[d] * t->strides[own];
        batch /= out->shape[d];
    }
    return offset;
}

/* The part of `t`, which broadcasts to the outputs, that starts at a task's first element. */
static pk_operand operand_at(const matmul_job *job, const pk_tensor *t, const task_bounds *at) {
    pk_operand m = job->plan.swapped ? transposed(last_axes(t)) : last_axes(t);
    int64_t offset =
        batch_offset(t, job->out, at->batch) + at->row * m.row_stride + at->col * m.col_stride;
    char *data = (char *)t->data + offset * (int64_t)pk_itemsize(t->dtype);
    return (pk_operand){data, t->dtype, m.row_stride, job->plan.n == 1 ? 1 : m.col_stride};
}

static matrix as_matrix(pk_operand operand) {
    return (matrix){operand.data, operand.row_stride, operand.col_stride};
}

/* The epilogue's input 0 is the product, and the extras follow it. */
static const pk_tensor *program_input(const pk_matmul_args *args, int input) {
    return pk_at(args->extras, input - 1);
}

static void run_epilogue(const matmul_job *job, const task_bounds *at, matrix product) {
    const pk_matmul_args *args = job->args;
    pk_operand outs[PK_MAX_OUTPUTS], ins[PK_MAX_INPUTS];
    for (int i = 0; i < args->outs.count; i++) outs[i] = operand_at(job, pk_at(args->outs, i), at);
    ins[0] = as_operand(product);
    for (int input = 1; input <= args->extras.count; input++)
        ins[input] = operand_at(job, program_input(args, input), at);
    PK_SYMBOL(map_block)(&job->epilogue.rest, at->rows, at->cols, outs, ins);
}

/* Has `p` read `a` and b from scratch, where the plan packs or widens them. */
static void pack_operands(const matmul_plan *plan, gemm_block *p, pk_operand a, pk_operand b,
                          real *scratch) {
    packed_b_tag *tag = (packed_b_tag *)scratch;
    scratch += LINE_REALS;
    if (plan->b_access == B_PACKED) {
        if (tag->source != b.data || tag->cols != p->cols) {
            *tag = (packed_b_tag){b.data, p->cols};
            PK_SYMBOL(pack_b)(scratch, b, p->depth, p->cols);
        }
        p->b = (matrix){scratch, NR, 1};
        p->b_panel_stride = NR * p->depth;
    }
    scratch += plan->packed_b_size;
    if (plan->pack_a) {
        PK_SYMBOL(pack_a)(scratch, a, p->rows, p->depth);
        p->a = (matrix){scratch, 1, PACK_MR};
        p->a_panel_stride = packed_a_panel_size(p->depth);
    } else if (is_narrow(a)) {
        p->a = (matrix){scratch, padded_length(p->depth), 1};
        const pk_operand widened = as_operand(p->a);
        pk_copy_block(&widened, &a, p->rows, p->depth);
    }
}

/* `rows` by `cols` of x from (i, j) on, or an empty region if neither axis has unit stride. */
static prefetch_region region_to_prefetch(pk_operand x, int64_t i, int64_t j, int64_t rows,
                                          int64_t cols) {
    const int64_t size = (int64_t)pk_itemsize(x.dtype);
    const uintptr_t first = (uintptr_t)x.data + (i * x.row_stride + j * x.col_stride) * size;
    if (x.col_stride == 1) return (prefetch_region){first, rows, cols * size, x.row_stride * size};
    if (x.row_stride == 1) return (prefetch_region){first, cols, rows * size, x.col_stride * size};
    return (prefetch_region){0};
}

/* Each task prefetches the next block of `a`, and its part of the block of b that this thread will
 * pack next: the one to the right, or else the first of the next pass. */
static void plan_prefetches(const matmul_job *job, const task_bounds *at, gemm_block *p,
                            pk_operand a, pk_operand b) {
    const matmul_plan *plan = &job->plan;
    const int64_t m_block = at->m_block, n_block = at->n_block;
    p->rows_to_prefetch = at->rows_left;
    int64_t k_offset = 0, col_offset = p->cols, depth = p->depth;
    if ((n_block + 1) % plan->n_blocks_per_thread == 0 || n_block + 1 == plan->n_blocks) {
        k_offset = p->depth, col_offset = -(n_block % plan->n_blocks_per_thread) * plan->nc;
        depth = imin(plan->kc, plan->k - job->k_start - k_offset);
    }
    if (p->rows < p->rows_to_prefetch) {
        int64_t rows = imin(plan->mc, p->rows_to_prefetch - p->rows);
        p->upcoming[0] = region_to_prefetch(a, p->rows, 0, rows, p->depth);
    } else if (depth && (m_block || k_offset)) {
        int64_t rows = m_block ? plan->mc : p->rows;
        p->upcoming[0] = region_to_prefetch(a, -m_block * plan->mc, k_offset, rows, depth);
    }
    if (depth && plan->b_access == B_PACKED) {
        int64_t cols = imin(plan->nc, plan->n - at->col - col_offset);
        prefetch_region next_b = region_to_prefetch(b, k_offset, col_offset, depth, cols);
        int64_t each = count_blocks(next_b.runs, plan->m_blocks);
        next_b.run += m_block * each * next_b.spacing;
        next_b.runs = imin(each, next_b.runs - m_block * each);
        p->upcoming[1] = next_b;
    }
    /* Prefetch at a rate that covers both regions before this task ends. */
    int64_t lines = 0;
    int64_t intervals = count_blocks(p->rows, MR) * (p->cols / NR) * (p->depth / PREFETCH_INTERVAL);
    for (int i = 0; i < 2; i++)
        lines += p->upcoming[i].runs * (p->upcoming[i].run_bytes / CACHE_LINE_BYTES + 1);
    p->lines_per_interval = (int)imin(PREFETCH_INTERVAL, 3 + lines / (intervals + 1));
}

static real *scratch_of(const matmul_job *job, int worker) {
    return (real *)job->args->scratch + worker * job->plan.thread_scratch_size;
}

/* The part of a factor from (i, j) on, in the task's matrix of the batch. */
static pk_operand factor_at(const matmul_job *job, pk_operand factor, const pk_tensor *t,
                            int64_t batch, int64_t i, int64_t j) {
    const int64_t offset =
        batch_offset(t, job->out, batch) + i * factor.row_stride + j * factor.col_stride;
    factor.data = pk_floats_from((pk_floats){factor.data, factor.dtype}, offset).data;
    return factor;
}

/* Where a task keeps its sums: in the result, or in a tile that follows the threads' scratch. */
static matrix sums_of(const matmul_job *job, const task_bounds *at, int64_t task, int worker) {
    const matmul_plan *plan = &job->plan;
    if (!plan->tiles) return as_matrix(operand_at(job, job->out, at));
    const int64_t tile = plan->kc >= plan->k ? worker : task;
    return (matrix){scratch_of(job, plan->threads) + tile * plan->tile_size, plan->tile_stride, 1};
}

static void run_task(void *context, int64_t task, int worker) {
    const matmul_job *job = context;
    const matmul_plan *plan = &job->plan;
    const task_bounds at = bounds_of_task(plan, job->first_task + task);
    if (at.rows <= 0) return;
    const pk_tensor *left_factor = plan->swapped ? job->args->b : job->args->a;
    const pk_tensor *right_factor = plan->swapped ? job->args->a : job->args->b;
    const pk_operand a = factor_at(job, plan->a, left_factor, at.batch, at.row, job->k_start);
    const pk_operand b = factor_at(job, plan->b, right_factor, at.batch, job->k_start, at.col);
    gemm_block p;
    p.rows = at.rows, p.cols = at.cols, p.depth = job->depth;
    p.a = as_matrix(a), p.b = as_matrix(b), p.c = sums_of(job, &at, task, worker);
    p.a_panel_stride = 0, p.b_panel_stride = NR, p.n_addends = 0;
    p.accumulate = job->accumulates || job->k_start > 0, p.from_memory = plan->prefetch;
    p.upcoming[0] = p.upcoming[1] = (prefetch_region){0};
    p.rows_to_prefetch = 0;
    if (plan->prefetch) plan_prefetches(job, &at, &p, a, b);
    if (plan->thread_scratch_size) pack_operands(plan, &p, a, b, scratch_of(job, worker));

    int64_t left = job->depth;
    for (p.depth = plan->k_step; left > p.depth; left -= p.depth) {
        PK_SYMBOL(gemm_macrokernel)(&p);
        p.a = submatrix(p.a, 0, p.depth), p.b = submatrix(p.b, p.depth, 0), p.accumulate = true;
    }
    p.depth = left;
    const bool last_pass = job->k_start + job->depth == plan->k;
    for (; last_pass && p.n_addends < job->epilogue.n_addends; p.n_addends++) {
        const pk_tensor *addend = program_input(job->args, job->epilogue.addends[p.n_addends]);
        p.addends[p.n_addends] = as_matrix(operand_at(job, addend, &at));
    }
    if (plan->b_access == B_SKINNY)
        PK_SYMBOL(gemm_skinny)(&p, b);
    else if (plan->b_access == B_STREAMED)
        PK_SYMBOL(gemv)(&p, b);
    else
        PK_SYMBOL(gemm_macrokernel)(&p);
    if (last_pass && job->epilogue.has_rest) run_epilogue(job, &at, p.c);
}

typedef struct {
    const matmul_job *job;
    int64_t pass;
} pipeline_pass;

/* Stage s adds the s-th range of k to the block that stage s - 1 had in the pass before. */
static void run_stage(void *context, int64_t stage, int worker) {
    const pipeline_pass *now = context;
    const int64_t block = now->pass - stage;
    if (block < 0 || block >= now->job->plan.m_blocks * now->job->plan.n_blocks) return;
    matmul_job job = *now->job;
    job.k_start = stage * job.plan.kc, job.depth = imin(job.plan.kc, job.plan.k - job.k_start);
    run_task(&job, block, worker);
}

static void run_passes(matmul_job *job, int64_t tasks) {
    const matmul_plan *plan = &job->plan;
    job->k_start = 0;
    do {
        job->depth = imin(plan->kc, plan->k - job->k_start);
        for (int worker = 0; plan->b_access == B_PACKED && worker < plan->threads; worker++)
            *(packed_b_tag *)scratch_of(job, worker) = (packed_b_tag){NULL, 0};
        pk_parallel(plan->threads, tasks, run_task, job);
        job->k_start += job->depth;
    } while (job->k_start < plan->k);
}

static pk_status multiply(const pk_matmul_args *args, bool accumulates) {
    matmul_job job;
    job.accumulates = accumulates;
    const matmul_plan *plan = &job.plan;
    if (!make_plan(&job.plan, args)) return PK_OK;
    job.args = args, job.out = pk_at(args->outs, 0), job.k_start = job.first_task = 0;
    unsigned addable = 0;
    for (int input = 1; input <= args->extras.count; input++) {
        pk_operand extra = operand_at(&job, program_input(args, input), &(task_bounds){0});
        addable |= (unsigned)(extra.dtype == PK_REAL && extra.col_stride == 1) << input;
    }
    split_epilogue(&job.epilogue, args->program, addable, plan->tiles > 0);

    const int64_t tasks = count_tasks(plan);
    if (plan->pipelined) {
        for (int64_t pass = 0; pass < tasks + plan->threads - 1; pass++)
            pk_parallel(plan->threads, plan->threads, run_stage, &(pipeline_pass){&job, pass});
        return PK_OK;
    }
    const int64_t wave = plan->tiles && plan->kc < plan->k ? plan->tiles : tasks;
    for (; job.first_task < tasks; job.first_task += wave)
        run_passes(&job, imin(wave, tasks - job.first_task));
    return PK_OK;
}

static size_t matmul_scratch(const pk_matmul_args *args) {
    matmul_plan p;
    if (!make_plan(&p, args)) return 0;
    return (p.threads * p.thread_scratch_size + p.tiles * p.tile_size) * sizeof(real);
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
