/* Every scalar function and partial derivative, once. The includer defines FORMULA1 to FORMULA4,
 * as (name, arguments..., expression), and includes formula_parts.h to evaluate the expressions.
 *
 * A partial takes the upstream gradient g, then the inputs or the result y. Where another formula
 * already is the partial, as multiply is for multiply and divide for log, there is no second one.
 */

// clang-format off
/* Arithmetic */
FORMULA2(add, a, b, a + b)
FORMULA2(subtract, a, b, a - b)
FORMULA2(multiply, a, b, a * b)
FORMULA2(divide, a, b, a / b)
FORMULA3(divide_grad_b, g, b, y, -g * (y / b))
FORMULA1(negative, x, -x)
FORMULA1(abs, x, pk_abs(x))
FORMULA2(abs_grad, g, x, g * pk_sign(x))
FORMULA1(square, x, x * x)
FORMULA2(square_grad, g, x, g * (2 * x))
FORMULA1(cube, x, x * x * x)
FORMULA2(cube_grad, g, x, g * (3 * (x * x)))
FORMULA2(squared_error, a, b, (a - b) * (a - b))
FORMULA3(squared_error_grad, g, a, b, g * (2 * (a - b)))
FORMULA1(reciprocal, x, 1 / x)
FORMULA2(reciprocal_grad, g, y, -g * (y * y))

/* Rounding. A zero result keeps the sign of x, except that the sign of either zero is +0. */
FORMULA1(sign, x, pk_sign(x) + 0)
FORMULA1(floor, x, pk_floor(x))
FORMULA1(ceil, x, -pk_floor(-x))
FORMULA1(trunc, x, pk_copysign(pk_floor(pk_abs(x)), x))
FORMULA1(round, x, pk_rint(x))
/* In a fused float32 program, it stands for a store as bfloat16 and the load that follows. */
FORMULA1(round_to_bfloat16, x, pk_round_to_bfloat16((float)x))

/* Selection. A tie shares the gradient. With its operands exchanged, maximum_grad is the partial
 * for b, and that of minimum for a. */
FORMULA2(maximum, a, b, pk_maximum(a, b))
FORMULA2(minimum, a, b, pk_minimum(a, b))
FORMULA3(maximum_grad, g, a, b, a < b ? pk_blocked(g) : g * (a > b ? 1 : a == b ? PK_R(0.5) : PK_NAN))
FORMULA3(clip, x, low, high, pk_minimum(pk_maximum(x, low), high))
FORMULA4(clip_grad, g, x, low, high, pk_unless_nan(x, x >= low && x <= high ? g : pk_blocked(g)))
FORMULA4(clip_grad_low, g, x, low, high, pk_unless_nan(x, x < low && low < high ? g : pk_blocked(g)))
FORMULA4(clip_grad_high, g, x, low, high, pk_unless_nan(x, x > high || high < low ? g : pk_blocked(g)))
FORMULA3(where, condition, a, b, condition != 0 ? a : b)

/* Rectifiers. Where y is not positive it is zero or NaN, which is then also the partial. */
FORMULA1(relu, x, pk_clamp_min(x, 0))
FORMULA2(relu_grad, g, y, y > 0 || g != g ? g : y)
FORMULA2(leaky_relu, x, slope, x * (x > 0 ? 1 : slope))
FORMULA3(leaky_relu_grad, g, x, slope, pk_unless_nan(x, g * (x > 0 ? 1 : slope)))
FORMULA4(hardtanh_grad, g, x, low, high, pk_unless_nan(x, x > low && x < high ? g : pk_blocked(g)))
FORMULA1(hardsigmoid, x, pk_hardsigmoid(x))
FORMULA2(hardsigmoid_grad, g, x, pk_unless_nan(x, pk_abs(x) < 3 ? g / 6 : pk_blocked(g)))
FORMULA1(hardswish, x, x * pk_hardsigmoid(x))
FORMULA2(hardswish_grad, g, x, x <= -3 ? pk_blocked(g) : x >= 3 ? g : g * ((x + PK_R(1.5)) / 3))

/* Losses that are a parabola near their target, and a line beyond `width`. */
FORMULA3(huber, x, t, width, pk_huber(x - t, width))
FORMULA4(huber_grad, g, x, t, width, g * pk_clamp_size(x - t, width))
FORMULA3(smooth_l1, x, t, width, pk_huber(x - t, width) / width)
FORMULA4(smooth_l1_grad, g, x, t, width, g * (pk_clamp_size(x - t, width) / width))

/* The same partials as PyTorch has them. A closed gate gives zero even for a g of NaN, and an x of
 * NaN does not make the partial NaN. */
