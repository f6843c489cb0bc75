/* The memory of the slab and of the table of adopted blocks.
 *
 * As a rule both are mapped whole, which costs only address space. But `ulimit -v` counts that, so
 * under it an arena with no cap chooses addresses that nothing else uses, and maps them as it
 * fills. Any one of many arenas can then grow as far as the limit allows. */
#include "internal.h"

#include <errno.h>

#define SMALL_STEP ((size_t)256 << 10)

/* It covers these bytes of the slab to the end of their last page, which pa_trim rounds to. */
static size_t table_size(const pa_arena *a, size_t nbytes) {
    size_t page = pa_os_page_size();
    return nbytes ? round_up(((nbytes + page) >> a->shift) * sizeof *a->adopted, page) : 0;
}

/* The addresses of a slab that grows, and of its table after it. */
static size_t range_size(const pa_arena *a) {
    return a->stats.capacity + round_up(table_size(a, a->stats.capacity), HUGE_PAGE);
}

static bool is_taken(uintptr_t start, size_t size, const pa_arena *others) {
    for (const pa_arena *it = others; it; it = it->older) {
        uintptr_t base = (uintptr_t)it->base;
        if (!it->config.capacity && base < start + size && start < base + range_size(it))
            return true;
    }
    return false;
}

/* The system puts the stack, the heap and other mappings in the upper half of the address space. */
static bool start_growing(pa_arena *a, size_t limit, const pa_arena *others) {
    size_t memory = pa_os_memory_size();
    a->stats.capacity = limit < memory ? round_up(limit, HUGE_PAGE) : memory;
    size_t size = range_size(a);
    uintptr_t middle = (uintptr_t)1 << (63 - __builtin_clzll((uintptr_t)&size));
    for (uintptr_t end = middle; end > size + middle / 16; end -= size) {
        if (is_taken(end - size, size, others)) continue;
        a->base = (char *)(end - size);
        a->adopted = (uint32_t *)(a->base + a->stats.capacity);
        errno = 0;
        if (pa_grow_slab(a, 1)) return true;
        if (errno == ENOMEM) break;
    }
    return false;
}

static size_t chunks_size(const pa_arena *a) {
    return round_up(a->stats.capacity, HUGE_PAGE) / HUGE_PAGE * sizeof *a->chunks;
}

static bool map_slab_and_table(pa_arena *a, const pa_arena *others) {
    size_t cap = a->config.capacity, limit = pa_os_address_limit();
    if (!cap && limit != SIZE_MAX && start_growing(a, limit, others)) return true;
    a->mapped = a->stats.capacity = cap ? cap : pa_os_default_capacity();
    a->base = a->config.slab ? a->config.slab : pa_os_map_slab(a->mapped);
    a->adopted = pa_os_map(table_size(a, a->mapped));
    if (a->config.commit) a->mapped = 0;
    return a->base && a->adopted;
}

bool pa_map_slab(pa_arena *a, const pa_arena *others) {
    if (!map_slab_and_table(a, others)) return false;
    if (!a->config.slab) a->chunks = pa_os_map(chunks_size(a));
    return a->config.slab || a->chunks;
}

void pa_unmap_slab(pa_arena *a) {
    pa_os_unmap(a->chunks, chunks_size(a));
    if (!a->config.slab) pa_os_unmap(a->base, a->mapped);
    pa_os_unmap(a->adopted, table_size(a, a->config.commit ? a->stats.capacity : a->mapped));
}

static void commit(pa_arena *a, size_t nbytes) {
    size_t committed = a->config.commit(a->config.context, nbytes);
    a->mapped = committed < a->stats.capacity ? committed : a->stats.capacity;
}

size_t pa_shrink_slab(pa_arena *a) {
    size_t before = a->mapped;
    pa_flush_cache(a);
    commit(a, a->stats.offset);
    a->touched = a->warm_start = a->warm_end = a->stats.offset;
    return before - a->mapped;
}

bool pa_grow_slab(pa_arena *a, size_t size) {
    if (size > a->stats.capacity - a->stats.offset) return false;
    size_t end = a->stats.offset + size;
    if (a->config.commit) {
        commit(a, end);
        return end <= a->mapped;
    }
    size_t old = a->mapped, grown = round_up(end, end < HUGE_PAGE ? SMALL_STEP : HUGE_PAGE);
    size_t table = table_size(a, old);
    if (!pa_os_map_at(a->base + old, grown - old)) return false;
    if (!pa_os_map_at((char *)a->adopted + table, table_size(a, grown) - table)) {
        pa_os_unmap(a->base + old, grown - old);
        return false;
    }
    pa_os_advise_slab(a->base, old, grown);
    a->mapped = grown;
    return true;
}

size_t pa_discard(pa_arena *a, size_t offset, size_t size) {
    pa_os_discard(a->adopted + (offset >> a->shift), (size >> a->shift) * sizeof *a->adopted);
    return pa_os_discard(a->base + offset, size);
}
