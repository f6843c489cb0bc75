/* The fast Walsh-Hadamard transform. Every path makes the same butterflies in the same order. */
#include "ranges.h"
#include "vec.h"

/* The stages whose pairs lie within one vector, and within one row of n. */
PK_INLINE vec butterflies_within(vec v, int64_t n) {
    UNROLLED for (int half = 1; half < LANES; half *= 2) {
        if (half >= n) continue;
        vec partner = v;
        vec_mask upper = {0};
        UNROLLED for (int i = 0; i < LANES; i++) {
            partner[i] = v[i ^ half];
            upper[i] = i & half ? -1 : 0;
        }
        v = partner + vec_select(upper, -v, v);
    }
    return v;
}

/* Rows no longer than a vector lie side by side in it. */
static void short_rows(real *y, const real *x, int64_t count, int64_t n, real scale) {
    for (int64_t at = 0; at < count; at += LANES) {
        int lanes = (int)imin(count - at, LANES);
        vec_store_part(y + at, butterflies_within(vec_load_part(x + at, lanes), n) * scale, lanes);
    }
}

static void long_row(real *y, const real *x, int64_t n, real scale) {
    for (int64_t at = 0; at < n; at += LANES)
        vec_store(y + at, butterflies_within(vec_load(x + at), LANES));
    for (int64_t half = LANES; half < n; half *= 2) {
        real factor = 2 * half == n ? scale : 1;
        for (int64_t start = 0; start < n; start += 2 * half)
            for (real *low = y + start; low < y + start + half; low += LANES) {
                vec a = vec_load(low), b = vec_load(low + half);
                vec_store(low, (a + b) * factor);
                vec_store(low + half, (a - b) * factor);
            }
    }
}

static void transform_rows(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pk_hadamard_args *args = context;
    const int64_t n = args->x->shape[1];
    const real *x = args->x->data, scale = (real)args->scale;
    real *y = args->y->data;
    if (n <= LANES)
        short_rows(y + begin * n, x + begin * n, (end - begin) * n, n, scale);
    else
        for (int64_t row = begin; row < end; row++) long_row(y + row * n, x + row * n, n, scale);
}

static pk_status hadamard(const pk_hadamard_args *args) {
    const int64_t *shape = args->x->shape;
    for_ranges(args->threads, shape[0], 1, 1.5 * shape[1], transform_rows, args);
    return PK_OK;
}

PK_KERNEL(hadamard, hadamard)
