/* The gradient of a convolution's weight: the product of conv.cuh whose terms are pixels. Each
 * split of the pixels gives a partial result. The host knows only a bound on their number. */
#include "conv_gemm.cuh"

struct Axis {
    Index outputs, taps, stride, dilation;
};

/* What the order of the sums follows from. The channels are those of one group. */
struct Convolution {
    Axis h, w;
    Index batch, groups, in_channels, out_channels;

    DEVICE Index taps() const { return in_channels * h.taps * w.taps; }
    DEVICE Index weights() const { return groups * out_channels * taps(); }
};

/* How the weight's gradient divides the output pixels. */
struct Splits {
    pk_conv_tiling tiles;
    Index count;
    bool by_columns;

    DEVICE explicit Splits(const Convolution &c) {
        const Index pixels =
            pk_conv_tile_pixels(c.groups, c.in_channels, c.out_channels, c.h.stride * c.w.stride);
        by_columns = PK_CONV_IS_SMALL_DEPTHWISE(c);
        tiles = by_columns ? pk_conv_column_tiles(c.batch, c.h.outputs)
                           : pk_conv_cut(c.batch, c.h.outputs, c.w.outputs, pixels, 1);
        count = pk_conv_splits(tiles.count, c.groups * c.out_channels, c.taps());
    }

    /* visit(first term, terms) for each tile of a split, where a row of pixels has `per_row`. */
    template <class Visit> DEVICE void each_tile(Index split, Index per_row, Visit visit) const {
        const int stop = tiles.count * (split + 1) / count;
        for (int i = tiles.count * split / count; i < stop; i++) {
            const pk_conv_tile t = pk_conv_tile_at(tiles, i);
            visit((t.image * tiles.height + t.row) * per_row, t.images * t.rows * per_row);
        }
    }
};

struct WeightGrad {
    Product product;
    Lattice taps, pixels;
    Convolution convolution;
};

template <int N, int FOLD, class Offset = Offset32>
DEVICE void by_tiles(const WeightGrad &w, const Splits &splits) {
    ConvTile<N, FOLD, Offset, true> tile(w.product, w.taps.size());
    if (tile.part >= splits.count) return;
    tile.locate(w.taps);
    splits.each_tile(tile.part, w.pixels.across.count,
                     [&](unsigned first, unsigned count) { tile.add(w.pixels, first, count); });
    tile.write(w.taps, tile.part * w.convolution.weights());
}

/* The host never sends a layer here whose sums go by columns. */
TILED_KERNEL conv2d_dw_kernel(const Status *status, BY_VALUE WeightGrad w,
                              BY_VALUE TileShape shape) {
    if (status->fault) return;
    const Splits splits(w.convolution);
    if (w.product.large) return by_tiles<2, 1, Offset64>(w, splits);
    if (shape.is(64, 64)) return by_tiles<4, 1>(w, splits);
    if (shape.is(32, 32)) return by_tiles<2, 1>(w, splits);
    if (shape.is(16, 64)) return by_tiles<2, 2>(w, splits);
    PK_TRAP();
}

/* Groups with too few rows for a tile. Each weight has `lanes` threads. Where the sums go by
 * columns, these take neighbouring columns, and the first of them adds their chains in order. */
template <class Offset>
DEVICE void by_weights(const WeightGrad &w, const Splits &splits, unsigned lanes) {
    __shared__ real chains[THREADS];
    const Product &p = w.product;
    const unsigned weights = w.convolution.weights(), per_block = THREADS / lanes;
    unsigned split = blockIdx.x;
    const unsigned first_weight = pop_block(split, ceil_div(weights, per_block)) * per_block;
    if (split >= splits.count) return;
    const unsigned lane = threadIdx.x % lanes, weight = first_weight + threadIdx.x / lanes;
    const bool has_weight = weight < imin(first_weight + per_block, weights);
    unsigned group = has_weight ? weight : 0;
    const Point<Offset> tap = w.taps.at<Offset>(pop_block(group, w.taps.size()));
    const unsigned row = pop_block(group, p.rows);

    Lattice terms = w.pixels;
    const unsigned columns = splits.by_columns ? terms.across.count : 1;
    if (splits.by_columns) terms.across.count = 1;
    auto chain_of = [&](unsigned column, const Point<Offset> *table, int n) {
        const Offset shift = column * terms.across.step;
        const Window<Offset> x(p.source, group,
                               {0, tap.source + shift, tap.row, tap.column + shift});
        const Offset g = p.dense.offset(group, row) + column;
        real chain = 0;
        for (int k = 0; k < n; k++) {
            const Point<Offset> pixel = table[k];
            chain = pk_fma(p.dense.data[g + pixel.dense], x.read(p.source, pixel), chain);
        }
        return chain;
    };
    real total = 0;
    splits.each_tile(split, terms.across.count, [&](unsigned first, unsigned count) {
        each_block<Offset>(terms, first, count, [&](const Point<Offset> *table, int n) {
            for (unsigned left = 0; left < columns; left += lanes) {
                const unsigned taken = imin(lanes, columns - left);
                if (has_weight && lane < taken)
                    chains[threadIdx.x] = chain_of(left + lane, table, n);
                __syncthreads();
                if (has_weight && lane == 0)
                    for (unsigned i = 0; i < taken; i++) total += chains[threadIdx.x + i];
                __syncthreads();
            }
        });
    });
    if (has_weight && lane == 0) p.out.data[(Index)split * weights + weight] = total;
}

KERNEL depthwise_dw_kernel(const Status *status, BY_VALUE WeightGrad w, Index lanes) {
    if (status->fault) return;
    const Splits splits(w.convolution);
    w.product.large ? by_weights<Offset64>(w, splits, lanes)
                    : by_weights<Offset32>(w, splits, lanes);
}

KERNEL add_splits_kernel(const Status *status, BY_VALUE Convolution c, real *dweight,
                         const real *partials) {
    const Index i = grid_thread(), size = c.weights();
    if (status->fault || i >= size) return;
    const int splits = Splits(c).count;
    real total = partials[i];
    for (int split = 1; split < splits; split++) total += partials[split * size + i];
    dweight[i] = total;
}
