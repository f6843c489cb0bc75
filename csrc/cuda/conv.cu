/* Convolution and its gradients as matrix products, whose factors are gathered as they are loaded.
 */
#include "tiles.cuh"

/* Along one axis, output i meets input i * stride + tap * dilation - before. */
struct Axis {
    Index inputs, outputs, taps, stride, before, dilation;
};

/* `ins` and `outs` are the channels of one group. */
struct Convolution {
    Axis down, across;
    Index batch, groups, ins, outs;
};

/* A flat index over (outer, rows, columns): an image and a pixel, or a channel and a tap. The host
 * sees that it fits 32 bits, where a division is several times cheaper. */
struct Place {
    Index outer, row, column;

    DEVICE Place(unsigned flat, unsigned rows, unsigned columns)
        : outer(flat / columns / rows), row(flat / columns % rows), column(flat % columns) {}
};

template <class Element> struct Gathered {
    Index lines;
    bool along_inner;
    Element element;

    DEVICE real operator()(int line, Index k) const { return element(line, k); }
    DEVICE bool runs_along_inner() const { return along_inner; }
};

template <class Element>
DEVICE Gathered<Element> gathered(Index lines, bool along_inner, Element element) {
    return {lines, along_inner, element};
}

/* Where a block's tile lies in one group's product of (rows, columns). */
struct Corner {
    Index left, top, group, chunk;

    DEVICE Corner(const Convolution &c, Index rows, Index columns, int size) : chunk(blockIdx.x) {
        left = peel(chunk, ceil_div(columns, size)) * size;
        top = peel(chunk, ceil_div(rows, size)) * size;
        group = peel(chunk, c.groups);
    }
};

/* The offset in y of a group's channel, at a flat (image, pixel). */
DEVICE Index output_at(const Convolution &c, Index group, Index channel, unsigned pixel) {
    unsigned plane = c.down.outputs * c.across.outputs;
    return ((pixel / plane * c.groups + group) * c.outs + channel) * plane + pixel % plane;
}

/* What a flat (channel, tap) meets in x for a flat (image, output pixel). */
DEVICE real patch(const Convolution &c, const real *x, Index group, Index tap, Index pixel) {
    const Axis &down = c.down, &across = c.across;
    const Place t(tap, down.taps, across.taps), p(pixel, down.outputs, across.outputs);
    Index row = p.row * down.stride + t.row * down.dilation - down.before;
    Index column = p.column * across.stride + t.column * across.dilation - across.before;
    if (row < 0 || row >= down.inputs || column < 0 || column >= across.inputs) return 0;
    Index plane = (p.outer * c.groups + group) * c.ins + t.outer;
    return x[(plane * down.inputs + row) * across.inputs + column];
}

/* (outs, ins * taps) @ (ins * taps, output pixels) */
template <int N>
DEVICE void forward(const Convolution &c, real *y, const real *x, const real *weight,
                    const real *bias) {
    const Index pixels = c.batch * c.down.outputs * c.across.outputs;
    const Index inner = c.ins * c.down.taps * c.across.taps;
    const Corner at(c, c.outs, pixels, Tile<N>::SIZE);
    const Index first = at.group * c.outs + at.top;
    const Strided filters = {weight + first * inner, c.outs - at.top, inner, 1};
    const auto patches = gathered(pixels - at.left, false, [&](int pixel, Index tap) {
        return patch(c, x, at.group, tap, at.left + pixel);
    });
    Tile<N> tile;
    multiply(tile, filters, patches, inner);
    tile.each([&](int out, int pixel, int i, int j) {
        if (out < filters.lines && pixel < patches.lines)
            y[output_at(c, at.group, at.top + out, at.left + pixel)] =
                tile.at[i][j] + (bias ? bias[first + out] : 0);
    });
}

/* The output that a tap joins to an input, or -1. */
DEVICE Index output_of(const Axis &axis, Index input, Index tap) {
    Index reach = input + axis.before - tap * axis.dilation;
    Index output = axis.stride == 1 ? reach : reach / axis.stride;
    return reach >= 0 && output * axis.stride == reach && output < axis.outputs ? output : -1;
}

/* (ins, outs * taps) @ (outs * taps, input pixels) */
template <int N>
DEVICE void input_grad(const Convolution &c, real *dx, const real *g, const real *weight) {
    const Axis &down = c.down, &across = c.across;
    const unsigned plane = down.inputs * across.inputs, taps = down.taps * across.taps;
    const Corner at(c, c.ins, c.batch * plane, Tile<N>::SIZE);
    const auto filters = gathered(c.ins - at.top, true, [&](int in, unsigned k) {
        return weight[((at.group * c.outs + k / taps) * c.ins + at.top + in) * taps + k % taps];
    });
    const auto slopes = gathered(c.batch * plane - at.left, false, [&](int pixel, Index k) {
        const Place t(k, down.taps, across.taps), p(at.left + pixel, down.inputs, across.inputs);
        Index row = output_of(down, p.row, t.row), column = output_of(across, p.column, t.column);
        if (row < 0 || column < 0) return PK_R(0);
        Index channel = (p.outer * c.groups + at.group) * c.outs + t.outer;
        return g[(channel * down.outputs + row) * across.outputs + column];
    });
    Tile<N> tile;
    multiply(tile, filters, slopes, c.outs * taps);
    tile.each([&](int in, int column, int i, int j) {
        unsigned pixel = at.left + column;
        Index channel = (pixel / plane * c.groups + at.group) * c.ins + at.top + in;
        if (in < filters.lines && column < slopes.lines)
            dx[channel * plane + pixel % plane] = tile.at[i][j];
    });
}

/* (outs, output pixels) @ (output pixels, ins * taps), with one result for each `span` pixels */
template <int N>
DEVICE void weight_grad(const Convolution &c, real *partials, const real *g, const real *x,
                        Index span) {
    const Index pixels = c.batch * c.down.outputs * c.across.outputs;
    const Index taps = c.ins * c.down.taps * c.across.taps;
    const Corner at(c, c.outs, taps, Tile<N>::SIZE);
    const Index first = at.chunk * span;
    const auto slopes = gathered(c.outs - at.top, true, [&](int out, Index pixel) {
        return g[output_at(c, at.group, at.top + out, first + pixel)];
    });
    const auto patches = gathered(taps - at.left, true, [&](int tap, Index pixel) {
        return patch(c, x, at.group, at.left + tap, first + pixel);
    });
    Tile<N> tile;
    multiply(tile, slopes, patches, lesser(pixels - first, span));
    partials += ((at.chunk * c.groups + at.group) * c.outs + at.top) * taps + at.left;
    tile.each([&](int out, int tap, int i, int j) {
        if (out < slopes.lines && tap < patches.lines) partials[out * taps + tap] = tile.at[i][j];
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
                        const real *g, const real *x, Index span) {
    if (status->fault) return;
    size == 32 ? weight_grad<2>(c, partials, g, x, span) : weight_grad<4>(c, partials, g, x, span);
}
