/* Random calls on the whole API against a model: arena_random [OPERATIONS [SEED]]. A tenth as
 * many follow with larger blocks, in an arena that purges as soon as it can. */
#include "arena_testing.h"

enum { ENTRIES = 200, CHECK_EVERY = 500, LISTED = 4 * ENTRIES };

typedef struct {
    pa_block block;
    size_t nbytes;
    unsigned pins, pin_label;
    unsigned char mark;
    bool alive, adopted, exempt, freed, deferred;
} entry;

static pa_arena *arena;
static entry entries[ENTRIES];
static uint64_t seed;
static double now;
static size_t capacity;

static struct {
    bool watched;
    size_t live_bytes, count;
    pa_info blocks[LISTED];
} peak;

/* The linker puts this in place of the arena's clock, so that a seed always gives the same run. */
double __wrap_pa_os_seconds(void) {
    return now += 1e-4;
}

/* Copies the live blocks if more bytes are live than ever since the watch began. A realloc that
 * moves a block has the old one alive beside the new for a moment. */
static void note_peak(const pa_info *moved) {
    static pa_info listed[LISTED];
    if (!peak.watched) return;
    size_t room = pa_list(arena, listed, LISTED), count = 0, live_bytes = 0;
    EXPECT(room < LISTED);
    if (moved) listed[room++] = *moved;
    for (size_t i = 0; i < room; i++) {
        if (listed[i].flags & PA_RETAINED) continue;
        live_bytes += listed[i].nbytes;
        listed[count++] = listed[i];
    }
    if (live_bytes <= peak.live_bytes) return;
    peak.live_bytes = live_bytes;
    peak.count = count;
    memcpy(peak.blocks, listed, count * sizeof *listed);
}

static int by_offset(const void *left, const void *right) {
    size_t a = ((const pa_info *)left)->offset, b = ((const pa_info *)right)->offset;
    return (a > b) - (a < b);
}

static void compare_peak(void) {
    static pa_info listed[LISTED];
    EXPECT(pa_list_peak(arena, listed, LISTED) == peak.count);
    EXPECT(pa_peak_bytes(arena) == peak.live_bytes);
    qsort(listed, peak.count, sizeof *listed, by_offset);
    qsort(peak.blocks, peak.count, sizeof *listed, by_offset);
    EXPECT(memcmp(listed, peak.blocks, peak.count * sizeof *listed) == 0);
}

static void compare_refusal(size_t nbytes) {
    pa_refusal refusal;
    pa_stats stats;
    pa_get_refusal(arena, &refusal);
    pa_get_stats(arena, &stats);
    EXPECT(refusal.request == nbytes && refusal.largest_hole == pa_largest_hole(arena));
    EXPECT(refusal.largest_hole < (nbytes ? nbytes : 1) && refusal.live_bytes == stats.live_bytes);
    EXPECT(refusal.retained_bytes == stats.retained_bytes);
    EXPECT(refusal.free_bytes == stats.free_bytes + capacity - stats.offset);
}

static size_t draw_size(void) {
    if (draw(&seed, 2)) return 64 * draw(&seed, 8); /* repeats, so that the cache is used */
    return draw(&seed, capacity >> (1 + draw(&seed, 20)));
}

static void record(entry *e, size_t nbytes) {
    EXPECT((uintptr_t)e->block.ptr % 64 == 0 && e->block.nbytes >= nbytes);
    e->nbytes = nbytes;
    e->mark = (unsigned char)draw(&seed, 256);
    stamp(e->block.ptr, nbytes, e->mark);
}

static void allocate(entry *e) {
    size_t nbytes = draw_size();
    bool zeroed = draw(&seed, 4) == 0, adopted = draw(&seed, 2);
    pa_block block;
    pa_status status;
    if (adopted) {
        void *ptr = zeroed ? pa_calloc(arena, nbytes, 1) : pa_malloc(arena, nbytes);
        status = ptr ? pa_find(arena, ptr, &block) : PA_EXHAUSTED;
    } else {
        status = pa_alloc(arena, nbytes, zeroed ? PA_ZEROED : 0, 0, &block);
    }
    if (status != PA_OK) {
        EXPECT(status == PA_EXHAUSTED);
        compare_refusal(nbytes);
        return;
    }
    EXPECT(!zeroed || has_stamp(block.ptr, nbytes, 0));
    *e = (entry){.block = block, .alive = true, .adopted = adopted};
    record(e, nbytes);
    note_peak(NULL);
}

static void free_block(entry *e) {
    pa_status expected = !e->alive ? PA_STALE : e->deferred ? PA_DOUBLE_FREE : PA_OK;
    if (e->alive && e->adopted) {
        EXPECT(pa_free(arena, e->block.handle) == PA_NOT_OWNER);
        pa_mfree(arena, e->block.ptr);
    } else {
        EXPECT((draw(&seed, 2) ? pa_free : pa_drop)(arena, e->block.handle) == expected);
    }
    e->alive = e->deferred = e->pins > 0;
    e->exempt = false;
    e->freed = true;
}

static void resize(entry *e) {
    if (!e->alive || !e->adopted || e->pins) return;
    size_t nbytes = draw_size();
    pa_info old;
    EXPECT(pa_describe(arena, e->block.handle, &old) == PA_OK);
    unsigned char *ptr = pa_realloc(arena, e->block.ptr, nbytes);
    if (!ptr) return;
    note_peak(ptr == e->block.ptr ? NULL : &old);
    EXPECT(nbytes < e->nbytes ? !nbytes || ptr[0] == e->mark : has_stamp(ptr, e->nbytes, e->mark));
    EXPECT(pa_find(arena, ptr, &e->block) == PA_OK);
    record(e, nbytes);
}

