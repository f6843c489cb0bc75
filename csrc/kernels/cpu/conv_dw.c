/* A convolution's weight gradient. The batch is split into a number of parts that depends on the
 * shapes alone. Each has its own partial sums, which are then added in order, so the thread count
 * changes no bit. A task takes one split, one slab of x's channels, and some of the filters. */
#include "conv.h"

/* A slab should not have more channels, nor a tile of it or a task's sums more bytes. */
enum { MAX_SLAB = 64, SOURCE_BYTES = 96 << 10, SUM_BYTES = 256 << 10 };

/* Once x is interleaved, a row of the window is one run of (column, channel), which the lanes
 * cover. A dilation, or a group in each lane, makes each tap a run of its own. */
typedef struct {
    int64_t channels, runs, run, vectors;
    conv_pitches pitches;
    conv_column *columns;
    conv_term *terms;
} slab_layout;

typedef struct {
    conv_problem p;
    pk_conv_tiling tiles;
    /* A slab has `width` channels of one group, or all those of LANES groups. */
    int64_t width, slabs, slabs_per_group, splits, parts;
    slab_layout layouts[2]; /* of a whole slab, and of a group's last */
    int64_t sum_row;        /* the reals that one filter's sums take for a slab */
    real *partials; /* (splits, slabs, out_channels, sum_row), or NULL if there is one split */
    conv_thread_buffers buffers;
} dw_job;

typedef struct {
    real *x, *g, *sums;
} buffers;

static buffers alloc_buffers(const dw_job *j, scratch_allocator *s) {
    const conv_problem *p = &j->p;
    const int64_t pixels = j->tiles.images * j->tiles.rows * p->w.result;
    const int64_t filters = conv_most_rows(p->out_channels, j->parts);
    buffers b;
    b.x = scratch_alloc(s, j->tiles.images * j->layouts->pitches.image + LANES, sizeof(real));
    b.g = scratch_alloc(s, p->group_per_lane ? filters * pixels : 0, sizeof(vec));
    b.sums = scratch_alloc(s, j->splits == 1 ? filters * j->sum_row : 0, sizeof(real));
    return b;
}

typedef struct {
    const slab_layout *layout;
    int64_t group, groups;
    int64_t channel, channels; /* numbered across all groups */
} slab;

static slab slab_at(const dw_job *j, int64_t index) {
    const int64_t ins = j->p.in_channels;
    if (j->p.group_per_lane) {
        const int64_t group = index * LANES, groups = imin(j->p.groups - group, LANES);
        return (slab){j->layouts, group, groups, group * ins, groups * ins};
    }
    const int64_t group = index / j->slabs_per_group, at = index % j->slabs_per_group;
    const slab_layout *layout = j->layouts + (at == j->slabs_per_group - 1);
    return (slab){layout, group, 1, group * ins + at * j->width, layout->channels};
}

static slab_layout alloc_layout(const dw_job *j, scratch_allocator *s, int64_t channels) {
    const conv_problem *p = &j->p;
    const int64_t taps = channels * p->filter_area, lanes = p->group_per_lane ? LANES : 1;
    slab_layout l = {.channels = channels,
                     .pitches = conv_pitches_of(p, j->tiles.rows, channels * lanes)};
    l.runs = p->group_per_lane ? taps : p->w.dilation == 1 ? p->h.taps : p->filter_area;
    l.run = taps / l.runs * lanes;
    l.vectors = l.runs * ceil_div(l.run, LANES);
    l.columns = scratch_alloc(s, l.vectors, sizeof(conv_column));
    l.terms = scratch_alloc(s, j->tiles.images * j->tiles.rows * p->w.result, sizeof(conv_term));
    return l;
}

/* A smaller tile has fewer images, or fewer rows of one, so its pixels come first in `terms`. */
static void list_offsets(const dw_job *j, const slab_layout *l) {
    const conv_problem p = j->p; /* a copy, which the stores below cannot alias */
    const conv_pitches pitch = l->pitches;
    for (int64_t run = 0, v = 0; run < l->runs; run++) {
        const int64_t tap = p.group_per_lane ? run % p.filter_area : run * p.filter_area / l->runs;
        const int64_t start = tap / p.w.taps * p.h.dilation * pitch.row +
                              tap % p.w.taps * p.w.dilation * pitch.pixel +
                              run / p.filter_area * LANES;
        for (int64_t lane = 0; lane < l->run; lane += LANES, v++)
            l->columns[v] = (conv_column){start + lane, v * LANES};
    }
    for (int64_t n = 0, k = 0; n < j->tiles.images; n++)
        for (int64_t row = 0; row < j->tiles.rows; row++) {
            const int64_t x = n * pitch.image + row * p.h.step * pitch.row;
            const int64_t g = n * conv_result_image(&p) + row * p.w.result;
            for (int64_t col = 0; col < p.w.result; col++, k++)
                l->terms[k] = (conv_term){.a = p.group_per_lane ? k * LANES : g + col,
                                          .b = x + col * p.w.step * pitch.pixel};
        }
}

