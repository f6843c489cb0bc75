/* Convolution and its gradients as implicit GEMMs, which gather operands as they load them. Their
 * sums are cut up as on the CPU. */
#include "conv_order.h"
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

/* Where a block's tile lies in one group's product of (rows, columns). `part` is a phase of dx, or
 * a split of the weight's gradient. */
struct TileOrigin {
    Index left, top, group, part;

    DEVICE TileOrigin(const Convolution &c, Index rows, Index columns, int size)
        : part(blockIdx.x) {
        left = pop_index(part, ceil_div(columns, size)) * size;
        top = pop_index(part, ceil_div(rows, size)) * size;
        group = pop_index(part, c.groups);
    }
};

/* Adds to `total` the products of `count` inner indices from `first` on, a block at a time. */
template <int N, class A, class B>
DEVICE void add_blocks(Tile<N> &total, const A &a, const B &b, Index first, Index count) {
    const Index length = pk_conv_block(count), end = first + count;
    for (Index start = first; start < end; start += length) {
        Tile<N> block;
        block_gemm(block, a, b, imin(start + length, end), start);
        total.each([&](int, int, int i, int j) { total.at[i][j] += block.at[i][j]; });
    }
}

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
    tile.each([&](int out, int, int i, int j) {
        if (bias && out < filters.lines) tile.at[i][j] = bias[first + out];
    });
    add_blocks(tile, filters, patches, 0, inner);
    tile.each([&](int out, int pixel, int i, int j) {
        if (out < filters.lines && pixel < patches.lines)
            y[output_at(c, at.group, at.top + out, at.left + pixel)] = tile.at[i][j];
    });
}

/* Along one axis, the inputs phase + q * stride, which all meet the same taps: first_tap + t *
 * tap_step. Through that tap, such an input is read by output(q, t), if that exists. */
struct Phase {
    Index phase, inputs, first_tap = 0, tap_step = 1, taps, origin, back;

    DEVICE Phase(const Axis &a, Index number) : phase(number) {
        const Index reach = phase + a.padding;
        while (first_tap < a.taps && (reach - first_tap * a.dilation) % a.stride) first_tap++;
        while (tap_step < a.taps && tap_step * a.dilation % a.stride) tap_step++;
        inputs = ceil_div(a.inputs - phase, a.stride);
        taps = ceil_div(a.taps - first_tap, tap_step);
        origin = (reach - first_tap * a.dilation) / a.stride;
        back = tap_step * a.dilation / a.stride;
    }

    DEVICE Index tap(Index t) const { return first_tap + t * tap_step; }
    DEVICE Index output(Index q, Index t) const { return origin + q - t * back; }
};

/* (in_channels, out_channels * taps) @ (out_channels * taps, input pixels), for each phase */
template <int N>
DEVICE void input_grad(const Convolution &c, real *dx, const real *g, const real *weight) {
    const Axis &h = c.h, &w = c.w;
    const Index most = c.batch * ceil_div(h.inputs, h.stride) * ceil_div(w.inputs, w.stride);
    const TileOrigin at(c, c.in_channels, most, Tile<N>::SIZE);
    const Index phases_across = imin(w.stride, w.inputs);
    const Phase down(h, at.part / phases_across), across(w, at.part % phases_across);
    const auto filters = gathered(c.in_channels - at.top, true, [&](int in, Index k) {
        const Coordinates t(k, down.taps, across.taps);
        const Index filter = (at.group * c.out_channels + t.outer) * c.in_channels + at.top + in;
        return weight[(filter * h.taps + down.tap(t.row)) * w.taps + across.tap(t.column)];
    });
    const Index pixels = c.batch * down.inputs * across.inputs;
    const auto grads = gathered(pixels - at.left, false, [&](int pixel, Index k) {
        const Coordinates t(k, down.taps, across.taps),
            p(at.left + pixel, down.inputs, across.inputs);
        const Index row = down.output(p.row, t.row), column = across.output(p.column, t.column);
        if (row < 0 || row >= h.outputs || column < 0 || column >= w.outputs) return PK_R(0);
        Index channel = (p.outer * c.groups + at.group) * c.out_channels + t.outer;
        return g[(channel * h.outputs + row) * w.outputs + column];
    });
    Tile<N> tile;
    add_blocks(tile, filters, grads, 0, c.out_channels * down.taps * across.taps);
    tile.each([&](int in, int pixel, int i, int j) {
        if (in >= filters.lines || pixel >= grads.lines) return;
        const Coordinates p(at.left + pixel, down.inputs, across.inputs);
        const Index channel = (p.outer * c.groups + at.group) * c.in_channels + at.top + in;
        const Index row = channel * h.inputs + down.phase + p.row * h.stride;
        dx[row * w.inputs + across.phase + p.column * w.stride] = tile.at[i][j];
    });
}

