/* Assigns or adds to the elements or rows that indices name. Each element of the result belongs to
 * one task, which takes the indices in order. So repeated indices need no atomics, and the result
 * does not depend on the split. */
#include "indices.h"

typedef enum { ASSIGN, ADD_FLOATS, ADD_INTEGERS } scatter_kind;

typedef struct {
    scatter_kind kind;
    pk_tensor out, indices, values;
    int64_t blocks, owners; /* where whole rows move, the parts of the columns and of the rows */
} scatter_job;

PK_INLINE void put(scatter_kind kind, pk_floats to, pk_floats from, int64_t count) {
    if (kind == ASSIGN) move_floats(to, from, count);
    if (kind == ADD_FLOATS) add_floats(to.data, from, count);
    if (PK_ONCE_PER_ISA && kind == ADD_INTEGERS) /* unsigned, so that an overflow wraps */
        for (int64_t i = 0; i < count; i++) ((uint64_t *)to.data)[i] += ((uint64_t *)from.data)[i];
}

/* `kind` and `narrow` are constants. */
PK_INLINE void scatter_lines_of(scatter_kind kind, bool narrow, const scatter_job *job,
                                int64_t begin, int64_t end) {
    const pk_tensor out = with_dtype_known(&job->out, narrow), indices = job->indices;
    const pk_tensor values = with_dtype_known(&job->values, narrow);
    for (line_group lines; begin < end; begin += lines.count) {
        lines = line_group_at(begin, end, indices.shape[2], INT64_MAX);
        if (lines.count == 1) {
            for (int64_t at = 0; at < indices.shape[1]; at++) {
                const int64_t index = index_at(&indices, lines.outer, at, lines.inner);
                put(kind, elements_at(&out, lines.outer, index, lines.inner),
                    elements_at(&values, lines.outer, at, lines.inner), 1);
            }
            continue;
        }
        for (int64_t at = 0; at < indices.shape[1]; at++)
            for (int64_t inner = lines.inner; inner < lines.inner + lines.count; inner++) {
                const int64_t index = index_at(&indices, lines.outer, at, inner);
                put(kind, elements_at(&out, lines.outer, index, inner),
                    elements_at(&values, lines.outer, at, inner), 1);
            }
    }
}

static void scatter_lines(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const scatter_job *job = context;
    if (either_narrow(&job->out, &job->values))
        scatter_lines_of(job->kind, true, job, begin, end);
    else if (job->kind == ASSIGN)
        scatter_lines_of(ASSIGN, false, job, begin, end);
    else if (job->kind == ADD_FLOATS)
        scatter_lines_of(ADD_FLOATS, false, job, begin, end);
    else
        scatter_lines_of(ADD_INTEGERS, false, job, begin, end);
}

enum { LINE = CACHE_LINE_BYTES / sizeof(real), LEAST_COLUMNS = 128, BATCH = 256 };

/* Fibonacci hashing spreads both a run of ids and ids with a stride evenly. It goes by the cache
 * line in which the row starts, so that short rows that share one have one owner. */
static inline int64_t owner_of(int64_t offset, int64_t owners) {
    const uint32_t hash = (uint32_t)((uint64_t)offset / LINE * 0x9E3779B97F4A7C15u >> 32);
    return (int64_t)(hash * (uint64_t)owners >> 32);
}

/* One block of the columns of the rows that `owner` owns. It first picks those out of a batch of
 * indices, with no branch that would often be mispredicted. */
static void scatter_owned_rows(const scatter_job *job, int64_t outer, int64_t block,
                               int64_t owner) {
    const pk_tensor out = job->out, indices = job->indices, values = job->values;
    const int64_t width = indices.shape[2], lines = ceil_div(width, LINE), owners = job->owners;
    const int64_t first = lines * block / job->blocks * LINE;
    const int64_t count = imin(lines * (block + 1) / job->blocks * LINE, width) - first;
    int64_t positions[BATCH], rows[BATCH];
    for (int64_t at = 0; at < indices.shape[1];) {
        int64_t owned = 0;
        for (; at < indices.shape[1] && owned < BATCH; at++) {
            const int64_t index = index_at(&indices, outer, at, 0);
            const int64_t row = index < 0 ? index + out.shape[1] : index;
            positions[owned] = at, rows[owned] = row;
            owned += owners == 1 || owner_of(row * width, owners) == owner;
        }
        for (int64_t i = 0; i < owned; i++) {
            const int64_t ahead = rows[imin(i + ROWS_AHEAD, owned - 1)];
            prefetch_row(elements_at(&out, outer, ahead, first), count);
            put(job->kind, elements_at(&out, outer, rows[i], first),
                elements_at(&values, outer, positions[i], first), count);
        }
    }
}

static void scatter_rows(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const scatter_job *job = context;
    for (int64_t task = begin; task < end; task++) {
        const int64_t part = task / job->owners;
        scatter_owned_rows(job, part / job->blocks, part % job->blocks, task % job->owners);
    }
}

static pk_status check_and_scatter(scatter_job job, int64_t low, int threads, pk_fault *fault) {
    const int64_t *shape = job.indices.shape;
    if (!check_indices(&job.indices, low, job.out.shape[1], threads, fault)) return PK_BAD_INDEX;
    if (!moves_rows(&job.indices, &job.out, &job.values)) {
        for_ranges(threads, shape[0] * shape[2], 16, 4.0 * shape[1], scatter_lines, &job);
        return PK_OK;
    }
    /* Columns divide evenly however often an index repeats, so wide rows are cut first. */
    const double cycles = shape[1] * (10 + 0.3 * shape[2]);
    const int64_t parts = ceil_div(pk_threads_for(threads, cycles * shape[0]), shape[0]);
    job.blocks = imax(imin(shape[2] / LEAST_COLUMNS, parts), 1);
    while (parts % job.blocks) job.blocks--;
    job.owners = parts / job.blocks;
    for_ranges(threads, shape[0] * parts, 1, cycles / parts, scatter_rows, &job);
    return PK_OK;
}

static pk_status scatter(const pk_scatter_args *args) {
    if (pk_size(args->indices) == 0) return PK_OK;
    const scatter_job job = {ASSIGN, *args->out, *args->indices, *args->values, 1, 1};
    const int64_t low = args->from_end ? -args->out->shape[1] : 0;
    return check_and_scatter(job, low, args->threads, args->fault);
}

static pk_status gather_grad(const pk_gather_grad_args *args) {
    if (pk_size(args->indices) == 0) return PK_OK;
    const scatter_kind kind = args->dx->dtype == PK_I64 ? ADD_INTEGERS : ADD_FLOATS;
    const scatter_job job = {kind, *args->dx, *args->indices, *args->g, 1, 1};
    return check_and_scatter(job, -args->dx->shape[1], args->threads, args->fault);
}

static pk_status embedding_grad(const pk_embedding_grad_args *args) {
    if (pk_size(args->ids) == 0) return PK_OK;
    const pk_tensor ids = for_each_column(args->ids, args->g->shape[1]);
    const scatter_job job = {ADD_FLOATS, as_one_table(args->dtable), ids, as_one_table(args->g), 1,
                             1};
    return check_and_scatter(job, 0, args->threads, args->fault);
}

PK_KERNEL(scatter, scatter)
PK_KERNEL(gather_grad, gather_grad)
PK_KERNEL(embedding_grad, embedding_grad)

#if PK_ONCE_PER_ISA
PK_INT64_KERNEL(scatter, scatter)
PK_INT64_KERNEL(gather_grad, gather_grad)
#endif
