/* A stand-in for libcuda, over host memory. It is stricter than the real one: work must come with a
 * current context, on the arena's stream, and a download arrives only when the host waits. */
#include <algorithm>
#include <chrono>
#include <cstring>
#include <dlfcn.h>
#include <mutex>
#include <string>
#include <vector>

#include "emulator.h"

namespace {

using Clock = std::chrono::steady_clock;

struct Module {
    void *library;
    std::vector<int> form;
};

struct Launch {
    const EmulatedKernel *kernel;
    unsigned blocks, threads;
    std::string arguments;
};
using Graph = std::vector<Launch>;

struct Stream {
    Graph *capture = nullptr;
} arena_stream;

struct Download {
    void *to;
    std::string bytes;
};

std::mutex one_at_a_time;
thread_local std::vector<Download> downloads;
thread_local int contexts;
thread_local const char *last_error;

int fail(const char *why) {
    last_error = why;
    return 1;
}

#define REQUIRE(condition)                                                                         \
    if (!(condition)) return fail("the emulator requires " #condition)
#define REQUIRE_ORDER(stream) REQUIRE(contexts > 0 && stream == &arena_stream)

} // namespace

extern "C" {

/* For tests to read and set. */
void *emulated_stream = &arena_stream;
int backwards, waits, kernel_launches, graph_launches, live_handles;

static int run(const Launch &it) {
    std::lock_guard<std::mutex> lock(one_at_a_time);
    const char *fault = run_grid(*it.kernel, it.arguments.data(), it.blocks, it.threads, backwards);
    return fault ? fail(fault) : 0;
}

int cuGetErrorName(int, const char **name) {
    *name = last_error;
    return 0;
}

int cuCtxPushCurrent_v2(void *) {
    contexts++;
    return 0;
}

int cuCtxPopCurrent_v2(void **) {
    REQUIRE(contexts-- > 0);
    return 0;
}

int cuCtxGetDevice(int *device) {
    REQUIRE(contexts > 0);
    *device = 0;
    return 0;
}

int cuDeviceGetName(char *name, int room, int) {
    strncpy(name, "emulated", room);
    return 0;
}

/* Compute capability 8.0, and so few multiprocessors that small products get every size of tile. */
int cuDeviceGetAttribute(int *value, int attribute, int) {
    REQUIRE(attribute == 16 || attribute == 75 || attribute == 76);
    *value = attribute == 16 ? 2 : attribute == 75 ? 8 : 0;
    return 0;
}

/* The image is the path of a shared library, and may have the numbers of a form on a second line.
 */
int cuModuleLoadData(Module **module, const char *image) {
    REQUIRE(contexts > 0);
    const char *rest = strchrnul(image, '\n');
    void *library = dlopen(std::string(image, rest).c_str(), RTLD_NOW);
    if (!library) return fail(dlerror());
    *module = new Module{library, {}};
    for (char *end; *rest; rest = end) (*module)->form.push_back(strtol(rest, &end, 10));
    return 0;
}

int cuModuleGetFunction(EmulatedKernel **function, Module *module, const char *name) {
    auto *it = (EmulatedKernel *)dlsym(module->library, (std::string("emulated_") + name).c_str());
    if (!it) return fail(dlerror());
    *function = new EmulatedKernel{it->run, it->argument_bytes, module->form.data()};
    return 0;
}

int cuLaunchKernel(const EmulatedKernel *kernel, unsigned blocks, unsigned grid_y, unsigned grid_z,
                   unsigned threads, unsigned block_y, unsigned block_z, unsigned dynamic_bytes,
                   Stream *stream, void **pointers, void **extra) {
    REQUIRE(contexts > 0 && blocks > 0 && blocks < 1u << 31);
    REQUIRE(threads > 0 && threads <= 256 && threads % 32 == 0);
    REQUIRE(grid_y * grid_z * block_y * block_z == 1 && dynamic_bytes == 0);
    REQUIRE(!pointers && extra[0] == (void *)1 && extra[2] == (void *)2 && !extra[4]);
    const size_t bytes = *(size_t *)extra[3];
    REQUIRE(bytes == kernel->argument_bytes && bytes <= 4096);
    const Launch launch = {kernel, blocks, threads, {(const char *)extra[1], bytes}};
    if (stream && stream->capture) {
        stream->capture->push_back(launch);
        return 0;
    }
    REQUIRE_ORDER(stream);
    kernel_launches++;
    return run(launch);
}

int cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t bytes, Stream *stream) {
    REQUIRE_ORDER(stream);
    memcpy(to, from, bytes);
    return 0;
}

int cuMemcpyDtoHAsync_v2(void *to, const char *from, size_t bytes, Stream *stream) {
    REQUIRE_ORDER(stream);
    downloads.push_back({to, {from, bytes}});
    return 0;
}

int cuMemcpyDtoDAsync_v2(char *to, const char *from, size_t bytes, Stream *stream) {
    REQUIRE_ORDER(stream);
    REQUIRE(to + bytes <= from || from + bytes <= to);
    memcpy(to, from, bytes);
    return 0;
}

int cuMemsetD8Async(void *to, unsigned char byte, size_t count, Stream *stream) {
    REQUIRE_ORDER(stream);
    memset(to, byte, count);
    return 0;
}

int cuMemsetD32Async(unsigned *to, unsigned word, size_t count, Stream *stream) {
    REQUIRE_ORDER(stream);
    std::fill_n(to, count, word);
    return 0;
}

int cuStreamSynchronize(Stream *stream) {
    REQUIRE_ORDER(stream);
    for (const Download &it : downloads) memcpy(it.to, it.bytes.data(), it.bytes.size());
    downloads.clear();
    waits++;
    return 0;
}

int cuStreamCreate(Stream **stream, unsigned) {
    *stream = new Stream;
    live_handles++;
    return 0;
}

int cuStreamDestroy_v2(Stream *stream) {
    REQUIRE(!stream->capture);
    delete stream;
    live_handles--;
    return 0;
}

int cuStreamBeginCapture_v2(Stream *stream, int) {
    REQUIRE(stream && stream != &arena_stream && !stream->capture);
    stream->capture = new Graph;
    return 0;
}

int cuStreamEndCapture(Stream *stream, Graph **graph) {
    REQUIRE(stream->capture);
    *graph = stream->capture;
    stream->capture = nullptr;
    live_handles++;
    return 0;
}

int cuGraphInstantiateWithFlags(Graph **executable, Graph *graph, unsigned long long) {
    *executable = new Graph(*graph);
    live_handles++;
    return 0;
}

int cuGraphDestroy(Graph *graph) {
    delete graph;
    live_handles--;
    return 0;
}

int cuGraphExecDestroy(Graph *executable) {
    return cuGraphDestroy(executable);
}

int cuGraphLaunch(Graph *executable, Stream *stream) {
    REQUIRE_ORDER(stream);
    graph_launches++;
    for (const Launch &launch : *executable)
        if (int status = run(launch)) return status;
    return 0;
}

int cuEventCreate(Clock::time_point **event, unsigned) {
    *event = new Clock::time_point;
    live_handles++;
    return 0;
}

int cuEventRecord(Clock::time_point *event, Stream *stream) {
    REQUIRE_ORDER(stream);
    *event = Clock::now();
    return 0;
}

int cuEventElapsedTime(float *milliseconds, Clock::time_point *start, Clock::time_point *end) {
    *milliseconds = std::chrono::duration<float, std::milli>(*end - *start).count();
    return 0;
}

int cuEventDestroy_v2(Clock::time_point *event) {
    delete event;
    live_handles--;
    return 0;
}
}
