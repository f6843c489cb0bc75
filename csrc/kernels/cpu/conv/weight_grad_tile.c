/* One tile of a convolution's weight gradient: its copies, and its products. */
#include "weight_grad.h"

/* The channels of x that a task reads, within a group. */
static dw_range channels_of_x(const dw_job *j, const dw_task *t) {
    const int64_t area = j->p->filter_area;
    if (holds_taps(j->kind)) return (dw_range){t->channel, t->channel + t->panel.channels};
    return (dw_range){t->row / area, ceil_div(t->row + t->rows, area)};
}

static planes planes_of_x(const dw_job *j, const dw_task *t, pk_conv_tile tile) {
    const dw_range c = channels_of_x(j, t);
    return conv_source_rows(j->p, tile, t->group * j->p->in_channels + c.begin,
                            t->groups * (c.end - c.begin));
}

static planes planes_of_g(const dw_job *j, const dw_task *t, pk_conv_tile tile) {
    const int64_t first = t->group * j->p->out_channels;
    if (holds_taps(j->kind)) return conv_result_rows(j->p, tile, first + t->row, t->rows);
    return conv_result_rows(j->p, tile, first + t->channel, t->groups * t->panel.channels);
}

void conv_dw_prefetch(const dw_job *j, const dw_task *t, int64_t index, plane_prefetcher *f) {
    const pk_conv_tile tile = pk_conv_tile_at(j->tiles, index);
    prefetch_add(f, planes_of_x(j, t, tile), tile.images, conv_source_image(j->p));
    prefetch_add(f, planes_of_g(j, t, tile), tile.images, conv_result_image(j->p));
}

static void interleave_x(const conv_problem *p, real *to, conv_pitches pitches, planes x,
                         pk_conv_tile tile, int64_t image, plane_prefetcher *upcoming) {
    x.data += image * conv_source_image(p);
    conv_interleave(p, conv_zero_padding(p, to, pitches, tile), pitches, x, upcoming);
}

/* Copies pixels [first, first + count) of a tile. With a group in each lane, a pixel has a vector
 * for each filter of a group. */
static void interleave_g(const conv_problem *p, real *to, int64_t pitch, planes g, int64_t first,
                         int64_t count, plane_prefetcher *upcoming) {
    const int64_t vectors = p->group_per_lane ? p->out_channels : 1, area = g.length;
    real *image = g.data + first / area * conv_result_image(p);
    g.step *= vectors, g.count /= vectors;
    for (first %= area; count > 0; first = 0, image += conv_result_image(p)) {
        g.length = imin(area - first, count);
        for (int64_t v = 0; v < vectors; v++) {
            g.data = image + v * p->result_area + first;
            interleave(to + v * LANES, pitch, g, upcoming);
        }
        to += g.length * pitch, count -= g.length;
    }
}

static void pad_x(const dw_job *j, real *to, planes x, pk_conv_tile tile) {
    const int64_t width = j->p->w.source;
    const conv_pitches pitches = j->x_pitches;
    for (int64_t c = 0; c < x.count; c++, to += j->x_channel)
        for (int64_t n = 0; n < tile.images; n++) {
            real *row = conv_zero_padding(j->p, to + n * pitches.image, pitches, tile);
            const real *from = x.data + c * x.step + n * conv_source_image(j->p);
            for (const real *end = from + x.length; from < end; from += width, row += pitches.row)
                for (int64_t i = 0; i < width; i += LANES)
                    vec_store(row + i, vec_load_n(from + i, (int)imin(width - i, LANES)));
        }
}

static conv_pitches strided(const conv_problem *p, conv_pitches x) {
    return (conv_pitches){x.pixel * p->w.step, x.row * p->h.step, x.image};
}

/* Returns where the offsets of a_rows count from, after making the tile's copy if there is one. */
static const real *prepare_a(const dw_job *j, const dw_task *t, pk_conv_tile tile, real *copy,
                             plane_prefetcher *upcoming) {
    if (holds_taps(j->kind)) return planes_of_g(j, t, tile).data - t->row * j->p->result_area;
    const planes x = planes_of_x(j, t, tile);
    if (j->kind == GROUPS)
        for (int64_t n = 0; n < tile.images; n++)
            interleave_x(j->p, copy + n * j->x_pitches.image, j->x_pitches, x, tile, n, upcoming);
    else if (j->copies_x)
        pad_x(j, copy, x, tile);
    return (j->copies_x ? copy : x.data) - channels_of_x(j, t).begin * j->x_channel;
}

/* A tile's results, and those among them that a product adds. */
typedef struct {
    int64_t height, width, slot_mask;
    dw_range rows, cols;
} pixel_grid;

typedef struct {
    int64_t image, row, col;
} pixel;

