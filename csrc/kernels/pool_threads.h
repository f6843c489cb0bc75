/* The parts of the pool that deal with the system: threads, waiting, and the float mode. */
#ifndef PK_POOL_THREADS_H
#define PK_POOL_THREADS_H

#include <pthread.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "pool.h"

enum { FALSE_SHARING_BYTES = 128 }; /* CPUs fetch cache lines in pairs */

/* Where one thread sleeps. */
typedef struct {
    alignas(FALSE_SHARING_BYTES) atomic_bool asleep;
    pthread_mutex_t lock;
    pthread_cond_t wakeup;
} pk_sleeper;

/* What a waiting thread finds: no change, a new job that is for other threads, or what it needs. */
typedef enum { PK_NO_CHANGE, PK_JOB_FOR_OTHERS, PK_READY } pk_poll_result;

/* Spins, yields and then sleeps until `poll` gives PK_READY, or until it is woken. With no sleeper
 * it returns where it would sleep. */
void pk_wait(pk_poll_result (*poll)(void *context), void *context, pk_sleeper *sleeper);
void pk_wake(pk_sleeper *sleeper);
void pk_init_sleeper(pk_sleeper *sleeper);

/* Workers count from 1. Each runs `main` with its number, for good. The system may refuse to start
 * some, and another thread may be starting them, so there can be fewer than were asked for. */
void pk_start_workers(int count, void (*main)(int worker));
int pk_worker_count(void);
pk_sleeper *pk_sleeper_of(int worker);
void pk_forget_workers(void);

uint64_t pk_float_mode(void);
void pk_set_float_mode(uint64_t mode);

#endif