FORMULA2(abs_gate, g, x, g * (x > 0 ? 1 : x < 0 ? -1 : PK_R(0)))
FORMULA3(maximum_gate, g, a, b, a < b ? 0 : g * (a == b ? PK_R(0.5) : 1))
FORMULA4(clip_gate, g, x, low, high, x >= low && x <= high ? g : 0)
FORMULA3(leaky_relu_gate, g, x, slope, g * (x > 0 ? 1 : slope))
FORMULA4(hardtanh_gate, g, x, low, high, x > low && x < high ? g : 0)

/* Comparisons and logic give 1 or 0. */
FORMULA2(equal, a, b, a == b ? PK_R(1) : 0)
FORMULA2(not_equal, a, b, a != b ? PK_R(1) : 0)
FORMULA2(less, a, b, a < b ? PK_R(1) : 0)
FORMULA2(less_equal, a, b, a <= b ? PK_R(1) : 0)
FORMULA2(greater, a, b, a > b ? PK_R(1) : 0)
FORMULA2(greater_equal, a, b, a >= b ? PK_R(1) : 0)
FORMULA2(logical_and, a, b, a != 0 && b != 0 ? PK_R(1) : 0)
FORMULA2(logical_or, a, b, a != 0 || b != 0 ? PK_R(1) : 0)
FORMULA2(logical_xor, a, b, (a != 0 ? PK_R(1) : 0) != (b != 0 ? PK_R(1) : 0) ? PK_R(1) : 0)
FORMULA1(logical_not, x, x == 0 ? PK_R(1) : 0)
FORMULA1(isnan, x, x != x ? PK_R(1) : 0)
FORMULA1(isinf, x, pk_abs(x) == PK_INF ? PK_R(1) : 0)
FORMULA1(isfinite, x, pk_abs(x) < PK_INF ? PK_R(1) : 0)

/* Roots, powers and the remainder. From here on the formulas count as costly when threads are
 * shared out. */
FORMULA1(sqrt, x, pk_sqrt(x))
FORMULA2(sqrt_grad, g, y, g / (2 * y))
FORMULA1(rsqrt, x, 1 / pk_sqrt(x))
FORMULA2(rsqrt_grad, g, y, g * (y / -2 * y * y))
FORMULA1(cbrt, x, pk_cbrt(x))
/* Squaring y would double its error, so that form serves only where y / x is 0 / 0 or inf / inf. */
FORMULA3(cbrt_grad, g, x, y, g * ((x == y ? 1 / (y * y) : y / x) / 3))
FORMULA2(power, a, b, pk_power(a, b))
FORMULA3(power_grad_a, g, a, b, b == 0 ? pk_blocked(g) : g * pk_power_slope(a, b))
FORMULA4(power_grad_b, g, a, b, y, a == 0 && b >= 0 ? pk_blocked(g) : g * (y * pk_log(a)))
FORMULA2(hypot, a, b, pk_hypot(a, b))
FORMULA3(hypot_grad, g, x, y, g * (x / (y == 0 ? 1 : y)))
FORMULA2(remainder, a, b, pk_remainder(a, b))
FORMULA3(remainder_grad_b, g, a, b, -g * pk_floor_quotient(a, b))
FORMULA2(floor_divide, a, b, b == 0 ? a / b : pk_floor_quotient(a, b))

/* Exponentials and logarithms */
FORMULA1(exp, x, pk_exp(x))
FORMULA2(exp_grad, g, y, g * y)
FORMULA1(exp2, x, pk_exp2(x))
FORMULA2(exp2_grad, g, y, g * (y * PK_LN2))
FORMULA1(expm1, x, pk_expm1(x))
FORMULA2(expm1_grad, g, x, g * pk_exp(x))
FORMULA1(log, x, pk_log(x))
FORMULA1(log2, x, pk_log2(x))
FORMULA2(log2_grad, g, x, g * (PK_LOG2_E / x))
FORMULA1(log10, x, pk_log10(x))
FORMULA2(log10_grad, g, x, g * (PK_R(0.4342944819032518) / x))
FORMULA1(log1p, x, pk_log1p(x))
FORMULA2(log1p_grad, g, x, g / (1 + x))
FORMULA1(erf, x, pk_erf(x))
FORMULA2(erf_grad, g, x, g * (PK_R(1.1283791670955126) * pk_gaussian(x, 1)))

