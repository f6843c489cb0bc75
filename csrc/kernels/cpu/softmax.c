/* Softmax, log-softmax and log-sum-exp along rows, and their gradients. */
#include "row_sums.h"
#include "scratch.h"
#include "storage.h"

/* A short row is one long chain of dependent steps. So rows go through each step in groups that fit
 * in L1, and the CPU overlaps their chains. */
enum { GROUP_ROWS = 16, GROUP_ELEMENTS = 1024 };

static int rows_in_group(int64_t n) {
    return n * GROUP_ROWS <= GROUP_ELEMENTS ? GROUP_ROWS : 1;
}

/* Exponentials wait for their sum in the output. A narrow output would round them twice, so each
 * thread then has scratch for a group of rows. */
static size_t terms_bytes(const pk_tensor *out) {
    const int64_t n = out->shape[1];
    scratch_allocator counter = {0};
    if (pk_is_narrow(floats_of(out))) scratch_alloc(&counter, rows_in_group(n) * n, sizeof(real));
    return counter.used;
}

static real *terms_of_thread(void *scratch, const pk_tensor *out, int worker) {
    const size_t bytes = terms_bytes(out);
    return bytes ? (real *)((char *)scratch + bytes * worker) : NULL;
}

PK_INLINE void scale_row(pk_floats out, const real *terms, real factor, int64_t n) {
    EACH_VEC(n, vec_set(out, at, vec_load_n(terms + at, lanes) * factor, lanes));
}

PK_INLINE void softmax_group(pk_floats y, pk_floats x, real *scratch, int rows, int64_t n) {
    real max[GROUP_ROWS], factor[GROUP_ROWS], *terms = pk_is_narrow(y) ? scratch : y.data;
    for (int r = 0; r < rows; r++) max[r] = row_max(pk_floats_from(x, r * n), n);
    for (int r = 0; r < rows; r++)
        factor[r] = pk_softmax_factor(
            row_exps(reals_at(terms + r * n), pk_floats_from(x, r * n), max[r], 1, n));
    for (int r = 0; r < rows; r++) scale_row(pk_floats_from(y, r * n), terms + r * n, factor[r], n);
}

PK_INLINE void log_softmax_group(pk_floats y, pk_floats x, int rows, int64_t n) {
    real max[GROUP_ROWS], log_sum[GROUP_ROWS];
    double sum[GROUP_ROWS];
    for (int r = 0; r < rows; r++) max[r] = row_max(pk_floats_from(x, r * n), n);
    for (int r = 0; r < rows; r++) sum[r] = row_sum_of_exps(pk_floats_from(x, r * n), max[r], n);
    for (int r = 0; r < rows; r++) log_sum[r] = pk_log_of_sum(sum[r]);
    for (int r = 0; r < rows; r++, x = pk_floats_from(x, n), y = pk_floats_from(y, n))
        EACH_VEC(n, vec_set(y, at, vec_get(x, at, lanes) - max[r] - log_sum[r], lanes));
}

PK_INLINE real logsumexp_row(pk_floats x, int64_t n) {
    real max = row_max(x, n);
    if (!isinf(max)) return max + pk_log_of_sum(row_sum_of_exps(x, max, n));
    for (int64_t i = 0; i < n; i++)
        if (isnan(pk_get(x, i))) return pk_get(x, i);
    return max;
}

PK_INLINE void forward_as(storage stored, const pk_softmax_args *args, int64_t begin, int64_t end,
                          int worker) {
    const int64_t n = args->x->shape[1], kind = args->kind;
    if (kind == PK_SOFTMAX_LOGSUMEXP) {
        for (int64_t row = begin; row < end; row++)
            pk_set(floats_of(args->y), row,
                   logsumexp_row(elements_of(stored, args->x, row * n), n));
        return;
    }
    real *scratch =
        kind == PK_SOFTMAX_PLAIN ? terms_of_thread(args->scratch, args->y, worker) : NULL;
    for (int64_t row = begin; row < end; row += rows_in_group(n)) {
        const int rows = (int)imin(rows_in_group(n), end - row);
        const pk_floats x = elements_of(stored, args->x, row * n);
        const pk_floats y = elements_of(stored, args->y, row * n);
        if (kind == PK_SOFTMAX_PLAIN) softmax_group(y, x, scratch, rows, n);
        if (kind == PK_SOFTMAX_LOG) log_softmax_group(y, x, rows, n);
    }
}

static void forward_rows(const void *context, int64_t begin, int64_t end, int worker) {
    const pk_softmax_args *args = context;
    WITH_STORAGE(STORAGE_OF(args->y, args->x), forward_as, args, begin, end, worker);
}

