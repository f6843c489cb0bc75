/* Giving memory back, on a clock that the linker puts in place of the real one. */
#include "arena_testing.h"
#include "../arena/internal.h"

#include <math.h>
#include <sys/mman.h>
#include <unistd.h>

#define KiB ((size_t)1 << 10)
#define MiB ((size_t)1 << 20)
#define SPIKE (32 * MiB)
#define KEPT (4 * MiB) /* the first huge page, and one that holds a small block */

static double now;
static pa_arena *arena;

double __wrap_pa_os_seconds(void) {
    return now;
}

static void start(pa_config config) {
    if (arena) expect_sound(arena);
    pa_release(arena);
    if (!config.capacity) config.capacity = 4 * SPIKE;
    EXPECT(pa_create(&config, &arena) == PA_OK);
}

static size_t resident_in(void *from, size_t nbytes) {
    static unsigned char pages[4 * SPIKE / 4096];
    size_t page = (size_t)sysconf(_SC_PAGESIZE), count = 0;
    EXPECT(mincore(from, nbytes, pages) == 0);
    for (size_t i = 0; i < nbytes / page; i++) count += pages[i] & 1;
    return count * page;
}

static size_t resident(void) {
    return resident_in(pa_base(arena), 4 * SPIKE);
}

static void *written(size_t nbytes) {
    void *ptr = pa_malloc(arena, nbytes);
    EXPECT(ptr);
    return memset(ptr, 1, nbytes);
}

static pa_block written_step_block(size_t nbytes) {
    pa_block block;
    EXPECT(pa_alloc(arena, nbytes, 0, 0, &block) == PA_OK);
    memset(block.ptr, 1, nbytes);
    return block;
}

static void small_malloc(void) {
    pa_mfree(arena, written(64));
}

static void small_alloc(void) {
    written_step_block(64);
}

static void small_step(void) {
    small_alloc();
    pa_reset(arena, false);
}

static void go_on(void (*call)(void), double seconds, int calls_a_second) {
    for (int i = 0; i < seconds * calls_a_second; i++) {
        now += 1.0 / calls_a_second;
        call();
    }
}

static void a_spike_goes_back_after_the_delay(void (*call)(void), int calls_a_second) {
    start((pa_config){0});
    for (int i = 0; i < 1000; i++) call(); /* so that the clock is read as seldom as ever */
    pa_mfree(arena, written(SPIKE));
    go_on(call, 0.5, calls_a_second);
    EXPECT(resident() >= SPIKE);
    go_on(call, 1, calls_a_second);
    EXPECT(resident() <= KEPT);
}

static void a_small_arena_starts_to_keep_time_when_it_grows(void) {
    start((pa_config){0});
    go_on(small_malloc, 1, 10);
    pa_mfree(arena, written(2 * KEPT)); /* too little for the free to read the clock */
    go_on(small_malloc, 1.5, 10);
    EXPECT(resident() <= KEPT);
}

static void one_call_after_a_sleep_is_enough(void) {
    start((pa_config){0});
    pa_mfree(arena, written(SPIKE));
    now += 5;
    small_malloc();
    EXPECT(resident() <= KEPT);
}

/* Blocks of `size` fill the spike, with one that lives on after every `run` of them. */
static void holes_go_back(size_t size, size_t run, size_t most_resident) {
    start((pa_config){0});
    size_t count = SPIKE / size;
    unsigned char **blocks = malloc(count * sizeof *blocks);
    for (size_t i = 0; i < count; i++) blocks[i] = written((i + 1) % run ? size : 100);
    size_t before = resident();
    for (size_t i = 0; i < count; i++)
        if ((i + 1) % run) pa_mfree(arena, blocks[i]);
    go_on(small_malloc, 1.5, 10);
    EXPECT(before > SPIKE / 3 && resident() <= most_resident);
    for (size_t i = run - 1; i < count; i += run) EXPECT(has_stamp(blocks[i], 100, 1));
    free(blocks);
}

