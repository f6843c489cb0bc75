/* Chooses what the lanes hold in a convolution's weight gradient, and divides the work. */
#include "weight_grad.h"

enum {
    SUM_BYTES = 128 << 10, /* what a task's sums should take at most */
    /* What it takes to copy a vector, in vector multiply-adds. */
    COPY_WORK = 4,
    INTERLEAVE_WORK = VEC_BYTES / 4,
    PART_STORE_WORK = VEC_BYTES == 64 ? 0 : 16,
};

static bool is_padded(const conv_axis *a) {
    return a->origin < 0 || (a->result - 1) * a->step + a->reach >= a->source;
}

/* A tap that never reads padding, or -1. */
static int64_t whole_tap(const conv_axis *a) {
    const int64_t tap = ceil_div(a->padding, a->dilation);
    const int64_t last = (a->result - 1) * a->step + a->origin + tap * a->dilation;
    return tap < a->taps && last < a->source ? tap : -1;
}

static int64_t whole_product(const conv_problem *p, lanes_kind kind) {
    const int64_t row = whole_tap(&p->h), col = whole_tap(&p->w);
    if (kind == WINDOW_ROW && is_padded(&p->h)) return row;
    const bool padded = is_padded(&p->h) || is_padded(&p->w);
    return kind == ONE_TAP && padded && row >= 0 && col >= 0 ? row * p->w.taps + col : -1;
}

/* The share of an axis's terms that are not padding. */
static double share_inside(const conv_axis *a) {
    int64_t inside = 0;
    for (int64_t tap = 0; tap < a->taps; tap++) {
        const dw_range results = results_inside(a, tap);
        inside += imax(results.end - results.begin, 0);
    }
    return (double)inside / (double)(a->taps * a->result);
}

static double interleave_work(int64_t count, int64_t length) {
    return (double)(INTERLEAVE_WORK * ceil_div(count, LANES) * round_up(length, LANES));
}

/* About how long one group takes, in vector multiply-adds. */
static double group_work(const conv_problem *p, lanes_kind kind) {
    const int64_t ins = p->in_channels, outs = p->out_channels, taps = ins * p->filter_area;
    const panel_layout l = panel_layout_of(p, kind, kind == FILTERS ? outs : ins);
    double image = conv_dw_gemm_work(kind == FILTERS ? taps : outs, l.vectors, l.ends_in_half);
    image *= (double)(l.products * p->result_area);
    if (kind == FILTERS) {
        if (is_padded(&p->h) || is_padded(&p->w))
            image += (double)(COPY_WORK * ins * (p->h.source * (p->w.source / LANES + 2) + 16));
        image += interleave_work(outs, p->result_area);
        return (double)p->batch * image + interleave_work(outs, taps);
    }
    if (whole_product(p, kind) >= 0)
        image *= share_inside(&p->h) * (kind == ONE_TAP ? share_inside(&p->w) : 1);
    /* A product for each tap reads g more often, and has no vector of x in common with the next. */
    if (kind == ONE_TAP && p->w.taps > 1) image *= 1.05;
    image += interleave_work(ins, p->source_area);
    const int64_t area = p->filter_area;
    const double store =
        area > 1 ? interleave_work(ins, outs * area) + PART_STORE_WORK * ins * outs : 0;
    return (double)p->batch * image + store;
}

static lanes_kind choose_kind(const conv_problem *p) {
    if (p->group_per_lane) return GROUPS;
    lanes_kind best = group_work(p, FILTERS) < group_work(p, ONE_TAP) ? FILTERS : ONE_TAP;
    const lanes_kind runs = p->in_channels * p->w.taps <= LANES ? WHOLE_WINDOW : WINDOW_ROW;
    if (p->w.dilation == 1 && group_work(p, runs) < group_work(p, best)) best = runs;
    return best;
}

static bool shares_evenly(int64_t tasks, int threads) {
    return tasks % threads == 0 || tasks >= conv_tasks_wanted(threads);
}