/* How the weight's gradient divides the output pixels. */
struct Splits {
    pk_conv_tiling tiles;
    Index taps, count;
    bool by_columns;

    DEVICE explicit Splits(const Convolution &c) : taps(c.in_channels * c.h.taps * c.w.taps) {
        const Index pixels =
            pk_conv_tile_pixels(c.groups, c.in_channels, c.out_channels, c.h.stride * c.w.stride);
        by_columns = PK_CONV_IS_SMALL_DEPTHWISE(c);
        tiles = by_columns ? pk_conv_column_tiles(c.batch, c.h.outputs)
                           : pk_conv_cut(c.batch, c.h.outputs, c.w.outputs, pixels, 1);
        count = pk_conv_splits(tiles.count, c.groups * c.out_channels, taps);
    }

    DEVICE Index first_tile(Index split) const { return tiles.count * split / count; }
};

/* (out_channels, output pixels) @ (output pixels, in_channels * taps), with one partial result for
 * each split. The host knows only a bound on their number. */
template <int N>
DEVICE void weight_grad(const Convolution &c, real *partials, const real *g, const real *x) {
    const Splits splits(c);
    const Index taps = splits.taps;
    const TileOrigin at(c, c.out_channels, taps, Tile<N>::SIZE);
    if (at.part >= splits.count) return;
    /* A row has `per_row` terms in each of `columns` sums. Term k is pixel k * columns + column. */
    const Index columns = splits.by_columns ? c.w.outputs : 1, per_row = c.w.outputs / columns;
    Index column = 0;
    const auto grads = gathered(c.out_channels - at.top, true, [&](int out, Index k) {
        return g[output_at(c, at.group, at.top + out, k * columns + column)];
    });
    const auto patches = gathered(taps - at.left, true, [&](int tap, Index k) {
        return patch(c, x, at.group, at.left + tap, k * columns + column);
    });
    Tile<N> tile;
    for (Index i = splits.first_tile(at.part); i < splits.first_tile(at.part + 1); i++) {
        const pk_conv_tile t = pk_conv_tile_at(splits.tiles, i);
        for (column = 0; column < columns; column++)
            add_blocks(tile, grads, patches, (t.image * c.h.outputs + t.row) * per_row,
                       t.images * t.rows * per_row);
    }
    partials += ((at.part * c.groups + at.group) * c.out_channels + at.top) * taps + at.left;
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
                        const real *g, const real *x) {
    if (status->fault) return;
    size == 32 ? weight_grad<2>(c, partials, g, x) : weight_grad<4>(c, partials, g, x);
}

KERNEL add_splits_kernel(const Status *status, BY_VALUE Convolution c, real *dweight,
                         const real *partials) {
    const Splits splits(c);
    const Index i = grid_thread(), size = c.groups * c.out_channels * splits.taps;
    if (status->fault || i >= size) return;
    real total = partials[i];
    for (Index split = 1; split < splits.count; split++) total += partials[split * size + i];
    dweight[i] = total;
}
