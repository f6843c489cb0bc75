#include "os.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#define SMALLEST_DEFAULT ((size_t)1 << 20)

size_t pa_os_page_size(void) {
    return (size_t)sysconf(_SC_PAGESIZE);
}

double pa_os_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static void *map_near(void *hint, size_t nbytes) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void *start = mmap(hint, nbytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    return start == MAP_FAILED ? NULL : start;
}

void *pa_os_map(size_t nbytes) {
    return map_near(NULL, nbytes);
}

bool pa_os_map_at(void *start, size_t nbytes) {
    void *mapped = nbytes ? map_near(start, nbytes) : start;
    if (mapped != start) pa_os_unmap(mapped, nbytes);
    return mapped == start;
}

void pa_os_use_huge_pages(void *start, size_t nbytes, bool on) {
#ifdef MADV_HUGEPAGE
    madvise(start, nbytes, on ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
#else
    (void)start, (void)nbytes, (void)on;
#endif
}

void pa_os_advise_slab(char *slab, size_t start, size_t end) {
    /* The first pages stay small, so that an arena that holds little costs little. */
    if (start < HUGE_PAGE) start = HUGE_PAGE;
    if (start < end) pa_os_use_huge_pages(slab + start, end - start, true);
}

void pa_os_unmap(void *start, size_t nbytes) {
    if (start && nbytes) munmap(start, nbytes);
}

void *pa_os_map_slab(size_t nbytes) {
    if (nbytes <= HUGE_PAGE) return pa_os_map(nbytes);
    nbytes = round_up(nbytes, pa_os_page_size());
    char *padded = pa_os_map(nbytes + HUGE_PAGE);
    if (!padded) return NULL;
    size_t lead = round_up((uintptr_t)padded, HUGE_PAGE) - (uintptr_t)padded;
    char *start = padded + lead;
    pa_os_unmap(padded, lead);
    pa_os_unmap(start + nbytes, HUGE_PAGE - lead);
    pa_os_advise_slab(start, 0, nbytes);
    return start;
}

size_t pa_os_discard(void *start, size_t nbytes) {
    size_t page = pa_os_page_size();
    uintptr_t first = round_up((uintptr_t)start, page);
    uintptr_t end = ((uintptr_t)start + nbytes) & ~(uintptr_t)(page - 1);
    if (first >= end || madvise((void *)first, end - first, MADV_DONTNEED) != 0) return 0;
    return end - first;
}

size_t pa_os_memory_size(void) {
    return round_up((size_t)sysconf(_SC_PHYS_PAGES) * pa_os_page_size(), HUGE_PAGE);
}

size_t pa_os_address_limit(void) {
    struct rlimit limit;
    bool limited = getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
    return limited ? (size_t)limit.rlim_cur : SIZE_MAX;
}

size_t pa_os_default_capacity(void) {
    size_t capacity = pa_os_memory_size();
    /* Leave at least three quarters of what the system will map to the program. */
    while (capacity > SMALLEST_DEFAULT) {
        void *probe = pa_os_map(4 * capacity);
        if (probe) {
            pa_os_unmap(probe, 4 * capacity);
            break;
        }
        capacity = round_up(capacity / 2, SMALLEST_DEFAULT);
    }
    return capacity;
}
