/* Reductions, softmax, norms and cross-entropy. */
#include "testing.h"

static pk_tensor draw_rows(int dtype, bool large) {
    int64_t rows = large ? between(65, 80) : between(1, 9);
    int64_t n = large ? between(400, 600) : between(1, 70);
    return TENSOR(dtype, rows, n);
}

static double sum_of(const double *x, int64_t n) {
    double sum = 0;
    FOR (i, n) sum += x[i];
    return sum;
}

static double log_sum_exp(const double *x, int64_t n) {
    double sum = 0;
    FOR (i, n) sum += exp(x[i]);
    return log(sum);
}

void check_reduce(int dtype, bool large) {
    int64_t outer = large ? 7 : between(1, 5), inner = coin() ? 1 : between(2, 37);
    int64_t n = large ? 15001 / inner : between(1, 70);
    pk_tensor x = maybe_transposed(TENSOR(dtype, outer, n, inner));
    double *xs = values(x), *wanted = zeros(outer * inner);
    for (int kind = PK_REDUCE_SUM; kind <= PK_REDUCE_MIN; kind++) {
        FOR (o, outer)
            FOR (i, inner) {
                const double *line = xs + o * n * inner + i;
                double r = kind == PK_REDUCE_SUM ? 0 : line[0];
                FOR (j, n) {
                    double term = line[j * inner];
                    r = kind == PK_REDUCE_SUM   ? r + term / 7
                        : kind == PK_REDUCE_MAX ? fmax(r, term)
                                                : fmin(r, term);
                }
                wanted[o * inner + i] = r;
            }
        pk_tensor y = TENSOR(dtype, outer, inner);
        launch("reduce", TENSORS(y), TENSORS(x),
               PARAMS({kind}, {.f = kind == PK_REDUCE_SUM ? 7 : 1}));
        expect(y, wanted);
    }
}

void check_integer_reduce(int dtype, bool large) {
    (void)dtype;
    int64_t outer = large ? 41 : between(1, 5), n = large ? 99 : between(1, 20),
            inner = between(5, 9);
    pk_tensor x = maybe_transposed(indices(TENSOR(PK_I64, outer, n, inner), -999, 999));
    double *xs = values(x), *wanted = zeros(outer * inner);
    for (int kind = PK_REDUCE_SUM; kind <= PK_REDUCE_MIN; kind++) {
        FOR (i, outer * inner) {
            const double *line = xs + i / inner * n * inner + i % inner;
            double sum = 0, max = line[0], min = line[0];
            FOR (j, n) {
                sum += line[j * inner];
                max = fmax(max, line[j * inner]);
                min = fmin(min, line[j * inner]);
            }
            wanted[i] = kind == PK_REDUCE_SUM ? sum : kind == PK_REDUCE_MAX ? max : min;
        }
        pk_tensor y = TENSOR(PK_I64, outer, inner);
        launch("reduce", TENSORS(y), TENSORS(x), PARAMS({kind}, {.f = 1}));
        expect(y, wanted);
    }
}

void check_softmax(int dtype, bool large) {
    pk_tensor x = draw_rows(dtype, large), dx = like(x);
    int64_t rows = x.shape[0], n = x.shape[1],
            kind = between(PK_SOFTMAX_PLAIN, PK_SOFTMAX_LOGSUMEXP);
    pk_tensor y = kind == PK_SOFTMAX_LOGSUMEXP ? TENSOR(dtype, rows) : like(x), g = like(y);
    double *xs = values(x), *gs = values(g), *ys = zeros(rows * n), *dxs = zeros(rows * n);
    FOR (row, rows) {
        int64_t at = row * n;
        double total = log_sum_exp(xs + at, n), mean_g = 0;
        if (kind == PK_SOFTMAX_LOGSUMEXP) {
            ys[row] = total;
            FOR (j, n) dxs[at + j] = gs[row] * exp(xs[at + j] - total);
            continue;
        }
        double sum_g = sum_of(gs + at, n);
        FOR (j, n) mean_g += gs[at + j] * exp(xs[at + j] - total);
        for (int64_t i = at; i < at + n; i++) {
            double p = exp(xs[i] - total);
            ys[i] = kind == PK_SOFTMAX_PLAIN ? p : xs[i] - total;
            dxs[i] = kind == PK_SOFTMAX_PLAIN ? p * (gs[i] - mean_g) : gs[i] - p * sum_g;
        }
    }
    launch("softmax", TENSORS(y), TENSORS(x), PARAMS({kind}));
    expect(y, ys);
    launch("softmax_grad", TENSORS(dx), TENSORS(g, kind == PK_SOFTMAX_LOGSUMEXP ? x : y),
           PARAMS({kind}));
    expect(dx, dxs);
}

