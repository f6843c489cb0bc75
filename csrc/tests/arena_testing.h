/* What the arena's C tests share. */
#ifndef ARENA_TESTING_H
#define ARENA_TESTING_H

#include "expect.h"
#include "pinarena.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static inline void expect_sound(pa_arena *arena) {
    const char *broken = pa_check(arena);
    if (broken) fprintf(stderr, "pa_check: %s\n", broken);
    EXPECT(!broken);
}

/* A number below `limit`, from a 64-bit linear congruential generator. */
static inline size_t draw(uint64_t *state, size_t limit) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (size_t)(*state >> 33) % limit;
}

/* Marks both ends of a block, where a neighbour that overlaps it would write. */
static inline void stamp(unsigned char *start, size_t nbytes, unsigned char mark) {
    if (nbytes) start[0] = start[nbytes - 1] = mark;
}

static inline bool has_stamp(const unsigned char *start, size_t nbytes, unsigned char mark) {
    return !nbytes || (start[0] == mark && start[nbytes - 1] == mark);
}

#endif
