/* Cases that random calls do not reach. */
#include "arena_testing.h"
#include "../arena/internal.h"

static pa_arena *create(pa_config config) {
    pa_arena *arena;
    EXPECT(pa_create(&config, &arena) == PA_OK);
    return arena;
}

static void bad_configs_are_refused(void) {
    static _Alignas(64) char slab[128];
    pa_arena *arena;
    EXPECT(pa_create(&(pa_config){.alignment = 48}, &arena) == PA_INVALID);
    EXPECT(pa_create(&(pa_config){.slab = slab}, &arena) == PA_INVALID);
    EXPECT(pa_create(&(pa_config){.slab = slab + 1, .capacity = 64}, &arena) == PA_INVALID);
    EXPECT(pa_create(&(pa_config){.capacity = SIZE_MAX}, &arena) == PA_NO_MEMORY);
}

static void realloc_grows_in_place(void) {
    pa_arena *arena = create((pa_config){.capacity = 1 << 20});
    void *first = pa_malloc(arena, 100);
    EXPECT(pa_realloc(arena, first, 500000) == first); /* at the top */
    void *second = pa_malloc(arena, 100);
    EXPECT(pa_realloc(arena, first, 100) == first);
    EXPECT(pa_realloc(arena, first, 400000) == first); /* into a hole */
    EXPECT(!pa_realloc(arena, first, 900000));
    pa_mfree(arena, second);
    EXPECT(pa_realloc(arena, first, 900000) == first); /* over a cached block */
    expect_sound(arena);
    pa_release(arena);
}

typedef struct {
    size_t committed, limit;
} pages;

static size_t commit_pages(void *context, size_t nbytes) {
    pages *it = context;
    if (nbytes <= it->limit) it->committed = round_up(nbytes, 4096);
    return it->committed;
}

static void fill_committed(void *context, void *start, size_t nbytes, uint32_t word) {
    (void)word;
    EXPECT((uintptr_t)start + nbytes <= 4096 + ((pages *)context)->committed);
}

static void a_slab_gets_its_memory_as_it_fills(void) {
    pages memory = {.limit = 16384};
    pa_config config = {.capacity = 1 << 20, .context = &memory, .commit = commit_pages};
    pa_arena *arena;
    EXPECT(pa_create(&config, &arena) == PA_INVALID);
    config.slab = (void *)4096;
    config.fill = fill_committed;
    arena = create(config);
    EXPECT(pa_mapped_bytes(arena) == 0 && pa_trim(arena) == 0);

    void *kept = pa_calloc(arena, 1, 100);
    EXPECT(pa_realloc(arena, kept, 5000) == kept && memory.committed == 8192);
    pa_block block;
    for (int turn = 0; turn < 2; turn++) { /* the second must not take the trimmed bytes for warm */
        EXPECT(pa_alloc(arena, 12000, 0, 0, &block) == PA_EXHAUSTED);
        EXPECT(pa_alloc(arena, 11000, 0, 0, &block) == PA_OK && memory.committed == 16384);
        pa_reset(arena, false);
        EXPECT(pa_trim(arena) == 8192 && pa_mapped_bytes(arena) == 8192);
        expect_sound(arena);
    }
    pa_mfree(arena, kept); /* into the cache */
    EXPECT(pa_trim(arena) == 8192 && memory.committed == 0);
    expect_sound(arena);
    pa_release(arena);
}

/* Any step that scanned the blocks would make this take hours. */
static void a_million_blocks(void) {
    enum { COUNT = 1000000 };
    pa_arena *arena = create((pa_config){.capacity = (size_t)COUNT * 256});
    pa_block *blocks = malloc(COUNT * sizeof *blocks);
    for (int i = 0; i < COUNT; i++) EXPECT(pa_alloc(arena, 64, 0, 0, &blocks[i]) == PA_OK);
    pa_mark_step_boundary(arena);
    for (int i = 0; i < COUNT; i += 2) EXPECT(pa_free(arena, blocks[i].handle) == PA_OK);
    for (int i = 0; i < COUNT; i += 4) {
        EXPECT(pa_alloc(arena, 128, 0, 0, &blocks[i]) == PA_OK);
        pa_reset(arena, false);
    }
    EXPECT(pa_list(arena, NULL, 0) == COUNT / 2);
    expect_sound(arena);
    free(blocks);
    pa_release(arena);
}

static void check_sees_corruption(void) {
    pa_arena *arena = create((pa_config){.capacity = 4096});
    pa_block block;
    EXPECT(pa_alloc(arena, 64, 0, 0, &block) == PA_OK);
    arena->spans[block.handle.slot].pins = 1;
    EXPECT(strstr(pa_check(arena), "pinned_bytes"));
    arena->spans[block.handle.slot].offset = 64;
    EXPECT(strstr(pa_check(arena), "gap"));
    pa_release(arena);
}

static void the_sanitizer_knows_which_bytes_are_live(void) {
#ifdef ASAN_POISON_MEMORY_REGION
    pa_arena *arena = create((pa_config){.capacity = 4096, .poison = true});
    pa_block block;
    EXPECT(pa_alloc(arena, 40, 0, 0, &block) == PA_OK);
    char *start = block.ptr;
    EXPECT(__asan_region_is_poisoned(start, 64) == start + 40);
    pa_reset(arena, false);
    EXPECT(__asan_address_is_poisoned(start));
    pa_release(arena);
#endif
}

int main(void) {
    bad_configs_are_refused();
    realloc_grows_in_place();
    a_slab_gets_its_memory_as_it_fills();
    a_million_blocks();
    check_sees_corruption();
    the_sanitizer_knows_which_bytes_are_live();
    return 0;
}
