/* The geometry of a convolution, and the kernels for its result and its input's gradient. That
 * gradient is a convolution of g for each phase of the stride.
 *
 * The terms of a sum go by channel, row and column of the filter, and include the zeros of the
 * padding. With a stride, an input's gradient counts only the taps that can meet it. The terms are
 * cut into the blocks of shared/conv_order.h, which are added to the bias in order. */
#include "conv.h"

static conv_axis make_axis(int64_t source, int64_t result, int64_t taps, window_steps window,
                           bool backward) {
    const int64_t stride = window.stride, padding = window.padding;
    conv_axis a = {.taps = taps,
                   .stride = stride,
                   .padding = padding,
                   .dilation = window.dilation,
                   .source = source,
                   .result = result,
                   .phases = 1,
                   .grid = result,
                   .step = stride,
                   .origin = -padding,
                   .reach = (taps - 1) * window.dilation};
    if (backward) {
        a.phases = imin(stride, result);
        a.grid = ceil_div(result, a.phases);
        a.step = 1;
        a.origin = imin(-floor_div(a.reach - padding, stride), 0);
        a.reach = (a.phases - 1 + padding) / stride - a.origin;
    }
    return a;
}

conv_problem conv_problem_of(const pk_tensor *source, const pk_tensor *result,
                             const pk_tensor *weight, window_steps h, window_steps w,
                             bool backward) {
    conv_problem p = {.backward = backward,
                      .batch = source->shape[0],
                      .groups = (backward ? result : source)->shape[1] / weight->shape[1],
                      .source = source->data,
                      .weight = weight->data,
                      .result = result->data};
    p.h = make_axis(source->shape[2], result->shape[2], weight->shape[2], h, backward);
    p.w = make_axis(source->shape[3], result->shape[3], weight->shape[3], w, backward);
    p.in_channels = source->shape[1] / p.groups;
    p.out_channels = result->shape[1] / p.groups;
    p.source_area = p.h.source * p.w.source;
    p.result_area = p.h.result * p.w.result;
    p.filter_area = p.h.taps * p.w.taps;
    p.in_step = p.filter_area * (backward ? p.out_channels : 1);
    p.out_step = p.filter_area * (backward ? 1 : p.in_channels);
    p.group_per_lane = p.groups > LANES / 4 + 1 && p.in_channels * p.out_channels <= 4;
    return p;
}

static conv_taps backward_taps(const conv_axis *a, int64_t phase) {
    int64_t first = 0, step = 1;
    while (first < a->taps && (phase + a->padding - first * a->dilation) % a->stride) first++;
    while (step < a->taps && step * a->dilation % a->stride) step++;
    return (conv_taps){ceil_div(a->taps - first, step),
                       (phase + a->padding - first * a->dilation) / a->stride,
                       -step * a->dilation / a->stride, first, step};
}

conv_window conv_window_of(const conv_problem *p, int64_t phase) {
    if (p->backward)
        return (conv_window){backward_taps(&p->h, phase / p->w.phases),
                             backward_taps(&p->w, phase % p->w.phases)};
    return (conv_window){{p->h.taps, -p->h.padding, p->h.dilation, 0, 1},
                         {p->w.taps, -p->w.padding, p->w.dilation, 0, 1}};
}

static size_t convolve(const conv_problem *p, int threads, void *scratch, bool run) {
    if (p->batch == 0) return 0;
    if (conv_depthwise3x3_suits(p)) {
        if (run) conv_depthwise3x3(p, threads);
        return 0;
    }
    return (p->group_per_lane ? conv_depthwise : conv_dense)(p, threads, scratch, run);
}

static size_t forward(const pk_conv2d_args *a, bool run) {
    conv_problem p = conv_problem_of(a->x, a->y, a->weight, WINDOW_H(a), WINDOW_W(a), false);
    p.bias = a->bias->data;
    return convolve(&p, a->threads, a->scratch, run);
}

static size_t backward(const pk_conv2d_dx_args *a, bool run) {
    const conv_problem p = conv_problem_of(a->g, a->dx, a->weight, WINDOW_H(a), WINDOW_W(a), true);
    return convolve(&p, a->threads, a->scratch, run);
}

static pk_status conv2d(const pk_conv2d_args *args) {
    forward(args, true);
    return PK_OK;
}

static size_t conv2d_scratch(const pk_conv2d_args *args) {
    return forward(args, false);
}

static pk_status conv2d_dx(const pk_conv2d_dx_args *args) {
    backward(args, true);
    return PK_OK;
}

static size_t conv2d_dx_scratch(const pk_conv2d_dx_args *args) {
    return backward(args, false);
}

PK_KERNEL_WITH_SCRATCH(conv2d, conv2d, conv2d_scratch)
PK_KERNEL_WITH_SCRATCH(conv2d_dx, conv2d_dx, conv2d_dx_scratch)
