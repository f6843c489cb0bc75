/* The copies of dense.h: of a tile's source, unfolded, and of its staged results. */
#include "dense.h"

/* Several channels share the cost of reading a list of pieces, and of making their masks. */
enum { CHANNELS_AT_ONCE = 4, MERGED_AT_ONCE = 2 };

PK_INLINE void copy_channels(int channels, int64_t step, real *to, int64_t pitch, const real *from,
                             int64_t area, const unfold_list *list) {
    for (const unfold_piece *next = list->pieces, *end = next + list->count; next < end; next++) {
        unfold_piece at = *next;
        const uint32_t inside = step == 2 ? at.inside & ((1u << LANES) - 1) : at.inside;
        do {
            vec v[CHANNELS_AT_ONCE];
            UNROLLED for (int c = 0; c < channels; c++) {
                const real *plane = from + c * area;
                v[c] = conv_load_lanes(plane + at.from, step == 2 ? 1 : step, inside);
                if (step != 2) continue;
                const vec high = conv_load_lanes(plane + at.from_high, 1, at.inside >> LANES);
                v[c] = VEC_SHUFFLE(v[c], high, EACH_LANE(EVEN));
            }
            UNROLLED for (int c = 0; c < channels; c++) {
                vec_store_n(to + c * pitch + at.to, v[c], (int)imin(at.lanes, LANES));
            }
            at.to += LANES, at.from += step * LANES, at.from_high += step * LANES;
        } while ((at.lanes -= LANES) > 0);
    }
}

static void copy_pieces(const conv_problem *p, real *to, int64_t pitch, const conv_run *run,
                        const unfold_list *list) {
    const int64_t step = p->w.step, area = p->source_area;
    const real *from = run->planes + run->channel * area;
    for (int64_t left = run->channels, n; left > 0; left -= n, to += n * pitch, from += n * area) {
        n = left >= CHANNELS_AT_ONCE && step <= 2 ? CHANNELS_AT_ONCE : 1;
        if (n > 1 && step == 1)
            copy_channels(CHANNELS_AT_ONCE, 1, to, pitch, from, area, list);
        else if (n > 1)
            copy_channels(CHANNELS_AT_ONCE, 2, to, pitch, from, area, list);
        else if (step == 1)
            copy_channels(1, 1, to, pitch, from, area, list);
        else if (step == 2)
            copy_channels(1, 2, to, pitch, from, area, list);
        else
            copy_channels(1, step, to, pitch, from, area, list);
    }
}

/* The next result of a run, for one tap. */
typedef struct {
    int64_t image, row, col; /* the image as an offset in the source */
    int64_t done;            /* the results before it */
    int64_t begin, end;      /* the columns for which the tap is inside the source */
    conv_tap tap;
} unfold_cursor;

/* A piece takes in the next row of results if that goes on in the source where it left off, as in a
 * convolution that keeps the width, or if it starts a load of its own. Else the piece ends early,
 * and the next overwrites its last lanes. */
PK_INLINE unfold_piece next_piece(const conv_problem *p, const conv_run *run, unfold_cursor *at,
                                  int64_t pitch) {
    const int64_t step = p->w.step, left = run->count - at->done, lanes = imin(left, LANES);
    const int shift = step == 2;
    unfold_piece piece = {.to = at->done, .lanes = (int)imin(pitch - at->done, LANES)};
    int64_t lane = 0;
    while (lane < lanes) {
        const int64_t y = at->row * p->h.step + at->tap.row;
        int64_t n = imin(lanes - lane, run->width - at->col);
        const int64_t low = imax(at->begin - at->col, 0), high = imin(at->end - at->col, n);
        if (y >= 0 && y < p->h.source && low < high) {
            const int64_t from =
                at->image + y * p->w.source + at->tap.col + (at->col - lane) * step;
            if (!piece.inside)
                piece.from = from;
            else if (from + LANES != piece.from_high && lane * shift != LANES / 2)
                break;
            piece.from_high = from + LANES;
            piece.inside |= (2u << ((lane + high - 1) << shift)) - (1u << ((lane + low) << shift));
            if (high - low == LANES) n = piece.lanes = (int)imin(at->end - at->col, left) & -LANES;
        }
        lane += n, at->col += n;
        if (at->col < run->width) continue;
        at->col = 0;
        if (++at->row == run->height) at->row = 0, at->image += conv_source_image(p);
    }
    at->done += lane;
    return piece;
}

