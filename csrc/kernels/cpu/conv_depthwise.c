/* y or dx with a group in each lane. A task interleaves a tile of LANES groups, multiplies it, and
 * deinterleaves the result. */
#include "conv.h"

enum { SOURCE_BYTES = 32 << 10 }; /* what a tile should read, apart from its halo */

typedef struct {
    const conv_problem *p;
    pk_conv_tiling tiles;
    conv_pitches pitches;
    int64_t blocks; /* of LANES groups */
    /* For each phase, room for all the pixels of a tile's grid, and for all the taps. */
    conv_column *columns;
    conv_term *terms;
    int64_t grid_pixels, taps;
    void *thread_scratch;
    size_t thread_bytes;
} depthwise_job;

typedef struct {
    real *weight, *bias, *source, *result;
} buffers;

static buffers alloc_buffers(const depthwise_job *j, scratch_allocator *s) {
    const conv_problem *p = j->p;
    const int64_t pixels = j->tiles.images * j->tiles.rows * p->w.result;
    buffers b;
    b.weight = scratch_alloc(s, p->out_channels * j->taps, sizeof(vec));
    b.bias = scratch_alloc(s, p->out_channels, sizeof(vec));
    b.source = scratch_alloc(s, j->tiles.images * j->pitches.image + LANES, sizeof(real));
    b.result = scratch_alloc(s, p->out_channels * pixels, sizeof(vec));
    return b;
}

/* A smaller tile has fewer images, or fewer rows of one, so its pixels come first in the list. */
static void list_phase(const depthwise_job *j, int64_t top, int64_t left) {
    const conv_problem *p = j->p;
    const conv_pitches pitch = j->pitches;
    const conv_taps down = conv_taps_of(p, &p->h, top), across = conv_taps_of(p, &p->w, left);
    conv_term *term = j->terms + (top * p->w.phases + left) * j->taps;
    for (int64_t c = 0; c < p->in_channels; c++)
        for (int64_t a = 0; a < down.count; a++)
            for (int64_t b = 0; b < across.count; b++) {
                const int64_t row = down.offset + a * down.offset_step - p->h.origin;
                const int64_t col = across.offset + b * across.offset_step - p->w.origin;
                const int64_t index = (down.index + a * down.index_step) * p->w.taps +
                                      across.index + b * across.index_step;
                *term++ = (conv_term){.b = row * pitch.row + col * pitch.pixel + c * LANES,
                                      .a = (c * p->in_step + index) * LANES};
            }
    conv_column *column = j->columns + (top * p->w.phases + left) * j->grid_pixels;
    for (int64_t n = 0; n < j->tiles.images; n++)
        for (int64_t row = top; row < j->tiles.rows; row += p->h.phases) {
            int64_t from = n * pitch.image + row / p->h.phases * p->h.step * pitch.row;
            for (int64_t col = left; col < p->w.result; col += p->w.phases) {
                *column++ =
                    (conv_column){from, ((n * j->tiles.rows + row) * p->w.result + col) * LANES};
                from += p->w.step * pitch.pixel;
            }
        }
}

typedef struct {
    pk_conv_tile tile;
    int64_t group, groups;
} depthwise_task;

/* The tiles of one image follow each other, so that its planes are read from end to end. */
static depthwise_task task_at(const depthwise_job *j, int64_t index) {
    const int64_t bands = j->tiles.per_image, group = index / bands % j->blocks * LANES;
    return (depthwise_task){
        pk_conv_tile_at(j->tiles, index / bands / j->blocks * bands + index % bands), group,
        imin(j->p->groups - group, LANES)};
}

/* A task's rows of one channel of each group, in one of its images. */
static planes result_rows(const conv_problem *p, depthwise_task t, int64_t n, int64_t channel) {
    real *plane = conv_result_plane(p, t.tile.image + n, t.group * p->out_channels + channel);
    return (planes){plane + t.tile.row * p->w.result, p->out_channels * p->result_area, t.groups,
                    t.tile.rows * p->w.result};
}

