/* Cross-entropy of logits, fused with their log-softmax. */
#include "row_sums.h"
#include "storage.h"

/* Short rows go through each stage this many at a time, so that their latencies overlap. */
enum { ROWS_AT_ONCE = 32 };

/* Each row's loss goes to the output, or to scratch if it is to be summed. */
static pk_floats row_losses(const pk_cross_entropy_args *args) {
    return args->reduction == PK_LOSS_NONE ? floats_of(args->loss) : reals_at(args->scratch);
}

VEC_INLINE void forward_as(storage stored, const pk_cross_entropy_args *args, int64_t begin,
                           int64_t end) {
    const pk_floats logits = operand(stored, args->logits), losses = row_losses(args);
    const int64_t *targets = args->targets->data;
    const int64_t n = args->logits->shape[1], ignored = args->ignore_index;
    const int64_t at_once = n > 256 ? 1 : ROWS_AT_ONCE;
    real *stats = args->stats->data;
    for (int64_t first = begin; first < end; first += at_once) {
        const int rows = (int)imin(at_once, end - first);
        real max[ROWS_AT_ONCE], log_sum[ROWS_AT_ONCE];
        double sum[ROWS_AT_ONCE];
        for (int64_t r = 0, row = first; r < rows; r++, row++)
            max[r] = targets[row] == ignored ? 0 : row_max(pk_floats_from(logits, row * n), n);
        for (int64_t r = 0, row = first; r < rows; r++, row++)
            sum[r] = targets[row] == ignored
                         ? 1
                         : row_sum_of_exps(pk_floats_from(logits, row * n), max[r], n);
        for (int r = 0; r < rows; r++) log_sum[r] = pk_log_of_sum(sum[r]);
        for (int64_t r = 0, row = first; r < rows; r++, row++) {
            real loss = 0;
            if (targets[row] != ignored)
                loss = pk_row_loss(pk_get(logits, row * n + targets[row]), max[r], log_sum[r]);
            pk_set(losses, row, loss);
            stats[2 * row] = max[r], stats[2 * row + 1] = log_sum[r];
        }
    }
}

static void forward_rows(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pk_cross_entropy_args *args = context;
    if (pk_is_narrow(floats_of(args->logits)))
        forward_as(ALL_NARROW, args, begin, end);
    else
        forward_as(ALL_REAL, args, begin, end);
}

static pk_status cross_entropy(const pk_cross_entropy_args *args) {
    const int64_t *targets = args->targets->data;
    int64_t rows = args->logits->shape[0], n = args->logits->shape[1], count = 0;
    for (int64_t row = 0; row < rows; row++) {
        if (targets[row] == args->ignore_index) continue;
        if (targets[row] < 0 || targets[row] >= n) {
            *args->fault = (pk_fault){targets[row], n};
            return PK_BAD_INDEX;
        }
        count++;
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

VEC_INLINE void backward_as(storage stored, const pk_cross_entropy_grad_args *args, int64_t begin,
                            int64_t end) {
    const int64_t *targets = args->targets->data, count = *(const int64_t *)args->count->data;
    const real *stats = args->stats->data;
    const int64_t n = args->logits->shape[1];
    for (int64_t row = begin; row < end; row++) {
        const pk_floats x = elements_of(stored, args->logits, row * n);
        const pk_floats dx = elements_of(stored, args->dlogits, row * n);
        const int64_t target = targets[row];
        if (target == args->ignore_index) {
            memset(dx.data, 0, n * pk_itemsize(dx.dtype));
            continue;
        }
        const real g = pk_get(floats_of(args->g), args->reduction == PK_LOSS_NONE ? row : 0);
        const real max = stats[2 * row];
        const pk_loss_slopes s = pk_loss_slopes_of(g, stats[2 * row + 1], count, args->reduction);
        /* A narrow dx would round the target's term twice, so that is computed apart. */
        const bool inside = target >= 0 && target < n, apart = inside && pk_is_narrow(dx);
        const real term = apart ? pk_exp(pk_get(x, target) - max) * s.factor : 0;
        row_exps(dx, x, max, s.factor, n);
        if (inside) pk_set(dx, target, (apart ? term : pk_get(dx, target)) - s.scale);
    }
}

static void backward_rows(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pk_cross_entropy_grad_args *args = context;
    WITH_STORAGE(STORAGE_OF(args->dlogits, args->logits), backward_as, args, begin, end);
}

static pk_status cross_entropy_grad(const pk_cross_entropy_grad_args *args) {
    const int64_t *shape = args->logits->shape;
    for_ranges(args->threads, shape[0], 1, 20 + 1.5 * shape[1], backward_rows, args);
    return PK_OK;
}

PK_KERNEL_WITH_SCRATCH(cross_entropy, cross_entropy, cross_entropy_scratch)
PK_KERNEL(cross_entropy_grad, cross_entropy_grad)
