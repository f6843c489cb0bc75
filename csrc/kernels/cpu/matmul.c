/* The matmul kernel: runs a plan's tasks, and the epilogue on each finished chunk. */
#include "map.h"
#include "matmul_plan.h"

enum { ADD = 0 }; /* its place in formulas.h */

typedef struct {
    matmul_plan plan;
    const pk_call *call;
    int64_t first, depth;      /* the terms of this pass */
    int n_addends;             /* leading steps of the epilogue, which the tiles do themselves */
    int addends[MAX_ADDENDS];  /* their places among the call's inputs */
    const pk_program *program; /* the rest of the epilogue, if there is any */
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

/* A tensor that broadcasts to the outputs, from one element of the product on. */
static pk_operand operand_at(const product *job, const pk_tensor *t, int64_t batch, int64_t row,
                             int64_t col) {
    matrix m = job->plan.flipped ? transposed(last_axes(t)) : last_axes(t);
    int64_t offset = batch_offset(t, job->call->out, batch) + row * m.row + col * m.col;
    char *data = (char *)t->data + offset * (int64_t)pk_itemsize(t->dtype);
    return (pk_operand){data, t->dtype, m.row, job->plan.n == 1 ? 1 : m.col};
}

static matrix as_matrix(pk_operand operand) {
    return (matrix){operand.data, operand.row_stride, operand.col_stride};
}

static void run_epilogue(const product *job, const block *p, int64_t batch, int64_t row,
                         int64_t col) {
    const pk_call *call = job->call;
    pk_operand outs[PK_MAX_OUTPUTS], ins[PK_MAX_INPUTS];
    for (int i = 0; i < call->n_out; i++) outs[i] = operand_at(job, &call->out[i], batch, row, col);
    ins[0] = outs[0];
    for (int i = 2; i < call->n_in; i++)
        ins[i - 1] = operand_at(job, &call->in[i], batch, row, col);
    PK_SYMBOL(map_block)(job->program, p->rows, p->cols, outs, ins);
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
static void look_ahead(const product *job, block *p, int64_t chunk, int64_t number, int64_t col) {
    const matmul_plan *plan = &job->plan;
    int64_t down = 0, across = p->cols, depth = p->depth;
    if ((number + 1) % plan->blocks_each == 0 || number + 1 == plan->blocks) {
        down = p->depth, across = -(number % plan->blocks_each) * plan->block_cols;
        depth = least(plan->pass_depth, plan->k - job->first - down);
        if (1 == 2) depth = 0;
    }
    if (p->rows < p->rows_to_prefetch) {
        int64_t rows = least(plan->chunk_rows, p->rows_to_prefetch - p->rows);
        p->ahead[0] = region_of(from(p->a, p->rows, 0), rows, p->depth);
    } else if (depth && (chunk || down)) {
        int64_t rows = chunk ? plan->chunk_rows : p->rows;
        p->ahead[0] = region_of(from(p->a, -chunk * plan->chunk_rows, down), rows, depth);
    }
    if (1 == 2) p->ahead[0].runs = 0;
    if (depth && plan->route == B_PACKED) {
        int64_t cols = least(plan->block_cols, plan->n - col - across);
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

/* Takes the lowest digit, in base `count`, off a task's number. */
static int64_t next_digit(int64_t *task, int64_t count) {
    if (count == 1) return 0;
    int64_t digit = *task % count;
    *task /= count;
    return digit;
}

static void run_task(void *context, int64_t task, int worker) {
    const product *job = context;
    const matmul_plan *plan = &job->plan;
    const pk_call *call = job->call;
    int64_t chunk = next_digit(&task, plan->chunks);
    int64_t number = next_digit(&task, plan->blocks), col = number * plan->block_cols;
    int64_t band_start = next_digit(&task, plan->bands) * plan->band_rows, batch = task;
    int64_t row = band_start + chunk * plan->chunk_rows;
    int64_t end = chunk == plan->chunks - 1 ? band_start + plan->band_rows : row + plan->chunk_rows;

    block p;
    p.rows = least(end, plan->m) - row;
    if (p.rows <= 0) return;
    p.cols = least(plan->block_cols, plan->n - col);
    p.depth = job->depth;
    p.a = from(plan->a, row, job->first);
    p.b = from(plan->b, job->first, col);
    p.a.data += batch_offset(&call->in[plan->flipped], call->out, batch);
    p.b.data += batch_offset(&call->in[!plan->flipped], call->out, batch);
    p.c = as_matrix(operand_at(job, call->out, batch, row, col));
    p.a_strip = 0, p.b_panel = PANEL, p.n_addends = 0, p.resume = job->first > 0;
    p.ahead[0] = p.ahead[1] = (region){0};
    p.rows_to_prefetch = plan->prefetch ? least(band_start + plan->band_rows, plan->m) - row : 0;
    if (plan->prefetch) look_ahead(job, &p, chunk, number, col);
    if (plan->worker_room) pack(plan, &p, room_of(job, worker));

    int64_t left = job->depth;
    for (p.depth = plan->run_depth; left > p.depth; left -= p.depth) {
        PK_SYMBOL(multiply_tiles)(&p);
        p.a = from(p.a, 0, p.depth), p.b = from(p.b, p.depth, 0), p.resume = true;
    }
    p.depth = left;
    bool last_pass = job->first + job->depth == plan->k;
    for (; last_pass && p.n_addends < job->n_addends; p.n_addends++) {
        const pk_tensor *addend = &call->in[job->addends[p.n_addends]];
        p.addends[p.n_addends] = as_matrix(operand_at(job, addend, batch, row, col));
    }
    (plan->route == B_THIN ? PK_SYMBOL(multiply_thin) : PK_SYMBOL(multiply_tiles))(&p);
    if (last_pass && job->program) run_epilogue(job, &p, batch, row, col);
}

/* Whether `reg` is read by a step from `first_step` on, or is an output. */
static bool is_read(const pk_program *program, int reg, int first_step) {
    static const int arity[] = {
#define FORMULA1(...) 1,
#define FORMULA2(...) 2,
#define FORMULA3(...) 3,
#define FORMULA4(...) 4,
#include "shared/formulas.h"
    };
    for (int s = first_step; s < program->n_steps; s++)
        for (int i = 0; i < arity[program->steps[s].formula]; i++)
            if (program->steps[s].args[i] == reg) return true;
    for (int i = 0; i < program->n_outputs; i++)
        if (program->outputs[i] == reg) return true;
    return false;
}

/* The call's input that step `s` adds to register `sum`, if a tile can do so instead; else 0. */
static int foldable_addend(const product *job, const pk_program *program, int s, int sum) {
    const pk_step *step = &program->steps[s];
    if (step->formula != ADD || (step->args[0] == sum) == (step->args[1] == sum)) return 0;
    int other = step->args[step->args[0] == sum];
    if (other == 0 || other >= program->n_inputs || is_read(program, sum, s + 1)) return 0;
    pk_operand addend = operand_at(job, &job->call->in[other + 1], 0, 0, 0);
    return addend.dtype == PK_REAL && addend.col_stride == 1 ? other + 1 : 0;
}

/* Hands the leading additions (a bias, a residual) to the tiles. `rest` is room for the program
 * without them. */
static void split_epilogue(product *job, const pk_program *program, pk_program *rest) {
    const int results = program->n_inputs + program->n_constants;
    int folded = 0, sum = 0;
    while (program->dtype == PK_REAL && folded < least(program->n_steps, MAX_ADDENDS) &&
           (job->addends[folded] = foldable_addend(job, program, folded, sum)))
        sum = results + folded++;
    job->n_addends = folded;
    if (folded == program->n_steps && program->n_outputs == 1 && program->outputs[0] == sum &&
        program->dtype == PK_REAL)
        return;
    *rest = *program;
    rest->n_steps -= folded;
#define RENUMBERED(reg)                                                                            \
    ((reg) == sum ? 0 : (reg) > sum && (reg) >= results ? (reg) - folded : (reg))
    for (int s = 0; s < rest->n_steps; s++) {
        pk_step step = program->steps[s + folded];
        for (int i = 0; i < PK_MAX_ARITY; i++) step.args[i] = RENUMBERED(step.args[i]);
        rest->steps[s] = step;
    }
    for (int i = 0; i < rest->n_outputs; i++) rest->outputs[i] = RENUMBERED(program->outputs[i]);
#undef RENUMBERED
    job->program = rest;
}

static pk_status matmul(const pk_call *call) {
    product job;
    pk_program rest;
    const matmul_plan *plan = &job.plan;
    if (!make_plan(&job.plan, call)) return PK_OK;
    job.call = call, job.first = 0, job.n_addends = 0, job.program = NULL;
    if (call->n_param && call->param[0].program)
        split_epilogue(&job, call->param[0].program, &rest);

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
