/* Chooses the tiles and the tasks of dense.h, and lists the terms of its GEMM. */
#include "dense.h"

enum {
    COPIED_BYTES = 64 << 10, /* what a tile should copy for one block of terms */
    MAX_PIECES = 512,        /* of an unfold_list */
    RESULT_BYTES = 96 << 10, /* what a task should compute */
    MAX_ROWS_IN_PLACE = 96,  /* with more output channels, an aligned copy pays for itself */
};

static int64_t block_copies(const conv_problem *p, source_kind kind) {
    int64_t most = 1;
    for (int64_t phase = 0; phase < conv_phases(p); phase++) {
        const conv_window w = conv_window_of(p, phase);
        most = imax(most, block_channels(p, conv_area(w)) * conv_area(copied_taps(p, kind, w)));
    }
    return most;
}

/* A tile has whole micro-tiles, as many as fit and leave enough tasks. */
static source_layout layout_of(const dense_job *j, source_kind kind) {
    const conv_problem *p = j->p;
    const int64_t unit = CONV_NR * LANES, total = p->batch * p->h.grid * p->w.grid * p->groups;
    const int64_t gap = kind == PADDED_ROWS ? p->w.reach : 0;
    source_layout l = {kind, .copies = kind == IN_PLACE ? 0 : block_copies(p, kind)};
    l.row = p->w.grid + gap;
    l.halo = kind == COPY_PER_TAP ? 0 : p->h.reach / p->h.step * l.row + gap;
    int64_t most = RESULT_BYTES / (int64_t)sizeof(real) / p->out_channels / p->w.phases;
    const int64_t copied = l.halo ? 2 * COPIED_BYTES : COPIED_BYTES; /* every tile copies a halo */
    if (l.copies) most = imin(most, copied / (int64_t)sizeof(real) / l.copies - l.halo);
    most = imin(most, total / conv_tasks_wanted(j->threads) + unit - 1);
    most = imin(imax(most / unit * unit, unit), MAX_TILE_VECTORS * LANES);
    l.pixels =
        imin(round_up(ceil_div(j->span, ceil_div(j->span, most)), unit), round_up(j->span, LANES));
    /* Unless a micro-tile reads them whole, the copies have an odd number of vectors. Else its
     * parts of them could all compete for a few cache sets. */
    const int64_t vectors =
        ceil_div(l.pixels + ceil_div(l.pixels, p->w.grid) * gap + l.halo, LANES);
    l.pitch = (vectors <= CONV_NR ? vectors : vectors | 1) * LANES;
    return l;
}

/* Of the kinds that suit the shapes, the one that copies least for each pixel. */
static source_layout choose_layout(const dense_job *j) {
    const conv_problem *p = j->p;
    const bool by_image = j->span == p->h.grid * p->w.grid, dense = p->w.step == 1;
    if (CONV_CAN_MASK && by_image && dense && p->h.step == 1 && p->w.grid == p->w.source &&
        p->out_channels <= MAX_ROWS_IN_PLACE)
        return layout_of(j, IN_PLACE);
    const source_kind last = dense && p->w.grid % LANES == 0 ? PADDED_ROWS : COPY_PER_COLUMN;
    source_layout best = layout_of(j, COPY_PER_TAP);
    for (source_kind kind = COPY_PER_COLUMN; by_image && kind <= last; kind++) {
        const source_layout l = layout_of(j, kind);
        if ((double)l.copies * l.pitch / l.pixels < (double)best.copies * best.pitch / best.pixels)
            best = l;
    }
    return best;
}

/* Whether an image fills its vectors well enough to have tiles of its own. A tile that spans images
 * needs a copy for each tap, which matters least for a deep 1x1. */
static bool fills_vectors(const conv_problem *p) {
    const int64_t area = p->h.grid * p->w.grid, spare = round_up(area, LANES) - area;
    const int64_t pixels_per_spare = imax(p->filter_area == 1 ? p->in_channels / 4 : 0, 15);
    return area >= 3 * LANES && spare * pixels_per_spare <= area;
}