static void compute_task(void *context, int64_t index, int worker) {
    const depthwise_job *j = context;
    const conv_problem *p = j->p;
    const depthwise_task t = task_at(j, index);
    const int64_t outs = p->out_channels, ins = p->in_channels, weights = outs * j->taps;
    const int64_t tasks = j->tiles.count * j->blocks, area = t.tile.rows * p->w.result;
    scratch_allocator s = scratch_of_thread(j->thread_scratch, j->thread_bytes, worker);
    const buffers b = alloc_buffers(j, &s);
    interleave(b.weight, LANES,
               (planes){p->weight + t.group * weights, weights, t.groups, weights});
    if (p->bias)
        interleave(b.bias, LANES, (planes){p->bias + t.group * outs, outs, t.groups, outs});
    conv_interleave(p, b.source, j->pitches, t.tile, t.group * ins, t.groups * ins);
    const depthwise_task next = task_at(j, imin(index + 1, tasks - 1));
    conv_prefetcher upcoming;
    conv_clear_prefetches(&upcoming, conv_fmas(p) / (double)tasks);
    conv_prefetch(&upcoming, conv_result_rows(p, t.tile, t.group * outs, t.groups * outs), 1, 0);
    conv_prefetch(&upcoming, conv_source_rows(p, next.tile, next.group * ins, next.groups * ins), 1,
                  0);
    for (int64_t phase = 0; phase < p->h.phases * p->w.phases; phase++) {
        const int64_t top = phase / p->w.phases, left = phase % p->w.phases;
        conv_gemm((conv_product){
            .a = b.weight,
            .b = b.source,
            .c = b.result,
            .rows = outs,
            .a_row = p->out_step * LANES,
            .c_row = t.tile.images * area * LANES,
            .columns = j->columns + phase * j->grid_pixels,
            .terms = j->terms + phase * j->taps,
            .vectors = t.tile.images * ceil_div(t.tile.rows - top, p->h.phases) *
                       ceil_div(p->w.result - left, p->w.phases),
            .depth = ins * conv_taps_of(p, &p->h, top).count * conv_taps_of(p, &p->w, left).count,
            .group_per_lane = true,
            .bias = p->bias ? b.bias : NULL,
            .upcoming = &upcoming});
    }
    const real *from = b.result;
    for (int64_t c = 0; c < outs; c++)
        for (int64_t n = 0; n < t.tile.images; n++, from += area * LANES)
            deinterleave(result_rows(p, t, n, c), from, LANES);
}

size_t conv_depthwise(const conv_problem *p, int max_threads, void *scratch, bool run) {
    const int64_t phases = p->h.phases * p->w.phases;
    depthwise_job j = {
        .p = p, .blocks = ceil_div(p->groups, LANES), .taps = p->in_channels * p->filter_area};
    int threads = conv_threads(p, max_threads);
    /* A band has at least twice the rows of its halo, which its neighbours interleave again. */
    const int64_t fit = SOURCE_BYTES / VEC_BYTES / p->in_channels / p->h.step / p->w.step;
    const int64_t least = ceil_div(2 * p->h.reach, p->h.step) * p->h.phases * p->w.result;
    const int64_t pixels = p->result_area <= fit ? p->result_area : imax(imax(fit, least), 1);
    j.tiles = pk_conv_cut(p->batch, p->h.result, p->w.result, pixels, p->h.phases);
    j.pitches = conv_pitches_of(p, j.tiles.rows, p->in_channels * LANES);
    j.grid_pixels = j.tiles.images * ceil_div(j.tiles.rows, p->h.phases) * p->w.grid;
    threads = (int)imin(threads, j.tiles.count * j.blocks);
    scratch_allocator s = {scratch, 0}, counter = {0};
    alloc_buffers(&j, &counter);
    j.thread_bytes = counter.used;
    j.columns = scratch_alloc(&s, phases * j.grid_pixels, sizeof(conv_column));
    j.terms = scratch_alloc(&s, phases * j.taps, sizeof(conv_term));
    j.thread_scratch = scratch_alloc(&s, threads, j.thread_bytes);
    if (!run) return s.used;
    for (int64_t phase = 0; phase < phases; phase++)
        list_phase(&j, phase / p->w.phases, phase % p->w.phases);
    pk_parallel(threads, j.tiles.count * j.blocks, compute_task, &j);
    return s.used;
}