/* Lists the segments among `count` pixels from `at` on, and returns the pixel after them. */
static pixel list_segments(dw_product *q, dw_segment *list, const pixel_grid *grid, pixel at,
                           int64_t count) {
    const conv_pitches a = q->a_step, b = q->b_step;
    for (q->segments = list; count > 0;) {
        const int64_t most = imin(count, MAX_SEGMENT_PIXELS);
        const int64_t cols = imin(grid->width - at.col, most);
        const int64_t rows = cols < grid->width ? 1 : imin(grid->height - at.row, most / cols);
        const int64_t top = imax(at.row, grid->rows.begin), left = imax(at.col, grid->cols.begin);
        const int64_t down = imin(at.row + rows, grid->rows.end) - top;
        const int64_t across = imin(at.col + cols, grid->cols.end) - left;
        const int64_t slot = at.image & grid->slot_mask;
        if (down > 0 && across > 0)
            *list++ = (dw_segment){.a = at.image * a.image + top * a.row + left * a.pixel,
                                   .b = slot * b.image + top * b.row + left * b.pixel,
                                   .rows = down,
                                   .cols = across,
                                   .a_gap = a.row - across * a.pixel,
                                   .b_gap = b.row - across * b.pixel};
        count -= rows * cols, at.col += cols;
        if (at.col == grid->width) at.col = 0, at.row += rows;
        if (at.row == grid->height) at.row = 0, at.image++;
    }
    q->end = list;
    return at;
}

static dw_range rows_inside(const conv_problem *p, pk_conv_tile tile, int64_t tap) {
    const dw_range rows = results_inside(&p->h, tap);
    return (dw_range){rows.begin - tile.row, rows.end - tile.row};
}

/* All that a tile's products have in common. */
static dw_product product_of(const dw_job *j, const dw_task *t, conv_pitches b,
                             plane_prefetcher *upcoming) {
    const conv_problem *p = j->p;
    const conv_pitches g = {1, p->w.result, conv_result_image(p)};
    dw_product q = {.a_rows = j->a_rows + t->row,
                    .rows = t->rows,
                    .vectors = t->panel.vectors,
                    .b_vector = j->kind == WHOLE_WINDOW ? p->h.dilation * b.row : LANES,
                    .c_row = j->sum_row,
                    .a_step = holds_taps(j->kind) ? g : strided(p, j->x_pitches),
                    .b_step = holds_taps(j->kind) ? strided(p, b) : b,
                    .ends_in_half = t->panel.ends_in_half,
                    .group_per_lane = p->group_per_lane,
                    .upcoming = upcoming};
    if (holds_taps(j->kind)) q.b_step.image = slot_reals(b);
    const int64_t sums = imin(q.rows, CONV_MR) * imin(q.vectors, CONV_NR);
    const int64_t segment = imin(j->tiles.rows * p->w.result, MAX_SEGMENT_PIXELS / 2);
    q.pace = prefetch_pace(upcoming, sums * segment);
    return q;
}

void conv_dw_add_tile(const dw_job *j, const dw_task *t, int64_t index, const dw_buffers *buffers,
                      bool skip_padding, plane_prefetcher *upcoming) {
    const conv_problem *p = j->p;
    const pk_conv_tile tile = pk_conv_tile_at(j->tiles, index);
    const conv_pitches b = pitches_of_b(j, t->panel.pixel);
    const bool taps = holds_taps(j->kind);
    const planes source_of_b = taps ? planes_of_x(j, t, tile) : planes_of_g(j, t, tile);
    dw_product q = product_of(j, t, b, upcoming);
    q.a = prepare_a(j, t, tile, buffers->a, upcoming);
    q.accumulate = index > t->tiles.begin;

    /* Rows with no gap between them in either operand count as one. */
    const int64_t width = p->w.result, area = tile.rows * width;
    const bool joined = !skip_padding && q.a_step.row == width * q.a_step.pixel &&
                        q.b_step.row == width * q.b_step.pixel;
    const int64_t rows = joined ? 1 : tile.rows, cols = joined ? area : width;
    pixel_grid grid = {rows, cols, taps ? j->slots - 1 : -1, {0, rows}, {0, cols}};

    const int64_t pixels = tile.images * area, block = pk_conv_block(pixels);
    const int64_t across = j->kind == ONE_TAP ? p->w.taps : 1;
    const dw_range inner = {rows_inside(p, tile, 0).begin, rows_inside(p, tile, p->h.taps - 1).end};
    dw_segment segments[PK_CONV_BLOCK];
    pixel first = {0}, next = {0};
    for (int64_t done = 0, image = 0; done < pixels; done += block, first = next) {
        const int64_t count = imin(block, pixels - done);
        for (; taps && image * area < done + count; image++) {
            real *slot = buffers->b + (image & grid.slot_mask) * q.b_step.image;
            interleave_x(p, slot, b, source_of_b, tile, image, NULL);
        }
        if (!taps)
            interleave_g(p, buffers->b, b.pixel, source_of_b, done, count,
                         p->group_per_lane ? upcoming : NULL);
        const real *corner = buffers->b - (taps ? 0 : done * b.pixel);
        bool same_pixels = false; /* in all products */
        for (int64_t i = 0; i < t->panel.products; i++) {
            const int64_t row = i / across, col = i % across;
            if (!same_pixels) {
                if (skip_padding) grid.rows = rows_inside(p, tile, row);
                if (skip_padding && across > 1) grid.cols = results_inside(&p->w, col);
                next = list_segments(&q, segments, &grid, first, count);
                same_pixels = !skip_padding || (across == 1 && next.image == first.image &&
                                                first.row >= inner.begin && next.row < inner.end);
            }
            q.b = corner + row * p->h.dilation * b.row + col * p->w.dilation * b.pixel;
            q.c = buffers->sums + i * q.vectors * LANES;
            conv_dw_gemm(&q);
        }
        q.accumulate = true;
    }
}
