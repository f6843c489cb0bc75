/* The emulated driver's memory, copies and fills. All its GPUs draw on one `gpu_mebibytes`. */

namespace {

constexpr size_t MEBIBYTE = 1 << 20, GRANULARITY = 2 * MEBIBYTE;

/* Physical memory, which lasts while it has a handle or a mapping. */
struct Physical {
    size_t bytes;
    int references;
};

using Ranges = std::map<const char *, size_t>;
Ranges allocations, page_locked, reservations;
std::map<const char *, Physical *> mappings;

bool lies_in(const Ranges &ranges, const void *start, size_t bytes) {
    auto range = ranges.upper_bound((const char *)start);
    if (range == ranges.begin()) return false;
    --range;
    return (const char *)start + bytes <= range->first + range->second;
}

char *map_pages(void *start, size_t bytes, int protection) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (start ? MAP_FIXED : 0);
    return (char *)mmap(start, bytes, protection, flags, -1, 0);
}

int add_range(Ranges &ranges, char **start, size_t bytes, int protection) {
    *start = map_pages(nullptr, bytes, protection);
    REQUIRE(*start != MAP_FAILED);
    ranges[*start] = bytes;
    return 0;
}

/* No free may count on waiting for the work that uses the memory. */
int remove_range(Ranges &ranges, char *start) {
    REQUIRE(ranges.count(start) && is_idle());
    munmap(start, ranges[start]);
    ranges.erase(start);
    return 0;
}

int take_memory(size_t bytes) {
    if (used_mebibytes + bytes / MEBIBYTE > (size_t)gpu_mebibytes)
        return fail("CUDA_ERROR_OUT_OF_MEMORY", OUT_OF_MEMORY);
    used_mebibytes += bytes / MEBIBYTE;
    return 0;
}

int release(Physical *memory) {
    if (--memory->references) return 0;
    used_mebibytes -= memory->bytes / MEBIBYTE;
    delete memory;
    return 0;
}

/* `fields` begin with a CUmemLocation. */
bool names_current_gpu(const int *fields) {
    return fields[0] == 1 && fields[1] == contexts.back() - primary_contexts;
}

} // namespace

extern "C" {

int cuMemGetInfo_v2(size_t *free, size_t *total) {
    IN_CONTEXT;
    *total = gpu_mebibytes * MEBIBYTE;
    *free = *total - used_mebibytes * MEBIBYTE;
    return 0;
}

int cuMemAlloc_v2(char **start, size_t bytes) {
    IN_CONTEXT;
    if (int status = take_memory(bytes)) return status;
    return add_range(allocations, start, bytes, PROT_READ | PROT_WRITE);
}

int cuMemFree_v2(char *start) {
    IN_CONTEXT;
    REQUIRE(allocations.count(start));
    used_mebibytes -= allocations[start] / MEBIBYTE;
    return remove_range(allocations, start);
}

int cuMemHostAlloc(char **start, size_t bytes, unsigned) {
    IN_CONTEXT;
    return add_range(page_locked, start, bytes, PROT_READ | PROT_WRITE);
}

int cuMemFreeHost(char *start) {
    IN_CONTEXT;
    return remove_range(page_locked, start);
}

/* ---- Virtual memory. To touch an address with no memory or no access stops the process. ---- */

int cuMemGetAllocationGranularity(size_t *granularity, const int *, int) {
    *granularity = GRANULARITY;
    return 0;
}

int cuMemAddressReserve(char **start, size_t bytes, size_t, char *hint, unsigned long long flags) {
    IN_CONTEXT;
    REQUIRE(has_virtual_memory && bytes % GRANULARITY == 0 && !hint && !flags);
    return add_range(reservations, start, bytes, PROT_NONE);
}

int cuMemAddressFree(char *start, size_t bytes) {
    IN_CONTEXT;
    REQUIRE(reservations.count(start) && reservations[start] == bytes);
    REQUIRE(mappings.lower_bound(start) == mappings.lower_bound(start + bytes));
    return remove_range(reservations, start);
}

int cuMemCreate(Physical **memory, size_t bytes, const int *properties, unsigned long long flags) {
    IN_CONTEXT;
    REQUIRE(bytes && bytes % GRANULARITY == 0 && !flags);
    REQUIRE(properties[0] == 1 && names_current_gpu(properties + 2));
    if (int status = take_memory(bytes)) return status;
    *memory = new Physical{bytes, 1};
    return 0;
}

int cuMemRelease(Physical *memory) {
    IN_CONTEXT;
    return release(memory);
}

int cuMemMap(char *start, size_t bytes, size_t offset, Physical *memory, unsigned long long flags) {
    IN_CONTEXT;
    REQUIRE(lies_in(reservations, start, bytes) && bytes == memory->bytes && !offset && !flags);
    const auto above = mappings.lower_bound(start + bytes);
    if (above != mappings.begin()) {
        const auto [address, below] = *std::prev(above);
        REQUIRE(address + below->bytes <= start);
    }
    mappings[start] = memory;
    memory->references++;
    return 0;
}

int cuMemSetAccess(char *start, size_t bytes, const int *access, size_t count) {
    IN_CONTEXT;
    REQUIRE(mappings.count(start) && mappings[start]->bytes == bytes);
    REQUIRE(count == 1 && names_current_gpu(access) && access[2] == 3);
    return mprotect(start, bytes, PROT_READ | PROT_WRITE) ? fail("mprotect failed") : 0;
}

int cuMemUnmap(char *start, size_t bytes) {
    IN_CONTEXT;
    REQUIRE(mappings.count(start) && mappings[start]->bytes == bytes && is_idle());
    map_pages(start, bytes, PROT_NONE);
    return release(mappings.extract(start).mapped());
}

/* ---- Copies and fills. Given pageable memory, a real driver may read late or wait. ---- */

int cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t bytes, Stream *stream) {
    ON_STREAM(stream);
    pageable_copies += !lies_in(page_locked, from, bytes);
    return enqueue(stream, [=] { return memcpy(to, from, bytes), 0; });
}

int cuMemcpyDtoHAsync_v2(void *to, const char *from, size_t bytes, Stream *stream) {
    ON_STREAM(stream);
    downloads++;
    pageable_copies += !lies_in(page_locked, to, bytes);
    return enqueue(stream, [=] { return stream->downloads.push_back({to, {from, bytes}}), 0; });
}

int cuMemcpyDtoDAsync_v2(char *to, const char *from, size_t bytes, Stream *stream) {
    ON_STREAM(stream);
    REQUIRE(to + bytes <= from || from + bytes <= to);
    return enqueue(stream, [=] { return memcpy(to, from, bytes), 0; });
}

int cuMemsetD8Async(void *to, unsigned char byte, size_t count, Stream *stream) {
    ON_STREAM(stream);
    return enqueue(stream, [=] { return memset(to, byte, count), 0; });
}

int cuMemsetD32Async(unsigned *to, unsigned word, size_t count, Stream *stream) {
    ON_STREAM(stream);
    return enqueue(stream, [=] { return std::fill_n(to, count, word), 0; });
}
}
