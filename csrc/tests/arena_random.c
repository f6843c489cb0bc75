/* Random calls on the whole API against a model: arena_random [OPERATIONS [SEED]]. */
#include "arena_testing.h"

enum { ENTRIES = 200, CAPACITY = 1 << 20, CHECK_EVERY = 500 };

typedef struct {
    pa_block block;
    size_t nbytes;
    unsigned pins;
    unsigned char mark;
    bool alive, adopted, exempt, freed, deferred;
} entry;

static pa_arena *arena;
static entry entries[ENTRIES];
static uint64_t seed;

static size_t draw_size(void) {
    if (draw(&seed, 2)) return 64 * draw(&seed, 8); /* repeats, so that the cache is used */
    return draw(&seed, (size_t)1 << draw(&seed, 20));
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
        EXPECT(status == PA_EXHAUSTED && pa_largest_hole(arena) < (nbytes ? nbytes : 1));
        return;
    }
    EXPECT(!zeroed || has_stamp(block.ptr, nbytes, 0));
    *e = (entry){.block = block, .alive = true, .adopted = adopted};
    record(e, nbytes);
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
    unsigned char *ptr = pa_realloc(arena, e->block.ptr, nbytes);
    if (!ptr) return;
    EXPECT(nbytes < e->nbytes ? !nbytes || ptr[0] == e->mark : has_stamp(ptr, e->nbytes, e->mark));
    EXPECT(pa_find(arena, ptr, &e->block) == PA_OK);
    record(e, nbytes);
}

static void pin(entry *e) {
    EXPECT(pa_pin(arena, e->block.handle, 1) == (e->alive ? PA_OK : PA_STALE));
    e->pins += e->alive;
}

static void unpin(entry *e) {
    pa_status expected = !e->alive ? PA_STALE : e->pins ? PA_OK : PA_NOT_PINNED;
    EXPECT(pa_unpin(arena, e->block.handle) == expected);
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
}

static void compare_all(void) {
    size_t live = 0, pinned = 0, deferred = 0;
    expect_sound(arena);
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
    pa_mfree(arena, (char *)pa_base(arena) + (draw(&seed, CAPACITY) | 1));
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

int main(int argc, char **argv) {
    unsigned long long operations = argc > 1 ? strtoull(argv[1], NULL, 10) : 300000;
    seed = argc > 2 ? strtoull(argv[2], NULL, 10) : 1;
    EXPECT(pa_create(&(pa_config){.capacity = CAPACITY}, &arena) == PA_OK);
    for (unsigned long long i = 0; i < operations; i++) {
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
    return 0;
}
