/* Cuts a convolution into pieces, and lays each one's source out for the product. */
#include "conv.h"

/* A piece's source should leave most of L2 free, and its pixels should repay reading the weights.
 */
enum { SOURCE_BYTES = 128 << 10, FEWEST_PIXELS = 96, MOST_PIXELS = 1024, LINE = 64 / sizeof(real) };

static int64_t floor_div(int64_t a, int64_t b) {
    return a / b - (a % b < 0);
}

static conv_axis make_axis(int64_t source, int64_t result, int64_t taps, const pk_param *params,
                           bool backward) {
    int64_t stride = params[0].i, before = params[2].i, dilation = params[4].i;
    conv_axis a = {taps,   stride, before, dilation, source,
                   result, 1,      stride, -before,  (taps - 1) * dilation};
    if (backward) {
        a.phases = at_most(stride, result);
        a.step = 1;
        a.origin = floor_div(before - a.reach, stride);
        a.reach = (a.phases - 1 + before) / stride - a.origin;
    }
    return a;
}

/* How much of the source this many results read. */
static int64_t span(const conv_axis *a, int64_t results) {
    return (ceil_div(results, a->phases) - 1) * a->step + a->reach + 1;
}

static void choose_lanes(conv_plan *p) {
    /* What a term costs in a panel of two vectors, in one of a single vector, which has a load for
     * every product, and with a group in each lane, where those loads are whole vectors. */
    enum { PAIR = 8, SINGLE = 5, NARROW = 8 };
    int64_t pairs = ceil_div(p->makes, 2 * LANES), singles = ceil_div(p->makes, LANES);
    int64_t teams = ceil_div(p->groups, LANES), wide = at_most(pairs * PAIR, singles * SINGLE);
    bool narrow = teams * p->makes * NARROW < p->groups * wide;
    p->cell = narrow ? LANES : 1;
    p->width = narrow || wide < pairs * PAIR ? LANES : 2 * LANES;
    p->teams = narrow ? teams : p->groups;
    p->panels = narrow ? p->makes : ceil_div(p->makes, p->width);
}

static void choose_pieces(conv_plan *p) {
    int64_t height = p->down.result, width = p->across.result;
    int64_t fit = SOURCE_BYTES / (int64_t)sizeof(real) / (p->reads * p->cell);
    fit = fit / p->down.step / p->across.step * p->down.phases * p->across.phases;
    int64_t pixels = at_most(at_least(fit, FEWEST_PIXELS), MOST_PIXELS);
    int64_t rows = ceil_div(height, ceil_div(height * width, pixels));
    p->band = at_most(ceil_div(rows, p->down.phases) * p->down.phases, height);
    p->bands = ceil_div(height, p->band);
    p->images = at_least(at_most(pixels / (height * width), p->batch), 1);
    p->pieces = ceil_div(p->batch, p->images) * p->bands;
    p->pixels = p->images * p->band * width;
}

conv_plan conv_make_plan(const pk_tensor *source, const pk_tensor *result, const pk_tensor *weight,
                         const pk_param *params, bool backward) {
    conv_plan p = {.backward = backward, .batch = source->shape[0], .groups = params[6].i};
    p.down = make_axis(source->shape[2], result->shape[2], weight->shape[2], params, backward);
    p.across =
        make_axis(source->shape[3], result->shape[3], weight->shape[3], params + 1, backward);
    p.reads = source->shape[1] / p.groups;
    p.makes = result->shape[1] / p.groups;
    p.taps = p.reads * p.down.taps * p.across.taps;
    choose_lanes(&p);
    choose_pieces(&p);
    p.row_pitch = span(&p.across, p.across.result) * p.cell;
    p.image_pitch = span(&p.down, p.band) * p.row_pitch;
    /* An odd number of lines, or one pixel's channels could all compete for one cache set. */
    p.channel_pitch = (ceil_div(p.images * p.image_pitch, LINE) | 1) * LINE;
    return p;
}

/* How far into the source a tap reads, or -1 if this phase does not meet it. */
static int64_t tap_offset(const conv_axis *a, bool backward, int64_t phase, int64_t tap) {
    if (!backward) return tap * a->dilation;
    int64_t at = phase + a->before - tap * a->dilation;
    return at % a->stride ? -1 : at / a->stride - a->origin;
}

