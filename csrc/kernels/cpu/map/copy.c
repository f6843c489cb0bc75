/* Copies, casts and fills of a block. Nothing here depends on the float type of the build. */
#include "map.h"

#if PK_ONCE_PER_ISA
#include <string.h>

#include "cpu/vec.h"
#include "shared/casts.h"

/* Both dtypes are constants here, so the loops of each pair are compiled and vectorised apart. */
PK_INLINE void cast_row(int to_dtype, void *restrict out, int64_t out_stride, int from_dtype,
                        const void *restrict in, int64_t in_stride, int64_t cols) {
    if (out_stride == 1 && in_stride == 1)
        for (int64_t i = 0; i < cols; i++) pk_cast(to_dtype, out, i, from_dtype, in, i);
    else if (out_stride == 1 && in_stride == 0)
        for (int64_t i = 0; i < cols; i++) pk_cast(to_dtype, out, i, from_dtype, in, 0);
    else
        for (int64_t i = 0; i < cols; i++)
            pk_cast(to_dtype, out, i * out_stride, from_dtype, in, i * in_stride);
}

PK_INLINE void cast_rows(int to_dtype, pk_operand to, int from_dtype, pk_operand from, int64_t rows,
                         int64_t cols) {
    to.dtype = to_dtype, from.dtype = from_dtype;
    for (int64_t row = 0; row < rows; row++)
        cast_row(to_dtype, pk_operand_at(&to, row, 0).data, to.col_stride, from_dtype,
                 pk_operand_at(&from, row, 0).data, from.col_stride, cols);
}

PK_INLINE void cast_to(int to_dtype, pk_operand to, pk_operand from, int64_t rows, int64_t cols) {
#define FROM(id, ...)                                                                              \
    case id: cast_rows(to_dtype, to, id, from, rows, cols); break;
    switch (from.dtype) { PK_DTYPES(FROM) }
#undef FROM
}

/* Casts between any two dtypes of the table, with any strides. */
static void cast_block(const pk_operand *to, const pk_operand *from, int64_t rows, int64_t cols) {
#define TO(id, ...)                                                                                \
    case id: cast_to(id, *to, *from, rows, cols); break;
    switch (to->dtype) { PK_DTYPES(TO) }
#undef TO
}

/* For a short row, two moves of a fixed size, which may overlap, are faster than memcpy. */
static inline void copy_bytes(char *to, const char *from, size_t bytes) {
    PK_UNROLL
    for (size_t move = 32; move >= 4; move /= 2)
        if (bytes >= move && bytes <= 2 * move) {
            memcpy(to, from, move);
            memcpy(to + bytes - move, from + bytes - move, move);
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
    /* Rows of half a chunk are common, and their copy would mostly be the choice of its size. */
    if (cols * item == 32) {
        for (int64_t row = 0; row < rows; row++)
            memcpy(out + row * out_step, in + row * in_step, 32);
        return;
    }
    for (int64_t row = 0; row < rows; row++)
        copy_bytes(out + row * out_step, in + row * in_step, (size_t)(cols * item));
}

/* Transposes in registers as much as fills whole vectors, and copies the edges one by one. */
static void copy_square(pk_operand to, pk_operand from, int64_t rows, int64_t cols) {
    const size_t size = pk_itemsize(to.dtype);
    int64_t vector_rows = 0, vector_cols = 0;
    if (to.dtype == from.dtype && to.col_stride == 1 && from.row_stride == 1 &&
        (size == 4 || size == 8)) {
        pk_transposer *transpose =
            size == 4 ? PK_PASTE(transpose, PK_ISA, 32) : PK_PASTE(transpose, PK_ISA, 64);
        vector_rows = rows & -4, vector_cols = cols & -(size == 4 ? VEC_BYTES / 4 : VEC_BYTES / 8);
        transpose(to.data, to.row_stride, from.data, from.col_stride, vector_rows, vector_cols);
    }
    if (vector_rows < rows) {
        pk_operand t = pk_operand_at(&to, vector_rows, 0), f = pk_operand_at(&from, vector_rows, 0);
        cast_block(&t, &f, rows - vector_rows, cols);
    }
    if (vector_cols < cols) {
        pk_operand t = pk_operand_at(&to, 0, vector_cols), f = pk_operand_at(&from, 0, vector_cols);
        cast_block(&t, &f, vector_rows, cols - vector_cols);
    }
}

/* Copies square by square, so that each cache line of either side is used whole before it is
 * evicted. */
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
        cast_block(to, from, rows, cols);
}
#endif