/* The panels of a group. More cost little, so the threads get those before the rows are divided. */
static int64_t count_panels(const dw_job *j, int threads) {
    const conv_problem *p = j->p;
    const int64_t vectors = ceil_div(j->channels, LANES), size = sizeof(real);
    const int64_t least = j->kind == WINDOW_ROW ? 1 : CONV_NR;
    const int64_t sums = j->rows * (holds_taps(j->kind) ? p->filter_area : 1) * LANES;
    const int64_t fit =
        imin(PK_THREAD_BUFFER_BYTES / reals_of_b(j, LANES), SUM_BYTES / sums) / size;
    const int64_t most = imax(imin(ceil_div(vectors, least), j->channels / LANES), 1);
    int64_t panels = imin(ceil_div(vectors, imax(fit, 1)), most);
    while (panels < most && !shares_evenly(j->splits * p->groups * panels, threads)) panels++;
    return panels;
}

static void choose_tasks(dw_job *j, int threads) {
    const conv_problem *p = j->p;
    const int64_t vectors = ceil_div(j->channels, LANES);
    j->panels_per_group = j->kind == GROUPS ? 1 : count_panels(j, threads);
    j->panels = j->kind == GROUPS ? ceil_div(p->groups, LANES) : p->groups * j->panels_per_group;
    const int64_t widest = imin(ceil_div(vectors, j->panels_per_group) * LANES, j->channels);
    j->widest = panel_layout_of(p, j->kind, widest);
    j->sum_row = j->widest.products * j->widest.vectors * LANES;
    /* A few panels that differ in width cannot keep the threads evenly busy. */
    int64_t tasks = j->splits * j->panels;
    if (vectors % j->panels_per_group && tasks < conv_tasks_wanted(threads))
        tasks /= j->panels_per_group;
    /* Each part copies b again, so a few threads may keep more sums. */
    const int64_t room = imax(SUM_BYTES, PK_CONV_SPLIT_BYTES / imax(threads, 2));
    const int64_t least = ceil_div(j->rows * j->sum_row * (int64_t)sizeof(real), room);
    j->parts = j->kind == GROUPS ? 1 : conv_parts(j->rows, least, tasks, threads);
    j->threads = (int)imin(threads, j->splits * j->panels * j->parts);
}

static void lay_out_x(dw_job *j) {
    const conv_problem *p = j->p;
    j->copies_x = j->kind == GROUPS || is_padded(&p->h) || is_padded(&p->w);
    if (j->kind == GROUPS) {
        j->x_pitches = conv_pitches_of(p, j->tiles.rows, p->in_channels * LANES);
        j->x_channel = LANES;
    } else if (j->copies_x) {
        j->x_pitches = conv_pitches_of(p, j->tiles.rows, 1);
        j->x_channel = odd_lines(j->tiles.images * j->x_pitches.image);
    } else {
        j->x_pitches = (conv_pitches){1, p->w.source, conv_source_image(p)};
        j->x_channel = p->source_area;
    }
}

dw_job conv_plan_dw(const conv_problem *p, int max_threads) {
    const int64_t ins = p->in_channels, outs = p->out_channels, taps = ins * p->filter_area;
    const int64_t pixels = pk_conv_tile_pixels(p->groups, ins, outs, p->h.step * p->w.step);
    dw_job j = {.p = p, .kind = choose_kind(p), .rows = outs, .channels = ins};
    j.tiles = pk_conv_cut(p->batch, p->h.result, p->w.result, pixels, 1);
    j.splits = pk_conv_splits(j.tiles.count, p->groups * outs, taps);
    j.slots = 1;
    while ((j.slots - 1) * p->result_area < PK_CONV_BLOCK - 1) j.slots *= 2;
    j.whole_product = whole_product(p, j.kind);
    if (!holds_taps(j.kind)) {
        j.rows = taps, j.channels = outs;
        lay_out_x(&j);
    }
    choose_tasks(&j, conv_threads(p, max_threads));
    return j;
}
