/* The order of every sum, for the C and the CUDA kernels. Every size that can change a bit of a
 * result is here, and none depends on the vector width or on the number of threads.
 * docs/numbers.md says which kernel takes which order.
 *
 * In order   From +0, one term after another.
 * By halves  Pad the terms with -0 to a power of two, and add the upper half to the lower until one
 *            is left. Rotating the padded terms does not change the result.
 * By lanes   Term i goes to lane i % PK_SUM_LANES. Each lane adds its terms in order, and the lanes
 *            are then added by halves, in float64. So zeros before or after the terms change no
 *            bit.
 * By chunks  Each run of so many terms is added by lanes, and the runs in order, in float64. */
#ifndef PK_SUMS_H
#define PK_SUMS_H

enum {
    PK_SUM_LANES = 16,
    PK_SUM_CHUNK = 2048, /* terms in a chunk whose lanes are float64 */
    PK_NORM_CHUNK = 512, /* terms in a chunk of a norm's row, whose lanes are `real` */

    /* The gradients of a norm's weight and bias are sums over rows, each level in order: the rows
     * of a group and the groups of a block in `real`, and the blocks in float64. */
    PK_NORM_GROUP_ROWS = 4,
    PK_NORM_BLOCK_ROWS = 32,
};

/* A convolution adds blocks of products, and its weight's gradient also tiles of pixels and splits
 * of the tiles: see conv_order.h. On a CPU what a block reads stays in cache, and a tile's source
 * leaves most of L2 free. */
enum {
    PK_CONV_BLOCK = 192,
    PK_CONV_SOURCE_BYTES = 128 << 10,
    PK_CONV_MIN_PIXELS = 96,
    PK_CONV_MAX_PIXELS = 1024,
    PK_CONV_MAX_SPLITS = 64,
    PK_CONV_SPLIT_BYTES = 1 << 20, /* for the partial sums of all splits */
    PK_CONV_LANE_BYTES = 64,       /* these sizes count channels as padded to vectors this wide */
};

#endif
