#include "planes.h"

/* to[col][row] = from[row][col], for a corner of at most LANES x LANES. The rows of `to` get
 * `stored` elements, of which those past `rows` are zero. */
static void transpose_corner(real *to, int64_t to_step, int stored, const real *from,
                             int64_t from_step, int rows, int cols) {
    vec lines[LANES];
    UNROLLED for (int r = 0; r < LANES; r++) {
        lines[r] = r < rows ? vec_load_part(from + r * from_step, cols) : (vec){0};
    }
    vec_transpose(lines);
    for (int c = 0; c < cols; c++) {
        if (stored == LANES)
            vec_store(to + c * to_step, lines[c]);
        else
            vec_store_part(to + c * to_step, lines[c], stored);
    }
}

VEC_INLINE void transpose_quad(real *to, int64_t to_step, const real *from, int64_t from_step) {
    vec lines[QUAD];
    vec_load_columns(lines, from, from_step);
    UNROLLED for (int q = 0; q < QUAD; q++) vec_store(to + q * to_step, lines[q]);
}

void interleave(real *interleaved, int width, planes from) {
    for (int p = 0; p < width; p += LANES) {
        int count = (int)imin(from.count - p, LANES);
        int64_t i = 0;
        if (count <= 0) {
            for (; i < from.length; i++) vec_store(interleaved + i * width + p, (vec){0});
            continue;
        }
        const real *first = from.data + p * from.step;
        for (; count == LANES && i + QUAD <= from.length; i += QUAD)
            transpose_quad(interleaved + i * width + p, width, first + i, from.step);
        for (; i < from.length; i += LANES)
            transpose_corner(interleaved + i * width + p, width, LANES, first + i, from.step, count,
                             (int)imin(from.length - i, LANES));
    }
}

void deinterleave(planes to, const real *interleaved, int width) {
    for (int64_t p = 0; p < to.count; p += LANES) {
        int count = (int)imin(to.count - p, LANES);
        real *first = to.data + p * to.step;
        int64_t whole = count == LANES ? to.length / LANES * LANES : 0;
        for (int q = 0; q < LANES; q += QUAD)
            for (int64_t i = 0; i < whole; i += LANES)
                transpose_quad(first + q * to.step + i, to.step, interleaved + i * width + p + q,
                               width);
        for (int64_t i = whole; i < to.length; i += LANES) {
            int pixels = (int)imin(to.length - i, LANES);
            transpose_corner(first + i, to.step, pixels, interleaved + i * width + p, width, pixels,
                             count);
        }
    }
}
