/* Small matrix products for attention, on strips of one or two vectors. Every result is one chain
 * of fused multiply-adds in order, so its bits do not depend on the lane or tile that it falls in.
 */
#ifndef PK_STRIPS_H
#define PK_STRIPS_H

#include "rows.h"

/* A wider strip would spend more of its lanes on a causal mask, and on narrow heads. Products take
 * their rows in BUNCHes, which is also the fewest that fill the FMA pipes. */
enum { PARTS = 2, STRIP = PARTS * LANES, BUNCH = 4 };

typedef union {
    vec part[PARTS];
    vec_mask mask[PARTS];
    real lane[STRIP];
    lane_int flag[STRIP];
} strip;

#define EACH_PART(h) UNROLLED for (int h = 0; h < PARTS; h++)

static inline int64_t in_bunches(int64_t rows) {
    return (rows + BUNCH - 1) & -BUNCH;
}

/* Part of a tensor: element (i, d) is data[i * stride + d]. */
typedef struct {
    real *data;
    int64_t stride;
} matrix;

static inline matrix from_row(matrix m, int64_t first) {
    return (matrix){m.data + first * m.stride, m.stride};
}

/* A matrix in scratch, as groups of STRIP columns, so that every stride in a product is a constant.
 * Element (i, d) is strips[d / STRIP * height + i].lane[d % STRIP]. */
typedef struct {
    strip *strips;
    int64_t height, width;
} panel;

static inline int64_t strips_in(panel p) {
    return groups_of(STRIP, p.width) * p.height;
}

static inline panel panel_from(panel p, int64_t first) {
    return (panel){p.strips + first, p.height, p.width};
}

/* Fills the whole panel: with scale * the first `rows` of `from`, and zeros around them. */
VEC_INLINE void pack(panel to, matrix from, int64_t rows, real scale) {
    int64_t whole = to.width / STRIP, rest = to.width % STRIP;
    for (int64_t i = 0; i < rows; i++) {
        const real *x = from.data + i * from.stride;
        strip *s = to.strips + i;
        for (int64_t group = 0; group < whole; group++, x += STRIP, s += to.height)
            EACH_PART(h) s->part[h] = vec_load(x + h * LANES) * scale;
        if (!rest) continue;
        EACH_PART(h) {
            int lanes = (int)at_most(LANES, rest - h * LANES);
            s->part[h] = lanes > 0 ? vec_load_part(x + h * LANES, lanes) * scale : (vec){0};
        }
    }
    for (int64_t top = 0; rows < to.height && top < strips_in(to); top += to.height)
        memset(to.strips + top + rows, 0, (to.height - rows) * sizeof(strip));
}

/* Adding 0 makes -0 into +0, as a masked term would. */
static inline void unpack(matrix to, panel from, int64_t rows) {
    for (int64_t i = 0; i < rows; i++) {
        EACH_VEC(from.width, {
            const strip *s = from.strips + (uint64_t)at / STRIP * from.height + i;
            row_store(to.data + i * to.stride + at, s->part[(uint64_t)at / LANES % PARTS] + 0,
                      lanes);
        });
    }
}

/* Lane r of to[d] = from(r, d), for a panel of STRIP rows. It writes whole quads of strips. */
static inline void transpose(strip *to, panel from) {
    for (uint64_t d = 0; d < (uint64_t)from.width; d += QUAD) {
        EACH_PART(h) {
            vec columns[QUAD];
            const strip *top = from.strips + d / STRIP * STRIP + h * LANES;
            vec_load_columns(columns, (const real *)top + d % STRIP, STRIP);
            UNROLLED for (int c = 0; c < QUAD; c++) to[d + c].part[h] = columns[c];
        }
    }
}

/* to(r, d) = lane r of from[d] * scale, + 0 as in unpack. It reads whole vectors of strips. */
static inline void store_transposed(matrix to, const strip *from, const strip *scale, int rows,
                                    int64_t width) {
    for (int r = 0; r < rows; r += QUAD) {
        EACH_VEC(width, {
            vec v[QUAD];
            vec_load_columns(v, (const real *)(from + at) + r, STRIP);
            UNROLLED for (int c = 0; c < QUAD; c++) {
                if (r + c >= rows) break;
                vec scaled = row_keep(v[c], lanes, 0) * scale->lane[r + c] + 0;
                row_store(to.data + (r + c) * to.stride + at, scaled, lanes);
            }
        });
    }
}

static inline bool all_finite(const strip *s, int64_t count) {
    vec_mask bad = {0};
    for (int64_t i = 0; i < count; i++) EACH_PART(h) bad |= (vec_mask)(s[i].part[h] - s[i].part[h]);
    lane_int any = 0;
    UNROLLED for (int i = 0; i < LANES; i++) any |= bad[i];
    return !any;
}

/* c[i] = (c[i] if `add`) + the sum over d of a(i, d) * b[d], for i below `count`'s bunches. */
#define times_rows PK_SYMBOL(times_rows)
void times_rows(strip *c, const panel *a, int64_t count, const strip *b, bool add);

/* c[d] = the sum over i < count of a(i, d) * b[i], for d below the width's bunches. */
#define times_columns PK_SYMBOL(times_columns)
void times_columns(strip *c, const panel *a, int64_t count, const strip *b);

#endif
