/* Sums, maxima and minima, by halves (shared/sums.h). The error grows with log n, every level is
 * elementwise and so vectorises along any axis, and zeros before or after the values change no bit
 * of a sum. Each pass here does three levels, and leaves an eighth of the values in scratch for the
 * next. */
#include <math.h>

#include "ranges.h"
#include "scratch.h"
#include "vec_floats.h"

enum { RADIX = 8, SHORT_ROW = 32 * LANES };

/* b is from the upper half. Of two equal values it is kept, which settles the sign of a zero. */
PK_INLINE vec combine(int kind, vec a, vec b) {
    if (kind == PK_REDUCE_SUM) return a + b;
    return vec_select((kind == PK_REDUCE_MAX ? a > b : a < b) | (a != a), a, b);
}

PK_INLINE vec identity_of(int kind) {
    return vec_splat(kind == PK_REDUCE_SUM ? -0.0 : kind == PK_REDUCE_MAX ? -INFINITY : INFINITY);
}

/* Vector k of a row of n, padded with the identity. It must begin inside the row. */
PK_INLINE vec load_padded(int kind, pk_floats x, int k, int n) {
    int lanes = n - k * LANES;
    if (lanes >= LANES) return vec_get(x, k * LANES, LANES);
    return vec_select(vec_first(lanes), vec_get(x, k * LANES, lanes & (LANES - 1)),
                      identity_of(kind));
}

/* The whole tree of a contiguous row of at most SHORT_ROW. */
PK_INLINE real fold_short_row(int kind, pk_floats x, int n) {
    vec v[SHORT_ROW / LANES / 2];
    int half = 1;
    while (2 * half * LANES < n) half *= 2;
    for (int k = 0; k < half; k++) v[k] = load_padded(kind, x, k, n);
    for (int k = 0; (k + half) * LANES < n; k++)
        v[k] = combine(kind, v[k], load_padded(kind, x, k + half, n));
    while ((half /= 2) > 0)
        for (int k = 0; k < half; k++) v[k] = combine(kind, v[k], v[k + half]);
    vec last = v[0];
    UNROLLED for (int gap = LANES / 2; gap > 0; gap >>= 1) {
        vec above = last;
        UNROLLED for (int i = 0; i < LANES; i++) above[i] = last[i ^ gap];
        last = combine(kind, last, above);
    }
    return last[0];
}

/* `width` results: result c folds the `count` values x[c * step + k * gap]. */
typedef struct {
    int64_t width, step, gap;
    int count;
    real divisor;
} fold_layout;

PK_INLINE vec load_lanes(pk_floats x, int64_t step, int lanes) {
    if (step == 1) return vec_get(x, 0, lanes);
    vec v = {0};
    UNROLLED for (int i = 0; i < LANES; i++) v[i] = pk_get(x, (i < lanes ? i : 0) * step);
    return v;
}

PK_INLINE vec fold_lanes(int kind, pk_floats x, int64_t step, fold_layout l, int lanes) {
    vec identity = identity_of(kind), v[RADIX];
    UNROLLED for (int k = 0; k < RADIX; k++) {
        v[k] = k < l.count ? load_lanes(pk_floats_from(x, k * l.gap), step, lanes) : identity;
    }
    UNROLLED for (int half = RADIX / 2; half > 0; half >>= 1) {
        UNROLLED for (int k = 0; k < half; k++) v[k] = combine(kind, v[k], v[k + half]);
    }
    return l.divisor == 1 ? v[0] : v[0] / l.divisor;
}

PK_INLINE void fold_kind(int kind, pk_floats out, pk_floats x, fold_layout l) {
    int64_t c = 0;
    if (l.step == 1)
        for (; c + LANES <= l.width; c += LANES)
            vec_set(out, c, fold_lanes(kind, pk_floats_from(x, c), 1, l, LANES), LANES);
    for (; c < l.width; c += LANES) {
        int lanes = (int)imin(l.width - c, LANES);
        vec_set(out, c, fold_lanes(kind, pk_floats_from(x, c * l.step), l.step, l, lanes), lanes);
    }
}

PK_INLINE void fold_as(int dtype, int kind, pk_floats out, pk_floats x, fold_layout l) {
    x.dtype = dtype; /* a constant */
    if (kind == PK_REDUCE_SUM) fold_kind(PK_REDUCE_SUM, out, x, l);
    if (kind == PK_REDUCE_MAX) fold_kind(PK_REDUCE_MAX, out, x, l);
    if (kind == PK_REDUCE_MIN) fold_kind(PK_REDUCE_MIN, out, x, l);
}

static void fold(int kind, pk_floats out, pk_floats x, const fold_layout *l) {
    pk_is_narrow(x) ? fold_as(PK_BF16, kind, out, x, *l) : fold_as(PK_REAL, kind, out, x, *l);
}

