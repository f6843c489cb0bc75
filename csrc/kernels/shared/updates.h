/* What Adam, AdamW and SGD do to one element, for the C and the CUDA kernels. */
#ifndef PK_UPDATES_H
#define PK_UPDATES_H

#include "casts.h"
#include "bfloat16.h"
#include "dtypes.h"
#include "wide_power.h"

/* Indices into `hyper`. */
enum { PK_LR, PK_WEIGHT_DECAY, PK_MAX_GRAD_NORM };
enum { PK_BETA1 = 3, PK_BETA2, PK_EPS };
enum { PK_MOMENTUM = 3, PK_DAMPENING, PK_NESTEROV };

/* What clipping and `maximize` multiply every gradient by. `squares` is null without clipping. */
PK_INLINE real pk_grad_scale(const double *hyper, const double *squares, int maximize) {
    double scale = squares ? hyper[PK_MAX_GRAD_NORM] / (PK_LIBM(sqrt)(*squares) + 1e-6) : 1;
    if (scale > 1) scale = 1; /* a NaN stays, as in PyTorch */
    return (real)(maximize ? -scale : scale);
}

/* A count of updates is an int64, a float32 or a float64. */
PK_INLINE long long pk_read_count(const void *count, int dtype) {
    if (dtype == PK_I64) return *(const long long *)count;
    return pk_to_integer(dtype == PK_F32 ? *(const float *)count : *(const double *)count);
}

PK_INLINE void pk_raise_count(void *count, int dtype) {
    if (dtype == PK_I64)
        *(long long *)count += 1;
    else if (dtype == PK_F32)
        *(float *)count += 1;
    else
        *(double *)count += 1;
}

/* What an update starts from. A master that no longer rounds to its parameter is out of date, since
 * something other than the update has written the parameter. */
PK_INLINE real pk_master_if_current(real master, real parameter) {
    return pk_round_to_bfloat16((float)master) == parameter ? master : parameter;
}

typedef struct {
    real grad_scale, coupled_decay, decay_factor, one_minus_beta1, beta2, one_minus_beta2,
        bias_correction2, eps, step_size;
} pk_adamw_factors;

/* The powers are those of beta1 and beta2 to the step. */
PK_INLINE pk_adamw_factors pk_adamw_from_powers(const double *hyper, real grad_scale, int decays,
                                                int coupled, double power1, double power2) {
    pk_adamw_factors f;
    f.grad_scale = grad_scale;
    f.coupled_decay = (real)(decays && coupled ? hyper[PK_WEIGHT_DECAY] : 0);
    f.decay_factor = (real)(decays && !coupled ? 1 - hyper[PK_LR] * hyper[PK_WEIGHT_DECAY] : 1);
    f.one_minus_beta1 = (real)(1 - hyper[PK_BETA1]);
    f.beta2 = (real)hyper[PK_BETA2];
    f.one_minus_beta2 = (real)(1 - hyper[PK_BETA2]);
    f.bias_correction2 = (real)(1 / PK_LIBM(sqrt)(1 - power2));
    f.eps = (real)hyper[PK_EPS];
    f.step_size = (real)(hyper[PK_LR] / (1 - power1));
    return f;
}

/* `step` counts from 1. The powers are those of the float64 `power` op. */
PK_INLINE pk_adamw_factors pk_adamw_prepare(const double *hyper, real grad_scale, int decays,
                                            int coupled, long long step) {
    return pk_adamw_from_powers(hyper, grad_scale, decays, coupled,
                                pk_wide_power(hyper[PK_BETA1], (double)step),
                                pk_wide_power(hyper[PK_BETA2], (double)step));
}

/* `max_v` is the largest `v` so far, and is null without AMSGrad. */
PK_INLINE void pk_amsgrad_update(pk_adamw_factors f, real g, real *p, real *m, real *v,
                                 real *max_v) {
    g *= f.grad_scale;
    g = f.coupled_decay != 0 ? pk_fma(f.coupled_decay, *p, g) : g;
    real mean = pk_fma(g - *m, f.one_minus_beta1, *m);
    real square = pk_fma(f.one_minus_beta2 * g, g, f.beta2 * *v);
    *m = mean;
    *v = square;
    if (max_v) *max_v = square = *max_v > square ? *max_v : square; /* a NaN in `v` stays there */
    real direction = mean / pk_fma(pk_sqrt(square), f.bias_correction2, f.eps);
    *p = pk_fma(-f.step_size, direction, *p * f.decay_factor);
}

PK_INLINE void pk_adamw_update(pk_adamw_factors f, real g, real *p, real *m, real *v) {
    pk_amsgrad_update(f, g, p, m, v, 0);
}

typedef struct {
    real grad_scale, lr, weight_decay, momentum, one_minus_dampening;
    int nesterov, first_step;
} pk_sgd_factors;

PK_INLINE pk_sgd_factors pk_sgd_prepare(const double *hyper, real grad_scale, int decays,
                                        long long step) {
    pk_sgd_factors f;
    f.grad_scale = grad_scale;
    f.lr = (real)hyper[PK_LR];
    f.weight_decay = (real)(decays ? hyper[PK_WEIGHT_DECAY] : 0);
    f.momentum = (real)hyper[PK_MOMENTUM];
    f.one_minus_dampening = (real)(1 - hyper[PK_DAMPENING]);
    f.nesterov = hyper[PK_NESTEROV] != 0;
    f.first_step = step == 1;
    return f;
}

/* `buffer` is null without momentum. */
PK_INLINE void pk_sgd_update(pk_sgd_factors f, real g, real *p, real *buffer) {
    g *= f.grad_scale;
    g = f.weight_decay != 0 ? pk_fma(f.weight_decay, *p, g) : g;
    if (buffer) {
        real blended = pk_fma(f.one_minus_dampening, g, f.momentum * *buffer);
        real velocity = f.first_step ? g : blended;
        *buffer = velocity;
        g = f.nesterov ? pk_fma(f.momentum, velocity, g) : velocity;
    }
    *p = pk_fma(-f.lr, g, *p);
}

#endif
