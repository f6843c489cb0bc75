/* The first k positions of a stable sort along the middle axis of (outer, n, inner).
 *
 * A line's elements are collected as candidates. Whenever there are about 2k, they are sorted and
 * cut to k, and from then on only an element that goes before the last of those is a candidate. So
 * a small k costs one vectorised pass over the line, and k = n is a plain sort. */
#include <string.h>

#include "lines.h"
#include "scratch.h"
#include "shared/sort_keys.h"

enum { BLOCK = 64, SHORT_SORT = 48, DIGITS = sizeof(pk_bits), DIGIT_VALUES = 256 };

typedef struct {
    pk_bits key;
    int64_t position;
} candidate;

static void insertion_sort(candidate *items, int64_t count) {
    for (int64_t i = 1; i < count; i++) {
        const candidate item = items[i];
        int64_t j = i;
        for (; j > 0 && items[j - 1].key > item.key; j--) items[j] = items[j - 1];
        items[j] = item;
    }
}

static inline int digit_of(pk_bits key, int digit) {
    return (key >> 8 * digit) % DIGIT_VALUES;
}

/* From the lowest byte of the keys to the highest, skipping those that all keys share. */
static void radix_sort(candidate *items, candidate *spare, int64_t count) {
    int64_t places[DIGITS][DIGIT_VALUES] = {0};
    for (int64_t i = 0; i < count; i++)
        for (int digit = 0; digit < DIGITS; digit++) places[digit][digit_of(items[i].key, digit)]++;
    candidate *from = items, *to = spare;
    for (int digit = 0; digit < DIGITS; digit++) {
        int64_t *place = places[digit];
        if (place[digit_of(from[0].key, digit)] == count) continue;
        for (int64_t value = 0, before = 0; value < DIGIT_VALUES; value++) {
            const int64_t equal = place[value];
            place[value] = before;
            before += equal;
        }
        for (int64_t i = 0; i < count; i++) to[place[digit_of(from[i].key, digit)]++] = from[i];
        to = from;
        from = to == items ? spare : items;
    }
    if (from != items) memcpy(items, from, count * sizeof *items);
}

/* Leaves the first k of the sorted candidates at the front. */
static void sort_candidates(candidate *items, candidate *spare, int64_t count, int64_t k) {
    if (k == 1) {
        int64_t first = 0;
        for (int64_t i = 1; i < count; i++) first = items[i].key < items[first].key ? i : first;
        items[0] = items[first];
    } else if (count <= SHORT_SORT) {
        insertion_sort(items, count);
    } else {
        radix_sort(items, spare, count);
    }
}

/* Writes the keys of `count` elements, and returns the lowest. */
PK_INLINE pk_bits read_keys(pk_bits *restrict keys, const char *x, int64_t stride, int count,
                            pk_sort_order order, bool integers) {
    pk_bits lowest = ~(pk_bits)0;
    for (int i = 0; i < count; i++) {
        pk_bits bits;
        memcpy(&bits, x + i * stride * (int64_t)sizeof bits, sizeof bits);
        keys[i] = integers ? pk_integer_key(bits, order) : pk_float_key(bits, order);
        lowest = keys[i] < lowest ? keys[i] : lowest;
    }
    return lowest;
}

static void select_first(const pk_sort_args *args, const char *x, candidate *items,
                         candidate *spare) {
    const int64_t n = args->x->shape[1], stride = args->x->strides[1], k = args->indices->shape[1];
    const pk_sort_order order = pk_sort_order_of(args->descending, args->nan_first);
    const bool integers = PK_ONCE_PER_ISA && args->x->dtype == PK_I64;
    int64_t count = 0;
    bool was_cut = false;
    for (int64_t start = 0; start < n; start += BLOCK) {
        if (count >= 2 * k) {
            sort_candidates(items, spare, count, k);
            count = k, was_cut = true;
        }
        pk_bits keys[BLOCK];
        const int size = (int)imin(n - start, BLOCK);
        const char *block = x + start * stride * (int64_t)sizeof(pk_bits);
        const pk_bits lowest = stride == 1 && size == BLOCK
                                   ? read_keys(keys, block, 1, BLOCK, order, integers)
                                   : read_keys(keys, block, stride, size, order, integers);
        const pk_bits bound = was_cut ? items[k - 1].key : 0;
        if (was_cut && lowest >= bound) continue;
        for (int i = 0; i < size; i++) {
            items[count] = (candidate){keys[i], start + i};
            count += !was_cut || keys[i] < bound;
        }
    }
    sort_candidates(items, spare, count, k);
}

static int64_t most_candidates(const pk_sort_args *args) {
    return imin(args->x->shape[1], 2 * args->indices->shape[1] + BLOCK);
}

/* The candidates, and as many spares for the radix sort. */
static size_t scratch_each(const pk_sort_args *args) {
    return round_up(2 * most_candidates(args) * sizeof(candidate), CACHE_LINE_BYTES);
}

static void sort_lines(const void *context, int64_t begin, int64_t end, int worker) {
    const pk_sort_args *args = context;
    scratch_allocator own = scratch_of_thread(args->scratch, scratch_each(args), worker);
    candidate *items = scratch_alloc(&own, 2 * most_candidates(args), sizeof *items);
    const pk_tensor indices = *args->indices;
    for (int64_t line = begin; line < end; line++) {
        const int64_t outer = line / indices.shape[2], inner = line % indices.shape[2];
        const pk_bits *x = (const pk_bits *)args->x->data + offset_of(args->x, outer, 0, inner);
        select_first(args, (const char *)x, items, items + most_candidates(args));
        for (int64_t j = 0; j < indices.shape[1]; j++)
            ((int64_t *)indices.data)[offset_of(&indices, outer, j, inner)] = items[j].position;
    }
}

static pk_status sort(const pk_sort_args *args) {
    const int64_t *shape = args->x->shape, k = args->indices->shape[1];
    if (k == 0) return PK_OK;
    for_ranges(args->threads, shape[0] * shape[2], 1, shape[1] + 40.0 * k, sort_lines, args);
    return PK_OK;
}

static size_t sort_scratch(const pk_sort_args *args) {
    return imin(args->threads, args->x->shape[0] * args->x->shape[2]) * scratch_each(args);
}

PK_KERNEL_WITH_SCRATCH(sort, sort, sort_scratch)

#if PK_ONCE_PER_ISA
PK_INT64_KERNEL_WITH_SCRATCH(sort, sort, sort_scratch)
#endif
