/* Checks indices, and picks the elements or rows that they name. */
#include <stdatomic.h>

#include "indices.h"

typedef struct {
    pk_tensor indices;
    int64_t low, n;
    atomic_int_least64_t *first_bad; /* its position in row-major order */
} index_check;

/* Without its broadcast axes and those of one element, so that the last axis is a long one. */
static pk_tensor distinct_indices(const pk_tensor *indices) {
    pk_tensor kept = {indices->data, indices->dtype, 3, {1, 1, 1}, {0}};
    for (int from = 2, to = 2; from >= 0; from--)
        if (indices->shape[from] > 1 && indices->strides[from]) {
            kept.shape[to] = indices->shape[from];
            kept.strides[to--] = indices->strides[from];
        }
    return kept;
}

static const int64_t *address_of(const pk_tensor *indices, int64_t position) {
    const int64_t *shape = indices->shape, row = position / shape[2];
    return (const int64_t *)indices->data +
           offset_of(indices, row / shape[1], row % shape[1], position % shape[2]);
}

static void check_range(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const index_check *check = context;
    const pk_tensor *indices = &check->indices;
    const int64_t low = check->low, n = check->n, stride = indices->strides[2];
    for (line_group run; begin < end; begin += run.count) {
        run = line_group_at(begin, end, indices->shape[2], INT64_MAX);
        const int64_t *index = address_of(indices, begin);
        int64_t bad = 0, i = 0; /* a count has no early exit, and so vectorises */
        for (int64_t j = 0; j < run.count; j++)
            bad += (index[j * stride] < low) | (index[j * stride] >= n);
        if (!bad) continue;
        while (i < run.count - 1 && index[i * stride] >= low && index[i * stride] < n) i++;
        int_least64_t first = atomic_load(check->first_bad);
        while (begin + i < first &&
               !atomic_compare_exchange_weak(check->first_bad, &first, begin + i)) {
        }
        return;
    }
}

bool check_indices(const pk_tensor *indices, int64_t low, int64_t n, int threads, pk_fault *fault) {
    atomic_int_least64_t first_bad = INT64_MAX;
    const index_check check = {distinct_indices(indices), low, n, &first_bad};
    for_ranges(threads, pk_size(&check.indices), 8, 0.5, check_range, &check);
    if (first_bad == INT64_MAX) return true;
    *fault = (pk_fault){*address_of(&check.indices, first_bad), n};
    return false;
}

typedef struct {
    pk_tensor out, indices, x;
} gather_job;

/* The rows from `first` up to `last` of one outer position, which go to `out`. */
PK_INLINE void move_rows(pk_floats out, const pk_tensor *indices, const pk_tensor *x, int64_t outer,
                         int64_t first, int64_t last) {
    const int64_t *index = (const int64_t *)indices->data + offset_of(indices, outer, 0, 0);
    const int64_t step = indices->strides[1], width = indices->shape[2];
    const int64_t prefetched = exceeds_cache(x) ? last - ROWS_AHEAD : 0;
    const pk_floats table = elements_at(x, outer, 0, 0);
    for (int64_t at = first; at < last; at++) {
        if (at < prefetched)
            prefetch_row(pk_floats_from(table, row_offset(x, index[(at + ROWS_AHEAD) * step])),
                         width);
        move_floats(pk_floats_from(out, at * width),
                    pk_floats_from(table, row_offset(x, index[at * step])), width);
    }
}

/* A row is one (outer, j) pair of the indices. A constant width of 1 removes the inner loop. */
PK_INLINE void gather_rows_of(int64_t width, bool narrow, const gather_job *job, int64_t begin,
                              int64_t end) {
    const pk_tensor indices = job->indices, x = with_dtype_known(&job->x, narrow);
    const int64_t picks = indices.shape[1];
    const bool whole = width > 1 && moves_rows(&indices, &job->out, &x);
    const pk_floats all = narrow ? floats_of(&job->out) : reals_at(job->out.data);
    for (int64_t outer = begin / picks; outer * picks < end; outer++) {
        const int64_t first = imax(begin - outer * picks, 0),
                      last = imin(end - outer * picks, picks);
        const pk_floats out = pk_floats_from(all, outer * picks * width);
        if (whole) {
            move_rows(out, &indices, &x, outer, first, last);
            continue;
        }
        for (int64_t at = first; at < last; at++)
            for (int64_t inner = 0; inner < width; inner++)
                move_floats(pk_floats_from(out, at * width + inner),
                            elements_at(&x, outer, index_at(&indices, outer, at, inner), inner), 1);
    }
}

static void gather_rows(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const gather_job *job = context;
    if (either_narrow(&job->out, &job->x))
        gather_rows_of(job->indices.shape[2], true, job, begin, end);
    else if (job->indices.shape[2] == 1)
        gather_rows_of(1, false, job, begin, end);
    else
        gather_rows_of(job->indices.shape[2], false, job, begin, end);
}

static pk_status check_and_gather(gather_job job, int64_t low, int threads, pk_fault *fault) {
    const int64_t *shape = job.indices.shape;
    if (!check_indices(&job.indices, low, job.x.shape[1], threads, fault)) return PK_BAD_INDEX;
    const bool whole = moves_rows(&job.indices, &job.out, &job.x);
    const double cycles = whole ? 10 + 0.25 * shape[2] : 3 * shape[2];
    for_ranges(threads, shape[0] * shape[1], whole ? 1 : 16, cycles, gather_rows, &job);
    return PK_OK;
}

static pk_status gather(const pk_gather_args *args) {
    if (pk_size(args->indices) == 0) return PK_OK;
    const gather_job job = {*args->out, *args->indices, *args->x};
    return check_and_gather(job, -args->x->shape[1], args->threads, args->fault);
}

static pk_status embedding(const pk_embedding_args *args) {
    if (pk_size(args->ids) == 0) return PK_OK;
    const gather_job job = {as_one_table(args->out),
                            for_each_column(args->ids, args->out->shape[1]),
                            as_one_table(args->table)};
    return check_and_gather(job, 0, args->threads, args->fault);
}

PK_KERNEL(gather, gather)
PK_KERNEL(embedding, embedding)

#if PK_ONCE_PER_ISA
PK_INT64_KERNEL(gather, gather)
#endif
