// PyTorch's CPU allocator, replaced by one that asks the calling thread's arena if it has one, and
// the allocator from before otherwise. torch.py compiles this against the installed PyTorch.
#include <c10/core/CPUAllocator.h>
#include <c10/core/StorageImpl.h>

#include <list>
#include <mutex>
#include <pthread.h>

namespace {

// torch.py passes in the core's functions, so that one cached build serves every installation.
void *(*pa_malloc)(void *arena, size_t nbytes);
void (*pa_mfree)(void *arena, void *ptr);
void (*pa_retain)(void *arena);
void (*pa_release)(void *arena);

// An arena in use. oneDNN frees by address alone, so a free finds its arena by range.
struct Region {
    void *arena;
    uintptr_t base;
    size_t capacity;
    size_t users; // threads routed here, and live allocations
};

std::mutex mutex;
auto &regions = *new std::list<Region>; // never destroyed: tensors are freed during exit too
c10::Allocator *fallback;

void leave(Region *region) {
    std::unique_lock lock(mutex);
    if (!region || --region->users) return;
    void *arena = region->arena;
    regions.remove_if([](const Region &r) { return r.users == 0; });
    lock.unlock();
    pa_release(arena);
}

thread_local struct Route {
    Region *region = nullptr;
    ~Route() { leave(std::exchange(region, nullptr)); }
} route;

Region *region_of(uintptr_t address) {
    for (Region &region : regions)
        if (address - region.base < region.capacity) return &region;
    return nullptr;
}

void release(void *ptr) {
    std::unique_lock lock(mutex);
    Region *region = region_of(reinterpret_cast<uintptr_t>(ptr));
    lock.unlock();
    if (!region) return fallback->raw_deallocate(ptr);
    pa_mfree(region->arena, ptr);
    leave(region);
}

struct ArenaAllocator final : c10::Allocator {
    c10::DataPtr allocate(size_t nbytes) override {
        Region *region = route.region;
        if (!region || nbytes == 0) return fallback->allocate(nbytes);
        void *ptr = pa_malloc(region->arena, nbytes);
        TORCH_CHECK_WITH(OutOfMemoryError, ptr, "the arena refused ", nbytes, " bytes");
        std::lock_guard lock(mutex);
        region->users++;
        return {ptr, ptr, release, c10::Device(c10::kCPU)};
    }
    c10::DeleterFnPtr raw_deleter() const override { return release; }
    void copy_data(void *to, const void *from, size_t nbytes) const override {
        default_copy_data(to, from, nbytes);
    }
};

} // namespace

extern "C" {

bool pinarena_install(decltype(pa_malloc) alloc, decltype(pa_mfree) free,
                      decltype(pa_retain) retain, decltype(pa_release) let_go) {
    pa_malloc = alloc;
    pa_mfree = free;
    pa_retain = retain;
    pa_release = let_go;
    static auto *allocator = [] {
        auto unlock = [] { mutex.unlock(); };
        pthread_atfork([] { mutex.lock(); }, unlock, unlock);
        fallback = c10::GetCPUAllocator();
        return new ArenaAllocator;
    }();
    c10::SetCPUAllocator(allocator);
    return c10::GetCPUAllocator() == allocator;
}

// Routes this thread's tensors to an arena, or with null to PyTorch's own allocator.
void pinarena_route(void *arena, uintptr_t base, size_t capacity) {
    Region *region = nullptr;
    if (arena) {
        std::lock_guard lock(mutex);
        if (!(region = region_of(base))) {
            pa_retain(arena);
            region = &regions.emplace_back(Region{arena, base, capacity, 0});
        }
        region->users++;
    }
    leave(std::exchange(route.region, region));
}

// False for a storage that only borrows its memory, as from NumPy or DLPack.
bool pinarena_allocated(const c10::StorageImpl *storage) {
    return storage->data_ptr().get_deleter() == release;
}
}
