/* Convolution, pooling and batch norm. */
#include "testing.h"

/* How windows lie along one axis: `count` of them, over `length` elements. */
typedef struct {
    int64_t length, count, size, stride, padding, dilation;
} axis;

/* A `stride` that is not 0 asks for that one, and for windows of 3. */
static axis draw_axis(bool large, bool dilated, int64_t stride) {
    axis a = {.size = large || stride ? 3 : between(1, 4)};
    a.stride = stride ? stride : between(1, large ? 2 : 3);
    a.dilation = dilated ? between(1, 2) : 1;
    a.padding = between(0, a.size / 2);
    int64_t reach = (a.size - 1) * a.dilation + 1;
    a.length = reach + (large ? between(14, 20) : between(0, 9));
    a.count = (a.length + 2 * a.padding - reach) / a.stride + 1;
    return a;
}

/* Where in a plane tap (a, b) of window (i, j) falls, or -1 in the padding. */
static int64_t tap_place(axis vertical, axis horizontal, int64_t window, int64_t tap) {
    int64_t y =
        window / horizontal.count * vertical.stride + tap / horizontal.size * vertical.dilation;
    int64_t x =
        window % horizontal.count * horizontal.stride + tap % horizontal.size * horizontal.dilation;
    y -= vertical.padding, x -= horizontal.padding;
    return y < 0 || y >= vertical.length || x < 0 || x >= horizontal.length
               ? -1
               : y * horizontal.length + x;
}

void check_conv2d(int dtype, bool large) {
    int64_t strips = between(0, 3) == 0 ? between(1, 2) : 0; /* a 3x3 depthwise layer's stride */
    axis vertical = draw_axis(large, !strips, strips),
         horizontal = draw_axis(large, !strips, strips);
    int64_t batch = between(large ? 2 : 1, 3), groups = between(1, large ? 2 : 3);
    int64_t in_channels = between(large ? 7 : 1, 9),
            out_channels = between(large ? 17 : 1, large ? 21 : 9);
    if (between(0, 2) == 0) /* depthwise, or nearly so */
        groups = large ? 75 : between(2, 19), in_channels = between(1, 2),
        out_channels = coin() ? in_channels : 1;
    if (strips) groups = large ? 75 : between(1, 5), in_channels = out_channels = 1;
    int64_t plane = vertical.length * horizontal.length,
            windows = vertical.count * horizontal.count;
    int64_t taps = vertical.size * horizontal.size;
    pk_tensor x = TENSOR(dtype, batch, groups * in_channels, vertical.length, horizontal.length),
              dx = like(x);
    pk_tensor w = TENSOR(dtype, groups * out_channels, in_channels, vertical.size, horizontal.size),
              dw = like(w);
    pk_tensor y = TENSOR(dtype, batch, groups * out_channels, vertical.count, horizontal.count),
              g = like(y);
    pk_tensor bias = maybe_absent(TENSOR(dtype, groups * out_channels));
    double *xs = values(x), *ws = values(w), *gs = values(g), *biases = values(bias);
    double *ys = zeros(pk_size(&y)), *dxs = zeros(pk_size(&x)), *dws = zeros(pk_size(&w));
    FOR (n, batch)
        FOR (o, groups * out_channels)
            FOR (window, windows) {
                int64_t to = (n * groups * out_channels + o) * windows + window;
                ys[to] = biases ? biases[o] : 0;
                FOR (tap, taps) {
                    int64_t at = tap_place(vertical, horizontal, window, tap);
                    if (at < 0) continue;
                    FOR (c, in_channels) {
                        int64_t from =
                            ((n * groups + o / out_channels) * in_channels + c) * plane + at;
                        int64_t by = (o * in_channels + c) * taps + tap;
                        ys[to] += ws[by] * xs[from];
                        dxs[from] += ws[by] * gs[to];
                        dws[by] += xs[from] * gs[to];
                    }
                }
            }
    pk_param params[] = {{vertical.stride},
                         {horizontal.stride},
                         {vertical.padding},
                         {horizontal.padding},
                         {vertical.dilation},
                         {horizontal.dilation},
                         {groups}};
    launch("conv2d", TENSORS(y), TENSORS(x, w, bias), 7, params);
    expect(y, ys);
    launch("conv2d_dx", TENSORS(dx), TENSORS(g, w), 7, params);
    expect(dx, dxs);
    launch("conv2d_dw", TENSORS(dw), TENSORS(g, x), 7, params);
    expect(dw, dws);
}

static bool in_adaptive_window(axis a, int64_t window, int64_t at) {
    return at >= window * a.length / a.count && at * a.count < (window + 1) * a.length;
}