int64_t conv_list_taps(const conv_plan *p, int64_t phase, int64_t *in_source, int64_t *in_weight) {
    int64_t count = 0;
    for (int64_t a = 0; a < p->down.taps; a++) {
        int64_t row = tap_offset(&p->down, p->backward, phase / p->across.phases, a);
        for (int64_t b = 0; row >= 0 && b < p->across.taps; b++) {
            int64_t col = tap_offset(&p->across, p->backward, phase % p->across.phases, b);
            if (col < 0) continue;
            if (in_weight) in_weight[count] = a * p->across.taps + b;
            in_source[count++] = row * p->row_pitch + col * p->cell;
        }
    }
    int64_t next_weight = p->down.taps * p->across.taps * (p->backward ? p->makes : 1);
    for (int64_t k = count; k < count * p->reads; k++) {
        in_source[k] = in_source[k - count] + p->channel_pitch;
        if (in_weight) in_weight[k] = in_weight[k - count] + next_weight;
    }
    return count * p->reads;
}

int64_t conv_list_pixels(const conv_plan *plan, conv_piece piece, int64_t phase, int64_t *in_source,
                         int64_t *in_cells) {
    const conv_plan p = *plan; /* a copy, which the stores below cannot alias */
    int64_t top = phase / p.across.phases, left = phase % p.across.phases, count = 0;
    int64_t cols = ceil_div(p.across.result - left, p.across.phases);
    for (int64_t n = 0; n < piece.images; n++) {
        int64_t from = n * p.image_pitch;
        for (int64_t row = top; row < piece.rows; row += p.down.phases) {
            int64_t to = (n * piece.rows + row) * p.across.result + left;
            for (int64_t col = 0; col < cols; col++, count++) {
                in_source[count] = from + col * p.across.step * p.cell;
                in_cells[count] = (to + col * p.across.phases) * p.width;
            }
            from += p.down.step * p.row_pitch;
        }
    }
    return count;
}

/* These two may spill zeros into the LANES - 1 elements that follow: rows are short, and are
 * written in order. */
VEC_INLINE void spill_zeros(real *to, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) {
        vec_store(to + i, (vec){0});
        __asm__(""); /* keeps the loop from becoming a call of memset */
    }
}

VEC_INLINE void spill_copy(real *to, const real *from, int64_t count) {
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) {
        vec_store(to + i, vec_load(from + i));
        __asm__("");
    }
    if (i < count) vec_store(to + i, vec_load_part(from + i, (int)(count - i)));
}

void conv_pad(const conv_plan *plan, real *padded, real *source, conv_piece piece, int64_t team) {
    const conv_plan p = *plan;
    int64_t height = p.down.source, width = p.across.source, area = height * width;
    /* Of the rows and columns that the piece reads, those from first to end are in the source. */
    int64_t top = p.down.origin + piece.row / p.down.phases * p.down.step, left = p.across.origin;
    int64_t rows = span(&p.down, piece.rows), first_row = at_least(top, 0),
            first_col = at_least(left, 0);
    int64_t end_row = at_most(top + rows, height),
            cols = at_most(left + p.row_pitch / p.cell, width) - first_col;
    int64_t group = team * p.cell, groups = at_most(p.groups - group, p.cell);
    for (int64_t c = 0; c < p.reads; c++)
        for (int64_t n = 0; n < piece.images; n++) {
            real *image = padded + c * p.channel_pitch + n * p.image_pitch, *done = image;
            real *plane = source + (((piece.image + n) * p.groups + group) * p.reads + c) * area;
            for (int64_t row = first_row; cols > 0 && row < end_row; row++) {
                real *to = image + (row - top) * p.row_pitch + (first_col - left) * p.cell;
                real *from = plane + row * width + first_col;
                spill_zeros(done, to - done);
                if (p.cell == 1)
                    spill_copy(to, from, cols);
                else
                    interleave(to, LANES, (planes){from, p.reads * area, groups, cols});
                done = to + cols * p.cell;
            }
            spill_zeros(done, image + rows * p.row_pitch - done);
        }
}