static void pin(entry *e) {
    uint32_t label = (uint32_t)draw(&seed, 4);
    EXPECT(pa_pin(arena, e->block.handle, label) == (e->alive ? PA_OK : PA_STALE));
    if (label) e->pin_label = label;
    e->pins += e->alive;
}

static void unpin(entry *e) {
    pa_status expected = !e->alive ? PA_STALE : e->pins ? PA_OK : PA_NOT_PINNED;
    if (draw(&seed, 2)) {
        EXPECT(pa_unpin(arena, e->block.handle) == expected);
    } else {
        e->pin_label = (uint32_t)draw(&seed, 4);
        EXPECT(pa_unpin_leaving(arena, e->block.handle, e->pin_label) == expected);
    }
    if (e->pins <= 1) e->pin_label = 0;
    if (e->pins && --e->pins == 0 && e->deferred) e->alive = e->deferred = false;
}

static void reset(void) {
    pa_reset(arena, draw(&seed, 4) == 0);
    for (entry *e = entries; e < entries + ENTRIES; e++) {
        if (e->adopted) continue;
        e->alive = e->alive && (e->pins || e->exempt);
        e->deferred = false;
    }
}

static void mark_boundary(void) {
    pa_mark_step_boundary(arena);
    for (entry *e = entries; e < entries + ENTRIES; e++) e->exempt = !e->freed;
}

static void compare(const entry *e) {
    pa_info info;
    EXPECT((pa_describe(arena, e->block.handle, &info) == PA_OK) == e->alive);
    EXPECT(!e->alive || (info.pins == e->pins && has_stamp(e->block.ptr, e->nbytes, e->mark)));
    EXPECT(!e->alive || info.pin_label == e->pin_label);
}

static void compare_all(void) {
    size_t live = 0, pinned = 0, deferred = 0;
    expect_sound(arena);
    compare_peak();
    for (entry *e = entries; e < entries + ENTRIES; e++) {
        compare(e);
        live += e->alive * e->block.nbytes;
        pinned += (e->pins > 0) * e->block.nbytes;
        deferred += e->deferred * e->block.nbytes;
    }
    pa_stats stats;
    pa_get_stats(arena, &stats);
    EXPECT(stats.live_bytes == live && stats.pinned_bytes == pinned);
    EXPECT(stats.deferred_bytes == deferred);
}

static void try_nonsense(void) {
    pa_block block;
    pa_handle wild = {draw(&seed, 2) * UINT64_MAX, (uint32_t)draw(&seed, 1000)};
    EXPECT(pa_pin(arena, wild, 0) == PA_STALE && pa_free(arena, wild) == PA_STALE);
    EXPECT(pa_alloc(arena, SIZE_MAX - draw(&seed, 100), 0, 0, &block) == PA_EXHAUSTED);
    EXPECT(pa_alloc(arena, 1, PA_DEFERRED, 0, &block) == PA_INVALID);
    EXPECT(!pa_calloc(arena, (size_t)1 << 32, (size_t)1 << 32) && !pa_realloc(arena, &block, 1));
    pa_mfree(arena, NULL);
    pa_mfree(arena, (char *)pa_base(arena) + (draw(&seed, capacity) | 1));
}

static void rare_call(void) {
    switch (draw(&seed, 12)) {
    case 0: mark_boundary(); break;
    case 1: pa_trim(arena); break;
    case 2: pa_set_poison(arena, draw(&seed, 4) == 0); break;
    case 3: try_nonsense(); break;
    default: reset();
    }
}

static void run(unsigned long long operations, size_t nbytes, double decay) {
    memset(entries, 0, sizeof entries);
    memset(&peak, 0, sizeof peak);
    capacity = nbytes;
    EXPECT(pa_create(&(pa_config){.capacity = capacity}, &arena) == PA_OK);
    EXPECT(pa_set_decay(arena, decay) == PA_OK);
    for (unsigned long long i = 0; i < operations; i++) {
        /* A watch turns the fast paths off, so it starts late. */
        if (i == operations - operations / 4) {
            EXPECT(pa_watch_peak(arena) == PA_OK);
            peak.watched = true;
            note_peak(NULL);
        }
        entry *e = &entries[draw(&seed, ENTRIES)];
        size_t choice = draw(&seed, 200);
        compare(e);
        if (choice == 0)
            rare_call();
        else if (choice < 80 && !e->alive)
            allocate(e);
        else if (choice < 100)
            free_block(e);
        else if (choice < 120)
            resize(e);
        else if (choice < 145)
            pin(e);
        else
            unpin(e);
        if (i % CHECK_EVERY == 0) compare_all();
    }
    compare_all();
    pa_stats stats;
    pa_get_stats(arena, &stats);
    printf("%llu operations: %llu blocks, %llu refusals, %llu resets\n", operations,
           (unsigned long long)stats.allocs, (unsigned long long)stats.refusals,
           (unsigned long long)stats.epoch);
    pa_release(arena);
}

int main(int argc, char **argv) {
    unsigned long long operations = argc > 1 ? strtoull(argv[1], NULL, 10) : 300000;
    seed = argc > 2 ? strtoull(argv[2], NULL, 10) : 1;
    run(operations, 1 << 20, 1);
    run(operations / 10, 12 << 20, 0);
    return 0;
}
