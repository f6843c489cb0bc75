/* One tile of a convolution's weight gradient: its copies, and its products. */
#include "conv_dw.h"

/* The channels of x that a task reads, within a group. */
static dw_range channels_of_x(const dw_job *j, const dw_task *t) {
    const int64_t area = j->p->filter_area;
    if (holds_taps(j->kind)) return (dw_range){t->channel, t->channel + t->slab.channels};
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
    return conv_result_rows(j->p, tile, first + t->channel, t->groups * t->slab.channels);
}

void conv_dw_prefetch(const dw_job *j, const dw_task *t, int64_t index, plane_prefetcher *f) {
    const pk_conv_tile tile = pk_conv_tile_at(j->tiles, index);
    prefetch_add(f, planes_of_x(j, t, tile), tile.images, conv_source_image(j->p));
    prefetch_add(f, planes_of_g(j, t, tile), tile.images, conv_result_image(j->p));
}

static void interleave_x(const conv_problem *p, real *to, conv_pitches pitches, planes x,
                         pk_conv_tile tile, plane_prefetcher *upcoming) {
    for (int64_t n = 0; n < tile.images; n++, to += pitches.image, x.data += conv_source_image(p))
        conv_interleave(p, conv_zero_padding(p, to, pitches, tile), pitches, x, upcoming);
}

/* With a group in each lane, a pixel has a vector for each filter of a group. */
static void interleave_g(const conv_problem *p, real *to, conv_pitches pitches, planes g,
                         pk_conv_tile tile, plane_prefetcher *upcoming) {
    const int64_t vectors = p->group_per_lane ? p->out_channels : 1;
    for (int64_t n = 0; n < tile.images; n++, to += pitches.image, g.data += conv_result_image(p))
        for (int64_t v = 0; v < vectors; v++) {
            const planes from = {g.data + v * g.step, g.step * vectors, g.count / vectors,
                                 g.length};
            interleave(to + v * LANES, pitches.pixel, from, upcoming);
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

/* Makes a tile's copies, and fills in where the operands lie. */
static void pack_operands(const dw_job *j, const dw_task *t, pk_conv_tile tile,
                          const dw_buffers *buffers, conv_pitches b, dw_product *q) {
    const conv_problem *p = j->p;
    const planes x = planes_of_x(j, t, tile), g = planes_of_g(j, t, tile);
    /* Only with a group in each lane are the products too short to hide all prefetches. */
    plane_prefetcher *f = j->kind == GROUPS ? q->upcoming : NULL;
    if (holds_taps(j->kind)) {
        interleave_x(p, buffers->b, b, x, tile, f);
        q->a = g.data - t->row * g.step;
        q->a_step = (conv_pitches){1, p->w.result, conv_result_image(p)}, q->b_step = strided(p, b);
        return;
    }
    interleave_g(p, buffers->b, b, g, tile, f);
    if (j->kind == GROUPS)
        interleave_x(p, buffers->a, j->x_pitches, x, tile, f);
    else if (j->copies_x)
        pad_x(j, buffers->a, x, tile);
    q->a = (j->copies_x ? buffers->a : x.data) - channels_of_x(j, t).begin * j->x_channel;
    q->a_step = strided(p, j->x_pitches), q->b_step = b;
}

/* A tile's results, and those among them that a product adds. */
typedef struct {
    int64_t height, width;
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
        const int64_t most = imin(count, MAX_SEGMENT_PIXELS),
                      cols = imin(grid->width - at.col, most);
        const int64_t rows = cols < grid->width ? 1 : imin(grid->height - at.row, most / cols);
        const int64_t top = imax(at.row, grid->rows.begin), left = imax(at.col, grid->cols.begin);
        const int64_t down = imin(at.row + rows, grid->rows.end) - top;
        const int64_t across = imin(at.col + cols, grid->cols.end) - left;
        if (down > 0 && across > 0)
            *list++ = (dw_segment){at.image * a.image + top * a.row + left * a.pixel,
                                   at.image * b.image + top * b.row + left * b.pixel,
                                   down,
                                   across,
                                   a.row - across * a.pixel,
                                   b.row - across * b.pixel};
        count -= rows * cols, at.col += cols;
        if (at.col == grid->width) at.col = 0, at.row += rows;
        if (at.row == grid->height) at.row = 0, at.image++;
    }
    q->end = list;
    return at;
}

void conv_dw_add_tile(const dw_job *j, const dw_task *t, int64_t index, const dw_buffers *buffers,
                      bool skip_padding, plane_prefetcher *upcoming) {
    const conv_problem *p = j->p;
    const pk_conv_tile tile = pk_conv_tile_at(j->tiles, index);
    const conv_pitches b = pitches_of_b(j, t->slab.pixel);
    dw_product q = {.a_rows = j->a_rows + t->row,
                    .rows = t->rows,
                    .vectors = t->slab.vectors,
                    .b_vector = j->kind == WHOLE_WINDOW ? p->h.dilation * b.row : LANES,
                    .c_row = j->sum_row,
                    .ends_in_half = t->slab.ends_in_half,
                    .accumulate = index > t->tiles.begin,
                    .group_per_lane = p->group_per_lane,
                    .upcoming = upcoming};
    pack_operands(j, t, tile, buffers, b, &q);

    const int64_t width = p->w.result, area = tile.rows * width;
    const bool one_row = !skip_padding && q.a_step.row == width * q.a_step.pixel &&
                         q.b_step.row == width * q.b_step.pixel;
    pixel_grid grid = {.height = one_row ? 1 : tile.rows, .width = one_row ? area : width};
    grid.rows.end = grid.height, grid.cols.end = grid.width;
    const int64_t sums = imin(q.rows, CONV_MR) * imin(q.vectors, CONV_NR);
    q.pace = prefetch_pace(upcoming, sums * imin(area, MAX_SEGMENT_PIXELS / 2));

    const int64_t block = pk_conv_block(tile.images * area);
    const int64_t across = j->kind == ONE_TAP ? p->w.taps : 1;
    dw_segment segments[PK_CONV_BLOCK];
    pixel first = {0}, next = {0};
    for (int64_t left = tile.images * area; left > 0; left -= block, first = next) {
        for (int64_t i = 0; i < t->slab.products; i++) {
            const int64_t row = i / across, col = i % across;
            if (skip_padding) {
                grid.rows = results_inside(&p->h, row);
                grid.rows.begin -= tile.row, grid.rows.end -= tile.row;
                if (j->kind == ONE_TAP) grid.cols = results_inside(&p->w, col);
            }
            next = list_segments(&q, segments, &grid, first, imin(block, left));
            q.b = buffers->b + row * p->h.dilation * b.row + col * p->w.dilation * b.pixel;
            q.c = buffers->sums + i * q.vectors * LANES;
            conv_dw_gemm(&q);
        }
        q.accumulate = true;
    }
}
