/* The squared norm of a list of tensors, summed by chunks. Threads take whole chunks. */
#include "row_sums.h"
#include "shared/casts.h"

#if PK_ONCE_PER_ISA
typedef struct {
    pk_tensors tensors, rows; /* `rows` may be empty */
    double *chunk_sums;
} squares_job;

/* NULL unless tensor i holds only some rows of a table. */
static const int64_t *rows_of(const squares_job *job, int i) {
    return job->rows.count ? pk_at(job->rows, i)->data : NULL;
}

/* The chunks of tensor i that the threads share. One that holds only some rows has none. */
static int64_t chunks_in(const squares_job *job, int i) {
    return rows_of(job, i) ? 0 : ceil_div(pk_size(pk_at(job->tensors, i)), PK_SUM_CHUNK);
}

static int64_t total_chunks(const squares_job *job) {
    int64_t chunks = 0;
    for (int i = 0; i < job->tensors.count; i++) chunks += chunks_in(job, i);
    return chunks;
}

/* In float64, where the square of a float32 is exact and cannot overflow. */
PK_INLINE double square_at(int dtype, const void *data, int64_t i) {
    double value;
    pk_cast(PK_F64, &value, 0, dtype, data, i);
    return value * value;
}

/* `dtype` is a constant. */
PK_INLINE void add_squares_as(int dtype, double *restrict lanes, const void *restrict data,
                              int64_t at, int64_t n) {
    for (; n >= PK_SUM_LANES; n -= PK_SUM_LANES, at += PK_SUM_LANES) {
        NOT_UNROLLED for (int i = 0; i < PK_SUM_LANES; i++) lanes[i] +=
            square_at(dtype, data, at + i);
    }
    for (int i = 0; i < n; i++) lanes[i] += square_at(dtype, data, at + i);
}

/* Adds the squares of n elements, at most a chunk, from number `at` on, starting at lanes[0]. */
PK_INLINE void add_squares(double *lanes, const pk_tensor *t, int64_t at, int64_t n) {
    if (t->dtype == PK_F64) {
        add_squares_as(PK_F64, lanes, t->data, at, n);
    } else if (t->dtype == PK_F32) {
        add_squares_as(PK_F32, lanes, t->data, at, n);
    } else {
        float wide[PK_SUM_CHUNK]; /* the compiler vectorises two conversions badly in one loop */
        for (int64_t i = 0; i < n; i++)
            wide[i] = pk_from_bfloat16(((const pk_bfloat16 *)t->data)[at + i]);
        add_squares_as(PK_F32, lanes, wide, 0, n);
    }
}

static double total_of(const double *lanes) {
    row_sum sum;
    memcpy(&sum, lanes, sizeof sum);
    return row_total(sum);
}

static void sum_chunks(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const squares_job *job = context;
    double *sum = job->chunk_sums + begin;
    int64_t first, last;
    for (int i = 0; end > 0; i++) {
        const pk_tensor *t = pk_at(job->tensors, i);
        if (!take_overlap(chunks_in(job, i), &begin, &end, &first, &last)) continue;
        for (int64_t at = first * PK_SUM_CHUNK; at < last * PK_SUM_CHUNK; at += PK_SUM_CHUNK) {
            double lanes[PK_SUM_LANES] = {0};
            add_squares(lanes, t, at, imin(pk_size(t) - at, PK_SUM_CHUNK));
            *sum++ = total_of(lanes);
        }
    }
}

/* Each element goes to the chunk and the lane that it has in the whole table, whose zeros would
 * change no bit. */
static double plus_rows(double total, const pk_tensor *t, const int64_t *rows) {
    const int64_t count = t->shape[0], width = t->shape[1];
    double lanes[PK_SUM_LANES] = {0};
    uint64_t chunk = 0;
    for (int64_t i = 0; i < count; i++) {
        if (i + 1 < count && rows[i + 1] == rows[i]) continue;
        for (int64_t column = 0, n; column < width; column += n) {
            const uint64_t place = (uint64_t)rows[i] * width + column;
            const int64_t lane = place % PK_SUM_LANES, in_chunk = place % PK_SUM_CHUNK;
            if (place / PK_SUM_CHUNK != chunk) {
                total += total_of(lanes);
                memset(lanes, 0, sizeof lanes);
                chunk = place / PK_SUM_CHUNK;
            }
            n = imin(width - column, lane ? PK_SUM_LANES - lane : PK_SUM_CHUNK - in_chunk);
            add_squares(lanes + lane, t, i * width + column, n);
        }
    }
    return total + total_of(lanes);
}

static pk_status sum_all(const pk_tensor *out, squares_job job, int threads) {
    const int64_t chunks = total_chunks(&job);
    int64_t shared = 0;
    for (int i = 0; i < job.tensors.count; i++)
        shared += rows_of(&job, i) ? 0 : pk_size(pk_at(job.tensors, i));
    for_ranges(threads, chunks, 1, chunks ? 0.4 * shared / chunks : 0, sum_chunks, &job);
    double total = 0;
    for (int i = 0; i < job.tensors.count; i++) {
        if (rows_of(&job, i)) total = plus_rows(total, pk_at(job.tensors, i), rows_of(&job, i));
        for (int64_t left = chunks_in(&job, i); left; left--) total += *job.chunk_sums++;
    }
    *(double *)out->data = total;
    return PK_OK;
}

static pk_status sum_squares(const pk_sum_squares_args *args) {
    return sum_all(args->total, (squares_job){args->tensors, {0}, args->scratch}, args->threads);
}

static size_t sum_squares_scratch(const pk_sum_squares_args *args) {
    return total_chunks(&(squares_job){.tensors = args->tensors}) * sizeof(double);
}

static pk_status sum_row_squares(const pk_sum_row_squares_args *args) {
    return sum_all(args->total, (squares_job){args->tensors, args->rows, args->scratch},
                   args->threads);
}

static size_t sum_row_squares_scratch(const pk_sum_row_squares_args *args) {
    return total_chunks(&(squares_job){args->tensors, args->rows, NULL}) * sizeof(double);
}

PK_KERNEL_WITH_SCRATCH(sum_squares, sum_squares, sum_squares_scratch)
PK_KERNEL_WITH_SCRATCH(sum_row_squares, sum_row_squares, sum_row_squares_scratch)
#endif
