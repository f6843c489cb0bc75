/* Runs the tasks of conv_dense.h. */
#include "conv_dense.h"

typedef struct {
    int64_t first, count; /* pixels of the grid, numbered across the batch */
    int64_t group, channel, channels;
} dense_task;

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
    conv_run run = {conv_source_plane(p, 0, t.group * p->in_channels), .height = p->h.grid,
                    .width = l->row, .first = t.first, .count = t.count};
    int64_t col = t.first % p->w.grid, at = 0, last = 0;
    for (int64_t pixel = 0; pixel < t.count; pixel += LANES) {
        *columns++ = (conv_column){last = at, pixel};
        at += LANES, col += LANES;
        if (col == p->w.grid) col = 0, at += l->row - p->w.grid;
    }
    if (l->kind == COPY_PER_TAP) return run;
    run.planes += t.first / j->span * conv_source_image(p);
    run.first = t.first % j->span / p->w.grid * l->row + t.first % p->w.grid;
    run.count = last + LANES + l->halo;
    run.height = INT64_MAX; /* the halo goes on below the image's last row */
    return run;
}

/* Copies each block of terms just before it is multiplied, so that it is still in cache. `held` is
 * what the copies have now. */
static void compute_phase(const dense_job *j, const real *source, conv_run *held, int64_t phase,
                          real *copies, conv_product product) {
    const conv_problem *p = j->p;
    const conv_window w = conv_window_of(p, phase);
    const int64_t taps = conv_area(w), depth = p->in_channels * taps, block = pk_conv_block(depth);
    const real *weight = product.a;
    if (j->source.kind != PADDED_ROWS) held->channels = 0; /* other kinds differ between phases */
    if (depth == 0) conv_gemm(product);
    for (int64_t k = 0; k < depth; k += block, product.accumulate = true) {
        product.depth = imin(block, depth - k);
        const int64_t channel = k / taps, channels = (k + product.depth - 1) / taps + 1 - channel;
        const real *first = source + channel * p->source_area;
        if (j->source.kind == IN_PLACE) {
            product.b = first + held->first, product.masks = j->masks + held->first / LANES;
        } else if (first != held->planes || channels > held->channels) {
            held->planes = first, held->channels = channels;
            conv_unfold(p, copies, j->source.pitch, *held, copied_taps(p, j->source.kind, w));
        }
        product.a = weight + channel * p->in_step;
        product.terms = j->terms + phase * j->terms_per_phase + k % taps;
        conv_gemm(product);
    }
}

/* to[i] = from[i % phases][i / phases], where the rows of `from` lie `pitch` apart. */
VEC_INLINE void merge_phases(real *to, int64_t count, const real *from, int64_t phases,
                             int64_t pitch) {
#define ZIP_LANE(i) (i) / 2 + (i) % 2 * LANES
    if (phases > 2) {
        for (int64_t phase = 0; phase < phases; phase++)
            for (int64_t i = phase, q = 0; i < count; i += phases)
                to[i] = from[phase * pitch + q++];
        return;
    }
    for (;; count -= LANES, to += LANES, from += phases == 2 ? LANES / 2 : LANES) {
        vec v = vec_load(from);
        if (phases == 2) v = VEC_SHUFFLE(v, vec_load(from + pitch), EACH_LANE(ZIP_LANE));
        if (count <= LANES) {
            vec_store_n(to, v, (int)count);
            return;
        }
        vec_store(to, v);
    }
}

/* Copies the rows of one phase from `staged`, which is (channels, phases across, pixels). */
static void copy_out(const dense_job *j, dense_task t, int64_t row_phase, const real *staged) {
    const conv_problem *p = j->p;
    const int64_t area = p->h.grid * p->w.grid, phases = p->w.phases, pitch = j->source.pixels;
    struct {
        int64_t to;
        int from, count;
    } rows[MAX_TILE_VECTORS * LANES], *end = rows; /* the same in every channel */
    for (int64_t done = 0, n; done < t.count; done += n) {
        const int64_t image = (t.first + done) / area, pixel = (t.first + done) % area;
        const int64_t row = pixel / p->w.grid * p->h.phases + row_phase, col = pixel % p->w.grid;
        const bool flat = conv_phases(p) == 1;
        n = imin(t.count - done, flat ? area - pixel : p->w.grid - col);
        if (row >= p->h.result) continue;
        end->to = image * conv_result_image(p) + row * p->w.result + col * phases;
        end->from = (int)done;
        end++->count = (int)(flat ? n : imin(n * phases, p->w.result - col * phases));
    }
    real *to = conv_result_plane(p, 0, t.group * p->out_channels + t.channel);
    for (int64_t c = 0; c < t.channels; c++, to += p->result_area, staged += phases * pitch)
        for (int i = 0; i < end - rows; i++)
            if (phases == 1)
                merge_phases(to + rows[i].to, rows[i].count, staged + rows[i].from, 1, pitch);
            else
                merge_phases(to + rows[i].to, rows[i].count, staged + rows[i].from, phases, pitch);
}

