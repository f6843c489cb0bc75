/* Copies, casts and fills of a block. Nothing here depends on the float type of the build. */
#include "map.h"

#if PK_REAL_BITS == 64
#include <string.h>

#include "shared/integer_parts.h"

typedef void copier(const pk_operand *to, const pk_operand *from, int64_t rows, int64_t cols);

#define COPIER(name, To, From, convert)                                                            \
    static void name(const pk_operand *to, const pk_operand *from, int64_t rows, int64_t cols) {   \
        const pk_operand t = *to, f = *from;                                                       \
        for (int64_t row = 0; row < rows; row++) {                                                 \
            To *restrict out = (To *)t.data + row * t.row_stride;                                  \
            const From *restrict in = (const From *)f.data + row * f.row_stride;                   \
            if (t.col_stride == 1 && f.col_stride == 1) {                                          \
                for (int64_t i = 0; i < cols; i++) out[i] = (To)convert(in[i]);                    \
            } else if (t.col_stride == 1 && f.col_stride == 0) {                                   \
                const To value = (To)convert(in[0]);                                               \
                for (int64_t i = 0; i < cols; i++) out[i] = value;                                 \
            } else {                                                                               \
                for (int64_t i = 0; i < cols; i++)                                                 \
                    out[i * t.col_stride] = (To)convert(in[i * f.col_stride]);                     \
            }                                                                                      \
        }                                                                                          \
    }

#define VALUE(x) (x)
#define TRUTH(x) ((x) != 0)

COPIER(f32_from_f32, float, float, VALUE)
COPIER(f32_from_f64, float, double, VALUE)
COPIER(f32_from_i64, float, int64_t, VALUE)
COPIER(f32_from_bool, float, uint8_t, TRUTH)
COPIER(f64_from_f32, double, float, VALUE)
COPIER(f64_from_f64, double, double, VALUE)
COPIER(f64_from_i64, double, int64_t, VALUE)
COPIER(f64_from_bool, double, uint8_t, TRUTH)
COPIER(i64_from_f32, int64_t, float, pk_to_integer)
COPIER(i64_from_f64, int64_t, double, pk_to_integer)
COPIER(i64_from_i64, int64_t, int64_t, VALUE)
COPIER(i64_from_bool, int64_t, uint8_t, TRUTH)
COPIER(bool_from_f32, uint8_t, float, TRUTH)
COPIER(bool_from_f64, uint8_t, double, TRUTH)
COPIER(bool_from_i64, uint8_t, int64_t, TRUTH)
COPIER(bool_from_bool, uint8_t, uint8_t, TRUTH)

static copier *const copiers[4][4] = {
    [PK_F32] = {f32_from_f32, f32_from_f64, f32_from_i64, f32_from_bool},
    [PK_F64] = {f64_from_f32, f64_from_f64, f64_from_i64, f64_from_bool},
    [PK_I64] = {i64_from_f32, i64_from_f64, i64_from_i64, i64_from_bool},
    [PK_BOOL] = {bool_from_f32, bool_from_f64, bool_from_i64, bool_from_bool},
};

enum { SIDE = 32 };

/* In squares, so that each cache line of either side is used whole before it is evicted. */
static void copy_transposed(const pk_operand *to, const pk_operand *from, int64_t rows,
                            int64_t cols) {
    copier *copy = copiers[to->dtype][from->dtype];
    for (int64_t row = 0; row < rows; row += SIDE)
        for (int64_t col = 0; col < cols; col += SIDE) {
            pk_operand t = pk_operand_at(to, row, col), f = pk_operand_at(from, row, col);
            copy(&t, &f, rows - row < SIDE ? rows - row : SIDE,
                 cols - col < SIDE ? cols - col : SIDE);
        }
}

void pk_copy_block(const pk_operand *to, const pk_operand *from, int64_t rows, int64_t cols) {
    if (rows > 1 && (pk_operand_transposed(to) || pk_operand_transposed(from)))
        copy_transposed(to, from, rows, cols);
    else
        copiers[to->dtype][from->dtype](to, from, rows, cols);
}
#endif
