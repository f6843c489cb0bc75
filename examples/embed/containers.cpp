// Standard containers under a hard cap, through a memory resource.
#include <pinarena.h>

#include <cstdio>
#include <memory>
#include <memory_resource>
#include <vector>

class ArenaResource : public std::pmr::memory_resource {
  public:
    explicit ArenaResource(size_t capacity) {
        pa_config config{};
        config.capacity = capacity;
        config.alignment = alignment;
        pa_arena *created;
        if (pa_create(&config, &created) != PA_OK) throw std::bad_alloc();
        arena.reset(created);
    }

  private:
    static constexpr size_t alignment = 64;
    std::unique_ptr<pa_arena, decltype(&pa_release)> arena{nullptr, pa_release};

    void *do_allocate(size_t nbytes, size_t wanted) override {
        void *ptr = wanted <= alignment ? pa_malloc(arena.get(), nbytes) : nullptr;
        if (!ptr) throw std::bad_alloc();
        return ptr;
    }
    void do_deallocate(void *ptr, size_t, size_t) override { pa_mfree(arena.get(), ptr); }
    bool do_is_equal(const memory_resource &other) const noexcept override {
        return this == &other;
    }
};

int main() {
    ArenaResource memory(1 << 20);
    std::pmr::vector<double> values(&memory);
    try {
        while (values.size() < 1 << 20) values.push_back(1);
    } catch (const std::bad_alloc &) {
        std::printf("the 1 MiB cap stopped the vector at %zu values\n", values.size());
        return 0;
    }
    return 1;
}
