/* Each thread's own buffer. It is mapped, since a worker's first malloc would reserve a heap. */
#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/mman.h>

#include "pool.h"

static pthread_key_t key;
static bool has_key;

static void unmap(void *buffer) {
    munmap(buffer, PK_THREAD_BUFFER_BYTES);
}

__attribute__((constructor)) static void make_key(void) {
    has_key = !pthread_key_create(&key, unmap);
}

void *pk_thread_buffer(void) {
    if (!has_key) return NULL;
    void *buffer = pthread_getspecific(key);
    if (buffer) return buffer;
    buffer = mmap(NULL, PK_THREAD_BUFFER_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS,
                  -1, 0);
    if (buffer == MAP_FAILED) return NULL;
    if (!pthread_setspecific(key, buffer)) return buffer;
    unmap(buffer);
    return NULL;
}
