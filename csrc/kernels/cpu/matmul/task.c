/* Runs one task of a matmul: packs its operands, multiplies them, and applies the epilogue. */
#include "task.h"

enum { MAX_REGIONS = 2 + PK_MAX_OUTPUTS + PK_MAX_INPUTS };

/* The part of x, which is the last two axes of `t`, that starts at (i, j) in one matrix of the
 * batch. */
static inline pk_operand part_of(const matmul_job *job, const pk_tensor *t, pk_operand x,
                                 int64_t batch, int64_t i, int64_t j) {
    const pk_tensor *out = pk_at(job->args.outs, 0);
    int64_t offset = i * x.row_stride + j * x.col_stride;
    for (int d = out->rank - 3, own = t->rank - 3; batch && own >= 0; d--, own--) {
        if (t->shape[own] > 1) offset += batch % out->shape[d] * t->strides[own];
        batch /= out->shape[d];
    }
    x.data = (char *)x.data + offset * (int64_t)pk_itemsize(x.dtype);
    return x;
}

static inline pk_operand a_at(const matmul_job *job, const block_bounds *at) {
    const pk_tensor *t = job->plan.swapped ? job->args.b : job->args.a;
    return part_of(job, t, job->plan.a, at->batch, at->row, at->first_term);
}

static inline pk_operand b_at(const matmul_job *job, const block_bounds *at) {
    const pk_tensor *t = job->plan.swapped ? job->args.a : job->args.b;
    return part_of(job, t, job->plan.b, at->batch, at->first_term, at->col);
}

/* The part of `t`, which broadcasts to the outputs, that starts at a block's first element. */
static inline pk_operand operand_at(const matmul_job *job, const pk_tensor *t,
                                    const block_bounds *at) {
    pk_operand x = job->plan.swapped ? transposed(last_axes(t)) : last_axes(t);
    if (job->plan.n == 1) x.col_stride = 1;
    return part_of(job, t, x, at->batch, at->row, at->col);
}

static matrix as_matrix(pk_operand operand) {
    return (matrix){operand.data, operand.row_stride, operand.col_stride};
}

/* The epilogue's input 0 is the product, and the extras follow it. */
static const pk_tensor *program_input(const pk_matmul_args *args, int input) {
    return pk_at(args->extras, input - 1);
}

unsigned readable_extras(const matmul_job *job) {
    unsigned readable = 0;
    for (int input = 1; input <= job->args.extras.count; input++) {
        const pk_operand x = operand_at(job, program_input(&job->args, input), &(block_bounds){0});
        readable |= (unsigned)(x.dtype == PK_REAL && x.col_stride == 1) << input;
    }
    return readable;
}

static void run_epilogue(const matmul_job *job, const block_bounds *at, matrix product) {
    const pk_matmul_args *args = &job->args;
    pk_operand outs[PK_MAX_OUTPUTS], ins[PK_MAX_INPUTS];
    for (int i = 0; i < args->outs.count; i++) outs[i] = operand_at(job, pk_at(args->outs, i), at);
    ins[0] = as_operand(product);
    for (int input = 1; input <= args->extras.count; input++)
        ins[input] = operand_at(job, program_input(args, input), at);
    map_block(&job->epilogue.rest, at->rows, at->cols, outs + job->epilogue.first_out, ins);
}

/* Has `p` read `a` from scratch, packed or widened. */
static void pack_or_widen_a(const matmul_job *job, gemm_block *p, pk_operand a, int worker) {
    real *scratch = job->packed_a + worker * job->plan.packed_a_size;
    if (job->plan.pack_a) {
        gemm_pack_a(scratch, a, p->rows, p->depth);
        p->a = (matrix){scratch, 1, PACK_MR};
        p->a_panel_stride = packed_a_panel_size(p->depth);
    } else {
        p->a = (matrix){scratch, odd_lines(p->depth), 1};
        const pk_operand widened = as_operand(p->a);
        pk_copy_block(&widened, &a, p->rows, p->depth);
    }
}

/* `rows` by `cols` of x, or nothing if it is broadcast or neither axis has unit stride. */
static prefetch_region region_of(pk_operand x, int64_t rows, int64_t cols) {
    const int64_t size = (int64_t)pk_itemsize(x.dtype);
    const uintptr_t first = (uintptr_t)x.data;
    if (!x.row_stride || !x.col_stride || rows <= 0) return (prefetch_region){0};
    if (x.col_stride == 1) return (prefetch_region){first, rows, cols * size, x.row_stride * size};
    if (x.row_stride == 1) return (prefetch_region){first, cols, rows * size, x.col_stride * size};
    return (prefetch_region){0};
}

/* The blocks of a pass each fetch a part of the next pass's block of b. */
static prefetch_region part_of_b(const matmul_job *job, const block_bounds *at, int64_t m_block) {
    prefetch_region b = region_of(b_at(job, at), at->depth, at->cols);
    if (job->plan.b_access == B_SHARED)
        b = region_of(as_operand((matrix){shared_b_at(job, at), NR, 1}),
                      at->depth * ceil_div(at->cols, NR), NR);
    const int64_t each = count_blocks(b.runs, job->plan.m_blocks);
    b.run += m_block * each * b.spacing, b.runs = imin(each, b.runs - m_block * each);
    return b;
}

/* Lists the memory that the block after this one needs, and returns the end of the list. It looks
 * no further than the thread's share, since that would take lines from another core. */
