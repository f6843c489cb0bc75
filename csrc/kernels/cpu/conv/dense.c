/* Runs the tasks of dense.h. */
#include "dense.h"

/* The last tiles of a span may be shorter, so that none is left with a narrow micro-tile. */
static int64_t tile_edge(const dense_job *j, int64_t tile) {
    const int64_t rest = (j->tiles_per_span - tile) * (CONV_NR - 1) * LANES;
    return imin(imin(tile * j->source.pixels, imax(round_up(j->span, LANES) - rest, 0)), j->span);
}

static dense_task task_at(const dense_job *j, int64_t index) {
    const conv_problem *p = j->p;
    const int64_t part = index % j->parts, tile = index / j->parts / p->groups;
    const int64_t start = tile_edge(j, tile % j->tiles_per_span);
    const int64_t channel = conv_row_edge(p->out_channels, j->parts, part);
    return (dense_task){tile / j->tiles_per_span * j->span + start,
                        tile_edge(j, tile % j->tiles_per_span + 1) - start,
                        index / j->parts % p->groups, channel,
                        conv_row_edge(p->out_channels, j->parts, part + 1) - channel};
}

/* The part of the source that a tile reads, in channel 0, and where each of its vectors lies. */
static conv_run list_columns(const dense_job *j, dense_task t, conv_column *columns) {
    const conv_problem *p = j->p;
    const source_layout *l = &j->source;
    const int64_t area = p->h.grid * p->w.grid;
    conv_run run = {conv_source_plane(p, t.first / area, t.group * p->in_channels),
                    .height = p->h.grid, .width = l->row, .first = t.first % area,
                    .count = t.count};
    int64_t col = t.first % p->w.grid, at = 0, last = 0;
    for (int64_t pixel = 0; pixel < t.count; pixel += LANES) {
        *columns++ = (conv_column){last = at, pixel};
        at += LANES, col += LANES;
        if (col == p->w.grid) col = 0, at += l->row - p->w.grid;
    }
    if (l->kind == COPY_PER_TAP) return run;
    run.first = run.first / p->w.grid * l->row + t.first % p->w.grid;
    run.count = last + LANES + l->halo;
    run.height = INT64_MAX; /* the halo goes on below the image's last row */
    return run;
}

static unfold_list *list_of(const dense_job *j, int worker) {
    return (unfold_list *)(j->buffers.base + worker * j->buffers.bytes_each);
}

static real *copies_of(const dense_job *j, unfold_list *list) {
    return (real *)((char *)list + j->list_bytes);
}

/* Copies each block of terms just before it is multiplied, so that it is still in cache. `held` is
 * what the copies have now. */
static void compute_phase(const dense_job *j, conv_run *held, int64_t phase, unfold_list *list,
                          conv_product product) {
    const conv_problem *p = j->p;
    const conv_window w = j->windows[phase];
    const int64_t taps = conv_area(w), depth = p->in_channels * taps, block = pk_conv_block(depth);
    const real *weight = product.a;
    real *copies = copies_of(j, list);
    if (j->source.kind != PADDED_ROWS) held->channels = 0; /* other kinds differ between phases */
    if (depth == 0) conv_gemm(product);
    for (int64_t k = 0; k < depth; k += block, product.accumulate = true) {
        product.depth = imin(block, depth - k);
        const int64_t channel = k / taps, channels = (k + product.depth - 1) / taps + 1 - channel;
        if (j->source.kind == IN_PLACE) {
            product.b = held->planes + channel * p->source_area + held->first;
            product.masks = j->masks + held->first / LANES;
        } else {
            const conv_window copied = copied_taps(p, j->source.kind, w);
            if (channel < held->channel || channel + channels > held->channel + held->channels) {
                held->channel = channel, held->channels = channels;
                conv_unfold(j, copies, list, held, copied);
            }
            product.b = copies + (channel - held->channel) * conv_area(copied) * j->source.pitch;
        }
        product.a = weight + channel * p->in_step;
        product.terms = j->terms + phase * j->terms_per_phase + k % taps;
        conv_gemm(product);
    }
}

/* Prefetches what a task reads of the channels from `begin` to `end`, and maybe what it writes. */
static void prefetch_task(const dense_job *j, plane_prefetcher *f, dense_task t, int64_t begin,
                          int64_t end, bool written) {
    const conv_problem *p = j->p;
    const int64_t area = p->h.grid * p->w.grid;
    /* Small planes are fetched whole, since a run of them has no gaps. */
    const bool whole = area * sizeof(real) <= PREFETCH_STEP_BYTES;
    const int64_t images = whole ? ceil_div(t.first % area + t.count, area) : 1;
    int64_t image = t.first / area, pixel = whole ? 0 : t.first % area;
    for (int64_t left = t.count, count; left > 0; left -= images * count, image++, pixel = 0) {
        count = whole ? area : imin(left, area - pixel);
        const int64_t row = pixel / p->w.grid, col = pixel % p->w.grid;
        const int64_t rows = ceil_div(pixel + count, p->w.grid) - row;
        const pk_conv_tile tile = {image, images, row * p->h.phases, rows * p->h.phases};
        planes source = conv_source_rows(p, tile, t.group * p->in_channels + begin, end - begin);
        planes result =
            conv_result_rows(p, tile, t.group * p->out_channels + t.channel, t.channels);
        /* The first row and the last are only partly in the tile. */
        const int64_t unused = rows * p->w.grid - count;
        source.data += col * p->w.step, source.length = imax(source.length - unused * p->w.step, 0);
        result.data += col * p->w.phases,
            result.length = imax(result.length - unused * p->w.phases, 0);
        prefetch_add(f, source, images, conv_source_image(p));
        if (written) prefetch_add(f, result, images, conv_result_image(p));
    }
}

