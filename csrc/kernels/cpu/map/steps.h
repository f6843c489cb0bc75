/* One vector loop for each formula: the instructions of the interpreter in block.c. */
#ifndef PK_MAP_STEPS_H
#define PK_MAP_STEPS_H

#include "cpu/real.h"
#include "shared/formula_ids.h"

/* Steps work on whole chunks, so every element goes through the same instructions. */
enum { PK_CHUNK_BYTES = 64, PK_CHUNK = PK_CHUNK_BYTES / sizeof(real) };

/* The lanes of a chunk are independent, even in place. Without these pragmas clang would unroll
 * their loop first and then fail to vectorise it. It would also warn of each formula that stays
 * scalar, as the float64 remainder does. */
#ifdef __clang__
#pragma clang diagnostic ignored "-Wpass-failed"
#define VECTORISED                                                                                 \
    _Pragma("clang loop vectorize(assume_safety) vectorize_width(PK_CHUNK) unroll(disable)")
#else
#define VECTORISED PK_BY_TYPE(_Pragma("omp simd simdlen(16)"), _Pragma("omp simd simdlen(8)"))
#endif

/* Where one register holds the current tile. The steps are in bytes, and a step of zero repeats a
 * row or a chunk. */
typedef struct {
    char *data;
    int64_t row_step, chunk_step;
} pk_register;

/* The result may be the same memory as an argument. */
typedef void pk_step_loop(const pk_register *result, const pk_register *registers, const int *args,
                          int64_t rows, int64_t chunks);

typedef struct {
    pk_step_loop *run;
    int arity;
} pk_instruction;

/* Both are indexed by formula. Only the float64 build has the second, which has no loop for a
 * formula that is not in integer_formulas.h. */
extern const pk_instruction PK_SYMBOL(float_steps)[], PK_SYMBOL(integer_steps)[];

#endif