/* One pass: it reduces each n values of x (outer, n, inner) to `partials` values. */
typedef struct {
    pk_floats x, out;
    int64_t outer, n, inner, partials;
    int64_t outer_stride, n_stride, inner_stride;
    int kind;
    real divisor;
} pass;

static int64_t partials_after_pass(int64_t n) {
    int64_t partials = 1;
    while (partials * RADIX < n) partials *= 2;
    return partials;
}

static inline pk_floats values_at(const pass *p, int64_t outer, int64_t j, int64_t column) {
    return pk_floats_from(p->x,
                          outer * p->outer_stride + j * p->n_stride + column * p->inner_stride);
}

/* Vectors run along `inner`. Gives a span of the results (outer, partials, inner). */
static void fold_span(const pass *p, pk_floats out, int64_t begin, int64_t end) {
    int64_t column = begin % p->inner, j = begin / p->inner % p->partials;
    int64_t outer = begin / p->inner / p->partials, count = p->n / p->partials;
    int64_t longer = p->n % p->partials;
    fold_layout l = {
        .step = p->inner_stride, .gap = p->partials * p->n_stride, .divisor = p->divisor};
    const bool dense = p->n_stride == p->inner * p->inner_stride; /* a vector may span rows */
    for (; begin < end; begin += l.width, out = pk_floats_from(out, l.width), column = 0) {
        const int64_t rows = dense ? (j < longer ? longer : p->partials) - j : 1;
        l.width = imin(rows * p->inner - column, end - begin);
        l.count = (int)count + (j < longer);
        fold(p->kind, out, values_at(p, outer, j, column), &l);
        if ((j += rows) == p->partials) j = 0, outer++;
    }
}

static void fold_columns(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pass *p = context;
    fold_span(p, pk_floats_from(p->out, begin), begin, end);
}

/* Two passes in one, where `outer` is 1. The results of the first stay in the thread's buffer, so
 * they need not be taken from the caches of other cores. */
static void fold_columns_twice(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    enum { GAP = PK_THREAD_BUFFER_BYTES / RADIX / sizeof(real) - LINE_REALS };
    const pass *p = context;
    const int64_t left = partials_after_pass(p->partials);
    real *firsts = pk_thread_buffer();
    fold_layout l = {.step = 1, .gap = GAP, .count = (int)(p->partials / left), .divisor = 1};
    for (; begin < end; begin += l.width) {
        l.width = imin(GAP, end - begin);
        for (int64_t k = 0, at = begin; k < l.count; k++, at += left * p->inner)
            fold_span(p, reals_at(firsts + k * GAP), at, at + l.width);
        fold(p->kind, pk_floats_from(p->out, begin), reals_at(firsts), &l);
    }
}

/* Vectors run along the reduced axis; out is (outer, inner, partials). */
static void fold_rows(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pass *p = context;
    int64_t j = begin % p->partials, column = begin / p->partials % p->inner;
    int64_t outer = begin / p->partials / p->inner, count = p->n / p->partials;
    int64_t longer = p->n % p->partials;
    fold_layout l = {.step = p->n_stride, .gap = p->partials * p->n_stride, .divisor = p->divisor};
    for (; begin < end; begin += l.width) {
        l.width = imin((j < longer ? longer : p->partials) - j, end - begin);
        l.count = (int)count + (j < longer);
        fold(p->kind, pk_floats_from(p->out, begin), values_at(p, outer, j, column), &l);
        if ((j += l.width) < p->partials) continue;
        j = 0;
        if (++column == p->inner) column = 0, outer++;
    }
}

PK_INLINE real short_result(int dtype, const pass *p, pk_floats x) {
    x.dtype = dtype; /* a constant */
    return p->kind == PK_REDUCE_SUM   ? fold_short_row(PK_REDUCE_SUM, x, (int)p->n) / p->divisor
           : p->kind == PK_REDUCE_MAX ? fold_short_row(PK_REDUCE_MAX, x, (int)p->n)
                                      : fold_short_row(PK_REDUCE_MIN, x, (int)p->n);
}

/* The last pass, where each result's values lie side by side. */
static void fold_short_rows(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pass p = *(const pass *)context;
    int64_t outer = begin / p.inner, column = begin % p.inner;
    for (; begin < end; begin++) {
        const pk_floats x = values_at(&p, outer, 0, column);
        pk_set(p.out, begin,
               pk_is_narrow(x) ? short_result(PK_BF16, &p, x) : short_result(PK_REAL, &p, x));
        if (++column == p.inner) column = 0, outer++;
    }
}