/* A task prefetches its own later blocks of channels, in order, and then the first of the next
 * task, which most often runs on this thread. With several phases, the first may need them all. */
static void plan_prefetches(const dense_job *j, plane_prefetcher *f, dense_task t, int64_t index) {
    const conv_problem *p = j->p;
    const int64_t all = p->in_channels, area = p->h.grid * p->w.grid;
    const int64_t early = conv_phases(p) > 1 ? all : block_channels(p, p->filter_area);
    const int64_t later = t.first % area + t.count > area ? early : all;
    prefetch_begin(f, conv_work(p) / (double)j->tasks);
    for (int64_t c = early; c < all; c += later)
        prefetch_task(j, f, t, c, imin(c + later, all), false);
    if (index + 1 < j->tasks) prefetch_task(j, f, task_at(j, index + 1), 0, early, true);
}

/* With one phase, a vector goes straight to the result, unless it is partial or spans images.
 * Returns the end of the list of pieces that are staged for those. */
static staged_piece *list_targets(const dense_job *j, dense_task t, real *result, real *staged,
                                  conv_target *targets, staged_piece *pieces) {
    const conv_problem *p = j->p;
    const int64_t area = p->result_area;
    for (int64_t done = 0, pixel = t.first % area; done < t.count; done += LANES, pixel += LANES) {
        for (; pixel >= area; pixel -= area) result += conv_result_image(p);
        const int64_t end = imin(done + LANES, t.count);
        const bool whole = pixel + LANES <= area && end == done + LANES;
        *targets++ = whole ? (conv_target){result + pixel, area}
                           : (conv_target){staged + done, j->source.pixels};
        if (!whole) pieces = conv_list_staged(p, pieces, t.first, done, end, 0);
    }
    return pieces;
}

static void compute_task(void *context, int64_t index, int worker) {
    const dense_job *j = context;
    const conv_problem *p = j->p;
    const dense_task t = task_at(j, index);
    const int64_t filter = t.group * p->out_channels + t.channel, area = p->h.grid * p->w.grid;
    unfold_list *list = list_of(j, worker);
    real *staged = copies_of(j, list) + j->source.copies * j->source.pitch;
    conv_column columns[MAX_TILE_VECTORS];
    conv_run run = list_columns(j, t, columns);
    plane_prefetcher upcoming;
    plan_prefetches(j, &upcoming, t, index);
    const real *weight = p->weight + t.group * p->out_channels * p->in_channels * p->filter_area;
    conv_product product = {.a = weight + t.channel * p->out_step,
                            .b = run.planes,
                            .rows = t.channels,
                            .a_row = p->out_step,
                            .c_row = p->w.phases * j->source.pixels,
                            .columns = columns,
                            .terms = j->terms,
                            .vectors = ceil_div(t.count, LANES),
                            .bias = p->bias ? p->bias + filter : NULL,
                            .upcoming = &upcoming};
    staged_piece pieces[MAX_TILE_VECTORS * LANES], *end = pieces;
    if (conv_phases(p) == 1) {
        conv_target targets[MAX_TILE_VECTORS];
        real *result = conv_result_plane(p, t.first / area, filter);
        product.c = result + t.first % area, product.c_row = area;
        if (t.count % LANES || t.first % area + t.count > area) {
            end = list_targets(j, t, result, staged, targets, pieces);
            product.targets = targets;
        }
        compute_phase(j, &run, 0, list, product);
        if (end > pieces) conv_copy_staged(j, &t, 0, staged, pieces, end);
        return;
    }
    for (int64_t down = 0, phase = 0; down < p->h.phases; down++) {
        for (int64_t across = 0; across < p->w.phases; across++, phase++) {
            product.c = staged + across * j->source.pixels;
            product.rows = staged_pitch(j, phase) ? t.channels : 1;
            compute_phase(j, &run, phase, list, product);
        }
        end = conv_list_staged(p, pieces, t.first, 0, t.count, down);
        conv_copy_staged(j, &t, down, staged, pieces, end);
    }
}

size_t conv_dense(const conv_problem *p, int max_threads, void *scratch, bool run) {
    scratch_allocator s = {scratch, 0};
    dense_job j = conv_plan_dense(p, max_threads, &s);
    if (!run) return s.used;
    for (int64_t phase = 0; phase < conv_phases(p); phase++) conv_list_terms(&j, phase);
    for (int worker = 0; worker < j.threads; worker++) list_of(&j, worker)->key = (unfold_key){0};
    pk_parallel(j.threads, j.tasks, compute_task, &j);
    return s.used;
}
