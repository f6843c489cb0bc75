/* Cross-entropy of logits, fused with their log-softmax. */
#include "row_batches.h"
#include "storage.h"

static bool is_class(int64_t target, int64_t n) {
    return (uint64_t)target < (uint64_t)n;
}

/* Each row's loss goes to the output, or to scratch if it is to be summed. */
static pk_floats row_losses(const pk_cross_entropy_args *args) {
    return args->reduction == PK_LOSS_NONE ? floats_of(args->loss) : reals_at(args->scratch);
}

/* terms[r] = exp(row r of x - max[r]), for rows of less than one vector. All are read before any
 * gradient is written over them, since a load would wait for a partial store that it overlaps. */
static OUT_OF_LINE void short_exps(vec *terms, pk_floats x, const real *max, int rows, int n) {
    for (int r = 0; r < rows; r++)
        terms[r] = vec_fill_tail(vec_get(x, r * n, n & (LANES - 1)) - max[r], n & (LANES - 1), 0);
    for (int first = 0; first < rows; first += EXP_VECTORS) {
        vec v[EXP_VECTORS];
        UNROLLED for (int k = 0; k < EXP_VECTORS; k++) v[k] = terms[imin(first + k, rows - 1)];
        vec_exps(v, EXP_VECTORS);
        UNROLLED for (int k = 0; k < EXP_VECTORS; k++) terms[first + k] = v[k];
    }
}

/* This and sum_long_rows give the max of each row, and row_folded of its exponentials. */
static void sum_short_rows(vec_f64 *folded, real *max, pk_floats logits, int rows, int n) {
    vec terms[BATCH_ROWS];
    for (int r = 0; r < rows; r++) max[r] = row_max(pk_floats_from(logits, r * n), n & (LANES - 1));
    short_exps(terms, logits, max, rows, n);
    for (int r = 0; r < rows; r++) {
        row_sum sum = {0};
        row_add(&sum, terms[r], n & (LANES - 1));
        folded[r] = row_folded(sum);
    }
}

/* It prefetches no row past `end`, which another core will soon write its gradient over. */
PK_INLINE void sum_long_rows(storage stored, vec_f64 *folded, real *max,
                             const pk_cross_entropy_args *args, int64_t first, int rows,
                             int64_t end) {
    const int64_t n = args->logits->shape[1], batch = rows_in_batch(n, 1);
    const int64_t *targets = (const int64_t *)args->targets->data + first,
                  ignored = args->ignore_index;
    const pk_floats logits = elements_of(stored, args->logits, first * n);
    for (int64_t top = 0; top < rows; top += batch) {
        const int64_t bottom = imin(top + batch, rows);
        for (int64_t r = top; r < bottom; r++)
            max[r] = targets[r] == ignored ? 0 : row_max(pk_floats_from(logits, r * n), n);
        for (int64_t r = top; r < bottom; r++)
            folded[r] =
                targets[r] == ignored
                    ? (vec_f64){1}
                    : row_folded(add_exps(reals_at(NULL), pk_floats_from(logits, r * n), max[r], 1,
                                          n, first + r + batch < end ? batch * n : 0));
    }
}

static void forward_rows(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pk_cross_entropy_args *args = context;
    const int64_t n = args->logits->shape[1];
    real max[BATCH_ROWS], log_sum[BATCH_ROWS];
    batch_sums sums;
    for (int64_t first = begin; first < end; first += BATCH_ROWS) {
        const int rows = (int)imin(BATCH_ROWS, end - first);
        const pk_floats logits = pk_floats_from(floats_of(args->logits), first * n);
        clear_sums(&sums, rows);
        if (n < LANES)
            sum_short_rows(sums.chunk, max, logits, rows, (int)n);
        else if (pk_is_narrow(logits))
            sum_long_rows(ALL_NARROW, sums.chunk, max, args, first, rows, end);
        else
            sum_long_rows(ALL_REAL, sums.chunk, max, args, first, rows, end);
        add_chunk(&sums, rows);
        ROWS_IN_LANES(rows, log_sum[r] = pk_log_of_sum(sums.of[r]))
        const int64_t *targets = (const int64_t *)args->targets->data + first;
        const pk_floats losses = pk_floats_from(row_losses(args), first);
        real *stats = (real *)args->stats->data + 2 * first;
        for (int r = 0; r < rows; r++) {
            real loss = 0;
            if (targets[r] == args->ignore_index)
                max[r] = log_sum[r] = 0;
            else
                loss = pk_row_loss(pk_get(logits, r * n + targets[r]), max[r], log_sum[r]);
            pk_set(losses, r, loss);
            stats[2 * r] = max[r], stats[2 * r + 1] = log_sum[r];
        }
    }
}

