/* A convolution's weight gradient. The batch is split into a number of parts that depends on the
 * shapes alone. Each has its own partial sums, which are then added in order, so the thread count
 * changes no bit. */
#include "weight_grad.h"

static int64_t panel_edge(const dw_job *j, int64_t panel) {
    return imin(ceil_div(j->channels, LANES) * panel / j->panels_per_group * LANES, j->channels);
}

/* Panels may differ by a vector, so a thread gets all those of a part before it gets the next. */
static dw_task task_at(const dw_job *j, int64_t index) {
    const int64_t panel = index % j->panels, part = index / j->panels % j->parts;
    const int64_t split = index / j->panels / j->parts, tiles = j->tiles.count;
    const int64_t groups = j->kind == GROUPS ? LANES : 1, within = panel % j->panels_per_group;
    dw_task t = {.tiles = {tiles * split / j->splits, tiles * (split + 1) / j->splits},
                 .row = conv_row_edge(j->rows, j->parts, part),
                 .group = panel / j->panels_per_group * groups,
                 .channel = panel_edge(j, within)};
    t.rows = conv_row_edge(j->rows, j->parts, part + 1) - t.row;
    t.groups = imin(j->p->groups - t.group, groups);
    t.panel = panel_layout_of(j->p, j->kind, panel_edge(j, within + 1) - t.channel);
    t.partial_row = (split * j->panels + panel) * j->rows + t.row;
    return t;
}

/* Scratch may be in another core's cache, so what fits in the thread's own buffer goes there. */
static real *alloc_reals(scratch_allocator *own, scratch_allocator *s, int64_t count) {
    const bool fits = own->used + (size_t)count * sizeof(real) <= PK_THREAD_BUFFER_BYTES;
    return scratch_alloc(fits ? own : s, count, sizeof(real));
}

static dw_buffers alloc_buffers(const dw_job *j, void *thread_buffer, scratch_allocator *s) {
    const int64_t rows = conv_most_rows(j->rows, j->parts), images = j->tiles.images;
    const int64_t channels = imin(ceil_div(rows - 1, j->p->filter_area) + 1, j->p->in_channels);
    const int64_t copy = j->kind == GROUPS ? images * j->x_pitches.image : channels * j->x_channel;
    scratch_allocator own = {thread_buffer, 0};
    dw_buffers b;
    b.b = alloc_reals(&own, s, reals_of_b(j, j->widest.pixel));
    b.a = alloc_reals(&own, s, j->copies_x ? copy + LANES : 0);
    b.sums = alloc_reals(&own, s, j->splits == 1 ? rows * j->sum_row : 0);
    return b;
}

static void list_rows(const dw_job *j) {
    const conv_problem *p = j->p;
    const bool filters = holds_taps(j->kind);
    const int64_t area = filters ? 1 : p->filter_area, rows = j->rows;
    const int64_t channel = filters ? p->result_area : j->x_channel;
    int64_t *offsets = j->a_rows;
    for (int64_t i = 0; i < area; i++)
        offsets[i] = i / p->w.taps * p->h.dilation * j->x_pitches.row +
                     i % p->w.taps * p->w.dilation * j->x_pitches.pixel;
    for (int64_t i = area; i < rows; i++) offsets[i] = offsets[i - area] + channel;
}

/* A task's part of the gradient, with a plane for each filter. */
static planes planes_of_weight(const dw_job *j, const dw_task *t) {
    const conv_problem *p = j->p;
    const int64_t step = p->out_step, area = p->filter_area, channels = t->panel.channels;
    real *first = p->weight + t->group * p->out_channels * step;
    if (holds_taps(j->kind))
        return (planes){first + t->row * step + t->channel * area, step, t->rows, channels * area};
    return (planes){first + t->channel * step + t->row, step, t->groups * channels, t->rows};
}

/* Stores a task's totals in the weight's order. It overwrites `totals`. */
static void store_totals(const dw_job *j, const dw_task *t, real *totals) {
    const planes to = planes_of_weight(j, t);
    const int64_t area = j->p->filter_area, channels = t->panel.channels;
    if (!holds_taps(j->kind)) {
        const int64_t vectors = j->kind == GROUPS ? channels : 1;
        for (int64_t v = 0; v < vectors; v++) {
            const planes filters = {to.data + v * to.step, to.step * vectors, to.count / vectors,
                                    to.length};
            deinterleave(filters, totals + v * LANES, j->sum_row, NULL);
        }
        return;
    }
    const int64_t tap = j->kind == ONE_TAP ? round_up(channels, LANES) : channels;
    const int64_t run = tap * j->p->w.taps;
    for (int64_t f = 0; f < to.count; f++, totals += j->sum_row) {
        real *filter = to.data + f * to.step;
        for (int64_t row = 1; run % LANES && row < j->p->h.taps; row++)
            memmove(totals + row * run, totals + row * round_up(run, LANES),
                    (size_t)run * sizeof(real));
        if (area > 1)
            deinterleave((planes){filter, area, channels, area}, totals, tap, NULL);
        else
            for (int64_t c = 0; c < channels; c += LANES)
                vec_store_n(filter + c, vec_load(totals + c), (int)imin(channels - c, LANES));
    }
}

