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
    const int *form; /* null, or the numbers for bound_form.h */
};
extern const int *bound_form; /* that of the running kernel */

/* Ends the launch with this error. The thread is never resumed. */
void kernel_fault(const char *why);

void block_barrier();

/* Waits for the whole warp, and returns the word that each of its lanes gave. */
const uint64_t *warp_exchange(uint64_t word);

/* Returns null, or how the kernel broke the rules. */
const char *run_grid(const EmulatedKernel &kernel, const char *arguments, unsigned blocks,
                     unsigned threads, bool backwards);