static pk_status cross_entropy(const pk_cross_entropy_args *args) {
    const int64_t *targets = args->targets->data;
    int64_t rows = args->logits->shape[0], n = args->logits->shape[1], count = 0;
    const int64_t ignored = args->ignore_index;
    int64_t bad = 0;
    for (int64_t row = 0; row < rows; row++) { /* with no branch, so that it is vectorised */
        count += targets[row] != ignored;
        bad += (targets[row] != ignored) & !is_class(targets[row], n);
    }
    if (bad) {
        while (*targets == ignored || is_class(*targets, n)) targets++;
        *args->fault = (pk_fault){*targets, n};
        return PK_BAD_INDEX;
    }
    *(int64_t *)args->count->data = count;
    for_ranges(args->threads, rows, 1, 40 + 2.0 * n, forward_rows, args);
    if (args->reduction == PK_LOSS_NONE) return PK_OK;

    const real *losses = args->scratch;
    double sum = 0;
    for (int64_t row = 0; row < rows; row++) sum += losses[row];
    pk_set(floats_of(args->loss), 0, pk_total_loss(sum, count, args->reduction));
    return PK_OK;
}

static size_t cross_entropy_scratch(const pk_cross_entropy_args *args) {
    return args->reduction == PK_LOSS_NONE ? 0 : args->logits->shape[0] * sizeof(real);
}

/* dlogits = exp(logits - max) * factor, for the rows of a batch that are not ignored. */
PK_INLINE void store_exps_as(storage stored, const pk_cross_entropy_grad_args *args, int64_t first,
                             int rows, const real *max, const real *factor) {
    const int64_t n = args->logits->shape[1], *targets = args->targets->data;
    for (int64_t r = 0, row = first; r < rows; r++, row++) {
        if (targets[row] == args->ignore_index) continue;
        row_exps(elements_of(stored, args->dlogits, row * n),
                 elements_of(stored, args->logits, row * n), max[r], factor[r], n);
    }
}

static OUT_OF_LINE void store_exps(const pk_cross_entropy_grad_args *args, int64_t first, int rows,
                                   const real *max, const real *factor) {
    WITH_STORAGE(STORAGE_OF(args->dlogits, args->logits), store_exps_as, args, first, rows, max,
                 factor);
}

static void backward_rows(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pk_cross_entropy_grad_args *args = context;
    const int64_t n = args->logits->shape[1], count = *(const int64_t *)args->count->data;
    const int reduction = (int)args->reduction;
    real g[BATCH_ROWS] = {0}, log_sum[BATCH_ROWS] = {0}, shifted[BATCH_ROWS] = {0};
    real max[BATCH_ROWS], factor[BATCH_ROWS], at_target[BATCH_ROWS];
    vec terms[BATCH_ROWS];
    for (int64_t first = begin; first < end; first += BATCH_ROWS) {
        const int rows = (int)imin(BATCH_ROWS, end - first);
        const int64_t *targets = (const int64_t *)args->targets->data + first;
        const real *stats = (const real *)args->stats->data + 2 * first;
        const pk_floats x = pk_floats_from(floats_of(args->logits), first * n);
        for (int r = 0; r < rows; r++) {
            g[r] = pk_get(floats_of(args->g), reduction == PK_LOSS_NONE ? first + r : 0);
            max[r] = stats[2 * r], log_sum[r] = stats[2 * r + 1];
            shifted[r] = is_class(targets[r], n) ? pk_get(x, r * n + targets[r]) - max[r] : 0;
        }
        /* The target's gradient is computed apart, so that a narrow dx rounds it only once. */
        ROWS_IN_LANES(rows, {
            const pk_loss_slopes slopes = pk_loss_slopes_of(g[r], log_sum[r], count, reduction);
            factor[r] = slopes.factor;
            at_target[r] = pk_exp(shifted[r]) * slopes.factor - slopes.scale;
        })
        if (n < LANES)
            short_exps(terms, x, max, rows, (int)n);
        else
            store_exps(args, first, rows, max, factor);
        for (int r = 0; r < rows; r++) {
            const pk_floats dx = pk_floats_from(floats_of(args->dlogits), (first + r) * n);
            if (targets[r] == args->ignore_index) {
                memset(dx.data, 0, n * pk_itemsize(dx.dtype));
                continue;
            }
            if (n < LANES) vec_set(dx, 0, terms[r] * factor[r], n & (LANES - 1));
            if (is_class(targets[r], n)) pk_set(dx, targets[r], at_target[r]);
        }
    }
}

static pk_status cross_entropy_grad(const pk_cross_entropy_grad_args *args) {
    const int64_t *shape = args->logits->shape;
    for_ranges(args->threads, shape[0], 1, 20 + 1.5 * shape[1], backward_rows, args);
    return PK_OK;
}

PK_KERNEL_WITH_SCRATCH(cross_entropy, cross_entropy, cross_entropy_scratch)
PK_KERNEL(cross_entropy_grad, cross_entropy_grad)