static void add_tiles(const dw_job *j, const dw_task *t, const dw_task *next, const dw_buffers *b,
                      bool skip_padding) {
    const double work = conv_work(j->p) / (double)(j->tiles.count * j->panels * j->parts);
    plane_prefetcher upcoming;
    for (int64_t tile = t->tiles.begin; tile < t->tiles.end; tile++) {
        prefetch_begin(&upcoming, work);
        if (tile + 1 < t->tiles.end) {
            conv_dw_prefetch(j, t, tile + 1, &upcoming);
        } else {
            if (next->tiles.begin < j->tiles.count)
                conv_dw_prefetch(j, next, next->tiles.begin, &upcoming);
            if (!j->partials) prefetch_add(&upcoming, planes_of_weight(j, t), 1, 0);
        }
        conv_dw_add_tile(j, t, tile, b, skip_padding, &upcoming);
    }
}

/* Skipping the padding changes no sum, unless g is infinite or NaN, whose product with zero is NaN.
 * The product that skips nothing shows whether it may be, and the task then starts over. */
static void sum_split(void *context, int64_t task, int worker) {
    const dw_job *j = context;
    const dw_task t = task_at(j, task), next = task_at(j, task + 1);
    scratch_allocator s = scratch_of_thread(j->buffers.base, j->buffers.bytes_each, worker);
    dw_buffers b = alloc_buffers(j, pk_thread_buffer(), &s);
    if (j->partials) b.sums = j->partials + t.partial_row * j->sum_row;
    bool done = j->whole_product >= 0;
    if (done) {
        add_tiles(j, &t, &next, &b, true);
        const real *whole = b.sums + j->whole_product * t.panel.vectors * LANES;
        for (int64_t f = 0; f < t.rows; f++) done &= __builtin_isfinite(whole[f * j->sum_row]);
    }
    if (!done) add_tiles(j, &t, &next, &b, false);
    if (!j->partials) store_totals(j, &t, b.sums);
}

/* An item is one row's sums for one panel. */
static void add_splits(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const dw_job *j = context;
    const int64_t split_size = j->panels * j->rows * j->sum_row;
    while (begin < end) {
        dw_task t = task_at(j, begin / j->rows);
        const int64_t length = t.panel.products * t.panel.vectors * LANES;
        t.row = begin % j->rows;
        t.rows = imin(imin(end - begin, j->rows - t.row), round_up(4096 / length + 1, LANES));
        const int64_t size = t.rows * j->sum_row;
        real *first = j->partials + begin * j->sum_row, *totals = first;
        /* A write to the first split would have to take its lines from another core. */
        if (size * sizeof(real) <= PK_THREAD_BUFFER_BYTES) totals = pk_thread_buffer();
        for (int64_t split = 1; split < j->splits; split++) {
            const real *so_far = split == 1 ? first : totals, *next = first + split * split_size;
            for (int64_t row = 0; row < size; row += j->sum_row)
                for (int64_t i = row; i < row + length; i += LANES)
                    vec_store(totals + i, vec_load(so_far + i) + vec_load(next + i));
        }
        store_totals(j, &t, totals);
        begin += t.rows;
    }
}

/* Returns the bytes of scratch, and computes the gradient only if `run` is set. */
static size_t weight_gradient(const pk_conv2d_dw_args *a, bool run) {
    const conv_problem p = conv_problem_of(a->x, a->g, a->dweight, WINDOW_H(a), WINDOW_W(a), false);
    if (PK_CONV_IS_SMALL_DEPTHWISE(p)) return conv_depthwise3x3_dw(&p, a->threads, a->scratch, run);
    dw_job j = conv_plan_dw(&p, a->threads);
    scratch_allocator s = {a->scratch, 0}, counter = {0};
    j.a_rows = scratch_alloc(&s, j.rows, sizeof(int64_t));
    if (j.splits > 1)
        j.partials = scratch_alloc(&s, j.splits * j.panels * j.rows * j.sum_row, sizeof(real));
    alloc_buffers(&j, NULL, &counter);
    j.buffers = conv_alloc_threads(&s, j.threads, counter.used);
    if (!run) return s.used;

    list_rows(&j);
    pk_parallel(j.threads, j.splits * j.panels * j.parts, sum_split, &j);
    const double cycles = (double)(j.sum_row / LANES * (8 * j.splits + 16));
    if (j.partials) for_ranges(a->threads, j.panels * j.rows, 1, cycles, add_splits, &j);
    return s.used;
}

static pk_status conv2d_dw(const pk_conv2d_dw_args *args) {
    if (args->x->shape[0] == 0)
        memset(args->dweight->data, 0, (size_t)pk_size(args->dweight) * sizeof(real));
    else
        weight_gradient(args, true);
    return PK_OK;
}

static size_t conv2d_dw_scratch(const pk_conv2d_dw_args *args) {
    return args->x->shape[0] == 0 ? 0 : weight_gradient(args, false);
}

PK_KERNEL_WITH_SCRATCH(conv2d_dw, conv2d_dw, conv2d_dw_scratch)