static void the_table_of_adopted_blocks_goes_back(void) {
    holes_go_back(512, SPIKE / 512, KEPT);
    EXPECT(resident_in(arena->adopted, SPIKE / 16) <= KEPT / 16);
}

static void a_huge_page_is_not_split_for_a_small_hole(void) {
    start((pa_config){0});
    written(3 * MiB);
    void *hole = written(512 * KiB);
    written(3 * MiB);
    size_t before = resident();
    pa_mfree(arena, hole);
    go_on(small_malloc, 5, 10);
    EXPECT(resident() >= before && !arena->chunks[1].split);
}

static void a_split_huge_page_may_form_again_once_it_is_refilled(void) {
    start((pa_config){0});
    small_malloc();
    written(2 * MiB);
    void *hole = written(1536 * KiB);
    written(3 * MiB);
    pa_mfree(arena, hole);
    go_on(small_malloc, 2, 10);
    EXPECT(arena->chunks[1].split);
    EXPECT(written(1536 * KiB) == hole && !arena->chunks[1].split);
}

static void retained_bytes_go_back(void) {
    start((pa_config){0});
    written_step_block(SPIKE);
    written(64);
    pa_reset(arena, false);
    go_on(small_malloc, 1.5, 10);
    EXPECT(resident() <= KEPT);
}

static void a_loop_keeps_its_pages(size_t size, double pause) {
    start((pa_config){0});
    void *blocks[256];
    for (int step = 0; step < 6; step++) {
        EXPECT(step < 2 || resident() >= SPIKE);
        for (size_t i = 0; i < SPIKE / size; i++) blocks[i] = written(size);
        for (size_t i = 0; i < SPIKE / size; i++) pa_mfree(arena, blocks[i]);
        go_on(small_malloc, pause * (1 + step % 2 * 0.5), 20);
    }
    /* What the loop has taught holds for its own pages alone, and not for ever. */
    pa_mfree(arena, written(3 * SPIKE));
    go_on(small_malloc, 1.5, 10);
    EXPECT(resident() <= SPIKE + KEPT);
    go_on(small_malloc, 3.5 * pause, 10);
    EXPECT(resident() <= KEPT);
}

static void a_purge_leaves_the_cached_blocks_of_a_loop_in_place(void) {
    start((pa_config){0});
    void *low = written(1000), *high = written(2000);
    pa_mfree(arena, written(SPIKE));
    pa_mfree(arena, low);
    pa_mfree(arena, high);
    now += 2;
    small_malloc();
    EXPECT(resident() <= KEPT && written(2000) == high);
}

static void spikes_far_apart_are_no_loop(void) {
    start((pa_config){0});
    for (int spike = 0; spike < 3; spike++, now += 1000) {
        pa_mfree(arena, written(SPIKE));
        go_on(small_malloc, 1.5, 10);
        EXPECT(resident() <= KEPT);
    }
}

static void the_delay_can_be_set(void) {
    start((pa_config){0});
    EXPECT(pa_set_decay(arena, -1) == PA_INVALID && pa_set_decay(arena, NAN) == PA_INVALID);
    EXPECT(pa_get_decay(arena) == 1 && pa_set_decay(arena, INFINITY) == PA_OK);
    pa_mfree(arena, written(SPIKE));
    go_on(small_malloc, 1000, 1);
    EXPECT(resident() >= SPIKE && pa_set_decay(arena, 0) == PA_OK);
    go_on(small_malloc, 1, 1);
    EXPECT(resident() <= KEPT);
}

static void zeroed_blocks_are_zero(bool locked) {
    start((pa_config){0});
    char *spike = written(5 * MiB);
    if (locked) EXPECT(mlock(spike + 4 * MiB, 4096) == 0); /* the system then refuses to purge */
    pa_mfree(arena, spike);
    go_on(small_malloc, 1.5, 10);
    EXPECT(!memchr(pa_calloc(arena, 5, MiB), 1, 5 * MiB));
}

