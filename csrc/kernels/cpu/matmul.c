/* The matmul kernel: runs a plan's tasks, and the epilogue on each finished chunk. */
#include "map.h"
#include "matmul_epilogue.h"
#include "matmul_plan.h"

typedef struct {
    matmul_plan plan;
    const pk_call *call;
    int64_t first, depth; /* the terms of this pass */
    epilogue after;
} product;

/* The start of each worker's scratch. */
typedef struct {
    const real *source;
    int64_t cols;
} packed_note;

static int64_t batch_offset(const pk_tensor *t, const pk_tensor *out, int64_t batch) {
    int64_t offset = 0;
    for (int d = out->rank - 3, own = t->rank - 3; own >= 0 && batch; d--, own--) {
        if (t->shape[own] > 1) offset += batch % out->shape[d] * t->strides[own];
        batch /= out->shape[d];
    }
    return offset;
}

/* A tensor that broadcasts to the outputs, from a task's first element on. */
static pk_operand operand_at(const product *job, const pk_tensor *t, const place *at) {
    matrix m = job->plan.flipped ? transposed(last_axes(t)) : last_axes(t);
    int64_t offset = batch_offset(t, job->call->out, at->batch) + at->row * m.row + at->col * m.col;
    char *data = (char *)t->data + offset * (int64_t)pk_itemsize(t->dtype);
    return (pk_operand){data, t->dtype, m.row, job->plan.n == 1 ? 1 : m.col};
}

static matrix as_matrix(pk_operand operand) {
    return (matrix){operand.data, operand.row_stride, operand.col_stride};
}

static void run_epilogue(const product *job, const place *at) {
    const pk_call *call = job->call;
    pk_operand outs[PK_MAX_OUTPUTS], ins[PK_MAX_INPUTS];
    for (int i = 0; i < call->n_out; i++) outs[i] = operand_at(job, &call->out[i], at);
    ins[0] = outs[0];
    for (int i = 2; i < call->n_in; i++) ins[i - 1] = operand_at(job, &call->in[i], at);
    PK_SYMBOL(map_block)(&job->after.rest, at->rows, at->cols, outs, ins);
}

static void pack(const matmul_plan *plan, block *p, real *room) {
    packed_note *note = (packed_note *)room;
    room += LINE;
    if (plan->route == B_PACKED) {
        if (note->source != p->b.data || note->cols != p->cols) {
            *note = (packed_note){p->b.data, p->cols};
            PK_SYMBOL(pack_b)(room, p->b, p->depth, p->cols);
        }
        p->b = (matrix){room, PANEL, 1};
        p->b_panel = PANEL * p->depth;
    }
    if (plan->pack_a) {
        PK_SYMBOL(pack_a)(room + plan->b_room, p->a, p->rows, p->depth);
        p->a = (matrix){room + plan->b_room, 1, PACKED_STRIP};
        p->a_strip = packed_strip_size(p->depth);
    }
}

/* The memory of a `rows` by `cols` corner of m, if that lies in runs. */
static region region_of(matrix m, int64_t rows, int64_t cols) {
    const int64_t size = sizeof(real);
    if (m.col == 1) return (region){(uintptr_t)m.data, rows, cols * size, m.row * size};
    if (m.row == 1) return (region){(uintptr_t)m.data, cols, rows * size, m.col * size};
    return (region){0};
}

/* Each chunk prefetches the next chunk of `a`, and its part of the block of b that comes next in
 * this thread's share: the one beside this, or else the first of the next pass. */
static void look_ahead(const product *job, const place *at, block *p) {
    const matmul_plan *plan = &job->plan;
    const int64_t chunk = at->chunk, number = at->block;
    p->rows_to_prefetch = at->rows_left;
    int64_t down = 0, across = p->cols, depth = p->depth;
    if ((number + 1) % plan->blocks_each == 0 || number + 1 == plan->blocks) {
        down = p->depth, across = -(number % plan->blocks_each) * plan->block_cols;
        depth = least(plan->pass_depth, plan->k - job->first - down);
    }
    if (p->rows < p->rows_to_prefetch) {
        int64_t rows = least(plan->chunk_rows, p->rows_to_prefetch - p->rows);
        p->ahead[0] = region_of(from(p->a, p->rows, 0), rows, p->depth);
    } else if (depth && (chunk || down)) {
        int64_t rows = chunk ? plan->chunk_rows : p->rows;
        p->ahead[0] = region_of(from(p->a, -chunk * plan->chunk_rows, down), rows, depth);
    }
    if (depth && plan->route == B_PACKED) {
        int64_t cols = least(plan->block_cols, plan->n - at->col - across);
        region b = region_of(from(p->b, down, across), depth, cols);
        int64_t each = parts(b.runs, plan->chunks);
        b.run += chunk * each * b.spacing;
        b.runs = least(each, b.runs - chunk * each);
        p->ahead[1] = b;
    }
    /* Enough to finish within the chunk. */
    int64_t lines = 0, gaps = parts(p->rows, STRIP) * (p->cols / PANEL) * (p->depth / PREFETCH_GAP);
    for (int i = 0; i < 2; i++) lines += p->ahead[i].runs * (p->ahead[i].run_bytes / 64 + 1);
    p->lines_a_gap = (int)least(PREFETCH_GAP, 3 + lines / (gaps + 1));
}

