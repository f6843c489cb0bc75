/* Cuts a convolution into tiles, and lays out each tile's source for the GEMM. */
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
                   .step = stride,
                   .origin = -padding,
                   .reach = (taps - 1) * window.dilation};
    if (backward) {
        a.phases = imin(stride, result);
        a.step = 1;
        a.origin = floor_div(padding - a.reach, stride);
        a.reach = (a.phases - 1 + padding) / stride - a.origin;
    }
    return a;
}

/* The length of source that this many consecutive results read. */
static int64_t source_extent(const conv_axis *a, int64_t results) {
    return (ceil_div(results, a->phases) - 1) * a->step + a->reach + 1;
}

static void choose_lanes(conv_plan *p) {
    /* The relative cost of a term in three kinds of panel: two vectors wide; one vector wide, which
     * needs a load for every FMA; and with a group in each lane, where those loads are whole
     * vectors. */
    enum { PAIR = 8, SINGLE = 5, GROUP_PER_LANE = 8 };
    int64_t pairs = ceil_div(p->out_channels, 2 * LANES);
    int64_t singles = ceil_div(p->out_channels, LANES);
    int64_t group_blocks = ceil_div(p->groups, LANES);
    int64_t channel_cost = imin(pairs * PAIR, singles * SINGLE);
    bool group_per_lane =
        group_blocks * p->out_channels * GROUP_PER_LANE < p->groups * channel_cost;
    p->groups_per_block = group_per_lane ? LANES : 1;
    p->nr = group_per_lane || channel_cost < pairs * PAIR ? LANES : 2 * LANES;
    p->group_blocks = group_per_lane ? group_blocks : p->groups;
    p->panels = group_per_lane ? p->out_channels : ceil_div(p->out_channels, p->nr);
}

static void choose_tiles(conv_plan *p) {
    const int64_t pixels = pk_conv_tile_pixels(p->groups, p->in_channels, p->out_channels,
                                               p->h.phases * p->w.phases, p->h.step * p->w.step);
    p->tiles = pk_conv_cut(p->batch, p->h.result, p->w.result, pixels, p->h.phases);
    p->tile_pixels = p->tiles.images * p->tiles.rows * p->w.result;
}

conv_plan conv_make_plan(const pk_tensor *source, const pk_tensor *result, const pk_tensor *weight,
                         conv_params params, bool backward) {
    conv_plan p = {.backward = backward, .batch = source->shape[0], .groups = params.groups};
    p.h = make_axis(source->shape[2], result->shape[2], weight->shape[2], params.h, backward);
    p.w = make_axis(source->shape[3], result->shape[3], weight->shape[3], params.w, backward);
    p.in_channels = source->shape[1] / p.groups;
    p.out_channels = result->shape[1] / p.groups;
    p.taps = p.in_channels * p.h.taps * p.w.taps;
    choose_lanes(&p);
    choose_tiles(&p);
    p.row_pitch = source_extent(&p.w, p.w.result) * p.groups_per_block;
    p.image_pitch = source_extent(&p.h, p.tiles.rows) * p.row_pitch;
    /* An odd number of cache lines, or one pixel's channels could all compete for one cache set. */
    p.channel_pitch = (ceil_div(p.tiles.images * p.image_pitch, LINE_REALS) | 1) * LINE_REALS;
    return p;
}

/* How far into the source a tap reads, or -1 if this phase does not meet it. */
static int64_t tap_offset(const conv_axis *a, bool backward, int64_t phase, int64_t tap) {
    if (!backward) return tap * a->dilation;
    int64_t at = phase + a->padding - tap * a->dilation;
    return at % a->stride ? -1 : at / a->stride - a->origin;
}