/* Prefetches what a task reads of the channels from `begin` to `end`. With channel 0 comes what it
 * writes. */
static void prefetch_task(const dense_job *j, plane_prefetcher *f, dense_task t, int64_t begin,
                          int64_t end) {
    const conv_problem *p = j->p;
    const int64_t area = p->h.grid * p->w.grid, images = ceil_div(t.first % area + t.count, area);
    const int64_t pixel = images > 1 ? 0 : t.first % area, count = images > 1 ? area : t.count;
    const int64_t row = pixel / p->w.grid, col = pixel % p->w.grid;
    const int64_t rows = ceil_div(pixel + count, p->w.grid) - row;
    const pk_conv_tile tile = {t.first / area, images, row * p->h.phases, rows * p->h.phases};
    planes source = conv_source_rows(p, tile, t.group * p->in_channels + begin, end - begin);
    planes result = conv_result_rows(p, tile, t.group * p->out_channels + t.channel, t.channels);
    /* The first row and the last are only partly in the tile. */
    const int64_t unused = rows * p->w.grid - count;
    source.data += col * p->w.step, source.length = imax(source.length - unused * p->w.step, 0);
    result.data += col * p->w.phases, result.length = imax(result.length - unused * p->w.phases, 0);
    prefetch_add(f, source, images, conv_source_image(p));
    if (begin == 0) prefetch_add(f, result, images, conv_result_image(p));
}

static void compute_task(void *context, int64_t index, int worker) {
    const dense_job *j = context;
    const conv_problem *p = j->p;
    const dense_task t = task_at(j, index);
    const int64_t filter = t.group * p->out_channels + t.channel, area = p->h.grid * p->w.grid;
    real *copies = (real *)(j->buffers.base + worker * j->buffers.bytes_each);
    real *staged = copies + j->source.copies * j->source.pitch;
    conv_column columns[MAX_TILE_VECTORS];
    conv_run run = list_columns(j, t, columns);
    const real *source = run.planes;
    /* The next task most often runs on this thread. It prefetches its later blocks itself. */
    const int64_t early = block_channels(p, p->filter_area);
    plane_prefetcher upcoming;
    prefetch_begin(&upcoming, conv_work(p) / (double)j->tasks);
    if (early < p->in_channels) prefetch_task(j, &upcoming, t, early, p->in_channels);
    if (index + 1 < j->tasks) prefetch_task(j, &upcoming, task_at(j, index + 1), 0, early);
    const real *weight = p->weight + t.group * p->out_channels * p->in_channels * p->filter_area;
    conv_product product = {.a = weight + t.channel * p->out_step,
                            .b = copies,
                            .rows = t.channels,
                            .a_row = p->out_step,
                            .c_row = p->w.phases * j->source.pixels,
                            .columns = columns,
                            .terms = j->terms,
                            .vectors = ceil_div(t.count, LANES),
                            .bias = p->bias ? p->bias + filter : NULL,
                            .upcoming = &upcoming};
    if (conv_phases(p) == 1 && t.count % LANES == 0 && t.first % area + t.count <= area) {
        product.c = conv_result_plane(p, t.first / area, filter) + t.first % area;
        product.c_row = area;
        compute_phase(j, source, &run, 0, copies, product);
        return;
    }
    for (int64_t down = 0; down < p->h.phases; down++) {
        for (int64_t across = 0; across < p->w.phases; across++) {
            product.c = staged + across * j->source.pixels;
            compute_phase(j, source, &run, down * p->w.phases + across, copies, product);
        }
        copy_out(j, t, down, staged);
    }
}

size_t conv_dense(const conv_problem *p, int max_threads, void *scratch, bool run) {
    scratch_allocator s = {scratch, 0};
    dense_job j = conv_plan_dense(p, max_threads, &s);
    if (!run) return s.used;
    for (int64_t phase = 0; phase < conv_phases(p); phase++) conv_list_terms(&j, phase);
    pk_parallel(j.threads, j.tasks, compute_task, &j);
    return s.used;
}
