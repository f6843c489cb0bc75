/* Gradient accumulation, the gradient norm and the optimizers, on two tensors at a time. */
#include "testing.h"

static const double LR = 0.1, DECAY = 0.05, MAX_NORM = 1.5;

static pk_tensor draw_vector(int dtype, bool large) {
    int64_t n = large ? between(30000, 31000) : between(0, 70);
    return TENSOR(dtype, n);
}

static pk_tensor step_count(void) {
    return indices(tensor(PK_I64, 0, NULL), 0, 2);
}

static pk_tensor hyperparameters(double a, double b, double c) {
    pk_tensor hyper = TENSOR(PK_F64, 6);
    fill(hyper, (double[]){LR, DECAY, MAX_NORM, a, b, c});
    return hyper;
}

/* Checks sum_squares into `squares`, if it is there, and returns what clipping multiplies by. */
static double clipping(pk_tensor squares, const pk_tensor *grads) {
    if (!squares.data) return 1;
    double total = 0;
    FOR (t, 2) {
        double *gs = values(grads[t]);
        FOR (i, pk_size(&grads[t])) total += gs[i] * gs[i];
    }
    launch("sum_squares", TENSORS(squares), 2, grads, NO_PARAMS);
    expect(squares, &total);
    return fmin(1, MAX_NORM / (sqrt(total) + 1e-6));
}

void check_accumulate(int dtype, bool large) {
    pk_tensor added = draw_vector(dtype, large), copied = draw_vector(dtype, large);
    pk_tensor sources[] = {like(added), like(copied)};
    double *sums = values(added), *terms = values(sources[0]);
    FOR (i, pk_size(&added)) sums[i] += terms[i];
    launch("accumulate", TENSORS(added, copied), 2, sources, PARAMS({1}, {0}));
    expect(added, sums);
    expect(copied, values(sources[1]));
}

void check_adamw(int dtype, bool large) {
    const double beta1 = 0.9, beta2 = 0.95, eps = 1e-3;
    pk_tensor grads[] = {draw_vector(dtype, large), draw_vector(dtype, large)}, state[12];
    pk_tensor squares = tensor(PK_F64, 0, NULL);
    if (!large) squares = maybe_absent(squares);
    int64_t maximize = coin(), coupled = coin();
    int amsgrad = coin(), each = 6;
    double scale = clipping(squares, grads) * (maximize ? -1 : 1), *wanted[12];
    FOR (t, 2) {
        FOR (j, each) {
            state[each * t + j] = j < each - 1 ? like(grads[t]) : step_count();
            if (j == 1 || (j == 4 && !amsgrad)) state[each * t + j] = ABSENT;
            wanted[each * t + j] = values(state[each * t + j]);
        }
        double *p = wanted[each * t], *m = wanted[each * t + 2], *v = wanted[each * t + 3];
        double *max_v = amsgrad ? wanted[each * t + 4] : v;
        double step = ++*wanted[each * t + each - 1], *gs = values(grads[t]);
        double correction1 = 1 - pow(beta1, step), correction2 = 1 - pow(beta2, step);
        FOR (i, pk_size(&grads[t])) v[i] = fabs(v[i]);
        fill(state[each * t + 3], v);
        FOR (i, pk_size(&grads[t])) {
            double g = gs[i] * scale + (coupled ? t * DECAY * p[i] : 0);
            m[i] = beta1 * m[i] + (1 - beta1) * g;
            v[i] = beta2 * v[i] + (1 - beta2) * g * g;
            max_v[i] = fmax(max_v[i], v[i]);
            p[i] -= LR * ((coupled ? 0 : t * DECAY * p[i]) +
                          m[i] / correction1 / (sqrt(max_v[i] / correction2) + eps));
        }
    }
    pk_tensor hyper = hyperparameters(beta1, beta2, eps);
    launch("adamw", 2 * each, state, TENSORS(grads[0], grads[1], hyper, squares),
           PARAMS({maximize}, {coupled}, {0}, {1}));
    FOR (j, 2 * each) expect(state[j], wanted[j]);
}

void check_sgd(int dtype, bool large) {
    const double momentum = 0.8, dampening = 0.1;
    pk_tensor grads[] = {draw_vector(dtype, large), draw_vector(dtype, large)}, state[8];
    pk_tensor squares = maybe_absent(tensor(PK_F64, 0, NULL));
    int64_t maximize = coin(), nesterov = coin(), buffered = coin();
    double scale = clipping(squares, grads) * (maximize ? -1 : 1), *wanted[8];
    FOR (t, 2) {
        state[4 * t] = like(grads[t]);
        state[4 * t + 1] = ABSENT;
        state[4 * t + 2] = buffered ? like(grads[t]) : ABSENT;
        state[4 * t + 3] = step_count();
        FOR (j, 4) wanted[4 * t + j] = values(state[4 * t + j]);
        double *p = wanted[4 * t], *buffer = wanted[4 * t + 2], *gs = values(grads[t]);
        double step = ++*wanted[4 * t + 3];
        FOR (i, pk_size(&grads[t])) {
            double g = gs[i] * scale + t * DECAY * p[i];
            if (buffer) {
                buffer[i] = step == 1 ? g : momentum * buffer[i] + (1 - dampening) * g;
                g = nesterov ? g + momentum * buffer[i] : buffer[i];
            }
            p[i] -= LR * g;
        }
    }
    pk_tensor hyper = hyperparameters(momentum, dampening, (double)nesterov);
    launch("sgd", 8, state, TENSORS(grads[0], grads[1], hyper, squares),
           PARAMS({maximize}, {0}, {1}));
    FOR (j, 8) expect(state[j], wanted[j]);
}

void check_sum_row_squares(int dtype, bool large) {
    const int64_t n = between(1, 20), width = between(1, 300);
    pk_tensor whole = draw_vector(dtype, large), some = TENSOR(dtype, n, width);
    pk_tensor rows = indices(TENSOR(PK_I64, n), 0, 3), squares = tensor(PK_F64, 0, NULL);
    int64_t *row = rows.data;
    FOR (i, n - 1) row[i + 1] += row[i];
    double *xs = values(whole), *ys = values(some), total = 0;
    FOR (i, pk_size(&whole)) total += xs[i] * xs[i];
    FOR (i, n)
        if (i == n - 1 || row[i] != row[i + 1])
            FOR (j, width) total += ys[i * width + j] * ys[i * width + j];
    launch("sum_row_squares", TENSORS(squares), TENSORS(whole, ABSENT, some, rows), NO_PARAMS);
    expect(squares, &total);
}
