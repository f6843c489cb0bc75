/* Kernels against plain loops in double, on seeded odd sizes. Each operand and the scratch have an
 * allocation of their exact size, so AddressSanitizer sees any access past an edge.
 *
 * Every primitive must have a check here. A fused kernel may, but need not: the Python tests hold
 * it against its op's definition in primitives. */
#ifndef LOOPS_TESTING_H
#define LOOPS_TESTING_H

#include <math.h>

#include "kernels.h"

#define FOR(i, count) for (int64_t i = 0; i < (count); i++)

/* A check draws one case in this float type. A large one has work for several threads. */
typedef void check(int dtype, bool large);
check check_formulas, check_arange, check_fused_matmul, check_hadamard, check_dropout;
check check_reduce, check_softmax, check_norm, check_cross_entropy, check_attention;
check check_embedding, check_gather, check_conv2d, check_pool2d, check_batch_norm;
check check_scatter, check_cumulate, check_sort, check_matmul_accumulate;
check check_random_bits, check_integer_reduce, check_accumulate, check_adamw, check_sgd;
check check_sum_row_squares;

/* A number from `low` to `high`, both included. */
int64_t between(int64_t low, int64_t high);
bool coin(void);

/* All memory below lasts until `end_case`. */
double *zeros(int64_t count);
void end_case(void);

/* A contiguous tensor of floats in [-1, 1], or of bools, or of integer zeros. */
pk_tensor tensor(int dtype, int rank, const int64_t *shape);
#define LIST(type, ...)                                                                            \
    (int)(sizeof((type[]){__VA_ARGS__}) / sizeof(type)), (type[]) {                                \
        __VA_ARGS__                                                                                \
    }
#define TENSOR(dtype, ...) tensor(dtype, LIST(int64_t, __VA_ARGS__))
#define ABSENT ((pk_tensor){0})
pk_tensor like(pk_tensor t);
pk_tensor indices(pk_tensor t, int64_t low, int64_t high);
/* Half of the time, these leave the operand out, or put it in column-major order. */
pk_tensor maybe_absent(pk_tensor t);
pk_tensor maybe_transposed(pk_tensor t);

/* Its elements in row-major order; NULL if it is absent. */
double *values(pk_tensor t);
void fill(pk_tensor t, const double *from);
/* What dropout multiplies each of `count` elements by. Ones, without a key. */
double *dropout_factors(int64_t count, pk_tensor key, double p, int64_t stream);

/* Runs a kernel on one thread and on several, which must give the same bits. */
void launch(const char *name, int n_out, const pk_tensor *outs, int n_in, const pk_tensor *ins,
            int n_param, const pk_param *params);
#define TENSORS(...) LIST(pk_tensor, __VA_ARGS__)
#define PARAMS(...) LIST(pk_param, __VA_ARGS__)
#define NO_PARAMS 0, NULL

/* An output of the latest launch, unless absent, must hold these values but for rounding. */
void expect(pk_tensor got, const double *wanted);

/* Whether, since the last call, every primitive has run, and every kernel that ran has done so on
 * several threads if it can. */
bool coverage_is_complete(void);

#endif
