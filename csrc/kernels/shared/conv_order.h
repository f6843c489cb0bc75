/* How a convolution's sums are cut up, for the C and the CUDA kernels. It all follows from the
 * shapes and the dtype, and never from the vector width or the thread count. */
#ifndef PK_CONV_ORDER_H
#define PK_CONV_ORDER_H

#include "index_math.h"
#include "scalar.h"
#include "sums.h"

enum { PK_CONV_LANES = PK_CONV_LANE_BYTES / sizeof(real) };

/* A sum of n products is cut into blocks of this length, of which the last may be shorter. */
PK_INLINE long long pk_conv_block(long long n) {
    return ceil_div(n, imax(ceil_div(n, PK_CONV_BLOCK), 1));
}

/* A tile is up to `images` whole images of the result, or up to `rows` rows of one. */
typedef struct {
    long long batch, height, images, rows, per_image, count;
} pk_conv_tiling;

typedef struct {
    long long image, images, row, rows;
} pk_conv_tile;

/* About how many pixels a tile has, where each stands for `sources` pixels of the source. The
 * channels are those of one group. A CPU may give each lane a group, if groups are this narrow. */
PK_INLINE long long pk_conv_tile_pixels(long long groups, long long in_channels,
                                        long long out_channels, long long sources) {
    const long long pixel_size =
        in_channels * (groups > 1 && out_channels < PK_CONV_LANES ? PK_CONV_LANES : 1);
    const long long fit = PK_CONV_SOURCE_BYTES / (long long)sizeof(real) / pixel_size / sources;
    return imin(imax(fit, PK_CONV_MIN_PIXELS), PK_CONV_MAX_PIXELS);
}

/* Tiles of about `pixels` pixels, each of which starts at a multiple of `row_step`. */
PK_INLINE pk_conv_tiling pk_conv_cut(long long batch, long long height, long long width,
                                     long long pixels, long long row_step) {
    pk_conv_tiling t;
    t.batch = batch, t.height = height;
    t.rows = imin(round_up(ceil_div(height, ceil_div(height * width, pixels)), row_step), height);
    t.per_image = ceil_div(height, t.rows);
    t.images = imax(imin(pixels / (height * width), batch), 1);
    t.count = ceil_div(batch, t.images) * t.per_image;
    return t;
}

PK_INLINE pk_conv_tile pk_conv_tile_at(pk_conv_tiling t, long long index) {
    const long long image = index / t.per_image * t.images, row = index % t.per_image * t.rows;
    const pk_conv_tile tile = {image, imin(t.images, t.batch - image), row,
                               imin(t.rows, t.height - row)};
    return tile;
}

enum { PK_CONV_SMALL_FILTER = 3, PK_CONV_COLUMN_ROWS = 64 /* no more than a block */ };

/* Whether a layer is depthwise and 3x3, with no dilation and a stride of 1 or 2. This takes the
 * description that either engine has of it. */
#define PK_CONV_IS_SMALL_DEPTHWISE(c)                                                              \
    ((c).in_channels * (c).out_channels * (c).h.dilation * (c).w.dilation == 1 &&                  \
     (c).h.taps == PK_CONV_SMALL_FILTER && (c).w.taps == PK_CONV_SMALL_FILTER &&                   \
     (c).h.stride == (c).w.stride && (c).w.stride <= 2)

/* The tiles of such a layer's weight gradient. Their blocks are their columns, so that a CPU can
 * give each column a lane. */
PK_INLINE pk_conv_tiling pk_conv_column_tiles(long long batch, long long height) {
    return pk_conv_cut(batch, height, 1, PK_CONV_COLUMN_ROWS, 1);
}

/* The number of runs of tiles that have partial sums of their own in the gradient of a weight
 * (filters, taps). A large weight gets few, and its many filters keep the threads busy instead. */
PK_INLINE long long pk_conv_splits(long long tiles, long long filters, long long taps) {
    const long long bytes = round_up(filters, PK_CONV_LANES) * taps * (long long)sizeof(real);
    long long splits = PK_CONV_MAX_SPLITS;
    while (splits > 1 && splits * bytes > PK_CONV_SPLIT_BYTES) splits /= 2;
    return imax(imin(splits, tiles), 1);
}

#endif
