/* The map kernel against libm, and the other kernels with little structure. */
#include "shared/formula_ids.h"
#include "testing.h"

static double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

/* The formulas with approximations of our own, and the interval that each is tried on. */
static const struct {
    int formula;
    double (*exact)(double);
    double low, high;
} FUNCTIONS[] = {
    {PK_FORMULA_exp, exp, -20, 20},   {PK_FORMULA_expm1, expm1, -5, 5},
    {PK_FORMULA_log, log, 0, 100},    {PK_FORMULA_log1p, log1p, -1, 9},
    {PK_FORMULA_sqrt, sqrt, 0, 100},  {PK_FORMULA_cbrt, cbrt, -50, 50},
    {PK_FORMULA_sin, sin, -100, 100}, {PK_FORMULA_cos, cos, -100, 100},
    {PK_FORMULA_tan, tan, -1.5, 1.5}, {PK_FORMULA_arctan, atan, -9, 9},
    {PK_FORMULA_tanh, tanh, -9, 9},   {PK_FORMULA_erf, erf, -5, 5},
    {PK_FORMULA_arcsin, asin, -1, 1}, {PK_FORMULA_sigmoid, sigmoid, -20, 20},
};

static pk_program one_step(int dtype, int formula, int n_inputs) {
    return (pk_program){.dtype = dtype,
                        .n_inputs = n_inputs,
                        .n_steps = 1,
                        .n_outputs = 1,
                        .outputs = {n_inputs},
                        .steps = {{formula, {0, n_inputs - 1}}}};
}

void check_formulas(int dtype, bool large) {
    int64_t rows = large ? 31 : between(1, 5), n = large ? between(400, 500) : between(1, 40);
    for (size_t f = 0; f < sizeof FUNCTIONS / sizeof *FUNCTIONS; f++) {
        pk_tensor x = maybe_transposed(TENSOR(dtype, rows, n)), y = like(x);
        double *at = values(x), low = FUNCTIONS[f].low, high = FUNCTIONS[f].high;
        FOR (i, rows * n) at[i] = low + (at[i] + 1) / 2 * (high - low);
        fill(x, at);
        double *wanted = values(x);
        FOR (i, rows * n) wanted[i] = FUNCTIONS[f].exact(wanted[i]);
        pk_program program = one_step(dtype, FUNCTIONS[f].formula, 1);
        launch("map", TENSORS(y), TENSORS(x), PARAMS({.program = &program}));
        expect(y, wanted);
    }
}

/* A batch of products with one right side, and a bias added by a program. */
void check_fused_matmul(int dtype, bool large) {
    int64_t low = large ? 57 : 1, high = large ? 84 : 19, batch = between(1, 3);
    int64_t m = between(low, high), n = between(low, high), k = between(low, high);
    pk_tensor a = maybe_transposed(TENSOR(dtype, batch, m, k));
    pk_tensor b = maybe_transposed(TENSOR(dtype, k, n)), bias = TENSOR(dtype, n);
    pk_tensor y = TENSOR(dtype, batch, m, n);
    double *as = values(a), *bs = values(b), *biases = values(bias), *wanted = zeros(batch * m * n);
    FOR (i, batch * m)
        FOR (j, n) {
            wanted[i * n + j] = biases[j];
            FOR (l, k) wanted[i * n + j] += as[i * k + l] * bs[l * n + j];
        }
    pk_program add = one_step(dtype, PK_FORMULA_add, 2);
    launch("matmul", TENSORS(y), TENSORS(a, b, bias), PARAMS({.program = &add}));
    expect(y, wanted);
}

void check_matmul_accumulate(int dtype, bool large) {
    int64_t low = large ? 91 : 1, high = large ? 110 : 19;
    int64_t m = between(low, high), n = between(low, high), k = between(low, high);
    pk_tensor a = maybe_transposed(TENSOR(dtype, m, k)), b = maybe_transposed(TENSOR(dtype, k, n));
    pk_tensor c = TENSOR(dtype, m, n);
    double *as = values(a), *bs = values(b), *wanted = values(c);
    FOR (i, m)
        FOR (j, n)
            FOR (l, k) wanted[i * n + j] += as[i * k + l] * bs[l * n + j];
    launch("matmul_accumulate", TENSORS(c), TENSORS(a, b), NO_PARAMS);
    expect(c, wanted);
}

void check_arange(int dtype, bool large) {
    (void)dtype;
    int64_t n = between(0, large ? 5000 : 20), start = between(-9, 9), step = between(-3, 3);
    pk_tensor out = TENSOR(PK_I64, n);
    double *wanted = zeros(n);
    FOR (i, n) wanted[i] = (double)(start + i * step);
    launch("arange", TENSORS(out), 0, NULL, PARAMS({start}, {step}));
    expect(out, wanted);
}

void check_hadamard(int dtype, bool large) {
    int64_t rows = large ? 401 : between(1, 5), n = large ? 32 : 1 << between(0, 7);
    pk_tensor x = TENSOR(dtype, rows, n), y = like(x);
    double *xs = values(x), *wanted = zeros(rows * n);
    FOR (row, rows)
        FOR (i, n)
            FOR (j, n) {
                wanted[row * n + i] += (__builtin_parity(i & j) ? -0.25 : 0.25) * xs[row * n + j];
            }
    launch("hadamard", TENSORS(y), TENSORS(x), PARAMS({.f = 0.25}));
    expect(y, wanted);
}

void check_dropout(int dtype, bool large) {
    int64_t n = large ? between(30000, 31000) : between(0, 70), stream = between(0, 9);
    pk_tensor x = TENSOR(dtype, n), y = like(x), key = indices(TENSOR(PK_I64, 2), 0, 999);
    double *wanted = values(x), *factors = dropout_factors(n, key, 0.3, stream);
    FOR (i, n) wanted[i] *= factors[i];
    launch("dropout", TENSORS(y), TENSORS(x, key), PARAMS({.f = 0.3}, {stream}));
    expect(y, wanted);
}

/* Dropout must keep exactly the elements whose draw reaches its threshold. A threshold of one
 * element's draw, and then of one more, pins down every bit of that draw. */
void check_random_bits(int dtype, bool large) {
    const double range = 1 << 24;
    int64_t n = large ? between(30000, 31000) : between(1, 70), stream = between(0, 9);
    pk_tensor out = TENSOR(PK_I64, n), key = indices(TENSOR(PK_I64, 2), -999, 999);
    launch("random_bits", TENSORS(out), TENSORS(key), PARAMS({stream}));
    pk_tensor ones = indices(TENSOR(dtype, n), 1, 1), y = like(ones);
    double *draws = values(out), *wanted = zeros(n), chosen = draws[between(0, n - 1)];
    for (double threshold = chosen; threshold <= chosen + 1; threshold++) {
        double p = threshold / range;
        FOR (i, n) wanted[i] = draws[i] >= threshold ? 1 / (1 - p) : 0;
        launch("dropout", TENSORS(y), TENSORS(ones, key), PARAMS({.f = p}, {stream}));
        expect(y, wanted);
    }
}
