/* A loop whose scratch memory goes at each reset, while a pin carries one result across. */
#include <pinarena.h>
#include <stdio.h>
#include <stdlib.h>

enum { N = 1000, STEPS = 100 };

static void check(pa_status status) {
    if (status == PA_OK) return;
    fprintf(stderr, "steps: %s\n", pa_status_text(status));
    exit(1);
}

int main(void) {
    pa_arena *arena;
    check(pa_create(&(pa_config){.capacity = 1 << 20, .poison = true}, &arena));

    pa_block state;
    check(pa_alloc(arena, N * sizeof(float), PA_ZEROED, 0, &state));
    check(pa_pin(arena, state.handle, 0));
    for (int step = 0; step < STEPS; step++) {
        pa_block scratch, next;
        check(pa_alloc(arena, N * sizeof(float), 0, 0, &scratch));
        check(pa_alloc(arena, N * sizeof(float), 0, 0, &next));
        float *old = state.ptr, *half = scratch.ptr, *out = next.ptr;
        for (int i = 0; i < N; i++) half[i] = old[i] + 0.5f;
        for (int i = 0; i < N; i++) out[i] = half[i] + 0.5f;

        check(pa_pin(arena, next.handle, 0));
        check(pa_unpin(arena, state.handle));
        state = next;
        pa_reset(arena, false); /* kills the scratch and the old state */
    }

    pa_stats stats;
    pa_get_stats(arena, &stats);
    float result = ((float *)state.ptr)[N - 1];
    printf("%g after %d steps, with a high water of %zu bytes\n", result, STEPS, stats.high_water);
    pa_release(arena);
    return result == STEPS ? 0 : 1;
}