static real *room_of(const product *job, int worker) {
    return (real *)job->call->scratch + worker * job->plan.worker_room;
}

/* A task's block, up to its addends. */
static void find_block(const product *job, const place *at, block *p) {
    const matmul_plan *plan = &job->plan;
    const pk_call *call = job->call;
    p->rows = at->rows, p->cols = at->cols, p->depth = job->depth;
    p->a = from(plan->a, at->row, job->first);
    p->b = from(plan->b, job->first, at->col);
    p->a.data += batch_offset(&call->in[plan->flipped], call->out, at->batch);
    p->b.data += batch_offset(&call->in[!plan->flipped], call->out, at->batch);
    p->c = as_matrix(operand_at(job, call->out, at));
    p->a_strip = 0, p->b_panel = PANEL, p->n_addends = 0, p->resume = job->first > 0;
    p->ahead[0] = p->ahead[1] = (region){0};
    p->rows_to_prefetch = 0;
}

static void run_task(void *context, int64_t task, int worker) {
    const product *job = context;
    const matmul_plan *plan = &job->plan;
    const place at = place_of(plan, task);
    if (at.rows <= 0) return;
    block p;
    find_block(job, &at, &p);
    if (plan->prefetch) look_ahead(job, &at, &p);
    if (plan->worker_room) pack(plan, &p, room_of(job, worker));

    int64_t left = job->depth;
    for (p.depth = plan->run_depth; left > p.depth; left -= p.depth) {
        PK_SYMBOL(multiply_tiles)(&p);
        p.a = from(p.a, 0, p.depth), p.b = from(p.b, p.depth, 0), p.resume = true;
    }
    p.depth = left;
    const bool last_pass = job->first + job->depth == plan->k;
    for (; last_pass && p.n_addends < job->after.n_addends; p.n_addends++) {
        const pk_tensor *addend = &job->call->in[job->after.addends[p.n_addends] + 1];
        p.addends[p.n_addends] = as_matrix(operand_at(job, addend, &at));
    }
    (plan->route == B_THIN ? PK_SYMBOL(multiply_thin) : PK_SYMBOL(multiply_tiles))(&p);
    if (last_pass && job->after.has_rest) run_epilogue(job, &at);
}

static pk_status matmul(const pk_call *call) {
    product job;
    const matmul_plan *plan = &job.plan;
    if (!make_plan(&job.plan, call)) return PK_OK;
    job.call = call, job.first = 0;
    unsigned addable = 0;
    for (int i = 2; i < call->n_in; i++) {
        pk_operand extra = operand_at(&job, &call->in[i], &(place){0});
        addable |= (unsigned)(extra.dtype == PK_REAL && extra.col_stride == 1) << (i - 1);
    }
    split_epilogue(&job.after, call->n_param ? call->param[0].program : NULL, addable);

    int64_t tasks = plan->batches * plan->bands * plan->blocks * plan->chunks;
    do {
        job.depth = least(plan->pass_depth, plan->k - job.first);
        for (int worker = 0; plan->route == B_PACKED && worker < plan->threads; worker++)
            *(packed_note *)room_of(&job, worker) = (packed_note){NULL, 0};
        pk_parallel(plan->threads, tasks, run_task, &job);
        job.first += job.depth;
    } while (job.first < plan->k);
    return PK_OK;
}

static size_t matmul_scratch(const pk_call *call) {
    matmul_plan p;
    return make_plan(&p, call) ? p.threads * p.worker_room * sizeof(real) : 0;
}

const pk_kernel PK_SYMBOL(matmul) = {matmul, matmul_scratch};