/* Interleaves a tile of g as (out_channels, pixels, groups). */
static void interleave_gradient(const conv_problem *p, real *to, slab s, pk_conv_tile tile,
                                plane_prefetcher *upcoming) {
    for (int64_t c = 0; c < p->out_channels; c++) {
        planes from = conv_result_rows(p, tile, s.group * p->out_channels + c, s.groups);
        from.step *= p->out_channels;
        for (int64_t n = 0; n < tile.images; n++, to += from.length * LANES) {
            interleave(to, LANES, from, upcoming);
            from.data += conv_result_image(p);
        }
    }
}

/* The weights that some filters have for a slab, in its first group. */
static planes slab_weights(const conv_problem *p, slab s, int64_t filter, int64_t filters) {
    real *first = p->weight + (s.group * p->out_channels + filter) * p->out_step;
    return (planes){first + (s.channel - s.group * p->in_channels) * p->filter_area, p->out_step,
                    filters, s.layout->channels * p->filter_area};
}

/* Stores one filter's totals for a slab in the weight's order. It overwrites `totals`. */
static void store_totals(const conv_problem *p, slab s, int64_t filter, real *totals) {
    const slab_layout *l = s.layout;
    const int64_t area = p->filter_area;
    real *to = slab_weights(p, s, filter, 1).data;
    if (p->group_per_lane) {
        deinterleave((planes){to, p->out_channels * p->out_step, s.groups, l->runs}, totals, LANES,
                     NULL);
    } else if (area == 1) {
        for (int64_t c = 0; c < l->run; c += LANES)
            vec_store_n(to + c, vec_load(totals + c), (int)imin(l->run - c, LANES));
    } else {
        for (int64_t run = 1; l->run % LANES && run < l->runs; run++)
            memmove(totals + run * l->run, totals + run * round_up(l->run, LANES),
                    (size_t)l->run * sizeof(real));
        deinterleave((planes){to, area, l->channels, area}, totals, l->channels, NULL);
    }
}

typedef struct {
    slab slab;
    int64_t filter, filters, first_tile, end_tile;
    int64_t row; /* its first in the partial sums */
} dw_task;

static dw_task task_at(const dw_job *j, int64_t index) {
    const int64_t outs = j->p.out_channels, part = index % j->parts;
    const int64_t split = index / j->parts / j->slabs, filter = conv_row_edge(outs, j->parts, part);
    return (dw_task){
        slab_at(j, index / j->parts % j->slabs),          filter,
        conv_row_edge(outs, j->parts, part + 1) - filter, j->tiles.count * split / j->splits,
        j->tiles.count * (split + 1) / j->splits,         index / j->parts * outs + filter};
}

/* Prefetches what a task reads in one of its tiles. */
static void prefetch_tile(const dw_job *j, plane_prefetcher *f, dw_task t, int64_t index) {
    const conv_problem *p = &j->p;
    prefetch_begin(f, conv_work(p) / (double)(j->tiles.count * j->slabs * j->parts));
    if (index == j->tiles.count) return;
    const pk_conv_tile tile = pk_conv_tile_at(j->tiles, index);
    const planes x = conv_source_rows(p, tile, t.slab.channel, t.slab.channels);
    const planes g = conv_result_rows(p, tile, t.slab.group * p->out_channels + t.filter,
                                      t.slab.groups * t.filters);
    prefetch_add(f, x, tile.images, conv_source_image(p));
    prefetch_add(f, g, tile.images, conv_result_image(p));
}

static void sum_split(void *context, int64_t task, int worker) {
    const dw_job *j = context;
    const conv_problem *p = &j->p;
    const dw_task t = task_at(j, task), next = task_at(j, task + 1);
    const slab_layout *layout = t.slab.layout;
    const conv_pitches pitches = layout->pitches;
    scratch_allocator s = scratch_of_thread(j->buffers.base, j->buffers.bytes_each, worker);
    const buffers b = alloc_buffers(j, &s);
    plane_prefetcher upcoming;
    conv_product product = {.b = b.x,
                            .c = j->partials ? j->partials + t.row * j->sum_row : b.sums,
                            .rows = t.filters,
                            .a_row = p->result_area,
                            .c_row = j->sum_row,
                            .columns = layout->columns,
                            .terms = layout->terms,
                            .vectors = layout->vectors,
                            .group_per_lane = p->group_per_lane,
                            .upcoming = &upcoming};
    for (int64_t index = t.first_tile; index < t.end_tile; index++, product.accumulate = true) {
        const pk_conv_tile tile = pk_conv_tile_at(j->tiles, index);
        const bool last = index + 1 == t.end_tile;
        prefetch_tile(j, &upcoming, last ? next : t, last ? next.first_tile : index + 1);
        if (last && !j->partials)
            prefetch_add(&upcoming, slab_weights(p, t.slab, t.filter, t.filters), 1, 0);
        planes x = conv_source_rows(p, tile, t.slab.channel, t.slab.channels);
        for (int64_t n = 0; n < tile.images; n++, x.data += conv_source_image(p)) {
            real *corner = conv_zero_padding(p, b.x + n * pitches.image, pitches, tile);
            conv_interleave(p, corner, pitches, x, &upcoming);
        }
        product.a = conv_result_rows(p, tile, t.slab.group * p->out_channels + t.filter, 1).data;
        product.depth = tile.images * tile.rows * p->w.result;
        if (p->group_per_lane) {
            interleave_gradient(p, b.g, t.slab, tile, &upcoming);
            product.a = b.g, product.a_row = product.depth * LANES;
        }
        conv_gemm(product);
    }
    for (int64_t f = 0; !j->partials && f < t.filters; f++)
        store_totals(p, t.slab, t.filter + f, b.sums + f * j->sum_row);
}