static prefetch_region *list_upcoming(prefetch_region *list, const matmul_job *job,
                                      block_place place, int worker) {
    const matmul_plan *plan = &job->plan;
    const block_place next_pass = place.pass + 1 < plan->passes
                                      ? (block_place){place.strip, place.pass + 1, 0}
                                      : (block_place){place.strip + 1, 0, 0};
    const int64_t strips = imin(plan->strips_per_wave, plan->strips - job->first_strip);
    const bool is_last_pass =
        (next_pass.strip - job->first_strip) * plan->threads >= strips * (worker + 1) &&
        !next_pass.pass;
    const bool is_last_block = place.m_block + 1 == plan->m_blocks;
    if (is_last_pass && is_last_block) return list;
    const block_bounds later = is_last_pass ? (block_bounds){0} : bounds_of(plan, next_pass);
    const block_bounds next =
        is_last_block ? later
                      : bounds_of(plan, (block_place){place.strip, place.pass, place.m_block + 1});
    *list++ = region_of(a_at(job, &next), next.rows, next.depth);
    const pk_matmul_args *args = &job->args;
    const bool finishes = next.first_term + next.depth == plan->k;
    for (int i = 0; i < (finishes ? args->outs.count : !plan->tiles); i++)
        *list++ = region_of(operand_at(job, pk_at(args->outs, i), &next), next.rows, next.cols);
    for (int i = 0; finishes && i < args->extras.count; i++)
        *list++ = region_of(operand_at(job, pk_at(args->extras, i), &next), next.rows, next.cols);
    if (!is_last_pass && plan->k_step == plan->kc) *list++ = part_of_b(job, &later, place.m_block);
    return list;
}

/* Drops the empty regions, and finds a rate that covers the others before block `p` ends. */
static prefetcher start_prefetcher(prefetch_region *list, prefetch_region *end,
                                   const gemm_block *p) {
    prefetch_region *kept = list;
    int64_t lines = 0;
    for (const prefetch_region *it = list; it < end; it++) {
        if (it->runs <= 0) continue;
        lines += it->runs * (it->run_bytes / CACHE_LINE_BYTES + 1);
        *kept++ = *it;
    }
    if (!lines) return (prefetcher){0};
    const int64_t intervals =
        count_blocks(p->rows, MR) * count_blocks(p->cols, NR) * (p->depth / PREFETCH_INTERVAL);
    return (prefetcher){0, 0, list, kept - 1,
                        (int)imin(PREFETCH_INTERVAL, 2 + lines / (intervals + 1))};
}

/* Where a block keeps its sums. */
static inline matrix sums_of(const matmul_job *job, block_place place, const block_bounds *at,
                             int worker) {
    const matmul_plan *plan = &job->plan;
    if (!plan->tiles) return as_matrix(operand_at(job, pk_at(job->args.outs, 0), at));
    const int64_t tile = plan->passes > 1 ? number_of(job, place) : worker;
    return (matrix){job->tiles + tile * plan->tile_size, plan->tile_stride, 1};
}

/* `packed_b` is NULL unless the task has packed b. */
static void run_block(const matmul_job *job, block_place place, real *packed_b, int worker) {
    const matmul_plan *plan = &job->plan;
    const block_bounds at = bounds_of(plan, place);
    if (at.rows <= 0) return;
    const pk_operand a = a_at(job, &at), b = b_at(job, &at);
    gemm_block p;
    p.rows = at.rows, p.cols = at.cols, p.depth = at.depth;
    p.a = as_matrix(a), p.b = as_matrix(b), p.c = sums_of(job, place, &at, worker);
    p.a_panel_stride = 0, p.b_panel_stride = NR, p.n_links = 0;
    p.accumulate = job->accumulates || place.pass > 0, p.from_memory = plan->prefetch;
    p.upcoming = NULL;
    prefetch_region regions[MAX_REGIONS];
    prefetcher upcoming;
    if (plan->prefetch && at.rows >= 4) {
        upcoming = start_prefetcher(regions, list_upcoming(regions, job, place, worker), &p);
        p.upcoming = &upcoming;
    }
    if (plan->b_access == B_SHARED) packed_b = shared_b_at(job, &at);
    if (packed_b) p.b = (matrix){packed_b, NR, 1}, p.b_panel_stride = NR * at.depth;
    if (plan->packed_a_size) pack_or_widen_a(job, &p, a, worker);

    int64_t left = at.depth;
    for (p.depth = plan->k_step; left > p.depth; left -= p.depth) {
        gemm_macrokernel(&p);
        p.a = submatrix(p.a, 0, p.depth), p.b = submatrix(p.b, p.depth, 0), p.accumulate = true;
    }
    p.depth = left;
    const bool last_pass = place.pass + 1 == plan->passes;
    for (; last_pass && p.n_links < job->epilogue.n_links; p.n_links++) {
        const pk_link link = job->epilogue.links[p.n_links];
        p.links[p.n_links].kind = link.kind;
        if (link.kind == PK_LINK_RELU) continue;
        p.links[p.n_links].other =
            as_matrix(operand_at(job, program_input(&job->args, link.other), &at));
    }
    if (plan->b_access == B_SKINNY)
        gemm_skinny(&p, b);
    else if (plan->b_access == B_STREAMED)
        gemv(&p, b);
    else
        gemm_macrokernel(&p);
    if (last_pass && job->epilogue.rest.n_outputs) run_epilogue(job, &at, p.c);
}

static void pack_and_run_strip(const matmul_job *job, block_place place, int worker) {
    real *packed_b = pk_thread_buffer();
    const block_bounds at = bounds_of(&job->plan, place);
    gemm_pack_b(packed_b, b_at(job, &at), at.depth, at.cols);
    for (; place.m_block < job->plan.m_blocks; place.m_block++)
        run_block(job, place, packed_b, worker);
}

void matmul_task(const matmul_job *job, block_place place, int worker) {
    if (job->plan.b_access == B_PACKED)
        pack_and_run_strip(job, place, worker);
    else
        run_block(job, place, NULL, worker);
}
