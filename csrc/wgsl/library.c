/* What the WGSL library holds. This file is only preprocessed, once for each PK_REAL_BITS, and
 * generate.py translates every function in the result but those that take a `void *`. */
#include "compiler.h"

/* The translator reads standard C, and has bit_cast and the maths library's names built in. */
#undef PK_INLINE
#undef PK_UNROLL
#undef PK_LIBM
#undef PK_BIT_CAST
#define PK_INLINE static
#define PK_UNROLL
#define PK_LIBM(name) name
#define PK_BIT_CAST(name, to, from)                                                                \
    static to name(from value) {                                                                   \
        return bit_cast(value);                                                                    \
    }

/* A driver need not fuse WGSL's fma, whatever the machine that builds this can do. */
#undef __FMA__
#undef __ARM_FEATURE_FMA
#undef __FP_FAST_FMA
#include "scalar.h"
#if PK_HAS_FMA
#error "the WGSL library must not count on a fused multiply-add"
#endif

#include "casts.h"
#include "dropout.h"
#include "formula_parts.h"
#include "integer_parts.h"
#include "row_scalars.h"
#include "sort_keys.h"
#include "sums.h"
#include "updates.h"

/* WGSL passes an array by value, and so needs its length. */
enum { PK_HYPER_COUNT = PK_EPS + 1 };
real pk_grad_scale(const double hyper[PK_HYPER_COUNT], const double *squares, int maximize);
pk_adamw_factors pk_adamw_from_powers(const double hyper[PK_HYPER_COUNT], real grad_scale,
                                      int decays, int coupled, double power1, double power2);
pk_adamw_factors pk_adamw_prepare(const double hyper[PK_HYPER_COUNT], real grad_scale, int decays,
                                  int coupled, long long step);
pk_sgd_factors pk_sgd_prepare(const double hyper[PK_HYPER_COUNT], real grad_scale, int decays,
                              long long step);

/* It has no null pointer either, so these pass one for a shader. */
real pk_unclipped_grad_scale(const double hyper[PK_HYPER_COUNT], int maximize) {
    return pk_grad_scale(hyper, 0, maximize);
}

void pk_plain_sgd_update(pk_sgd_factors f, real g, real *p) {
    pk_sgd_update(f, g, p, 0);
}

// clang-format off
#define FORMULA1(name, a, value) T NAMED(name)(T a) { return value; }
#define FORMULA2(name, a, b, value) T NAMED(name)(T a, T b) { return value; }
#define FORMULA3(name, a, b, c, value) T NAMED(name)(T a, T b, T c) { return value; }
#define FORMULA4(name, a, b, c, d, value) T NAMED(name)(T a, T b, T c, T d) { return value; }

/* The translator gives every name of the float64 build its suffix. */
#define T real
#define NAMED(name) PK_BY_TYPE(formula_##name##_f32, formula_##name)
#include "formulas.h"
#undef T
#undef NAMED

#if PK_REAL_BITS == 32
#define T long long
#define NAMED(name) formula_##name##_i64
#include "integer_formulas.h"

#define CAST(a, b, from, to, id, value, is_float) \
    to cast_##a##_to_##b(from x) { return id##_ENCODE(value, is_float); }
#define CASTS_FROM(a, type, id, is_float)                               \
    CAST(a, f32, type, float, PK_F32, id##_DECODE(x), is_float)         \
    CAST(a, f64, type, double, PK_F64, id##_DECODE(x), is_float)        \
    CAST(a, i64, type, long long, PK_I64, id##_DECODE(x), is_float)     \
    CAST(a, bool, type, _Bool, PK_BOOL, id##_DECODE(x), is_float)       \
    CAST(a, bf16, type, pk_bfloat16, PK_BF16, id##_DECODE(x), is_float)
CASTS_FROM(f32, float, PK_F32, 1)
CASTS_FROM(f64, double, PK_F64, 1)
CASTS_FROM(i64, long long, PK_I64, 0)
CASTS_FROM(bool, _Bool, PK_BOOL, 0)
CASTS_FROM(bf16, pk_bfloat16, PK_BF16, 1)
#endif
// clang-format on
