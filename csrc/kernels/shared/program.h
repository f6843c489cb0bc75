/* An elementwise program, as graph/engines/program.py encodes it. Its registers are numbered:
 * the inputs, then the constants, then the result of each step. Both C and CUDA compile this. */
#ifndef PK_PROGRAM_H
#define PK_PROGRAM_H

#include "dtypes.h"

enum {
    PK_MAX_RANK = 8, /* of any tensor */
    PK_MAX_INPUTS = 16,
    PK_MAX_CONSTANTS = 8,
    PK_MAX_STEPS = 32,
    PK_MAX_OUTPUTS = 4,
    PK_MAX_ARITY = 4
};

typedef struct {
    int formula; /* its place in formulas.h */
    int args[PK_MAX_ARITY];
} pk_step;

typedef struct {
    union {
        double f;    /* in a float program */
        long long i; /* in an integer one */
    } constants[PK_MAX_CONSTANTS];
    int dtype; /* of every register: PK_F32, PK_F64 or PK_I64 */
    int n_inputs, n_constants, n_steps, n_outputs;
    int outputs[PK_MAX_OUTPUTS];
    pk_step steps[PK_MAX_STEPS];
} pk_program;

#endif