/* Trigonometry. In those from sin to tan, the last argument is an angle. */
FORMULA1(sin, x, pk_sin(x, PK_MAY_BE_FAR))
FORMULA2(sin_grad, g, x, g * pk_cos(x, PK_MAY_BE_FAR))
FORMULA1(cos, x, pk_cos(x, PK_MAY_BE_FAR))
FORMULA2(cos_grad, g, x, -g * pk_sin(x, PK_MAY_BE_FAR))
FORMULA1(tan, x, pk_tan(x, PK_MAY_BE_FAR))
FORMULA2(tan_grad, g, y, g * pk_fma(y, y, 1))
FORMULA1(arcsin, x, pk_arcsin(x))
FORMULA2(arcsin_grad, g, x, g / pk_sqrt((1 - x) * (1 + x)))
FORMULA1(arccos, x, pk_arccos(x))
FORMULA2(arccos_grad, g, x, -g / pk_sqrt((1 - x) * (1 + x)))
FORMULA1(arctan, x, pk_arctan(x))
FORMULA2(arctan_grad, g, x, pk_abs(x) > PK_HUGE ? g / x / x : g / pk_fma(x, x, 1))
FORMULA2(arctan2, a, b, pk_arctan2(a, b))
FORMULA3(arctan2_grad_a, g, a, b, g * pk_over_squares(b, a, b))
FORMULA3(arctan2_grad_b, g, a, b, g * pk_over_squares(-a, a, b))

/* Hyperbolic functions */
FORMULA1(sinh, x, pk_sinh(x))
FORMULA2(sinh_grad, g, x, g * pk_cosh(x))
FORMULA1(cosh, x, pk_cosh(x))
FORMULA2(cosh_grad, g, x, g * pk_sinh(x))
FORMULA1(tanh, x, pk_tanh(x))
FORMULA2(tanh_grad, g, x, g * pk_sech_squared(x))
FORMULA2(tanh_grad_from_y, g, y, g * ((1 - y) * (1 + y)))
FORMULA1(arcsinh, x, pk_arcsinh(x))
FORMULA2(arcsinh_grad, g, x, g / (pk_abs(x) > PK_HUGE ? pk_abs(x) : pk_sqrt(pk_fma(x, x, 1))))
FORMULA1(arccosh, x, pk_arccosh(x))
FORMULA2(arccosh_grad, g, x, g / (pk_abs(x) > PK_HUGE ? pk_abs(x) : pk_sqrt((x - 1) * (x + 1))))
FORMULA1(arctanh, x, pk_arctanh(x))
FORMULA2(arctanh_grad, g, x, g / ((1 - x) * (1 + x)))

/* Smooth activations */
FORMULA1(sigmoid, x, pk_sigmoid(x))
FORMULA2(sigmoid_grad, g, y, g * (y * (1 - y)))
FORMULA1(silu, x, x * pk_sigmoid(x))
FORMULA2(silu_grad, g, x, g * pk_silu_slope(x))
FORMULA2(elu, x, alpha, x > 0 ? x : alpha * pk_expm1(x))
FORMULA3(elu_grad, g, x, alpha, x > 0 ? g : g * (alpha * pk_exp(x)))
FORMULA3(softplus, x, beta, threshold, x * beta > threshold ? x : pk_softplus(x * beta) / beta)
FORMULA4(softplus_grad, g, x, beta, threshold, x * beta > threshold ? g : g * pk_sigmoid(x * beta))
FORMULA1(gelu, x, x * pk_normal_cdf(x))
FORMULA2(gelu_grad, g, x, g * pk_fma(x, pk_normal_pdf(x), pk_normal_cdf(x)))
FORMULA1(gelu_tanh, x, x / pk_gelu_odds(x, 1))
FORMULA2(gelu_tanh_grad, g, x, g * pk_gelu_tanh_slope(x))
FORMULA3(scaled_elu, x, alpha, scale, scale * (x > 0 ? x : alpha * pk_expm1(x)))
FORMULA4(scaled_elu_grad, g, x, alpha, scale, g * scale * (x > 0 ? 1 : alpha * pk_exp(x)))
FORMULA1(mish, x, x * pk_mish_gate(x))
FORMULA2(mish_grad, g, x, g * pk_mish_slope(x))

/* Binary cross-entropy of a logit x and a target t, with weight w on the positive class */
FORMULA3(logistic_loss, x, t, w, (1 - t) * pk_softplus(x) + w * t * pk_softplus(-x))
FORMULA4(logistic_loss_grad, g, x, t, w, g * ((1 - t) * pk_sigmoid(x) - w * t * pk_sigmoid(-x)))
FORMULA3(logistic_loss_grad_t, g, x, w, g * ((w - 1) * pk_softplus(-x) - x))
FORMULA3(logistic_loss_grad_w, g, x, t, g * (t * pk_softplus(-x)))
// clang-format on
