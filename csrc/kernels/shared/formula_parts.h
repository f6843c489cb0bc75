/* What the expressions in formulas.h call: the elementary functions, and the parts that several
 * formulas share or that take more than a line. */
#ifndef PK_FORMULA_PARTS_H
#define PK_FORMULA_PARTS_H

#include "bfloat16.h"
#include "elementary.h"

PK_INLINE real pk_maximum(real a, real b) {
    real larger = a > b ? a : b;
    return pk_unless_nan(a, larger);
}

PK_INLINE real pk_minimum(real a, real b) {
    real smaller = a < b ? a : b;
    return pk_unless_nan(a, smaller);
}

PK_INLINE real pk_sign(real x) {
    return pk_abs(x) > 0 ? pk_copysign(1, x) : x;
}

PK_INLINE real pk_floor(real x) {
    real nearest = pk_rint(x);
    return nearest > x ? nearest - 1 : nearest;
}

/* The gradient of a branch that was not taken: zero even for an infinite g, but NaN for NaN. */
PK_INLINE real pk_blocked(real g) {
    return pk_unless_nan(g, 0);
}

PK_INLINE real pk_hardsigmoid(real x) {
    return pk_clamp_max(pk_clamp_min(x + 3, 0), 6) / 6;
}

PK_INLINE real pk_clamp_size(real x, real most) {
    return pk_minimum(pk_maximum(x, -most), most);
}

PK_INLINE real pk_huber(real error, real width) {
    real slope = pk_clamp_size(error, width);
    return slope * (error - slope / 2);
}

/* b a^(b - 1). Where b - 1 is inexact, the power would magnify its rounding error, so this computes
 * b a^b / a instead. */
PK_INLINE real pk_power_slope(real a, real b) {
    real divisor = (b - 1) + 1 == b || a == 0 || pk_abs(a) == PK_INF ? 1 : a;
    return b * (pk_power(a, divisor == 1 ? b - 1 : b) / divisor);
}

/* x / (a^2 + b^2), with no square to overflow, and zero at the origin. */
PK_INLINE real pk_over_squares(real x, real a, real b) {
    real h = pk_hypot(a, b), ratio = x / h / h;
    return h == 0 ? 0 : ratio;
}

PK_INLINE real pk_sigmoid(real x) {
    real e = pk_exp(-pk_abs(x));
    return (x < 0 ? e : 1) / (1 + e);
}

PK_INLINE real pk_softplus(real x) {
    return pk_clamp_min(x, 0) + pk_log1p(pk_exp(-pk_abs(x)));
}

PK_INLINE real pk_silu_slope(real x) {
    real e = pk_exp(-pk_abs(x)), larger = 1 / (1 + e), smaller = e * larger;
    return pk_fma(x * smaller, larger, x < 0 ? smaller : larger);
}

/* With e = exp(x) and n = e (e + 2), tanh(softplus(x)) is n / (n + 2). Beyond the cap that is 1 in
 * either dtype, and the square of n would overflow. */
#define PK_MISH_CAP 21

PK_INLINE real pk_mish_gate(real x) {
    real e = pk_exp(pk_clamp_max(x, PK_MISH_CAP)), n = e * (e + 2);
    return n / (n + 2);
}

PK_INLINE real pk_mish_slope(real x) {
    x = pk_clamp_max(x, PK_MISH_CAP);
    real e = pk_exp(x), n = e * (e + 2);
    return (n + 4 * x * (e * (e + 1) / (n + 2))) / (n + 2);
}

/* The tanh form of GELU is x sigmoid(u), with u = x (LINEAR + CUBIC x^2). */
#define PK_GELU_LINEAR 1.5957691216057308
#define PK_GELU_CUBIC (0.044715 * PK_GELU_LINEAR)

/* exp(-u) + addend */
PK_INLINE real pk_gelu_odds(real x, real addend) {
    const double to_base_2 = -1.4426950408889634;
    real rate = pk_fma(x * x, PK_R(PK_GELU_CUBIC * to_base_2), PK_R(PK_GELU_LINEAR * to_base_2));
    return pk_exp2_plus(x * rate, addend);
}

/* s + x s (1 - s) u', where s = sigmoid(u). For a large |x|, s or 1 - s is zero, and its product
 * with an infinity would be NaN. So exp(-u) and x^2 are capped. */
PK_INLINE real pk_gelu_tanh_slope(real x) {
    real s = 1 / pk_gelu_odds(x, 1), rest = pk_cap(pk_gelu_odds(x, 0), PK_LARGEST) * s;
    real du = pk_fma(pk_cap(x * x, 1000), PK_R(3 * PK_GELU_CUBIC), PK_R(PK_GELU_LINEAR));
    return pk_fma(x * s * rest, du, s);
}

#endif
