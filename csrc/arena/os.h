/* All that the arena asks of the system and of the sanitizer. */
#ifndef PA_OS_H
#define PA_OS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define HUGE_PAGE ((size_t)2 << 20)

static inline uintptr_t round_up(uintptr_t n, size_t unit) {
    return (n + unit - 1) & ~(uintptr_t)(unit - 1);
}

/* Zeroed address space whose pages are committed as they are touched, or NULL. */
void *pa_os_map(size_t nbytes);
/* The same, aligned and advised for huge pages. */
void *pa_os_map_slab(size_t nbytes);
/* The same as pa_os_map, at exactly this address. It fails if anything lies in the range. */
bool pa_os_map_at(void *start, size_t nbytes);
/* Asks for huge pages in the bytes [start, end) of a slab, but for its first few. */
void pa_os_advise_slab(char *slab, size_t start, size_t end);
void pa_os_use_huge_pages(void *start, size_t nbytes, bool on);
void pa_os_unmap(void *start, size_t nbytes);
/* Drops the whole pages inside a range, which then read as zero. Returns their size. */
size_t pa_os_discard(void *start, size_t nbytes);
size_t pa_os_page_size(void);
/* A monotonic clock that is cheap to read, and moves every few milliseconds. */
double pa_os_seconds(void);
/* The size of the machine's memory. */
size_t pa_os_memory_size(void);
/* The most that the process may map, as set by `ulimit -v`, or SIZE_MAX. */
size_t pa_os_address_limit(void);
/* The size of the machine's memory, or less if the system would not map four times that. */
size_t pa_os_default_capacity(void);

#if defined(__has_feature)
#if __has_feature(address_sanitizer)
#define PA_ASAN 1
#endif
#endif

/* Without these, AddressSanitizer sees the slab as one valid block. */
#if defined(__SANITIZE_ADDRESS__) || defined(PA_ASAN)
#include <sanitizer/asan_interface.h>
#define TRACK_LIVE(start, nbytes) ASAN_UNPOISON_MEMORY_REGION(start, nbytes)
#define TRACK_DEAD(start, nbytes) ASAN_POISON_MEMORY_REGION(start, nbytes)
#else
#define TRACK_LIVE(start, nbytes) ((void)(start), (void)(nbytes))
#define TRACK_DEAD(start, nbytes) ((void)(start), (void)(nbytes))
#endif

#endif