/* The last two passes of a sum in one, with the results of the first in L1. */
static void sum_short_columns(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pass p = *(const pass *)context;
    const pk_floats x = reals_at(p.x.data);
    fold_layout first = {.gap = p.partials * p.n_stride, .divisor = 1};
    const fold_layout second = {.gap = LANES, .count = (int)p.partials, .divisor = p.divisor};
    for (; begin < end; begin += LANES) {
        const int lanes = (int)imin(end - begin, LANES);
        vec firsts[RADIX];
        for (int j = 0; j < p.partials; j++) {
            first.count = (int)(p.n - j + p.partials - 1) >> __builtin_ctzll(p.partials);
            const pk_floats from = pk_floats_from(x, j * p.n_stride + begin);
            firsts[j] = lanes == LANES ? fold_lanes(PK_REDUCE_SUM, from, 1, first, LANES)
                                       : fold_lanes(PK_REDUCE_SUM, from, 1, first, lanes);
        }
        vec_set(p.out, begin, fold_lanes(PK_REDUCE_SUM, reals_at((real *)firsts), 1, second, LANES),
                lanes);
    }
}

/* Whether sum_short_columns suits, as for the gradient of a bias. It reads many rows at once, which
 * is fast only from a cache. */
static bool sums_short_columns(const pass *p) {
    return p->kind == PK_REDUCE_SUM && p->outer == 1 && p->inner_stride == 1 &&
           !pk_is_narrow(p->x) && p->n > RADIX && p->n <= RADIX * RADIX &&
           p->n * p->inner <= L1_REALS;
}

static bool has_short_rows(const pass *p) {
    return p->n_stride == 1 && p->n > RADIX && p->n <= SHORT_ROW;
}

/* Two passes in one read x in short runs, which only a cache can deliver quickly. */
static bool folds_twice(const pass *p) {
    return p->outer == 1 && p->partials > RADIX && p->n * p->inner <= (4 << 20) / (int)sizeof(real);
}

/* Runs the passes or, without `runs`, only counts their scratch. Returns its bytes. */
static size_t run_passes(const pk_reduce_args *args, bool runs) {
    const pk_tensor *x = args->x;
    const int64_t *shape = x->shape, *strides = x->strides, results = shape[0] * shape[2];
    scratch_allocator s = {.base = runs ? args->scratch : NULL};
    pass p = {floats_of(x), .kind = args->kind, .divisor = 1};
    p.outer = shape[0], p.n = shape[1], p.inner = shape[2];
    p.outer_stride = strides[0], p.n_stride = strides[1], p.inner_stride = strides[2];
    if (p.inner == 1) p.inner = p.outer, p.inner_stride = p.outer_stride, p.outer = 1;
    while (!has_short_rows(&p) && (p.partials = partials_after_pass(p.n)) > 1 &&
           !sums_short_columns(&p)) {
        const bool rows = p.inner == 1 || (p.inner_stride != 1 && p.n_stride == 1);
        const bool twice = !rows && folds_twice(&p);
        const int64_t left = twice ? partials_after_pass(p.partials) : p.partials;
        range_task *task = rows ? fold_rows : twice ? fold_columns_twice : fold_columns;
        p.out = reals_at(scratch_alloc(&s, results * left, sizeof(real)));
        if (runs) for_ranges(args->threads, results * left, 16, twice ? 2 * RADIX : 2, task, &p);
        p.x = p.out;
        p.n = left;
        p.outer_stride = p.n * p.inner;
        p.n_stride = rows ? 1 : p.inner;
        p.inner_stride = rows ? p.n : 1;
    }
    if (!runs) return s.used;
    p.out = floats_of(args->out);
    p.divisor = args->kind == PK_REDUCE_SUM ? args->divisor : 1;
    if (has_short_rows(&p))
        for_ranges(args->threads, results, 16, 15 + p.n / 4, fold_short_rows, &p);
    else if (p.partials > 1)
        for_ranges(args->threads, results, 16, p.n / 8.0, sum_short_columns, &p);
    else
        for_ranges(args->threads, results, 16, p.inner_stride == 1 ? 2 : p.n, fold_columns, &p);
    return s.used;
}

static pk_status reduce(const pk_reduce_args *args) {
    if (pk_size(args->x)) {
        run_passes(args, true);
        return PK_OK;
    }
    const real nothing = args->kind == PK_REDUCE_SUM   ? 0 / (real)args->divisor
                         : args->kind == PK_REDUCE_MAX ? -INFINITY
                                                       : INFINITY;
    for (int64_t i = 0; i < pk_size(args->out); i++) pk_set(floats_of(args->out), i, nothing);
    return PK_OK;
}

static size_t reduce_scratch(const pk_reduce_args *args) {
    return pk_size(args->x) ? run_passes(args, false) : 0;
}

PK_KERNEL_WITH_SCRATCH(reduce, reduce, reduce_scratch)