void conv_unfold(const dense_job *j, real *to, unfold_list *list, const conv_run *run,
                 conv_window w) {
    const conv_problem *p = j->p;
    const int64_t pitch = j->source.pitch, channel_pitch = conv_area(w) * pitch, step = p->w.step;
    const unfold_key key = {run->first, run->count, w};
    if (memcmp(&key, &list->key, sizeof key)) {
        list->key = key, list->count = 0;
        for (int64_t a = 0, copy = 0; a < w.down.count; a++)
            for (int64_t b = 0; b < w.across.count; b++, copy += pitch) {
                const conv_tap tap = conv_tap_at(p, w, a, b);
                unfold_cursor at = {.row = run->first / run->width,
                                    .col = run->first % run->width,
                                    .begin = ceil_div(-tap.col, step),
                                    .end = imin(ceil_div(p->w.source - tap.col, step), run->width),
                                    .tap = tap};
                while (at.done < run->count) {
                    if (list->count == j->max_pieces) {
                        copy_pieces(p, to, channel_pitch, run, list);
                        list->count = list->key.count = 0;
                    }
                    unfold_piece piece = next_piece(p, run, &at, pitch);
                    piece.to += copy;
                    list->pieces[list->count++] = piece;
                }
            }
    }
    copy_pieces(p, to, channel_pitch, run, list);
}

staged_piece *conv_list_staged(const conv_problem *p, staged_piece *next, int64_t first,
                               int64_t begin, int64_t end, int64_t row_phase) {
    const bool flat = conv_phases(p) == 1; /* then an image is as good as one long row */
    const int64_t phases = p->w.phases, rows = flat ? 1 : p->h.grid;
    const int64_t cols = flat ? p->result_area : p->w.grid, width = flat ? cols : p->w.result;
    int64_t col = (first + begin) % cols, row = (first + begin) / cols, image = row / rows;
    for (row %= rows; begin < end;) {
        const int64_t n = imin(imin(end - begin, cols - col), phases <= 2 ? LANES : cols);
        const int64_t y = row * p->h.phases + row_phase, x = col * phases;
        if (y < p->h.result)
            *next++ = (staged_piece){image * conv_result_image(p) + y * width + x, (int)begin,
                                     (int)imin(n * phases, width - x)};
        begin += n, col += n;
        if (col == cols) col = 0, row++;
        if (row == rows) row = 0, image++;
    }
    return next;
}

/* Copies channels of two phases, which take turns in the result. */
PK_INLINE void merge_channels(int channels, real *to, int64_t area, const real *even,
                              const real *odd, const int64_t *pitches, const staged_piece *pieces,
                              const staged_piece *end) {
    for (; pieces < end; pieces++) {
        const staged_piece at = *pieces;
        UNROLLED for (int c = 0; c < channels; c++) {
            const vec a = vec_load(even + c * pitches[0] + at.from);
            const vec b = vec_load(odd + c * pitches[1] + at.from);
            real *low = to + c * area + at.to;
            vec_store_n(low, VEC_SHUFFLE(a, b, EACH_LANE(ZIP_LOW)), (int)imin(at.count, LANES));
            if (at.count > LANES)
                vec_store_n(low + LANES, VEC_SHUFFLE(a, b, EACH_LANE(ZIP_HIGH)), at.count - LANES);
        }
    }
}

void conv_copy_staged(const dense_job *j, const dense_task *t, int64_t row_phase,
                      const real *staged, const staged_piece *pieces, const staged_piece *end) {
    const conv_problem *p = j->p;
    const int64_t phases = p->w.phases, pixels = j->source.pixels, area = p->result_area;
    const int64_t channels = t->channels;
    real *result = conv_result_plane(p, 0, t->group * p->out_channels + t->channel);
    if (phases == 2) {
        const int64_t pitches[] = {staged_pitch(j, 2 * row_phase),
                                   staged_pitch(j, 2 * row_phase + 1)};
        for (int64_t c = 0, n; c < channels; c += n) {
            const real *even = staged + c * pitches[0], *odd = staged + c * pitches[1] + pixels;
            n = channels - c >= MERGED_AT_ONCE ? MERGED_AT_ONCE : 1;
            if (n == 1)
                merge_channels(1, result + c * area, area, even, odd, pitches, pieces, end);
            else
                merge_channels(MERGED_AT_ONCE, result + c * area, area, even, odd, pitches, pieces,
                               end);
        }
        return;
    }
    for (int64_t phase = 0; phase < phases; phase++, staged += pixels) {
        const int64_t pitch = staged_pitch(j, row_phase * phases + phase);
        for (int64_t c = 0; c < channels; c++)
            for (const staged_piece *at = pieces; at < end; at++) {
                const real *from = staged + c * pitch + at->from;
                real *to = result + c * area + at->to;
                if (phases == 1)
                    vec_store_n(to, vec_load(from), at->count);
                else
                    for (int64_t i = phase; i < at->count; i += phases) to[i] = *from++;
            }
    }
}
