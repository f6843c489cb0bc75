/* Copies, casts and fills of a block. Nothing here depends on the float type of the build. */
#include "map.h"

#if PK_REAL_BITS == 64
#include <string.h>

#include "vec.h"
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

/* Two moves of a fixed size, which overlap as far as they must, beat a call to memcpy. */
static inline void copy_bytes(char *to, const char *from, size_t bytes) {
    PK_UNROLL
    for (size_t piece = 32; piece >= 4; piece /= 2)
        if (bytes >= piece && bytes <= 2 * piece) {
            memcpy(to, from, piece);
            memcpy(to + bytes - piece, from + bytes - piece, piece);
            return;
        }
    memcpy(to, from, bytes);
}

static void copy_rows(const pk_operand *to, const pk_operand *from, int64_t rows, int64_t cols) {
    int64_t item = (int64_t)pk_itemsize(to->dtype);
    int64_t out_step = to->row_stride * item, in_step = from->row_stride * item;
    if (to->row_stride == cols && from->row_stride == cols) {
        cols *= rows;
        rows = 1;
    }
    char *out = to->data;
    const char *in = from->data;
    for (int64_t row = 0; row < rows; row++)
        copy_bytes(out + row * out_step, in + row * in_step, (size_t)(cols * item));
}

static void copy_square(pk_operand to, pk_operand from, int64_t rows, int64_t cols) {
    copier *copy = copiers[to.dtype][from.dtype];
    bool shuffles =
        to.dtype == from.dtype && to.dtype != PK_BOOL && to.col_stride == 1 && from.row_stride == 1;
    const int lanes = to.dtype == PK_F32 ? 2 * LANES : LANES;
    int64_t high = shuffles ? rows & -4 : 0, vec_f64 = shuffles ? cols & -lanes : 0;
    pk_transposer *transpose =
        to.dtype == PK_F32 ? PK_PASTE(transpose, PK_ISA, 32) : PK_PASTE(transpose, PK_ISA, 64);
    transpose(to.data, to.row_stride, from.data, from.col_stride, high, vec_f64);
    if (high < rows) {
        pk_operand t = pk_operand_at(&to, high, 0), f = pk_operand_at(&from, high, 0);
        copy(&t, &f, rows - high, cols);
    }
    if (vec_f64 < cols) {
        pk_operand t = pk_operand_at(&to, 0, vec_f64), f = pk_operand_at(&from, 0, vec_f64);
        copy(&t, &f, high, cols - vec_f64);
    }
}

/* In squares, so that each cache line of either side is used whole before it is evicted. */
static void copy_transposed(const pk_operand *to, const pk_operand *from, int64_t rows,
                            int64_t cols) {
    enum { SIDE = 32 };
    for (int64_t row = 0; row < rows; row += SIDE)
        for (int64_t col = 0; col < cols; col += SIDE)
            copy_square(pk_operand_at(to, row, col), pk_operand_at(from, row, col),
                        imin(rows - row, SIDE), imin(cols - col, SIDE));
}

void pk_copy_block(const pk_operand *to, const pk_operand *from, int64_t rows, int64_t cols) {
    if (to->dtype == from->dtype && to->col_stride == 1 && from->col_stride == 1)
        copy_rows(to, from, rows, cols);
    else if (rows > 1 && (pk_operand_transposed(to) || pk_operand_transposed(from)))
        copy_transposed(to, from, rows, cols);
    else
        copiers[to->dtype][from->dtype](to, from, rows, cols);
}
#endif
