/* Assigns or adds to the elements or rows that indices name. Each element of the result belongs to
 * one task, which takes the indices in order. So repeated indices need no atomics, and the result
 * does not depend on the split. */
#include "indices.h"

typedef enum { ASSIGN, ADD_FLOATS, ADD_INTEGERS } scatter_kind;

typedef struct {
    scatter_kind kind;
    pk_tensor out, indices, values;
    int64_t blocks, owners; /* the parts of the columns and of the rows; 0 unless whole rows move */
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

enum { BATCH = 256 };

/* A row goes with the page in which it starts. A CPU prefetches within a page, so two threads that
 * wrote to one would take its cache lines from each other. Fibonacci hashing spreads both a run of
 * pages and pages with a stride evenly. */
static inline int64_t owner_of(int64_t offset, int64_t owners) {
    const uint32_t hash = (uint32_t)((uint64_t)offset / PAGE_REALS * 0x9E3779B97F4A7C15u >> 32);
    return (int64_t)(hash * (uint64_t)owners >> 32);
}

/* A task has one block of the columns of one owner's rows. It first picks those rows out of a batch
 * of indices, with no branch that would often be mispredicted. */
PK_INLINE void scatter_rows_of(scatter_kind kind, bool narrow, const scatter_job *job,
                               int64_t task) {
    const pk_tensor out = with_dtype_known(&job->out, narrow), indices = job->indices;
    const pk_tensor values = with_dtype_known(&job->values, narrow);
    const int64_t owners = job->owners, blocks = job->blocks, width = indices.shape[2];
    const int64_t owner = task % owners, block = task / owners % blocks;
    const int64_t outer = task / owners / blocks, lines = ceil_div(width, LINE_REALS);
    const int64_t first = lines * block / blocks * LINE_REALS;
    const int64_t count = imin(lines * (block + 1) / blocks * LINE_REALS, width) - first;
    const pk_floats to = elements_at(&out, outer, 0, first);
    const pk_floats from = elements_at(&values, outer, 0, first);
    const int64_t *index = (const int64_t *)indices.data + offset_of(&indices, outer, 0, 0);
    const int64_t picks = indices.shape[1], step = indices.strides[1];
    const bool prefetches = exceeds_cache(&out);
    if (owners == 1 && !prefetches) {
        for (int64_t at = 0; at < picks; at++)
            put(kind, pk_floats_from(to, row_offset(&out, index[at * step])),
                pk_floats_from(from, at * values.strides[1]), count);
        return;
    }
    int64_t sources[BATCH], targets[BATCH];
    for (int64_t at = 0; at < picks;) {
        int64_t owned = 0;
        for (const int64_t stop = imin(at + BATCH, picks); at < stop; at++) {
            const int64_t target = row_offset(&out, index[at * step]);
            sources[owned] = at * values.strides[1], targets[owned] = target;
            owned += owner_of(target, owners) == owner;
        }
        for (int64_t i = 0; i < owned; i++) {
            if (prefetches && i + ROWS_AHEAD < owned)
                prefetch_row(pk_floats_from(to, targets[i + ROWS_AHEAD]), count);
            put(kind, pk_floats_from(to, targets[i]), pk_floats_from(from, sources[i]), count);
        }
    }
}

PK_INLINE void scatter_range_of(scatter_kind kind, bool narrow, const scatter_job *job,
                                int64_t begin, int64_t end) {
    if (!job->owners)
        scatter_lines_of(kind, narrow, job, begin, end);
    else
        for (int64_t task = begin; task < end; task++) scatter_rows_of(kind, narrow, job, task);
}

static void scatter_range(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const scatter_job *job = context;
    if (either_narrow(&job->out, &job->values))
        scatter_range_of(job->kind, true, job, begin, end);
    else if (job->kind == ASSIGN)
        scatter_range_of(ASSIGN, false, job, begin, end);
    else if (job->kind == ADD_FLOATS)
        scatter_range_of(ADD_FLOATS, false, job, begin, end);
    else
        scatter_range_of(ADD_INTEGERS, false, job, begin, end);
}

static pk_status check_and_scatter(scatter_job job, int64_t low, int threads, pk_fault *fault) {
    const int64_t *shape = job.indices.shape, rows = job.out.shape[1];
    if (!check_indices(&job.indices, low, rows, threads, fault)) return PK_BAD_INDEX;
    if (!moves_rows(&job.indices, &job.out, &job.values)) {
        for_ranges(threads, shape[0] * shape[2], 16, 4.0 * shape[1], scatter_range, &job);
        return PK_OK;
    }
    /* Every owner reads all the indices, and the CPU prefetches the short rows of the others too.
     * So there is little to share unless rows are long or must come from memory. */
    const bool shares_well = shape[2] >= 8 * LINE_REALS || exceeds_cache(&job.out);
    const double cycles = (shares_well ? 0.1 : 0.02) * shape[1] * shape[2];
    const int64_t parts = ceil_div(pk_threads_for(threads, cycles * shape[0]), shape[0]);
    const int64_t pages = imin(imin(rows, shape[1]), ceil_div(rows * shape[2], PAGE_REALS));
    /* Columns divide evenly however often an index repeats, so rows of several pages are cut. */
    job.blocks = imax(imin(parts, shape[2] / PAGE_REALS), 1);
    job.owners = imin(parts / job.blocks, pages);
    const int64_t tasks = job.owners * job.blocks;
    for_ranges(threads, shape[0] * tasks, 1, cycles / tasks, scatter_range, &job);
    return PK_OK;
}

static pk_status scatter(const pk_scatter_args *args) {
    if (pk_size(args->indices) == 0) return PK_OK;
    const scatter_job job = {ASSIGN, *args->out, *args->indices, *args->values, 0, 0};
    const int64_t low = args->from_end ? -args->out->shape[1] : 0;
    return check_and_scatter(job, low, args->threads, args->fault);
}

static pk_status gather_grad(const pk_gather_grad_args *args) {
    if (pk_size(args->indices) == 0) return PK_OK;
    const scatter_kind kind = args->dx->dtype == PK_I64 ? ADD_INTEGERS : ADD_FLOATS;
    const scatter_job job = {kind, *args->dx, *args->indices, *args->g, 0, 0};
    return check_and_scatter(job, -args->dx->shape[1], args->threads, args->fault);
}

static pk_status embedding_grad(const pk_embedding_grad_args *args) {
    if (pk_size(args->ids) == 0) return PK_OK;
    const pk_tensor ids = for_each_column(args->ids, args->g->shape[1]);
    const scatter_job job = {ADD_FLOATS, as_one_table(args->dtable), ids, as_one_table(args->g), 0,
                             0};
    return check_and_scatter(job, 0, args->threads, args->fault);
}

PK_KERNEL(scatter, scatter)
PK_KERNEL(gather_grad, gather_grad)
PK_KERNEL(embedding_grad, embedding_grad)

#if PK_ONCE_PER_ISA
PK_INT64_KERNEL(scatter, scatter)
PK_INT64_KERNEL(gather_grad, gather_grad)
#endif
