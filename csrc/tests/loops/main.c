/* Runs each check on every ISA that this CPU has, and fails if a primitive has none. */
#include <stdio.h>

#include "testing.h"

static check *const CHECKS[] = {
    check_formulas,        check_arange,    check_fused_matmul, check_hadamard,
    check_dropout,         check_reduce,    check_softmax,      check_norm,
    check_cross_entropy,   check_attention, check_embedding,    check_gather,
    check_conv2d,          check_pool2d,    check_batch_norm,   check_adamw,
    check_accumulate,      check_sgd,       check_random_bits,  check_integer_reduce,
    check_scatter,         check_cumulate,  check_sort,         check_matmul_accumulate,
    check_sum_row_squares,
};
enum { SMALL_CASES = 20, LARGE_CASES = 2 };

int main(void) {
    for (int isa = 0; pk_isa_available(isa); isa++) {
        pk_isa_select(pk_isa_available(isa));
        for (size_t i = 0; i < sizeof CHECKS / sizeof *CHECKS; i++)
            for (int dtype = PK_F32; dtype <= PK_F64; dtype++)
                FOR (round, SMALL_CASES + LARGE_CASES) {
                    CHECKS[i](dtype, round >= SMALL_CASES);
                    end_case();
                }
        if (!coverage_is_complete()) return 1;
        printf("the kernels agree with the loops on %s\n", pk_isa());
    }
    return 0;
}