PK_INLINE void softmax_grad_group(pk_floats dx, pk_floats g, pk_floats y, int rows, int64_t n) {
    real mean[GROUP_ROWS];
    for (int64_t r = 0, first = 0; r < rows; r++, first += n) {
        row_sum sum = {0};
        EACH_TERM_VEC(n, {
            row_add(&sum, vec_get(g, first + at, lanes) * vec_get(y, first + at, lanes), lanes);
        });
        mean[r] = row_total(sum);
    }
    for (int64_t r = 0, first = 0; r < rows; r++, first += n)
        EACH_VEC(n, {
            vec centred = vec_get(g, first + at, lanes) - mean[r];
            vec_set(dx, first + at, centred * vec_get(y, first + at, lanes), lanes);
        });
}

PK_INLINE void log_softmax_grad_group(pk_floats dx, pk_floats g, pk_floats y, int rows, int64_t n) {
    real total[GROUP_ROWS];
    for (int64_t r = 0, first = 0; r < rows; r++, first += n) {
        row_sum sum = {0};
        EACH_TERM_VEC(n, row_add(&sum, vec_get(g, first + at, lanes), lanes));
        total[r] = row_total(sum);
    }
    for (int64_t r = 0, first = 0; r < rows; r++, first += n)
        EACH_VEC(n, {
            vec share = vec_exp(vec_get(y, first + at, lanes)) * total[r];
            vec_set(dx, first + at, vec_get(g, first + at, lanes) - share, lanes);
        });
}

PK_INLINE void logsumexp_grad_row(pk_floats dx, real g, pk_floats x, real *scratch, int64_t n) {
    real max = row_max(x, n), *terms = pk_is_narrow(dx) ? scratch : dx.data;
    double sum = row_exps(reals_at(terms), x, pk_logsumexp_grad_shift(max), 1, n);
    scale_row(dx, terms, pk_logsumexp_grad_factor(g, max, sum), n);
}

PK_INLINE void backward_as(storage stored, const pk_softmax_grad_args *args, int64_t begin,
                           int64_t end, int worker) {
    const int64_t n = args->dx->shape[1], kind = args->kind;
    if (kind == PK_SOFTMAX_LOGSUMEXP) {
        real *scratch = terms_of_thread(args->scratch, args->dx, worker);
        for (int64_t row = begin; row < end; row++)
            logsumexp_grad_row(elements_of(stored, args->dx, row * n),
                               pk_get(floats_of(args->g), row),
                               elements_of(stored, args->saved, row * n), scratch, n);
        return;
    }
    for (int64_t row = begin; row < end; row += rows_in_group(n)) {
        const int rows = (int)imin(rows_in_group(n), end - row);
        const pk_floats dx = elements_of(stored, args->dx, row * n);
        const pk_floats g = elements_of(stored, args->g, row * n);
        const pk_floats y = elements_of(stored, args->saved, row * n);
        if (kind == PK_SOFTMAX_PLAIN) softmax_grad_group(dx, g, y, rows, n);
        if (kind == PK_SOFTMAX_LOG) log_softmax_grad_group(dx, g, y, rows, n);
    }
}

static void backward_rows(const void *context, int64_t begin, int64_t end, int worker) {
    const pk_softmax_grad_args *args = context;
    WITH_STORAGE(STORAGE_OF(args->dx, args->g, args->saved), backward_as, args, begin, end, worker);
}

/* for_ranges uses no more threads than there are rows. */
static size_t scratch_for(const pk_tensor *out, int threads) {
    return imin(threads, out->shape[0]) * terms_bytes(out);
}

static pk_status softmax(const pk_softmax_args *args) {
    const int64_t *shape = args->x->shape;
    if (pk_size(args->y) == 0) return PK_OK;
    for_ranges(args->threads, shape[0], 1, 40 + 2.0 * shape[1], forward_rows, args);
    return PK_OK;
}

static size_t softmax_scratch(const pk_softmax_args *args) {
    return args->kind == PK_SOFTMAX_PLAIN ? scratch_for(args->y, args->threads) : 0;
}

static pk_status softmax_grad(const pk_softmax_grad_args *args) {
    const int64_t *shape = args->dx->shape;
    if (shape[1] == 0) return PK_OK;
    for_ranges(args->threads, shape[0], 1, 20 + 1.0 * shape[1], backward_rows, args);
    return PK_OK;
}

static size_t softmax_grad_scratch(const pk_softmax_grad_args *args) {
    return args->kind == PK_SOFTMAX_LOGSUMEXP ? scratch_for(args->dx, args->threads) : 0;
}

PK_KERNEL_WITH_SCRATCH(softmax, softmax, softmax_scratch)
PK_KERNEL_WITH_SCRATCH(softmax_grad, softmax_grad, softmax_grad_scratch)
