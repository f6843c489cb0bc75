/* The products of strips.h, in tiles whose sums stay in registers. */
#include "strips.h"

enum { TALLEST = VEC_BYTES == 64 ? 8 : 6 };

/* Runs the statement for tiles that cover whole bunches, with `at` the start of each and `rows` its
 * height, a constant. With tiles of 6, 8 rows go as 4 + 4. */
#define EACH_TILE(count, statement)                                                                \
    for (int64_t at = 0, end = in_bunches(count); at < end;) {                                     \
        if (end - at == TALLEST || end - at >= TALLEST + BUNCH) {                                  \
            const int rows = TALLEST;                                                              \
            statement;                                                                             \
            at += rows;                                                                            \
        } else {                                                                                   \
            const int rows = BUNCH;                                                                \
            statement;                                                                             \
            at += rows;                                                                            \
        }                                                                                          \
    }

/* sums[i] += a[i * row + k * column] * b[k], for each k < depth in turn. */
VEC_INLINE void add_products(int rows, vec sums[][PARTS], const real *a, int row, int column,
                             const strip *b, int64_t depth) {
    _Pragma("GCC unroll 2") for (const strip *end = b + depth; b < end; b++, a += column) {
        UNROLLED for (int i = 0; i < rows; i++) {
            EACH_PART(h) sums[i][h] = vec_fma(vec_splat(a[i * row]), b->part[h], sums[i][h]);
        }
    }
}

VEC_INLINE void row_tile(int rows, strip *c, panel a, const strip *b, bool add) {
    vec sums[TALLEST][PARTS];
    UNROLLED for (int i = 0; i < rows; i++) EACH_PART(h) sums[i][h] = add ? c[i].part[h] : (vec){0};
    for (int64_t d = 0; d < a.width; d += STRIP, a.strips += a.height)
        add_products(rows, sums, (real *)a.strips, STRIP, 1, b + d, at_most(STRIP, a.width - d));
    UNROLLED for (int i = 0; i < rows; i++) EACH_PART(h) c[i].part[h] = sums[i][h];
}

VEC_INLINE void column_tile(int rows, strip *c, const real *a, const strip *b, int64_t depth) {
    vec sums[TALLEST][PARTS];
    UNROLLED for (int i = 0; i < rows; i++) EACH_PART(h) sums[i][h] = (vec){0};
    add_products(rows, sums, a, 1, STRIP, b, depth);
    UNROLLED for (int i = 0; i < rows; i++) EACH_PART(h) c[i].part[h] = sums[i][h];
}

void times_rows(strip *c, const panel *a, int64_t count, const strip *b, bool add) {
    EACH_TILE(count, row_tile(rows, c + at, panel_from(*a, at), b, add))
}

void times_columns(strip *c, const panel *a, int64_t count, const strip *b) {
    const strip *group = a->strips;
    for (int64_t d = 0; d < a->width; d += STRIP, group += a->height)
        EACH_TILE(at_most(STRIP, a->width - d),
                  column_tile(rows, c + d + at, (const real *)group + at, b, count))
}
