/* Convolution and its gradients as implicit GEMMs, which gather operands as they load them. */
#include "gemm.cuh"

/* Along one axis, output i meets input i * stride + tap * dilation - padding. */
struct Axis {
    Index inputs, outputs, taps, stride, padding, dilation;
};

/* The channels are those of one group. */
struct Convolution {
    Axis h, w;
    Index batch, groups, in_channels, out_channels;
};

/* A flat index over (outer, rows, columns): an image and a pixel, or a channel and a tap. The host
 * sees that it fits 32 bits, where a division is several times cheaper. */
struct Coordinates {
    Index outer, row, column;

    DEVICE Coordinates(unsigned flat, unsigned rows, unsigned columns)
        : outer(flat / columns / rows), row(flat / columns % rows), column(flat % columns) {}
};

template <class Reader> struct Gathered {
    Index lines;
    bool along_inner;
    Reader read;

    DEVICE real operator()(int line, Index k) const { return read(line, k); }
    DEVICE bool runs_along_inner() const { return along_inner; }
};

template <class Reader>
DEVICE Gathered<Reader> gathered(Index lines, bool along_inner, Reader read) {
    return {lines, along_inner, read};
}

/* Where a block's tile lies in one group's product of (rows, columns). */
struct TileOrigin {
    Index left, top, group, split;

    DEVICE TileOrigin(const Convolution &c, Index rows, Index columns, int size)
        : split(blockIdx.x) {
        left = pop_index(split, ceil_div(columns, size)) * size;
        top = pop_index(split, ceil_div(rows, size)) * size;
        group = pop_index(split, c.groups);
    }
};

/* The offset in y of a group's channel, at a flat (image, pixel). */
DEVICE Index output_at(const Convolution &c, Index group, Index channel, unsigned pixel) {
    unsigned plane = c.h.outputs * c.w.outputs;
    return ((pixel / plane * c.groups + group) * c.out_channels + channel) * plane + pixel % plane;
}

/* The element of x that a flat (channel, tap) meets for a flat (image, output pixel). */
DEVICE real patch(const Convolution &c, const real *x, Index group, Index tap, Index pixel) {
    const Axis &h = c.h, &w = c.w;
    const Coordinates t(tap, h.taps, w.taps), p(pixel, h.outputs, w.outputs);
    Index row = p.row * h.stride + t.row * h.dilation - h.padding;
    Index column = p.column * w.stride + t.column * w.dilation - w.padding;
    if (row < 0 || row >= h.inputs || column < 0 || column >= w.inputs) return 0;
    Index plane = (p.outer * c.groups + group) * c.in_channels + t.outer;
    return x[(plane * h.inputs + row) * w.inputs + column];
}

/* (out_channels, in_channels * taps) @ (in_channels * taps, output pixels) */
template <int N>
DEVICE void forward(const Convolution &c, real *y, const real *x, const real *weight,
                    const real *bias) {
    const Index pixels = c.batch * c.h.outputs * c.w.outputs;
    const Index inner = c.in_channels * c.h.taps * c.w.taps;
    const TileOrigin at(c, c.out_channels, pixels, Tile<N>::SIZE);
    const Index first = at.group * c.out_channels + at.top;
    const Strided filters = {
        {(real *)weight + first * inner, PK_REAL}, c.out_channels - at.top, inner, 1};
    const auto patches = gathered(pixels - at.left, false, [&](int pixel, Index tap) {
        return patch(c, x, at.group, tap, at.left + pixel);
    });
    Tile<N> tile;
    block_gemm(tile, filters, patches, inner);
    tile.each([&](int out, int pixel, int i, int j) {
        if (out < filters.lines && pixel < patches.lines)
            y[output_at(c, at.group, at.top + out, at.left + pixel)] =
                tile.at[i][j] + (bias ? bias[first + out] : 0);
    });
}

/* The output that reads an input through a tap, or -1 if there is none. */
DEVICE Index output_of(const Axis &axis, Index input, Index tap) {
    Index reach = input + axis.padding - tap * axis.dilation;
    Index output = axis.stride == 1 ? reach : reach / axis.stride;
    return reach >= 0 && output * axis.stride == reach && output < axis.outputs ? output : -1;
}