dense_job conv_plan_dense(const conv_problem *p, int max_threads, scratch_allocator *s) {
    const int64_t spans = fills_vectors(p) ? p->batch : 1, size = sizeof(real);
    dense_job j = {.p = p,
                   .span = p->batch / spans * p->h.grid * p->w.grid,
                   .threads = conv_threads(p, max_threads),
                   .terms_per_phase = block_copies(p, COPY_PER_TAP)};
    j.source = choose_layout(&j);
    j.tiles_per_span = ceil_div(j.span, j.source.pixels);
    const int64_t tiles = spans * j.tiles_per_span * p->groups;
    const int64_t results = p->w.phases * j.source.pixels; /* of one channel */
    const int64_t least = ceil_div(p->out_channels * results * size, RESULT_BYTES);
    j.parts = conv_parts(p->out_channels, least, tiles, j.threads);
    j.tasks = tiles * j.parts;
    j.threads = (int)imin(j.threads, j.tasks);

    const bool stages = conv_phases(p) > 1 || j.span % LANES || j.span != p->result_area;
    const int64_t staged = stages ? conv_most_rows(p->out_channels, j.parts) * results + LANES : 0;
    const int64_t copied = j.source.copies * j.source.pitch;
    const int64_t per_copy = j.source.pitch / LANES + j.source.pitch / j.source.row + 2;
    j.max_pieces = copied ? imin(imin(j.source.copies, p->filter_area) * per_copy, MAX_PIECES) : 0;
    j.list_bytes =
        round_up(sizeof(unfold_list) + j.max_pieces * sizeof(unfold_piece), CACHE_LINE_BYTES);
    j.buffers = conv_alloc_threads(s, j.threads, j.list_bytes + (copied + staged) * size);
    j.windows = scratch_alloc(s, conv_phases(p), sizeof(conv_window));
    j.terms = scratch_alloc(s, conv_phases(p) * j.terms_per_phase, sizeof(conv_term));
    if (j.source.kind == IN_PLACE)
        j.masks = scratch_alloc(s, p->filter_area * ceil_div(j.span, LANES), sizeof(uint16_t));
    return j;
}

/* Marks the pixels of an image for which a tap is inside the source. */
static void list_mask(const conv_problem *p, uint16_t *mask, conv_tap tap) {
    const int64_t cols = p->w.grid, end_row = imin(p->h.grid, p->h.source - tap.row);
    memset(mask, 0, (size_t)ceil_div(p->h.grid * cols, LANES) * sizeof *mask);
    for (int64_t row = imax(-tap.row, 0); row < end_row; row++) {
        const int64_t end = (row + 1) * cols - imax(tap.col, 0);
        for (int64_t i = row * cols + imax(-tap.col, 0), n; i < end; i += n) {
            const unsigned lane = (uint64_t)i % LANES;
            n = imin(end - i, LANES - lane);
            mask[(uint64_t)i / LANES] |= ((1u << n) - 1) << lane;
        }
    }
}

/* Where the first channel's term k, which is this tap, reads for a tile's first pixel. */
static int64_t source_offset(const dense_job *j, conv_window w, int64_t k, conv_tap tap) {
    const conv_problem *p = j->p;
    const source_layout *l = &j->source;
    if (l->kind == COPY_PER_TAP) return k * l->pitch;
    if (l->kind == IN_PLACE) return tap.row * p->w.source + tap.col;
    const int64_t copy = (tap.row - p->h.origin) % p->h.step;
    const int64_t below = (tap.row - p->h.origin) / p->h.step * l->row;
    if (l->kind == PADDED_ROWS) return copy * l->pitch + below + tap.col - p->w.origin;
    return (copy * w.across.count + k % w.across.count) * l->pitch + below;
}

void conv_list_terms(const dense_job *j, int64_t phase) {
    const conv_problem *p = j->p;
    const conv_window w = j->windows[phase] = conv_window_of(p, phase);
    const int64_t taps = conv_area(w), copies = conv_area(copied_taps(p, j->source.kind, w));
    conv_term *terms = j->terms + phase * j->terms_per_phase;
    for (int64_t k = 0; k < taps; k++) {
        const int64_t a = k / w.across.count, b = k % w.across.count;
        const conv_tap tap = conv_tap_at(p, w, a, b);
        terms[k] = (conv_term){.a = tap.index, .b = source_offset(j, w, k, tap)};
        if (j->source.kind != IN_PLACE) continue;
        terms[k].mask = tap.index * ceil_div(j->span, LANES);
        list_mask(p, j->masks + terms[k].mask, tap);
        /* Planes may evict each other from L1, so the taps sweep over the lines of a later one. */
        const int64_t sweep = imax(p->w.source * p->h.dilation, w.across.count * LANES);
        terms[k].ahead =
            2 * p->source_area + p->h.origin * p->w.source + p->w.origin + a * sweep + b * LANES;
    }
    const int64_t next_a = p->in_step;
    const int64_t next_b = j->source.kind == IN_PLACE ? p->source_area : copies * j->source.pitch;
    for (int64_t k = 0, end = (block_channels(p, taps) - 1) * taps; k < end; k++)
        terms[k + taps] = (conv_term){terms[k].a + next_a, terms[k].b + next_b, terms[k].mask,
                                      terms[k].ahead + next_b};
}
