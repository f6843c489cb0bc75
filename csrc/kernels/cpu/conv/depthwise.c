/* y or dx with a group in each lane. For each of its images, a task interleaves a band of rows of
 * LANES groups, multiplies it, and deinterleaves the result. */
#include "conv.h"

enum {
    SOURCE_BYTES = 32 << 10, /* what a task should read, apart from its halo */
    /* The results in a sliding window. Its sums, its source and a weight fit in 16 registers. */
    SLIDE = 7,
};

typedef struct {
    int64_t top, left, cols; /* its first pixel, and how many it has in a row */
    conv_window window;
    conv_column *columns;
    conv_term *terms;
} phase;

typedef struct {
    const conv_problem *p;
    pk_conv_tiling tiles;
    conv_pitches pitches;
    int64_t blocks; /* of LANES groups */
    bool slides;    /* neighbouring results read neighbouring pixels, so no GEMM is needed */
    phase *phases;
    conv_thread_buffers buffers;
} depthwise_job;

typedef struct {
    real *weight, *bias, *source, *result;
} buffers;

static buffers alloc_buffers(const depthwise_job *j, scratch_allocator *s) {
    const conv_problem *p = j->p;
    buffers b;
    b.weight = scratch_alloc(s, p->out_channels * p->in_channels * p->filter_area, sizeof(vec));
    b.bias = scratch_alloc(s, p->out_channels, sizeof(vec));
    b.source = scratch_alloc(s, j->pitches.image + SLIDE * LANES, sizeof(real));
    b.result = scratch_alloc(s, p->out_channels * j->tiles.rows * p->w.result, sizeof(vec));
    return b;
}

/* Where tap (a, b) of a phase lies in the interleaved weight and source. */
static conv_term term_of(const depthwise_job *j, const phase *f, int64_t a, int64_t b) {
    const conv_problem *p = j->p;
    const conv_tap tap = conv_tap_at(p, f->window, a, b);
    return (conv_term){.a = tap.index * LANES,
                       .b = (tap.row - p->h.origin) * j->pitches.row +
                            (tap.col - p->w.origin) * j->pitches.pixel};
}

/* An image's last band may have fewer rows, and uses the start of `columns`. */
static void list_offsets(const depthwise_job *j, const phase *f) {
    const conv_problem *p = j->p;
    conv_term *term = f->terms;
    for (int64_t c = 0; c < p->in_channels; c++)
        for (int64_t a = 0; a < f->window.down.count; a++)
            for (int64_t b = 0; b < f->window.across.count; b++, term++) {
                *term = term_of(j, f, a, b);
                term->a += c * p->in_step * LANES, term->b += c * LANES;
            }
    conv_column *column = f->columns;
    for (int64_t row = f->top, from = 0; row < j->tiles.rows; row += p->h.phases) {
        for (int64_t q = 0; q < f->cols; q++)
            *column++ = (conv_column){from + q * p->w.step * j->pitches.pixel,
                                      (row * p->w.result + f->left + q * p->w.phases) * LANES};
        from += p->h.step * j->pitches.row;
    }
}

/* Adds one row of the filter to SLIDE results. Each pixel is loaded once, and then moves through
 * `window` as the taps go by. The taps of dx go leftwards, and so its `pixel` is negative. */
PK_INLINE void slide_over_row(vec *sums, const real *source, int pixel, const real *weight,
                              int64_t weight_step, int64_t taps) {
    vec window[SLIDE];
    UNROLLED for (int i = 0; i < SLIDE - 1; i++) window[i] = vec_load(source + i * pixel);
    for (;; source += SLIDE * pixel)
        UNROLLED for (int t = 0; t < SLIDE; t++, weight += weight_step) {
            window[(t + SLIDE - 1) % SLIDE] = vec_load(source + (t + SLIDE - 1) * pixel);
            UNROLLED for (int i = 0; i < SLIDE; i++) {
                sums[i] = vec_fma(vec_load(weight), window[(t + i) % SLIDE], sums[i]);
            }
            if (--taps == 0) return;
        }
}

