/* Prefix sums and products along the middle axis of (outer, n, inner). A line is taken in order by
 * one thread, and lines that lie side by side advance together. */
#include "lines.h"

enum { GROUP = 64 }; /* the most lines that advance together */

/* Defines the range task `name` for elements of type T, whose running results are of type Carry. */
#define CUMULATE_LINES(name, T, Carry)                                                             \
    PK_INLINE void name##_group(const pk_cumulate_args *args, line_group lines, int64_t count,     \
                                Carry *restrict carry) {                                           \
        const pk_tensor x = *args->x, weights = *args->weights, out = *args->out;                  \
        const bool product = args->kind == PK_CUMULATE_PRODUCT, reverse = args->reverse;           \
        for (int64_t step = 0; step < x.shape[1]; step++) {                                        \
            const int64_t j = reverse ? x.shape[1] - 1 - step : step;                              \
            if (step && weights.data) {                                                            \
                const T *weight = weights.data;                                                    \
                weight += offset_of(&weights, lines.outer, j - !reverse, lines.inner);             \
                for (int64_t i = 0; i < count; i++) carry[i] *= weight[i * weights.strides[2]];    \
            }                                                                                      \
            const T *from = (const T *)x.data + offset_of(&x, lines.outer, j, lines.inner);        \
            T *to = (T *)out.data + offset_of(&out, lines.outer, j, lines.inner);                  \
            for (int64_t i = 0; i < count; i++) {                                                  \
                const Carry value = from[i * x.strides[2]];                                        \
                carry[i] = step == 0 ? value : product ? carry[i] * value : carry[i] + value;      \
                to[i] = (T)carry[i];                                                               \
            }                                                                                      \
        }                                                                                          \
    }                                                                                              \
                                                                                                   \
    static void name(const void *context, int64_t begin, int64_t end, int worker) {                \
        (void)worker;                                                                              \
        const pk_cumulate_args *args = context;                                                    \
        Carry one = 0, many[GROUP] = {0};                                                          \
        for (line_group lines; begin < end; begin += lines.count) {                                \
            lines = line_group_at(begin, end, args->x->shape[2], GROUP);                           \
            if (lines.count == 1) /* a constant count keeps the carry in a register */             \
                name##_group(args, lines, 1, &one);                                                \
            else                                                                                   \
                name##_group(args, lines, lines.count, many);                                      \
        }                                                                                          \
    }

static pk_status cumulate(const pk_cumulate_args *args, range_task *lines) {
    const int64_t *shape = args->x->shape;
    const int64_t grain = shape[2] > 1 ? 16 : 1; /* so that threads seldom share a cache line */
    for_ranges(args->threads, shape[0] * shape[2], grain, 3.0 * shape[1], lines, args);
    return PK_OK;
}

CUMULATE_LINES(float_lines, real, double)

static pk_status cumulate_floats(const pk_cumulate_args *args) {
    return cumulate(args, float_lines);
}

PK_KERNEL(cumulate, cumulate_floats)

#if PK_ONCE_PER_ISA
CUMULATE_LINES(integer_lines, uint64_t, uint64_t) /* unsigned, so that an overflow wraps */

static pk_status cumulate_integers(const pk_cumulate_args *args) {
    return cumulate(args, integer_lines);
}

PK_INT64_KERNEL(cumulate, cumulate_integers)
#endif