void check_norm(int dtype, bool large) {
    pk_tensor x = draw_rows(dtype, large), y = like(x), g = like(x);
    int64_t rows = x.shape[0], n = x.shape[1], center = coin();
    pk_tensor weight = maybe_absent(TENSOR(dtype, n)), bias = maybe_absent(TENSOR(dtype, n));
    double *xs = values(x), *gs = values(g), *weights = values(weight), *biases = values(bias);
    double *ys = zeros(rows * n), *moments = zeros(rows * 2), *dxs = zeros(rows * n);
    double *dweights = zeros(n), *dbiases = zeros(n), eps = 0.01;
    FOR (row, rows) {
        int64_t at = row * n;
        double mean = center ? sum_of(xs + at, n) / n : 0, variance = 0, shift = 0, tilt = 0;
        FOR (j, n) variance += (xs[at + j] - mean) * (xs[at + j] - mean) / n;
        double rstd = 1 / sqrt(variance + eps);
        moments[2 * row] = mean, moments[2 * row + 1] = rstd;
        FOR (j, n) {
            double z = (xs[at + j] - mean) * rstd, w = weights ? weights[j] : 1;
            ys[at + j] = z * w + (biases ? biases[j] : 0);
            dweights[j] += gs[at + j] * z;
            dbiases[j] += gs[at + j];
            dxs[at + j] = gs[at + j] * w;
            shift += center * dxs[at + j] / n;
            tilt += dxs[at + j] * z / n;
        }
        FOR (j, n) dxs[at + j] = (dxs[at + j] - shift - (xs[at + j] - mean) * rstd * tilt) * rstd;
    }
    pk_tensor addend = maybe_absent(like(x));
    double *addends = values(addend);
    FOR (i, addends ? rows * n : 0) dxs[i] += addends[i];
    pk_tensor stats = TENSOR(dtype, rows, 2), dx = large ? like(x) : maybe_absent(like(x));
    pk_tensor dweight = maybe_absent(TENSOR(dtype, n)), dbias = maybe_absent(TENSOR(dtype, n));
    launch("norm", TENSORS(y, stats), TENSORS(x, weight, bias), PARAMS({.f = eps}, {center}));
    expect(y, ys);
    expect(stats, moments);
    launch("norm_grad", TENSORS(dx, dweight, dbias), TENSORS(g, x, weight, stats, addend),
           PARAMS({center}));
    expect(dx, dxs);
    expect(dweight, dweights);
    expect(dbias, dbiases);
}

void check_cross_entropy(int dtype, bool large) {
    enum { IGNORED = -1 };
    pk_tensor x = draw_rows(dtype, large), dx = like(x);
    int64_t rows = x.shape[0], n = x.shape[1], reduction = between(PK_LOSS_NONE, PK_LOSS_MEAN);
    pk_tensor targets = TENSOR(PK_I64, rows), stats = TENSOR(dtype, rows, 2);
    pk_tensor loss = tensor(dtype, reduction == PK_LOSS_NONE, &rows), g = like(loss);
    pk_tensor count = tensor(PK_I64, 0, NULL);
    double *xs = values(x), *gs = values(g), *losses = zeros(rows), *dxs = zeros(rows * n);
    int64_t *picks = targets.data;
    double counted = 0;
    FOR (row, rows) picks[row] = between(0, 3) ? between(0, n - 1) : IGNORED;
    FOR (row, rows) counted += picks[row] != IGNORED;
    FOR (row, rows) {
        if (picks[row] == IGNORED) continue;
        int64_t to = reduction == PK_LOSS_NONE ? row : 0;
        double total = log_sum_exp(xs + row * n, n),
               share = reduction == PK_LOSS_MEAN ? 1 / counted : 1;
        losses[to] += (total - xs[row * n + picks[row]]) * share;
        FOR (j, n) {
            dxs[row * n + j] = (exp(xs[row * n + j] - total) - (j == picks[row])) * share * gs[to];
        }
    }
    pk_param params[] = {{IGNORED}, {reduction}};
    launch("cross_entropy", TENSORS(loss, stats, count), TENSORS(x, targets), 2, params);
    expect(loss, losses);
    expect(count, &counted);
    launch("cross_entropy_grad", TENSORS(dx), TENSORS(x, targets, stats, count, g), 2, params);
    expect(dx, dxs);
}
