/* The rounding mode and flush-to-zero, which tasks take from the thread that started their job.
 *
 * Nothing here turns flush-to-zero on unasked. The mode belongs to the thread, so it would change
 * the results of NumPy and of every other library too. It would also break the ULP budgets near
 * zero, and let x - y be zero for different numbers. */
#include <fenv.h>

#include "pool_threads.h"

#if defined(__x86_64__)
const uint32_t pk_flush_bits = 1u << 15 | 1u << 6; /* FTZ for results, DAZ for operands */
uint64_t pk_float_mode(void) {
    return __builtin_ia32_stmxcsr() & ~0x3Fu; /* without the exception flags */
}
void pk_set_float_mode(uint64_t mode) {
    __builtin_ia32_ldmxcsr((unsigned)mode);
}
#elif defined(__aarch64__)
const uint32_t pk_flush_bits = 1u << 24; /* FZ, for both */
uint64_t pk_float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
void pk_set_float_mode(uint64_t mode) {
    __asm__ volatile("msr fpcr, %0" : : "r"(mode));
}
#else
const uint32_t pk_flush_bits = 0;
uint64_t pk_float_mode(void) {
    return (uint64_t)fegetround();
}
void pk_set_float_mode(uint64_t mode) {
    fesetround((int)mode);
}
#endif

uint32_t pk_swap_flush_bits(uint32_t bits) {
    uint64_t mode = pk_float_mode();
    pk_set_float_mode((mode & ~(uint64_t)pk_flush_bits) | (bits & pk_flush_bits));
    return mode & pk_flush_bits;
}
