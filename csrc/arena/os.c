#include "os.h"

#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

#define HUGE_PAGE ((size_t)2 << 20)
#define SMALLEST_DEFAULT ((size_t)1 << 20)

static uintptr_t round_up(uintptr_t n, size_t unit) {
    return (n + unit - 1) & ~(uintptr_t)(unit - 1);
}

size_t pa_os_page_size(void) {
    return (size_t)sysconf(_SC_PAGESIZE);
}

void *pa_os_map(size_t nbytes) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void *start = mmap(NULL, nbytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    return start == MAP_FAILED ? NULL : start;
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
#ifdef MADV_HUGEPAGE
    /* The first pages stay small, so that an arena that holds little costs little. */
    madvise(start + HUGE_PAGE, nbytes - HUGE_PAGE, MADV_HUGEPAGE);
#endif
    return start;
}

size_t pa_os_discard(void *start, size_t nbytes) {
    size_t page = pa_os_page_size();
    uintptr_t first = round_up((uintptr_t)start, page);
    uintptr_t end = ((uintptr_t)start + nbytes) & ~(uintptr_t)(page - 1);
    if (first >= end || madvise((void *)first, end - first, MADV_DONTNEED) != 0) return 0;
    return end - first;
}

size_t pa_os_default_capacity(void) {
    size_t capacity = round_up((size_t)sysconf(_SC_PHYS_PAGES) * pa_os_page_size(), HUGE_PAGE);
    /* Under a limit on address space, leave at least three quarters of it to the program. */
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
