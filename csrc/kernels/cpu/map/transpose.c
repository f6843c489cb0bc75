/* The pk_transposer of map.h for elements the size of `real`. */
#include "map.h"
#include "cpu/vec.h"

void PK_SYMBOL(transpose)(void *to, int64_t to_stride, const void *from, int64_t from_stride,
                          int64_t rows, int64_t cols) {
    for (int64_t row = 0; row < rows; row += QUAD)
        for (int64_t col = 0; col < cols; col += LANES) {
            vec lines[QUAD];
            vec_load_columns(lines, (const real *)from + col * from_stride + row, from_stride);
            UNROLLED for (int r = 0; r < QUAD; r++)
                vec_store((real *)to + (row + r) * to_stride + col, lines[r]);
        }
}