/* Lists a window's places in the plane, in row-major order, and returns how many there are. */
static int64_t window_places(int64_t kind, axis vertical, axis horizontal, int64_t window,
                             int64_t *to) {
    int64_t count = 0;
    if (kind == PK_POOL_ADAPTIVE) {
        FOR (y, vertical.length) {
            if (!in_adaptive_window(vertical, window / horizontal.count, y)) continue;
            FOR (x, horizontal.length) {
                if (in_adaptive_window(horizontal, window % horizontal.count, x))
                    to[count++] = y * horizontal.length + x;
            }
        }
        return count;
    }
    FOR (tap, vertical.size * horizontal.size) {
        int64_t at = tap_place(vertical, horizontal, window, tap);
        if (at >= 0) to[count++] = at;
    }
    return count;
}

void check_pool2d(int dtype, bool large) {
    int64_t kind = between(PK_POOL_MAX, PK_POOL_ADAPTIVE), planes = large ? 101 : between(1, 11),
            divisor = 5;
    axis vertical = draw_axis(large, kind == PK_POOL_MAX, 0),
         horizontal = draw_axis(large, kind == PK_POOL_MAX, 0);
    int64_t plane = vertical.length * horizontal.length,
            windows = vertical.count * horizontal.count;
    pk_tensor x = TENSOR(dtype, planes, vertical.length, horizontal.length), dx = like(x);
    pk_tensor y = TENSOR(dtype, planes, vertical.count, horizontal.count), g = like(y);
    double *xs = values(x), *gs = values(g), *ys = zeros(planes * windows);
    double *dxs = zeros(planes * plane);
    int64_t places[plane];
    FOR (window, windows) {
        int64_t count = window_places(kind, vertical, horizontal, window, places);
        int64_t by = kind == PK_POOL_DIVISOR  ? divisor
                     : kind == PK_POOL_PADDED ? vertical.size * horizontal.size
                                              : count;
        FOR (p, planes) {
            int64_t to = p * windows + window, best = -1;
            FOR (i, count) {
                int64_t from = p * plane + places[i];
                if (best < 0 || xs[from] > xs[best]) best = from;
                if (kind != PK_POOL_MAX) ys[to] += xs[from] / by, dxs[from] += gs[to] / by;
            }
            if (kind == PK_POOL_MAX) ys[to] = best < 0 ? -INFINITY : xs[best];
            if (kind == PK_POOL_MAX && best >= 0) dxs[best] += gs[to];
        }
    }
    pk_param params[] = {{kind},
                         {vertical.size},
                         {horizontal.size},
                         {vertical.stride},
                         {horizontal.stride},
                         {vertical.padding},
                         {horizontal.padding},
                         {vertical.dilation},
                         {horizontal.dilation},
                         {divisor}};
    launch("pool2d", TENSORS(y), TENSORS(x), 10, params);
    expect(y, ys);
    launch("pool2d_grad", TENSORS(dx), TENSORS(g, kind == PK_POOL_MAX ? x : ABSENT), 10, params);
    expect(dx, dxs);
}

void check_batch_norm(int dtype, bool large) {
    int64_t outer = large ? 9 : between(1, 5), channels = large ? 37 : between(1, 19);
    int64_t inner = large ? 169 : coin() ? 1 : between(2, 37), n = outer * inner;
    pk_tensor x = TENSOR(dtype, outer, channels, inner), g = like(x);
    pk_tensor mean = TENSOR(dtype, channels), variance = like(mean);
    pk_tensor rstd = like(mean), scale = like(mean), dx = maybe_absent(like(x));
    pk_tensor dweight = maybe_absent(like(mean)), dbias = maybe_absent(like(mean));
    double *xs = values(x), *gs = values(g), *rstds = values(rstd), *scales = values(scale);
    double *means = zeros(channels), *variances = zeros(channels), *dxs = zeros(n * channels);
    double *dweights = zeros(channels), *dbiases = zeros(channels);
    FOR (i, n * channels) means[i / inner % channels] += xs[i] / n;
    FOR (i, n * channels) {
        int64_t c = i / inner % channels;
        variances[c] += (xs[i] - means[c]) * (xs[i] - means[c]) / n;
        dbiases[c] += gs[i];
        dweights[c] += gs[i] * (xs[i] - means[c]) * rstds[c];
    }
    FOR (i, n * channels) {
        int64_t c = i / inner % channels;
        double z = (xs[i] - means[c]) * rstds[c];
        dxs[i] = (gs[i] - dbiases[c] / n - z * dweights[c] / n) * scales[c];
    }
    launch("batch_stats", TENSORS(mean, variance), TENSORS(x), NO_PARAMS);
    expect(mean, means);
    expect(variance, variances);
    launch("batch_norm_grad", TENSORS(dx, dweight, dbias), TENSORS(g, x, mean, rstd, scale),
           NO_PARAMS);
    expect(dx, dxs);
    expect(dweight, dweights);
    expect(dbias, dbiases);
}