/* (in_channels, out_channels * taps) @ (out_channels * taps, input pixels) */
template <int N>
DEVICE void input_grad(const Convolution &c, real *dx, const real *g, const real *weight) {
    const Axis &h = c.h, &w = c.w;
    const unsigned plane = h.inputs * w.inputs, taps = h.taps * w.taps;
    const TileOrigin at(c, c.in_channels, c.batch * plane, Tile<N>::SIZE);
    const auto filters = gathered(c.in_channels - at.top, true, [&](int in, unsigned k) {
        return weight[((at.group * c.out_channels + k / taps) * c.in_channels + at.top + in) *
                          taps +
                      k % taps];
    });
    const auto grads = gathered(c.batch * plane - at.left, false, [&](int pixel, Index k) {
        const Coordinates t(k, h.taps, w.taps), p(at.left + pixel, h.inputs, w.inputs);
        Index row = output_of(h, p.row, t.row), column = output_of(w, p.column, t.column);
        if (row < 0 || column < 0) return PK_R(0);
        Index channel = (p.outer * c.groups + at.group) * c.out_channels + t.outer;
        return g[(channel * h.outputs + row) * w.outputs + column];
    });
    Tile<N> tile;
    block_gemm(tile, filters, grads, c.out_channels * taps);
    tile.each([&](int in, int column, int i, int j) {
        unsigned pixel = at.left + column;
        Index channel = (pixel / plane * c.groups + at.group) * c.in_channels + at.top + in;
        if (in < filters.lines && column < grads.lines)
            dx[channel * plane + pixel % plane] = tile.at[i][j];
    });
}

/* (out_channels, output pixels) @ (output pixels, in_channels * taps), with one partial result for
 * each `split_pixels` pixels */
template <int N>
DEVICE void weight_grad(const Convolution &c, real *partials, const real *g, const real *x,
                        Index split_pixels) {
    const Index pixels = c.batch * c.h.outputs * c.w.outputs;
    const Index taps = c.in_channels * c.h.taps * c.w.taps;
    const TileOrigin at(c, c.out_channels, taps, Tile<N>::SIZE);
    const Index first = at.split * split_pixels;
    const auto grads = gathered(c.out_channels - at.top, true, [&](int out, Index pixel) {
        return g[output_at(c, at.group, at.top + out, first + pixel)];
    });
    const auto patches = gathered(taps - at.left, true, [&](int tap, Index pixel) {
        return patch(c, x, at.group, at.left + tap, first + pixel);
    });
    Tile<N> tile;
    block_gemm(tile, grads, patches, imin(pixels - first, split_pixels));
    partials += ((at.split * c.groups + at.group) * c.out_channels + at.top) * taps + at.left;
    tile.each([&](int out, int tap, int i, int j) {
        if (out < grads.lines && tap < patches.lines) partials[out * taps + tap] = tile.at[i][j];
    });
}

KERNEL conv2d_kernel(const Status *status, BY_VALUE Convolution c, Index size, real *y,
                     const real *x, const real *weight, const real *bias) {
    if (status->fault) return;
    size == 32 ? forward<2>(c, y, x, weight, bias) : forward<4>(c, y, x, weight, bias);
}

KERNEL conv2d_dx_kernel(const Status *status, BY_VALUE Convolution c, Index size, real *dx,
                        const real *g, const real *weight) {
    if (status->fault) return;
    size == 32 ? input_grad<2>(c, dx, g, weight) : input_grad<4>(c, dx, g, weight);
}

KERNEL conv2d_dw_kernel(const Status *status, BY_VALUE Convolution c, Index size, real *partials,
                        const real *g, const real *x, Index split_pixels) {
    if (status->fault) return;
    size == 32 ? weight_grad<2>(c, partials, g, x, split_pixels)
               : weight_grad<4>(c, partials, g, x, split_pixels);
}
