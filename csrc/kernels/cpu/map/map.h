/* Elementwise programs on two-dimensional blocks: the inside of `map`, and a matmul's epilogue. */
#ifndef PK_MAP_H
#define PK_MAP_H

#include "cpu/real.h"
#include "shared/formula_ids.h"

/* Strides count elements, and are zero along an axis that is broadcast. */
typedef struct {
    void *data;
    int dtype;
    int64_t row_stride, col_stride;
} pk_operand;

/* Runs a program on this thread. An output may be the same memory as an input of the same layout.
 * The float32 build takes float32 programs, and the float64 build float64 and int64 ones. Columns
 * beyond a multiple of 64 bytes go through a copy. */
#define map_block PK_SYMBOL(map_block)
void map_block(const pk_program *program, int64_t rows, int64_t cols, const pk_operand *outs,
               const pk_operand *ins);

/* A rough count: the traffic of each operand, and the arithmetic of each step. */
static inline double pk_cycles_per_element(const pk_program *program, int operands) {
    int eighths = operands;
    for (int s = 0; s < program->n_steps; s++)
        eighths += program->steps[s].formula < PK_FIRST_COSTLY_FORMULA ? 1 : 8;
    return eighths * (sizeof(real) / 32.0);
}

/* Copies between any two dtypes and layouts that do not overlap. Each ISA has one build of it. */
#define pk_copy_block PK_PASTE(copy_block, PK_ISA, 64)
void pk_copy_block(const pk_operand *to, const pk_operand *from, int64_t rows, int64_t cols);

/* to[row][col] = from[col][row] for 4-byte or 8-byte elements. Rows come in whole quads, and
 * cols in whole vectors. */
typedef void pk_transposer(void *to, int64_t to_stride, const void *from, int64_t from_stride,
                           int64_t rows, int64_t cols);
pk_transposer PK_PASTE(transpose, PK_ISA, 32), PK_PASTE(transpose, PK_ISA, 64);

static inline pk_operand pk_operand_at(const pk_operand *x, int64_t row, int64_t col) {
    int64_t offset = (row * x->row_stride + col * x->col_stride) * (int64_t)pk_itemsize(x->dtype);
    return (pk_operand){(char *)x->data + offset, x->dtype, x->row_stride, x->col_stride};
}

/* Whether its elements are closer together down a column than along a row. */
static inline bool pk_operand_transposed(const pk_operand *x) {
    return x->row_stride != 0 && __builtin_llabs(x->row_stride) < __builtin_llabs(x->col_stride);
}

#endif