PK_INLINE void slide(const depthwise_job *j, const phase *f, const buffers *b, int64_t rows,
                     plane_prefetcher *upcoming, bool backward) {
    const conv_problem *p = j->p;
    const int64_t taps = f->window.across.count, tap_rows = taps ? f->window.down.count : 0,
                  cols = f->cols;
    const int64_t pace = prefetch_pace(upcoming, SLIDE * tap_rows * taps);
    const int64_t result_step = p->w.phases * LANES,
                  weight_step = f->window.across.index_step * LANES;
    const conv_term first = term_of(j, f, 0, 0), below = term_of(j, f, 1, 0);
    const vec bias = p->bias ? vec_load(b->bias) : (vec){0};
    const real *line = b->source + first.b + backward * (SLIDE - 1) * LANES;
    for (int64_t row = f->top; row < rows; row += p->h.phases, line += p->h.step * j->pitches.row) {
        real *to = b->result + (row * p->w.result + f->left) * LANES;
        for (int64_t col = 0; col < cols; col += SLIDE) {
            const real *source = line + col * LANES, *weight = b->weight + first.a;
            vec sums[SLIDE] = {0};
            prefetch_turn(upcoming, pace);
            for (int64_t a = 0; a < tap_rows; a++) {
                slide_over_row(sums, source, backward ? -LANES : LANES, weight, weight_step, taps);
                source += below.b - first.b, weight += below.a - first.a;
            }
            const int64_t left = cols - col;
            UNROLLED for (int i = 0; i < SLIDE; i++, to += result_step) {
                if (i >= left) break;
                vec_store(to, bias + sums[backward ? SLIDE - 1 - i : i]);
            }
        }
    }
}

static OUT_OF_LINE void compute_phase(const depthwise_job *j, const phase *f, const buffers *b,
                                      int64_t rows, plane_prefetcher *upcoming) {
    const conv_problem *p = j->p;
    if (j->slides && p->backward)
        slide(j, f, b, rows, upcoming, true);
    else if (j->slides)
        slide(j, f, b, rows, upcoming, false);
    else
        conv_gemm((conv_product){.a = b->weight,
                                 .b = b->source,
                                 .c = b->result,
                                 .rows = p->out_channels,
                                 .a_row = p->out_step * LANES,
                                 .c_row = rows * p->w.result * LANES,
                                 .columns = f->columns,
                                 .terms = f->terms,
                                 .vectors = ceil_div(rows - f->top, p->h.phases) * f->cols,
                                 .depth = p->in_channels * conv_area(f->window),
                                 .group_per_lane = true,
                                 .bias = p->bias ? b->bias : NULL,
                                 .upcoming = upcoming});
}

typedef struct {
    pk_conv_tile tile;
    int64_t group, groups;
} depthwise_task;

/* The bands of one image follow each other, so that its planes are read from end to end. */
static depthwise_task task_at(const depthwise_job *j, int64_t index) {
    const int64_t bands = j->tiles.per_image, group = index / bands % j->blocks * LANES;
    return (depthwise_task){
        pk_conv_tile_at(j->tiles, index / bands / j->blocks * bands + index % bands), group,
        imin(j->p->groups - group, LANES)};
}

static void prefetch_task(const conv_problem *p, plane_prefetcher *f, depthwise_task t) {
    const int64_t outs = p->out_channels, ins = p->in_channels;
    prefetch_add(f, conv_source_rows(p, t.tile, t.group * ins, t.groups * ins), t.tile.images,
                 conv_source_image(p));
    prefetch_add(f, conv_result_rows(p, t.tile, t.group * outs, t.groups * outs), t.tile.images,
                 conv_result_image(p));
}

