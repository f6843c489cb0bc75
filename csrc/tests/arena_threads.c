/* Eight threads allocate, pin, free and reset on one arena, while the main one forks and logs. */
#include "arena_testing.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

enum { THREADS = 8, ROUNDS = 4000, FORKS = 10, MAILBOXES = 16, CHILD_SECONDS = 20 };

static pa_arena *arena;
static _Atomic(void *) mailboxes[MAILBOXES]; /* so that one thread frees what another allocated */
static atomic_bool forking = true;

static void round_of_calls(uint64_t *seed) {
    size_t nbytes = 64 * draw(seed, 20) + 1;
    unsigned char mark = (unsigned char)draw(seed, 256);
    unsigned char *adopted = draw(seed, 4) ? pa_malloc(arena, nbytes) : pa_calloc(arena, nbytes, 1);
    EXPECT(adopted);
    stamp(adopted, nbytes, mark);

    pa_block block;
    EXPECT(pa_alloc(arena, nbytes, 0, 0, &block) == PA_OK);
    /* Another thread's reset may come first. Once pinned, the block is safe to touch. */
    if (pa_pin(arena, block.handle, 0) == PA_OK) {
        stamp(block.ptr, nbytes, mark);
        EXPECT(pa_free(arena, block.handle) == PA_OK);
        if (draw(seed, 100) == 0) pa_reset(arena, false);
        EXPECT(has_stamp(block.ptr, nbytes, mark));
        EXPECT(pa_unpin(arena, block.handle) == PA_OK);
    }
    if (draw(seed, 4) == 0) adopted = pa_realloc(arena, adopted, 2 * nbytes);
    EXPECT(adopted && has_stamp(adopted, nbytes, mark));
    pa_mfree(arena, atomic_exchange(&mailboxes[draw(seed, MAILBOXES)], adopted));
    if (draw(seed, 500) == 0) pa_set_poison(arena, draw(seed, 2));
    if (draw(seed, 2000) == 0) pa_trim(arena);
}

static uint32_t any_label(pa_arena *watched) {
    return pa_poisons(watched); /* it takes the lock, so the arena must have released it */
}

static void watch_a_while(uint64_t seed) {
    static pa_event events[256];
    pa_log log = {.events = events, .room = 256};
    EXPECT(pa_start_log(arena, &log) == PA_OK && pa_start_log(arena, &log) == PA_INVALID);
    pa_set_labeller(arena, any_label);
    for (int round = 0; round < 100; round++) round_of_calls(&seed);
    pa_set_labeller(arena, NULL);
    pa_stop_log(arena, &log);
    EXPECT(log.count == log.room && log.dropped > 0);
    for (size_t i = 1; i < log.count; i++) EXPECT(events[i - 1].time <= events[i].time);
}

/* A purge runs without the lock, and must never clear a block that another thread has been given.
 */
static void large_block(uint64_t *seed) {
    size_t nbytes = (1 + draw(seed, 8)) << 18;
    unsigned char *block = pa_malloc(arena, nbytes);
    EXPECT(block);
    stamp(block, nbytes, 1);
    sched_yield();
    EXPECT(has_stamp(block, nbytes, 1) && pa_find(arena, block, &(pa_block){0}) == PA_OK);
    pa_mfree(arena, block);
}

static void *work(void *argument) {
    uint64_t seed = (uintptr_t)argument;
    for (int round = 0; round < ROUNDS || forking; round++) {
        round_of_calls(&seed);
        if (round % 100 == 0) large_block(&seed);
    }
    pa_release(arena);
    return NULL;
}

static void fork_and_work(uint64_t seed) {
    pid_t child = fork();
    EXPECT(child >= 0);
    if (child == 0) {
        alarm(CHILD_SECONDS); /* a lock that the fork left held would hang */
        for (int round = 0; round < 100; round++) round_of_calls(&seed);
        large_block(&seed);
        expect_sound(arena);
        _exit(0);
    }
    int status;
    EXPECT(waitpid(child, &status, 0) == child && status == 0);
}

int main(void) {
    pthread_t threads[THREADS];
    EXPECT(pa_create(&(pa_config){.capacity = 64 << 20}, &arena) == PA_OK);
    EXPECT(pa_set_decay(arena, 0) == PA_OK);
    for (uintptr_t i = 0; i < THREADS; i++) {
        pa_retain(arena);
        EXPECT(pthread_create(&threads[i], NULL, work, (void *)i) == 0);
    }
    for (int i = 0; i < FORKS; i++) fork_and_work(100 + i);
    watch_a_while(200);
    forking = false;
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);

    for (int i = 0; i < MAILBOXES; i++) pa_mfree(arena, mailboxes[i]);
    pa_reset(arena, false);
    expect_sound(arena);
    pa_stats stats;
    pa_get_stats(arena, &stats);
    EXPECT(stats.offset == 0 && stats.pinned_bytes == 0 && stats.allocs >= 2 * THREADS * ROUNDS);
    pa_release(arena);
    return 0;
}