/* An item is one filter's sums for one slab. */
static void add_splits(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const dw_job *j = context;
    const int64_t outs = j->p.out_channels, split_size = j->slabs * outs * j->sum_row;
    for (int64_t row = begin; row < end; row++) {
        const slab s = slab_at(j, row / outs);
        real *totals = j->partials + row * j->sum_row;
        for (int64_t split = 1; split < j->splits; split++)
            for (int64_t i = 0; i < s.layout->vectors * LANES; i += LANES)
                vec_store(totals + i,
                          vec_load(totals + i) + vec_load(totals + split * split_size + i));
        store_totals(&j->p, s, row % outs, totals);
    }
}

/* More slabs cost little, so the threads get those before the filters are divided. */
static void choose_tasks(dw_job *j, int threads) {
    const conv_problem *p = &j->p;
    const int64_t ins = p->in_channels, size = sizeof(real);
    j->width = ins, j->slabs = ceil_div(p->groups, LANES), j->slabs_per_group = j->parts = 1;
    if (p->group_per_lane) return;
    const int64_t wanted = ceil_div(conv_tasks_wanted(threads), j->splits * p->groups);
    const int64_t pixels = j->tiles.images * conv_pitches_of(p, j->tiles.rows, 1).image;
    const int64_t unit = p->filter_area == 1 ? CONV_NR * LANES : LANES;
    int64_t most = imin(MAX_SLAB, imin(SOURCE_BYTES / size / pixels, ceil_div(ins, wanted)));
    most = imin(most, SUM_BYTES / size / p->out_channels / p->filter_area);
    j->width = ins < 2 * LANES ? ins : imin(imax(most / unit * unit, unit), ins);
    j->slabs_per_group = ceil_div(ins, j->width);
    j->slabs = p->groups * j->slabs_per_group;
    const int64_t least = p->out_channels * j->width * p->filter_area * size / SUM_BYTES;
    j->parts = conv_parts(p->out_channels, least, j->splits * j->slabs, threads);
}

/* Returns the bytes of scratch, and computes the gradient only if `run` is set. */
static size_t weight_gradient(const pk_conv2d_dw_args *a, bool run) {
    dw_job j = {.p = conv_problem_of(a->x, a->g, a->dweight, WINDOW_H(a), WINDOW_W(a), false)};
    const conv_problem *p = &j.p;
    const int64_t ins = p->in_channels, outs = p->out_channels;
    const int64_t pixels = pk_conv_tile_pixels(p->groups, ins, outs, p->h.step * p->w.step);
    j.tiles = pk_conv_cut(p->batch, p->h.result, p->w.result, pixels, 1);
    j.splits = pk_conv_splits(j.tiles.count, p->groups * outs, ins * p->filter_area);
    int threads = conv_threads(p, a->threads);
    choose_tasks(&j, threads);
    threads = (int)imin(threads, j.splits * j.slabs * j.parts);

    scratch_allocator s = {a->scratch, 0}, counter = {0};
    j.layouts[0] = alloc_layout(&j, &s, j.width);
    j.layouts[1] = ins % j.width ? alloc_layout(&j, &s, ins % j.width) : j.layouts[0];
    j.sum_row = j.layouts->vectors * LANES;
    if (j.splits > 1)
        j.partials = scratch_alloc(&s, j.splits * j.slabs * outs * j.sum_row, sizeof(real));
    alloc_buffers(&j, &counter);
    j.buffers = conv_alloc_threads(&s, threads, counter.used);
    if (!run) return s.used;

    list_offsets(&j, j.layouts);
    if (ins % j.width) list_offsets(&j, j.layouts + 1);
    pk_parallel(threads, j.splits * j.slabs * j.parts, sum_split, &j);
    const double cycles = (double)(j.layouts->vectors * (8 * j.splits + 16));
    if (j.partials) for_ranges(a->threads, j.slabs * outs, 1, cycles, add_splits, &j);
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
