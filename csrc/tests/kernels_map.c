/* The map kernel on blocks of exactly their size and on extreme values, for the sanitizers to
 * watch. The Python tests compare its results with the reference. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"
#include "shared/bfloat16.h"
#include "shared/formula_ids.h"

static const double FLOATS[] = {0, -1, 2.5, 0x1p63, -0x1p63, 1e300, 1e-40, INFINITY, NAN};
static const int64_t INTEGERS[] = {0, 1, -1, 2, 64, -7, INT64_MAX, INT64_MIN, INT64_MIN + 1};
enum { VALUES = sizeof FLOATS / sizeof *FLOATS };

#define FORMULA1(name, ...) PK_FORMULA_##name,
#define FORMULA2 FORMULA1
#define FORMULA3 FORMULA1
static const int INTEGER_FORMULAS[] = {
#include "shared/integer_formulas.h"
};

/* Element i holds value i / period, so that periods of 1 and VALUES meet in every pair. */
static pk_tensor make_matrix(int dtype, int64_t rows, int64_t cols, bool transposed, int period) {
    pk_tensor t = {malloc(rows * cols * pk_itemsize(dtype)),
                   dtype,
                   2,
                   {rows, cols},
                   {transposed ? 1 : cols, transposed ? rows : 1}};
    for (int64_t i = 0; i < rows * cols; i++) {
        int64_t pick = i / period % VALUES;
        switch (dtype) {
        case PK_F32: ((float *)t.data)[i] = (float)FLOATS[pick]; break;
        case PK_F64: ((double *)t.data)[i] = FLOATS[pick]; break;
        case PK_I64: ((int64_t *)t.data)[i] = INTEGERS[pick]; break;
        case PK_BOOL: ((uint8_t *)t.data)[i] = pick % 2; break;
        case PK_BF16: ((pk_bfloat16 *)t.data)[i] = pk_to_bfloat16((float)FLOATS[pick]); break;
        default: abort(); /* a new dtype needs its extreme values here */
        }
    }
    return t;
}

static void run_map(const pk_program *program, pk_tensor *out, const pk_tensor *ins, int threads) {
    pk_param param = {.program = program};
    pk_call call = {.out = out,
                    .in = ins,
                    .param = &param,
                    .n_out = 1,
                    .n_in = program->n_inputs,
                    .n_param = 1,
                    .threads = threads};
    pk_resolve(PK_KERNEL_map, &call)->run(&call);
}

/* It must write every element, the same with one thread as with three. */
static void check(const pk_program *program, int from, int to, int64_t rows, int64_t cols,
                  bool transposed) {
    pk_tensor ins[] = {make_matrix(from, rows, cols, transposed, 1),
                       make_matrix(from, rows, cols, false, VALUES)};
    pk_tensor outs[] = {make_matrix(to, rows, cols, false, 1),
                        make_matrix(to, rows, cols, false, 2)};
    run_map(program, &outs[0], ins, 1);
    run_map(program, &outs[1], ins, 3);
    if (memcmp(outs[0].data, outs[1].data, rows * cols * pk_itemsize(to)) != 0) {
        fprintf(stderr, "%s: formula %d, dtypes %d to %d to %d, %d x %d: the results differ\n",
                pk_isa(), program->steps[0].formula, from, program->dtype, to, (int)rows,
                (int)cols);
        exit(1);
    }
    for (int i = 0; i < 2; i++) {
        free(ins[i].data);
        free(outs[i].data);
    }
}

static void check_formula(int formula, int dtype) {
    pk_program program = {.dtype = dtype,
                          .n_inputs = 2,
                          .n_steps = 1,
                          .n_outputs = 1,
                          .outputs = {2},
                          .steps = {{formula, {0, 1, 0, 1}}}};
    check(&program, dtype, dtype, VALUES, VALUES, false);
}

/* A copy, and a chain that needs every buffer, between all dtypes. */
static void check_layout(int dtype, int64_t rows, int64_t cols, bool transposed) {
    pk_program copy = {.dtype = dtype, .n_inputs = 2, .n_outputs = 1}, chain = copy;
    chain.n_steps = PK_MAX_STEPS;
    chain.outputs[0] = 1 + PK_MAX_STEPS;
    for (int s = 0; s < PK_MAX_STEPS; s++) chain.steps[s] = (pk_step){PK_FORMULA_less, {0, s + 1}};
    for (int from = 0; from < PK_DTYPE_COUNT; from++)
        for (int to = 0; to < PK_DTYPE_COUNT; to++) {
            check(&copy, from, to, rows, cols, transposed);
            check(&chain, from, to, rows, cols, transposed);
        }
}

int main(void) {
    const int64_t shapes[][2] = {{1, 1}, {3, 5}, {301, 7}, {9, 17}, {41, 70}, {2, 4099}};
    for (int isa = 0; pk_isa_available(isa); isa++) {
        pk_isa_select(pk_isa_available(isa));
        for (int formula = 0; formula < PK_FORMULA_COUNT; formula++) {
            check_formula(formula, PK_F32);
            check_formula(formula, PK_F64);
        }
        for (size_t i = 0; i < sizeof INTEGER_FORMULAS / sizeof *INTEGER_FORMULAS; i++)
            check_formula(INTEGER_FORMULAS[i], PK_I64);
        for (size_t i = 0; i < sizeof shapes / sizeof *shapes; i++)
            for (int dtype = PK_F32; dtype <= PK_I64; dtype++) {
                check_layout(dtype, shapes[i][0], shapes[i][1], false);
                check_layout(dtype, shapes[i][0], shapes[i][1], true);
            }
    }
    return 0;
}
