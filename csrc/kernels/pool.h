/* The process's one thread pool. */
#ifndef PK_POOL_H
#define PK_POOL_H

#include <stdint.h>

enum { PK_MAX_THREADS = 256 };

/* `worker` is below the `threads` given to pk_parallel, and no two running tasks share one, so it
 * can index per-thread scratch. */
typedef void pk_task(void *context, int64_t task, int worker);

/* Runs tasks 0 to count - 1 on up to `threads` threads, the caller among them, and returns when all
 * are done. Thread t starts on the t-th contiguous share, so that the rows that it wrote in one
 * kernel are in its cache for the next. Any thread may call it, and so may a task. */
void pk_parallel(int threads, int64_t count, pk_task *run, void *context);

/* Memory of this thread's own, for a task that starts no job. Unlike scratch, which another core
 * may have written last, it is in this core's cache. The first call allocates it, and gives NULL if
 * that fails. So a caller must get it before it runs a kernel, and a worker that cannot get it
 * takes no tasks. */
enum { PK_THREAD_BUFFER_BYTES = 128 << 10 };
void *pk_thread_buffer(void);

/* GOMP_parallel, omp_get_thread_num and omp_get_max_threads of an OpenMP that is already loaded. */
typedef struct {
    void (*parallel)(void (*run)(void *), void *context, unsigned threads, unsigned flags);
    int (*thread_number)(void);
    int (*max_threads)(void);
} pk_openmp;

/* From now on, jobs run on that library's threads whenever it has enough of them. `library` must
 * last. NULL, or a fork, goes back to the pool's own. */
void pk_use_openmp(const pk_openmp *library);

/* The control bits that flush subnormals to zero; none except on x86-64 and aarch64. */
extern const uint32_t pk_flush_bits;

/* Sets those bits for this thread, and so for its tasks, and returns what they were. */
uint32_t pk_swap_flush_bits(uint32_t bits);

/* The cycles of work that make so many threads worth waking. Each of two needs 6000: starting a job
 * costs under 1000, and the rest pays for moving its data between cores. Among more, each needs
 * more, since they join at one counter and lie further apart. */
static inline double pk_cycles_worth(int threads) {
    return threads * (5500.0 + 250.0 * threads);
}

/* How many threads, up to `max_threads`, to use for about this many cycles of work on one core. */
static inline int pk_threads_for(int max_threads, double cycles) {
    if (cycles >= pk_cycles_worth(max_threads)) return max_threads;
    int threads = 1;
    while (cycles >= pk_cycles_worth(threads + 1)) threads++;
    return threads;
}

#endif
