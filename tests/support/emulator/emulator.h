/* What the emulated driver and the modules that it loads know of each other. */
#pragma once

#include <cstddef>
#include <cstdint>

struct Dim {
    unsigned x;
};
extern Dim threadIdx, blockIdx, blockDim;

/* A module exports one of these for each kernel, as emulated_NAME. */
struct EmulatedKernel {
    void (*run)(const char *arguments);
    size_t argument_bytes;
};

void block_barrier();

/* Waits for the whole warp, and returns the word that each of its lanes gave. */
const uint64_t *warp_exchange(uint64_t word);

/* Returns null, or how the kernel broke the rules of barriers. */
const char *run_grid(const EmulatedKernel &kernel, const char *arguments, unsigned blocks,
                     unsigned threads, bool backwards);
