/* Runs a block's threads as fibers. Each goes as far ahead as its barriers let it, and so does each
 * warp, which is what makes a missing barrier show: in one of the two orders, at least. */
#include <ucontext.h>

#include "emulator.h"

Dim threadIdx, blockIdx, blockDim;
const int *bound_form;

namespace {

constexpr unsigned WARP = 32, MAX_THREADS = 1024, STACK_BYTES = 128 << 10;
enum State { AT_EXCHANGE, AT_BARRIER, FINISHED };

struct Fiber {
    void *resume[5];
    bool started;
    State state;
    unsigned exchanges;
    char *stack;
};

Fiber fibers[MAX_THREADS];
void *scheduler[5];
const EmulatedKernel *kernel;
const char *arguments, *thread_fault;

/* Two sets of words, since a lane may give its next before the others have read its last. */
uint64_t words[2][MAX_THREADS];

/* These builtins make no system call, as swapcontext does at every switch. With noipa, a caller
 * assumes nothing about which registers survive. */
__attribute__((noipa)) void jump(void **to) {
    __builtin_longjmp(to, 1);
}

__attribute__((noipa)) void pause(State state) {
    Fiber &self = fibers[threadIdx.x];
    self.state = state;
    if (__builtin_setjmp(self.resume) == 0) jump(scheduler);
}

void serve() {
    for (;;) {
        kernel->run(arguments);
        pause(FINISHED);
    }
}

__attribute__((noipa)) void advance(unsigned thread) {
    threadIdx.x = thread;
    if (__builtin_setjmp(scheduler) != 0) return;
    Fiber &fiber = fibers[thread];
    if (fiber.started) jump(fiber.resume);
    fiber.started = true;
    static ucontext_t start;
    if (!fiber.stack) fiber.stack = new char[STACK_BYTES];
    getcontext(&start);
    start.uc_stack = {fiber.stack, 0, STACK_BYTES};
    start.uc_stack.ss_size = STACK_BYTES - thread % 64 * 320; /* or all share a few cache sets */
    makecontext(&start, serve, 0);
    setcontext(&start);
}

bool agree(unsigned first, unsigned count) {
    for (unsigned thread = first; thread < first + count; thread++)
        if (fibers[thread].state != fibers[first].state) return false;
    return true;
}

unsigned in_order(unsigned turn, unsigned count, bool backwards) {
    return backwards ? count - 1 - turn : turn;
}

const char *run_block(bool backwards) {
    const unsigned warps = blockDim.x / WARP;
    do {
        for (unsigned turn = 0; turn < warps; turn++) {
            unsigned first = in_order(turn, warps, backwards) * WARP;
            do {
                for (unsigned lane = 0; lane < WARP; lane++)
                    advance(first + in_order(lane, WARP, backwards));
                if (thread_fault) return thread_fault;
                if (!agree(first, WARP))
                    return "only some lanes of a warp reach a shuffle or barrier";
            } while (fibers[first].state == AT_EXCHANGE);
        }
        if (!agree(0, blockDim.x)) return "only some warps of a block reach a barrier";
    } while (fibers[0].state == AT_BARRIER);
    return nullptr;
}

} // namespace

void kernel_fault(const char *why) {
    thread_fault = why;
    pause(FINISHED);
}

void block_barrier() {
    pause(AT_BARRIER);
}

const uint64_t *warp_exchange(uint64_t word) {
    const unsigned thread = threadIdx.x;
    uint64_t *set = words[fibers[thread].exchanges++ % 2];
    set[thread] = word;
    pause(AT_EXCHANGE);
    return set + thread / WARP * WARP;
}

const char *run_grid(const EmulatedKernel &its_kernel, const char *its_arguments, unsigned blocks,
                     unsigned threads, bool backwards) {
    kernel = &its_kernel;
    arguments = its_arguments;
    bound_form = its_kernel.form;
    thread_fault = nullptr;
    blockDim.x = threads;
    for (unsigned turn = 0; turn < blocks; turn++) {
        blockIdx.x = in_order(turn, blocks, backwards);
        if (const char *fault = run_block(backwards)) {
            /* New stacks too, or AddressSanitizer would remember the frames that were left. */
            for (Fiber &fiber : fibers) delete[] fiber.stack, fiber = {};
            return fault;
        }
    }
    return nullptr;
}