int64_t conv_list_taps(const conv_plan *p, int64_t phase, int64_t *in_source, int64_t *in_weight) {
    int64_t count = 0;
    for (int64_t a = 0; a < p->h.taps; a++) {
        int64_t row = tap_offset(&p->h, p->backward, phase / p->w.phases, a);
        for (int64_t b = 0; row >= 0 && b < p->w.taps; b++) {
            int64_t col = tap_offset(&p->w, p->backward, phase % p->w.phases, b);
            if (col < 0) continue;
            if (in_weight) in_weight[count] = a * p->w.taps + b;
            in_source[count++] = row * p->row_pitch + col * p->groups_per_block;
        }
    }
    int64_t next_weight = p->h.taps * p->w.taps * (p->backward ? p->out_channels : 1);
    for (int64_t k = count; k < count * p->in_channels; k++) {
        in_source[k] = in_source[k - count] + p->channel_pitch;
        if (in_weight) in_weight[k] = in_weight[k - count] + next_weight;
    }
    return count * p->in_channels;
}

int64_t conv_list_pixels(const conv_plan *plan, pk_conv_tile tile, int64_t phase,
                         int64_t *in_source, int64_t *in_result) {
    const conv_plan p = *plan; /* a copy, which the stores below cannot alias */
    int64_t top = phase / p.w.phases, left = phase % p.w.phases, count = 0;
    int64_t cols = ceil_div(p.w.result - left, p.w.phases);
    for (int64_t n = 0; n < tile.images; n++) {
        int64_t from = n * p.image_pitch;
        for (int64_t row = top; row < tile.rows; row += p.h.phases) {
            int64_t to = (n * tile.rows + row) * p.w.result + left;
            for (int64_t col = 0; col < cols; col++, count++) {
                in_source[count] = from + col * p.w.step * p.groups_per_block;
                in_result[count] = (to + col * p.w.phases) * p.nr;
            }
            from += p.h.step * p.row_pitch;
        }
    }
    return count;
}

/* These two write whole vectors, and so may zero up to LANES - 1 elements past the end. Rows are
 * written in order, so the next one overwrites those, and the buffer has a spare vector. */
VEC_INLINE void overrun_zeros(real *to, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) {
        vec_store(to + i, (vec){0});
        __asm__(""); /* keeps the loop from becoming a call of memset */
    }
}

VEC_INLINE void overrun_copy(real *to, const real *from, int64_t count) {
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) {
        vec_store(to + i, vec_load(from + i));
        __asm__("");
    }
    if (i < count) vec_store(to + i, vec_load_part(from + i, (int)(count - i)));
}

void conv_pad(const conv_plan *plan, real *padded, real *source, pk_conv_tile tile,
              int64_t group_block) {
    const conv_plan p = *plan;
    int64_t height = p.h.source, width = p.w.source, area = height * width;
    /* The tile reads from row `top` and column `left` on, which may lie in the padding. Rows
     * first_row to end_row, and `cols` columns from first_col, are inside the source. */
    int64_t top = p.h.origin + tile.row / p.h.phases * p.h.step, left = p.w.origin;
    int64_t rows = source_extent(&p.h, tile.rows), first_row = imax(top, 0);
    int64_t first_col = imax(left, 0);
    int64_t end_row = imin(top + rows, height);
    int64_t cols = imin(left + p.row_pitch / p.groups_per_block, width) - first_col;
    int64_t group = group_block * p.groups_per_block;
    int64_t groups = imin(p.groups - group, p.groups_per_block);
    for (int64_t c = 0; c < p.in_channels; c++)
        for (int64_t n = 0; n < tile.images; n++) {
            real *image = padded + c * p.channel_pitch + n * p.image_pitch, *done = image;
            real *plane =
                source + (((tile.image + n) * p.groups + group) * p.in_channels + c) * area;
            for (int64_t row = first_row; cols > 0 && row < end_row; row++) {
                real *to =
                    image + (row - top) * p.row_pitch + (first_col - left) * p.groups_per_block;
                real *from = plane + row * width + first_col;
                overrun_zeros(done, to - done);
                if (p.groups_per_block == 1)
                    overrun_copy(to, from, cols);
                else
                    interleave(to, LANES, (planes){from, p.in_channels * area, groups, cols});
                done = to + cols * p.groups_per_block;
            }
            overrun_zeros(done, image + rows * p.row_pitch - done);
        }
}
