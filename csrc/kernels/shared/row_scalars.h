/* What the row kernels work out from a row's sums, for the C and the CUDA kernels. */
#ifndef PK_ROW_SCALARS_H
#define PK_ROW_SCALARS_H

#include "logarithm.h"
#include "modes.h"

/* In these, `sum` is that of exp(x - max). */
PK_INLINE real pk_softmax_factor(double sum) {
    return (real)(1 / sum);
}

PK_INLINE real pk_log_of_sum(double sum) {
    return pk_log((real)sum);
}

/* The gradient of logsumexp is exp(x - shift) times a factor. A row of all -inf sums to 0, and its
 * gradient is 0. In a row with +inf, the gradient is NaN at each +inf and 0 elsewhere. Neither case
 * may divide by the sum. */
PK_INLINE real pk_logsumexp_grad_shift(real max) {
    return max == -PK_INF ? 0 : max;
}

PK_INLINE real pk_logsumexp_grad_factor(real g, real max, double sum) {
    return sum == 0 || max == PK_INF ? g : (real)(g / sum);
}

PK_INLINE real pk_row_loss(real at_target, real max, real log_sum) {
    return -(at_target - max - log_sum);
}

PK_INLINE real pk_total_loss(double sum, long long count, int reduction) {
    return (real)(reduction == PK_LOSS_MEAN && count ? sum / count : sum);
}

/* The gradient of a logit is exp(logit - max) * factor, less `scale` at the target. */
typedef struct {
    real factor, scale;
} pk_loss_slopes;

PK_INLINE pk_loss_slopes pk_loss_slopes_of(real g, real log_sum, long long count, int reduction) {
    const real scale = reduction == PK_LOSS_MEAN ? g / count : g;
    const pk_loss_slopes slopes = {scale * pk_exp(-log_sum), scale};
    return slopes;
}

PK_INLINE real pk_norm_mean(double sum, long long n) {
    return (real)(sum / n);
}

PK_INLINE real pk_norm_rstd(double squares, long long n, double eps) {
    return 1 / pk_sqrt((real)(squares / n + eps));
}

/* A norm's input gradient is a multiple of u - shift - slope * z, where u is the gradient that
 * comes to it. For a layer norm z is the normalised x, and for a batch norm it is x - mean. */
typedef struct {
    real shift, slope;
} pk_norm_slopes;

/* In these, `sum` is that of u, and `dot` that of u * (x - mean). */
PK_INLINE pk_norm_slopes pk_layer_norm_slopes(double sum, double dot, long long n, real rstd,
                                              int center) {
    const double share = 1.0 / n;
    const pk_norm_slopes slopes = {center ? (real)(sum * share) : 0, (real)(dot * share * rstd)};
    return slopes;
}

PK_INLINE pk_norm_slopes pk_batch_norm_slopes(double sum, double dot, long long n, real rstd) {
    const pk_norm_slopes slopes = {(real)(sum / n), (real)(dot * rstd * rstd / n)};
    return slopes;
}

PK_INLINE real pk_batch_norm_dx(real g, real centered, pk_norm_slopes slopes, real scale) {
    return (g - slopes.shift - centered * slopes.slope) * scale;
}

/* The sums are of x - first and of its square, so that a large mean cancels before anything is
 * squared. */
PK_INLINE void pk_batch_stats(real *mean, real *variance, real first, double sum, double squares,
                              long long n) {
    const double shift = sum / n, spread = squares / n - shift * shift;
    *mean = (real)(first + shift);
    *variance = (real)(spread < 0 ? 0 : spread);
}

#endif
