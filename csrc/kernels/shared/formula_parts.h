/* What the expressions in formulas.h call: the elementary functions, and the parts that several
 * formulas share or that take more than a line. */
#ifndef PK_FORMULA_PARTS_H
#define PK_FORMULA_PARTS_H

#include "elementary.h"

PK_INLINE real pk_maximum(real a, real b) {
    real larger = a > b ? a : b;
    return a != a ? a : larger;
}

PK_INLINE real pk_minimum(real a, real b) {
    real smaller = a < b ? a : b;
    return a != a ? a : smaller;
}

PK_INLINE real pk_sign(real x) {
    return pk_abs(x) > 0 ? pk_copysign(1, x) : x;
}

/* The gradient of a branch that was not taken: zero even for an infinite g, but never hiding NaN.
 */
PK_INLINE real pk_blocked(real g) {
    return g != g ? g : 0;
}

PK_INLINE real pk_unless_nan(real a, real b, real result) {
    return (a != a) | (b != b) ? PK_NAN : result;
}

/* b a^(b - 1). The power would magnify any rounding of b - 1, so there a divides instead. */
PK_INLINE real pk_power_slope(real a, real b) {
    real divisor = ((b - 1) + 1 == b) | (a == 0) | (pk_abs(a) == PK_INF) ? 1 : a;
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
    return pk_at_least(x, 0) + pk_log1p(pk_exp(-pk_abs(x)));
}

PK_INLINE real pk_silu_slope(real x) {
    real e = pk_exp(-pk_abs(x)), larger = 1 / (1 + e), smaller = e * larger;
    return pk_fma(x * smaller, larger, x < 0 ? smaller : larger);
}

/* The tanh form of GELU is x sigmoid(u), with u = x (LINEAR + CUBIC x^2). */
#define PK_GELU_LINEAR 1.5957691216057308
#define PK_GELU_CUBIC (0.044715 * PK_GELU_LINEAR)

/* exp(-u) */
PK_INLINE real pk_gelu_odds(real x) {
    const double to_base_2 = -1.4426950408889634;
    real rate = pk_fma(x * x, PK_R(PK_GELU_CUBIC * to_base_2), PK_R(PK_GELU_LINEAR * to_base_2));
    return pk_exp2_normal(x * rate);
}

PK_INLINE real pk_gelu_tanh_slope(real x) {
    real odds = pk_gelu_odds(x), s = 1 / (1 + odds);
    real rest = odds * s; /* 1 - s, but NaN where the odds are infinite */
    rest = rest < 1 ? rest : 1;
    real du = pk_fma(pk_at_most(x * x, 1000), PK_R(3 * PK_GELU_CUBIC), PK_R(PK_GELU_LINEAR));
    return pk_fma(x * s * rest, du, s);
}

#endif
