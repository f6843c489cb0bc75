/* A convolution, and its input's gradient: the products of conv.cuh whose columns are pixels. */
#include "conv_gemm.cuh"

/* Along one axis, some pixels of the result and the taps that meet them. The inputs of a
 * convolution with stride s have s phases, so no tap is spent on a pixel that it cannot reach. */
struct Phase {
    Range pixels, taps;
};

struct Phases {
    Index count;
    Phase at[CONV_PHASES];
};

struct Sweep {
    Planes images, channels;
    Index most_pixels; /* in any pair of phases. The grid has tiles for so many in each. */
    Phases down, across;
};

/* The product of one pair of phases. */
struct Part {
    Lattice pixels, taps;

    DEVICE Part(const Product &p, const Sweep &s, unsigned number) {
        const Phase &across = s.across.at[pop_block(number, s.across.count)];
        const Phase &down = s.down.at[number];
        pixels = {s.images, down.pixels, across.pixels, p.source.width};
        taps = {s.channels, down.taps, across.taps, p.source.width};
    }
};

template <int N, int FOLD, class Offset = Offset32>
DEVICE void by_tiles(const Product &p, const Sweep &s, const real *bias) {
    ConvTile<N, FOLD, Offset, false> tile(p, s.most_pixels);
    const Part part(p, s, tile.part);
    if (tile.left >= part.pixels.size()) return;
    tile.locate(part.pixels);
    if (bias) {
        tile.total.each([&](int i, int j) {
            if (tile.row(i) < p.rows) tile.total.at[i][j] = bias[tile.group * p.rows + tile.row(i)];
        });
    }
    tile.add(part.taps, 0, part.taps.size());
    tile.write(part.pixels);
}

TILED_KERNEL conv2d_kernel(const Status *status, BY_VALUE Product p, BY_VALUE Sweep s,
                           const real *bias, BY_VALUE TileShape shape) {
    if (status->fault) return;
    if (p.large) return by_tiles<2, 1, Offset64>(p, s, bias);
    if (shape.is(64, 64)) return by_tiles<4, 1>(p, s, bias);
    if (shape.is(32, 128)) return by_tiles<4, 2>(p, s, bias);
    if (shape.is(16, 256)) return by_tiles<4, 4>(p, s, bias);
    if (shape.is(32, 32)) return by_tiles<2, 1>(p, s, bias);
    if (shape.is(16, 64)) return by_tiles<2, 2>(p, s, bias);
    PK_TRAP();
}

/* Groups with too few rows for a tile, which share no operand with each other. A thread has one
 * pixel in one row of several groups, and tests each tap against the plane's bounds only once. */
template <class Offset> DEVICE void by_groups(const Product &p, const Sweep &s, const real *bias) {
    unsigned number = blockIdx.x;
    const unsigned left = pop_block(number, ceil_div(s.most_pixels, THREADS)) * THREADS;
    const unsigned row = pop_block(number, p.rows), pixel = left + threadIdx.x;
    const unsigned first = pop_block(number, ceil_div(p.groups, CONV_GROUPS)) * CONV_GROUPS;
    const Part part(p, s, number);
    if (left >= part.pixels.size()) return;
    const Point<Offset> at = part.pixels.at<Offset>(imin(pixel, part.pixels.size() - 1));
    Window<Offset> windows[CONV_GROUPS];
    Offset filters[CONV_GROUPS];
    real total[CONV_GROUPS];
    PK_UNROLL
    for (int i = 0; i < CONV_GROUPS; i++) {
        const unsigned group = imin(first + i, p.groups - 1);
        windows[i] = {p.source, group, at};
        filters[i] = p.dense.offset(group, row);
        total[i] = bias ? bias[group * p.rows + row] : 0;
    }
    each_block<Offset>(part.taps, 0, part.taps.size(), [&](const Point<Offset> *taps, int n) {
        real chain[CONV_GROUPS] = {};
        for (int k = 0; k < n; k++) {
            const Point<Offset> tap = taps[k];
            PK_UNROLL
            for (int i = 0; i < CONV_GROUPS; i++)
                chain[i] = pk_fma(p.dense.data[filters[i] + tap.dense],
                                  windows[i].read(p.source, tap), chain[i]);
        }
        PK_UNROLL
        for (int i = 0; i < CONV_GROUPS; i++) total[i] += chain[i];
    });
    if (pixel >= part.pixels.size()) return;
    PK_UNROLL
    for (int i = 0; i < CONV_GROUPS; i++)
        if (first + i < p.groups) p.out.data[p.out.offset(first + i, row) + at.dense] = total[i];
}

TILED_KERNEL depthwise_kernel(const Status *status, BY_VALUE Product p, BY_VALUE Sweep s,
                              const real *bias) {
    if (status->fault) return;
    p.large ? by_groups<Offset64>(p, s, bias) : by_groups<Offset32>(p, s, bias);
}
