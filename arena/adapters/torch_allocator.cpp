// PyTorch's CPU allocator, replaced by one that asks the running context's arena if it has one, and
// the allocator from before otherwise. torch.py compiles this against the installed PyTorch.
#include <c10/core/CPUAllocator.h>
#include <c10/core/StorageImpl.h>

#include <list>
#include <mutex>
#include <pthread.h>
#include <unistd.h>
#include <utility>

namespace {

// As in arena_route.c.
struct torch_route {
    uint64_t thread, context_switches, swaps;
    void *arena;
    uintptr_t base;
    size_t capacity;
};

// torch.py passes these in, so that one cached build serves every installation and every Python.
bool (*update_route)(torch_route *route);
void *(*pa_malloc)(void *arena, size_t nbytes);
void (*pa_mfree)(void *arena, void *ptr);
void (*pa_release)(void *arena);
bool (*pa_is_closed)(void *arena);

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

Region *region_of(uintptr_t address) {
    for (Region &region : regions)
        if (address - region.base < region.capacity) return &region;
    return nullptr;
}

// Takes over the route's reference to its arena.
Region *enter(const torch_route &route) {
    if (!route.arena) return nullptr;
    std::lock_guard lock(mutex);
    for (Region &region : regions) {
        if (region.arena != route.arena) continue;
        pa_release(route.arena); // the region has one already
        region.users++;
        return &region;
    }
    return &regions.emplace_back(Region{route.arena, route.base, route.capacity, 1});
}

thread_local struct Route {
    torch_route seen{};
    Region *region = nullptr;

    Region *current() {
        if (update_route(&seen)) leave(std::exchange(region, enter(seen)));
        return region;
    }
    ~Route() { leave(std::exchange(region, nullptr)); }
} route;

// A DataLoader's worker sends its parent only this text, so the text names the process.
[[noreturn]] void refuse(const Region &region, size_t nbytes) {
    TORCH_CHECK(!pa_is_closed(region.arena), "pinarena: the arena in use is closed");
    c10::profiledCPUMemoryReporter().OutOfMemory(nbytes);
    C10_THROW_ERROR(OutOfMemoryError,
                    c10::str("pinarena: no room for ", nbytes, " bytes in the arena of process ",
                             getpid(), ", whose capacity is ", region.capacity, " bytes"));
}

void release(void *ptr) {
    std::unique_lock lock(mutex);
    Region *region = region_of(reinterpret_cast<uintptr_t>(ptr));
    lock.unlock();
    if (!region) return fallback->raw_deallocate(ptr);
    c10::profiledCPUMemoryReporter().Delete(ptr);
    pa_mfree(region->arena, ptr);
    leave(region);
}

struct ArenaAllocator final : c10::Allocator {
    c10::DataPtr allocate(size_t nbytes) override {
        Region *region = route.current();
        if (!region || nbytes == 0) return fallback->allocate(nbytes);
        void *ptr = pa_malloc(region->arena, nbytes);
        if (!ptr) refuse(*region, nbytes);
        c10::profiledCPUMemoryReporter().New(ptr, nbytes);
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

bool pinarena_install(decltype(update_route) update, decltype(pa_malloc) alloc,
                      decltype(pa_mfree) free, decltype(pa_release) let_go,
                      decltype(pa_is_closed) is_closed) {
    update_route = update;
    pa_malloc = alloc;
    pa_mfree = free;
    pa_release = let_go;
    pa_is_closed = is_closed;
    static auto *allocator = [] {
        auto unlock = [] { mutex.unlock(); };
        pthread_atfork([] { mutex.lock(); }, unlock, unlock);
        fallback = c10::GetCPUAllocator();
        return new ArenaAllocator;
    }();
    c10::SetCPUAllocator(allocator);
    return c10::GetCPUAllocator() == allocator;
}

// Releases this thread's previous arena now, which would otherwise wait for its next tensor.
void pinarena_refresh() {
    route.current();
}

// False for a storage that only borrows its memory, as from NumPy or DLPack.
bool pinarena_allocated(const c10::StorageImpl *storage) {
    return storage->data_ptr().get_deleter() == release;
}
}