static void poison_and_the_callers_slab_are_left_alone(void) {
    char *slab = aligned_alloc(64, 4 * SPIKE);
    for (int poison = 0; poison < 2; poison++) {
        start((pa_config){.poison = poison, .slab = poison ? NULL : slab});
        uint32_t *spike = written(SPIKE);
        pa_mfree(arena, spike);
        go_on(small_malloc, 3, 10);
        pa_close(arena);
        TRACK_LIVE(spike, SPIKE);
        EXPECT(spike[SPIKE / 8] == (poison ? PA_POISON : 0x01010101));
    }
    free(slab);
}

static void the_end_gives_back_now_and_later(void (*end)(pa_arena *)) {
    start((pa_config){0});
    EXPECT(pa_set_decay(arena, INFINITY) == PA_OK);
    void *early = written(SPIKE), *late[256];
    for (int i = 0; i < 256; i++) late[i] = written(SPIKE / 256);
    unsigned char *kept = written(100);
    pa_mfree(arena, early);
    end(arena);
    EXPECT(resident() <= SPIKE + KEPT);
    for (int i = 0; i < 256; i++) pa_mfree(arena, late[i]);
    EXPECT(resident() <= KEPT + 2 * MiB && has_stamp(kept, 100, 1));
    EXPECT(pa_is_closed(arena) || has_stamp(pa_realloc(arena, kept, SPIKE), 100, 1));
}

static void retiring_frees_the_abandoned_step_blocks(void) {
    start((pa_config){0});
    pa_block early = written_step_block(SPIKE), late = written_step_block(SPIKE), adopted;
    EXPECT(pa_find(arena, written(100), &adopted) == PA_OK);
    pa_abandon(arena, early.handle);
    pa_abandon(arena, adopted.handle);
    EXPECT(pa_describe(arena, early.handle, NULL) == PA_OK);
    pa_retire(arena);
    EXPECT(resident() <= SPIKE + KEPT && has_stamp(late.ptr, SPIKE, 1));
    pa_abandon(arena, late.handle);
    EXPECT(resident() <= KEPT && has_stamp(adopted.ptr, 100, 1));
}

int main(void) {
    void (*calls[])(void) = {small_malloc, small_alloc, small_step};
    for (int i = 0; i < 3; i++) {
        a_spike_goes_back_after_the_delay(calls[i], 2);
        a_spike_goes_back_after_the_delay(calls[i], 1000);
    }
    a_small_arena_starts_to_keep_time_when_it_grows();
    one_call_after_a_sleep_is_enough();
    holes_go_back(MiB, 32, KEPT);
    holes_go_back(MiB, 2, KEPT + MiB);
    holes_go_back(100 * KiB, 20, KEPT + MiB);
    the_table_of_adopted_blocks_goes_back();
    a_huge_page_is_not_split_for_a_small_hole();
    a_split_huge_page_may_form_again_once_it_is_refilled();
    retained_bytes_go_back();
    a_loop_keeps_its_pages(SPIKE, 0.5);
    a_loop_keeps_its_pages(SPIKE, 60);
    a_loop_keeps_its_pages(SPIKE / 256, 0.5);
    a_loop_keeps_its_pages(SPIKE / 256, 60);
    a_purge_leaves_the_cached_blocks_of_a_loop_in_place();
    spikes_far_apart_are_no_loop();
    the_delay_can_be_set();
    zeroed_blocks_are_zero(false);
    zeroed_blocks_are_zero(true);
    poison_and_the_callers_slab_are_left_alone();
    the_end_gives_back_now_and_later(pa_close);
    the_end_gives_back_now_and_later(pa_retire);
    retiring_frees_the_abandoned_step_blocks();
    expect_sound(arena);
    pa_release(arena);
    return 0;
}