static void compute_task(void *context, int64_t index, int worker) {
    const depthwise_job *j = context;
    const conv_problem *p = j->p;
    const depthwise_task t = task_at(j, index);
    const int64_t outs = p->out_channels, ins = p->in_channels, size = outs * ins * p->filter_area;
    const int64_t tasks = j->tiles.count * j->blocks;
    scratch_allocator s = scratch_of_thread(j->buffers.base, j->buffers.bytes_each, worker);
    const buffers b = alloc_buffers(j, &s);
    plane_prefetcher upcoming;
    prefetch_begin(&upcoming, conv_work(p) / (double)tasks);
    if (index + 1 < tasks) prefetch_task(p, &upcoming, task_at(j, index + 1));
    interleave(b.weight, LANES, (planes){p->weight + t.group * size, size, t.groups, size}, NULL);
    if (p->bias)
        interleave(b.bias, LANES, (planes){p->bias + t.group * outs, outs, t.groups, outs}, NULL);
    planes from = conv_source_rows(p, t.tile, t.group * ins, t.groups * ins);
    planes to = conv_result_rows(p, t.tile, t.group * outs, t.groups);
    to.step *= outs;
    real *corner = conv_zero_padding(p, b.source, j->pitches, t.tile);
    for (int64_t n = 0; n < t.tile.images; n++) {
        conv_interleave(p, corner, j->pitches, from, &upcoming);
        for (int64_t i = 0; i < conv_phases(p); i++)
            compute_phase(j, j->phases + i, &b, t.tile.rows, &upcoming);
        for (int64_t c = 0; c < outs; c++, to.data += p->result_area)
            deinterleave(to, b.result + c * to.length * LANES, LANES, &upcoming);
        from.data += conv_source_image(p), to.data += conv_result_image(p) - to.step;
    }
}

size_t conv_depthwise(const conv_problem *p, int max_threads, void *scratch, bool run) {
    const int64_t phases = conv_phases(p), taps = p->in_channels * p->filter_area;
    depthwise_job j = {.p = p, .blocks = ceil_div(p->groups, LANES)};
    j.slides =
        p->in_channels * p->out_channels * p->w.step * p->w.dilation == 1 && taps <= PK_CONV_BLOCK;
    int threads = conv_threads(p, max_threads);
    const int64_t fit = SOURCE_BYTES / VEC_BYTES / p->in_channels / p->h.step / p->w.step;
    const int64_t share = p->batch * p->result_area * j.blocks / conv_tasks_wanted(threads);
    /* A band has at least twice the rows of its halo, which its neighbours interleave again. */
    const int64_t least = (2 * p->h.reach / p->h.step + 1) * p->h.phases * p->w.result;
    j.tiles =
        pk_conv_cut(p->batch, p->h.result, p->w.result, imax(imin(fit, share), least), p->h.phases);
    j.pitches = conv_pitches_of(p, j.tiles.rows, p->in_channels * LANES);
    threads = (int)imin(threads, j.tiles.count * j.blocks);

    scratch_allocator s = {scratch, 0}, counter = {0};
    alloc_buffers(&j, &counter);
    j.buffers = conv_alloc_threads(&s, threads, counter.used);
    const int64_t pixels = ceil_div(j.tiles.rows, p->h.phases) * p->w.grid;
    conv_column *columns = scratch_alloc(&s, j.slides ? 0 : phases * pixels, sizeof(conv_column));
    conv_term *terms = scratch_alloc(&s, j.slides ? 0 : phases * taps, sizeof(conv_term));
    j.phases = scratch_alloc(&s, phases, sizeof(phase));
    if (!run) return s.used;

    for (int64_t i = 0; i < phases; i++) {
        phase *f = j.phases + i;
        f->top = i / p->w.phases, f->left = i % p->w.phases;
        f->cols = ceil_div(p->w.result - f->left, p->w.phases);
        f->window = conv_window_of(p, i);
        if (j.slides) continue;
        f->columns = columns + i * pixels, f->terms = terms + i * taps;
        list_offsets(&j, f);
    }
    pk_parallel(threads, j.tiles.count * j.blocks, compute_task, &j);
    return s.used;
}
